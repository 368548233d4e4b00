"""Runs a child process that identifies the switch of each InfiniBand port."""

import json
import logging
import math
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dra_driver.agent.fabric.neighbours import Neighbours
from dra_driver.fabric import documents
from dra_driver.fabric.api import Neighbour
from dra_driver.model import Device, DeviceState
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _REFRESH_SECONDS = 15.0, 900.0
_PATIENCE_SECONDS = 60.0
# Under an M_Key, each query that a switch refuses is a security trap for the fabric's operator.
_MAX_REFUSALS = 4

Question = tuple[str, int, Neighbour | None]  # A device, its port, and its last known neighbour.


class _Asked(NamedTuple):
    link: object  # What the link was like. After a change, all of this is forgotten.
    at: float = 0
    pause: float = _FIRST_RETRY_SECONDS / 2
    refusals: int = 0  # In a row.


@dataclass
class SwitchQueries:
    """SwitchQueries asks when a link comes up, and then rarely, since switches have slow CPUs."""

    root: Path
    states: Callable[[], Mapping[str, DeviceState]]
    neighbours: Neighbours
    clock: Clock

    def __post_init__(self) -> None:
        self._asked: dict[str, _Asked] = {}
        self._last_error = LastError(log)

    def reconcile(self) -> None:
        states, now = self.states(), self.clock.now()
        self._asked = {
            name: asked
            for name, asked in self._asked.items()
            if name in states and asked.link == _link(states[name])
        }
        waiting = {name for name, asked in self._asked.items() if now < asked.at + asked.pause}
        if due := {name: state for name, state in states.items() if name not in waiting}:
            self._ask(due, now)

    def _ask(self, states: Mapping[str, DeviceState], now: float) -> None:
        known = {name: entry.neighbour for name, entry in self.neighbours.known.items()}
        questions = {
            name: (*_sender(state.device), known.get(name)) for name, state in states.items()
        }
        try:
            answers = ask(self.root, questions)
            self._last_error.clear()
        except (subprocess.SubprocessError, ValueError) as error:
            self._last_error.set(f"cannot ask the InfiniBand switches who they are: {error}")
            answers = {}
        for name, state in states.items():
            self.neighbours.answer(name, answers.get(name), now)
            last = self._asked.get(name, _Asked(_link(state)))
            if answers.get(name):
                self._asked[name] = _Asked(last.link, now, _REFRESH_SECONDS)
                continue
            refusals, pause = last.refusals + (name in answers), 2 * last.pause
            pause = min(pause, _REFRESH_SECONDS) if refusals < _MAX_REFUSALS else math.inf
            self._asked[name] = _Asked(last.link, now, pause, refusals)
            if refusals == _MAX_REFUSALS:
                log.info("%s: no switch answers, so none is asked until the link changes", name)


def _link(state: DeviceState) -> object:
    return state.link.downs, _sender(state.device)


def _sender(device: Device) -> tuple[str, int]:
    """Only the sub-device of a multi-plane port can send these packets.

    Each plane ends at a chip with a GUID of its own, so every node asks through the first.
    """
    return (device.planes, 1) if device.planes else (device.kernel_name, device.port)


def ask(root: Path, questions: Mapping[str, Question]) -> dict[str, Neighbour | None]:
    """Returns None for a port that got no answer, and leaves out one that could not send."""
    done = subprocess.run(
        [sys.executable, "-m", "dra_driver.agent.fabric.query_child", root],
        input=json.dumps(questions).encode(),
        stdout=subprocess.PIPE,
        timeout=_PATIENCE_SECONDS,
        check=True,
    )
    return {
        name: item and documents.read_neighbour(item)
        for name, item in json.loads(done.stdout).items()
    }
