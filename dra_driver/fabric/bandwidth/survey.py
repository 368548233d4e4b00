"""`rdma-dra check --bandwidth`: one test of each chosen NIC, and a confirmation of any slow one."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from dra_driver.fabric.api import CARD_HELD, HELD, Nic, ProbeFault
from dra_driver.fabric.bandwidth import rates
from dra_driver.fabric.bandwidth.rates import Rates
from dra_driver.fabric.bandwidth.runs import Run
from dra_driver.fabric.bandwidth.scheduler import Need, Scheduler

_ATTEMPTS = 2
_ALONE = "no other node has an idle NIC of its model and rate on its leaf"
_UNTESTABLE = "its agent is too old for bandwidth tests"


class Outcome(NamedTuple):
    """Outcome is what the survey found for one NIC."""

    rates: Rates | None = None  # None if it was not measured.
    expected: int = 0  # What NICs like it move, or 0 if that is not known.
    looks_slow: bool = False
    fault: ProbeFault | None = None
    starved: bool = False  # A host was short of CPU in its latest test.
    skipped: str = ""  # Why it was not to be tested.
    problem: str = ""  # Why it could not be.


class Survey(Scheduler):
    """Survey follows the controller's rules, but tests now, and withholds nothing itself."""

    def __init__(
        self, term: str, nics: Mapping[str, Nic], chosen: Collection[str], seconds: float
    ) -> None:
        super().__init__(term, nics, (), math.inf, seconds)
        self._chosen = chosen
        self._problems: dict[str, str] = {}

    def step(self, now: float) -> set[str]:
        """The survey is over when a step leaves no run under way."""
        changed = super().step(now)
        if not self.runs.by_leaf:
            self.due = now
            changed |= super().step(now)
        return changed

    def outcome(self, name: str) -> Outcome:
        nic, bandwidth = self._nics.get(name, Nic()), self._bandwidth(name)
        if self._is_measured(name):
            own = tuple(each for each in bandwidth.results if each.test.startswith(self._term))
            found, usual = rates.best(bandwidth._replace(results=own)), self.expected
            slow, fault = self._looks_slow(name), self.faults.get(name)
            starved = rates.measured(bandwidth)[0].starved
            return Outcome(found, usual.get(bandwidth.model, 0), slow, fault, starved)
        if not nic.address:
            return Outcome(problem=nic.unprobed)
        if bandwidth.busy in (HELD, CARD_HELD):
            return Outcome(skipped=bandwidth.busy)
        if bandwidth.busy:
            return Outcome(problem=bandwidth.busy)
        return Outcome(problem=self._problems.get(name, _ALONE if nic.bandwidth else _UNTESTABLE))

    def _conclude(self, run: Run) -> None:
        super()._conclude(run)
        if run.problem:
            self._problems[run.nics[0]] = run.problem

    def _need(self, name: str, now: float) -> Need | None:
        if not self._is_measured(name):
            return Need.ROUTINE if name in self._chosen else None
        return Need.SUSPECT if self._looks_slow(name) and name not in self.faults else None

    def _pause(self, need: Need, attempts: int) -> float:
        return 0 if attempts < _ATTEMPTS else math.inf

    def _is_left_to_a_check(self, names: Collection[str], now: float) -> bool:
        return False

    def _is_measured(self, name: str) -> bool:
        results = rates.measured(self._bandwidth(name))
        return any(each.test.startswith(self._term) for each in results)
