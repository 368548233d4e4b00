"""Knows which links are down only because the agent is moving their netdevs."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from dra_driver.host.discovery import Reading
from dra_driver.model import Device
from dra_driver.runtime.clock import Clock

TRAINING_SECONDS = 15.0  # A link that is still down this long after a move has failed.
_LAG_SECONDS = 1.0  # A port's state follows its netdev's a moment later.


@dataclass
class _Move:
    before: Reading
    ended: float = math.inf
    settled: bool = False


class Moves:
    """Moves keeps a device's last reading from before a move, until its link is up again.

    Any thread may call `moving` and `training`. The other methods are the monitor's.
    """

    def __init__(self, clock: Clock, readings: Callable[[], Mapping[str, Reading]]) -> None:
        self._clock = clock
        self._readings = readings
        self._lock = threading.Lock()
        self._moves: dict[str, _Move] = {}  # By the device's kernel name.

    @contextmanager
    def moving(self, device: Device) -> Iterator[None]:
        """A link that was down before the move gets no allowance."""
        with self._lock:
            earlier = self._moves.pop(device.kernel_name, None)
            before = self._readings().get(device.kernel_name)
            if earlier and not earlier.settled and not (before and before.link.active):
                before = earlier.before
            move = _Move(before) if before and before.link.active else None
            if move:
                self._moves[device.kernel_name] = move
        try:
            yield
        finally:
            if move:
                move.ended = self._clock.now()

    def training(self) -> set[str]:
        """Returns the kernel names of the links that a move may have left down."""
        with self._lock:
            return {name for name, move in self._moves.items() if not move.settled}

    def due(self) -> set[str]:
        """Forgets the moves that are over, and returns the kernel names of the links to read."""
        with self._lock:
            oldest = self._clock.now() - TRAINING_SECONDS
            self._moves = {
                name: move
                for name, move in self._moves.items()
                if not move.settled and move.ended > oldest
            }
            return set(self._moves)

    def settling(self) -> dict[str, Reading]:
        """Returns the earlier readings by device name. Call it just after the links were read."""
        with self._lock:
            readings, now = self._readings(), self._clock.now()
            for name, move in self._moves.items():
                is_up = name in readings and readings[name].link.active
                move.settled = is_up and now >= move.ended + _LAG_SECONDS
            return {move.before.device.name: move.before for move in self._moves.values()}
