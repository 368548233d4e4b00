"""Runs a child process that identifies the switch of each InfiniBand port."""

import json
import logging
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from dra_driver.agent.fabric.neighbours import Neighbours
from dra_driver.fabric import documents
from dra_driver.fabric.api import Neighbour
from dra_driver.model import DeviceState
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _REFRESH_SECONDS = 15.0, 900.0
_PATIENCE_SECONDS = 60.0

Question = tuple[str, int, Neighbour | None]  # A device, its port, and its last known neighbour.


@dataclass
class SwitchQueries:
    """SwitchQueries asks when a link comes up, and then rarely, since switches have slow CPUs."""

    root: Path
    states: Callable[[], Mapping[str, DeviceState]]
    neighbours: Neighbours
    clock: Clock

    def __post_init__(self) -> None:
        self._asked: dict[str, tuple[object, float, float]] = {}  # its drops, when, and the pause
        self._last_error = LastError(log)

    def reconcile(self) -> None:
        states, now = self.states(), self.clock.now()
        self._asked = {
            name: asked
            for name, asked in self._asked.items()
            if name in states and asked[0] == states[name].link.downs
        }
        waiting = {name for name, (_, at, pause) in self._asked.items() if now < at + pause}
        if due := {name: state for name, state in states.items() if name not in waiting}:
            self._ask(due, now)

    def _ask(self, states: Mapping[str, DeviceState], now: float) -> None:
        known = {name: entry.neighbour for name, entry in self.neighbours.known.items()}
        questions = {
            name: (state.device.kernel_name, state.device.port, known.get(name))
            for name, state in states.items()
        }
        try:
            answers = ask(self.root, questions)
            self._last_error.clear()
        except (subprocess.SubprocessError, ValueError) as error:
            self._last_error.set(f"cannot ask the InfiniBand switches who they are: {error}")
            answers = {}
        for name, state in states.items():
            self.neighbours.answer(name, answers.get(name), now)
            pause = 2 * self._asked[name][2] if name in self._asked else _FIRST_RETRY_SECONDS
            pause = _REFRESH_SECONDS if answers.get(name) else min(pause, _REFRESH_SECONDS)
            self._asked[name] = state.link.downs, now, pause


def ask(root: Path, questions: Mapping[str, Question]) -> dict[str, Neighbour | None]:
    done = subprocess.run(
        [sys.executable, "-m", "dra_driver.agent.fabric.query_child", root],
        input=json.dumps(questions).encode(),
        stdout=subprocess.PIPE,
        timeout=_PATIENCE_SECONDS,
        check=True,
    )
    return {name: documents.read_neighbour(item) for name, item in json.loads(done.stdout).items()}
