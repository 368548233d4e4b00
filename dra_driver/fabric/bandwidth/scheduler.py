"""Chooses which idle NICs test their bandwidth with each other, and keeps what that shows.

A test fills its two links, so partners are on one leaf, and a leaf and a node each have one test
at a time. The NICs of a rail whose leaves are unknown count as one leaf. Times are Unix times.
"""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import IntEnum, auto

from dra_driver.fabric.api import HELD, POD, Bandwidth, Nic, ProbeFault, node_of
from dra_driver.fabric.bandwidth import confirmation, rates
from dra_driver.fabric.bandwidth.rates import MENDED_SHARE, PARTNERS, SLOW_SHARE
from dra_driver.fabric.bandwidth.runs import Run, Runs
from dra_driver.fabric.probe import peers

DEFAULT_HOURS = 24
_TEST_SECONDS = 30.0
_MAX_RUNS, _MOST_CANDIDATES = 16, 32
_SCAN_SECONDS, _SCAN_SECONDS_PER_NIC = 2.0, 5e-4  # A large cluster is scanned less often.
_FIRST_RETRY_SECONDS, _LAST_RETEST_SECONDS = 30.0, 3600.0
_YIELD_SECONDS = 15.0  # A leaf is left to `check --bandwidth` for this long after its last test.
_NO_NIC, _UNTESTED = Nic(), Bandwidth()


class Need(IntEnum):
    """Need is why a NIC is to be tested, with the most urgent first."""

    SUSPECT = auto()
    RETEST = auto()
    ROUTINE = auto()


class Scheduler:
    """Scheduler reads `nics` and `absent` as its caller keeps them current."""

    def __init__(
        self,
        term: str,
        nics: Mapping[str, Nic],
        absent: Collection[str],
        interval: float,
        seconds: float = _TEST_SECONDS,
    ) -> None:
        self.faults: dict[str, ProbeFault] = {}
        self.expected: dict[str, int] = {}  # by model
        self.runs = Runs(term, nics, seconds)
        self.due = 0.0  # When `step` next has work, if no status changes before.
        self._term, self._nics, self._absent, self._interval = term, nics, absent, interval
        # The idle NICs that can be each other's partners.
        self._alike: dict[object, list[str]] = {}
        self._in_use: set[str] = set()  # The leaves on which a pod holds a NIC.
        self._waiting: dict[str, list[str]] = {}  # by leaf
        self._retries: dict[tuple[str, Need], tuple[int, float]] = {}  # Attempts, and the next one.

    def step(self, now: float) -> set[str]:
        """Returns the nodes whose orders or faults may have changed."""
        ended = self.runs.advance(now)
        for run in ended:
            self._conclude(run)
        if scanning := now >= self.due:
            self._scan(now)
        for name in [name for name in self.faults if not self._still_slow(name, now)]:
            del self.faults[name]
            self.runs.changed.add(node_of(name))
        if ended or scanning:
            self._start_runs(now)
        changed, self.runs.changed = self.runs.changed, set()
        return changed

    def _conclude(self, run: Run) -> None:
        if run.fault:
            self.faults[run.nics[0]] = run.fault
            self.runs.changed.add(node_of(run.nics[0]))

    def _scan(self, now: float) -> None:
        self.due = now + max(_SCAN_SECONDS, _SCAN_SECONDS_PER_NIC * len(self._nics))
        self.expected = rates.expected(self._nics.values())
        alike, waiting, needs = defaultdict(list), defaultdict(list), {}
        self._in_use = set()
        for name, nic in self._nics.items():
            if self._is_idle(name):
                alike[_kind(nic)].append(name)
            elif nic.bandwidth and nic.bandwidth.busy == HELD:
                self._in_use.add(_leaf(nic))
            if need := self._need(name, now):
                needs[name] = need
        for name in sorted(needs, key=needs.__getitem__):
            if self._is_idle(name):
                waiting[_leaf(self._nics[name])].append(name)
        self._alike, self._waiting = alike, waiting
        # A suspect that nothing explains keeps its long pause through each day's routine test.
        self._retries = {
            (name, need): retry
            for (name, need), retry in self._retries.items()
            if name in needs and need in (needs[name], Need.SUSPECT)
        }

    def _need(self, name: str, now: float) -> Need | None:
        bandwidth = self._bandwidth(name)
        tested = next((each.at for each in rates.measured(bandwidth)), -math.inf)
        if tested < bandwidth.changed or now - tested >= self._interval:
            return Need.ROUTINE
        if name in self.faults:
            return Need.RETEST
        return Need.SUSPECT if self._looks_slow(name) else None

    def _pause(self, need: Need, attempts: int) -> float:
        """Returns how long to wait after this many attempts, if the need remains."""
        most = _LAST_RETEST_SECONDS if need is Need.RETEST else self._interval
        return min(_FIRST_RETRY_SECONDS * 2.0 ** min(attempts - 1, 20), most)

    def _is_left_to_a_check(self, names: Collection[str], now: float) -> bool:
        latest = (each for name in names for each in self._bandwidth(name).results[:1])
        others = (each for each in latest if not each.test.startswith(self._term))
        return any(abs(now - each.at) < _YIELD_SECONDS for each in others)

    def _start_runs(self, now: float) -> None:
        taken = self.runs.nodes
        for leaf, names in self._waiting.items():
            if len(self.runs.by_leaf) >= _MAX_RUNS:
                return
            for name in [] if leaf in self.runs.by_leaf else list(names):
                if node_of(name) not in taken:
                    names.remove(name)
                    if run := self._plan(name, taken, now):
                        self.runs.start(leaf, run, now)
                        taken = self.runs.nodes
                        break

    def _plan(self, name: str, taken: Collection[str], now: float) -> Run | None:
        if not (self._is_idle(name) and (need := self._need(name, now))):
            return None
        nic = self._nics[name]
        if need is Need.SUSPECT and not nic.neighbour and _leaf(nic) in self._in_use:
            return None  # Its partners may be behind an uplink that a job is filling.
        attempts, due = self._retries.get((name, need), (0, now))
        candidates = self._candidates(name) if now >= due else []
        if not candidates or self._is_left_to_a_check([name, *candidates], now):
            return None
        if need is Need.ROUTINE and not attempts:  # One test then serves two NICs.
            candidates.sort(key=lambda each: self._need(each, now) is not Need.ROUTINE)
        wanted = min(PARTNERS, len(candidates)) if need is Need.SUSPECT else 1
        partners = [each for each in candidates if node_of(each) not in taken][:wanted]
        if len(partners) < wanted:
            return None
        self._retries[name, need] = attempts + 1, now + self._pause(need, attempts + 1)
        if need is not Need.SUSPECT:
            return Run([name, *partners], confirmation.one_test(name, partners[0]))
        expected = self.expected[self._bandwidth(name).model]
        return Run([name, *partners], confirmation.confirm(name, partners, expected))

    def _candidates(self, name: str) -> list[str]:
        """Returns one possible partner on each of some other nodes, the most promising first."""
        own, alike = self._nics[name], self._alike.get(_kind(self._nics[name]), [])
        drawn = random.sample(alike, min(len(alike), _MOST_CANDIDATES))
        found = {node_of(n): n for n in drawn if self._is_idle(n) and n not in self.faults}
        found.pop(node_of(name), None)
        return sorted(
            found.values(),
            key=lambda each: (self._looks_slow(each), self._nics[each].network != own.network),
        )

    def _looks_slow(self, name: str) -> bool:
        bandwidth = self._bandwidth(name)
        least = SLOW_SHARE * self.expected.get(bandwidth.model, 0)
        return any(rates.slower_way(each) < least for each in rates.measured(bandwidth)[:1])

    def _still_slow(self, name: str, now: float) -> bool:
        bandwidth = self._bandwidth(name)
        found, usual = rates.best(bandwidth), self.expected.get(bandwidth.model)
        like_others = found and usual and found.slower >= MENDED_SHARE * usual
        return not like_others and rates.still_slow(self.faults[name], bandwidth, now)

    def _is_idle(self, name: str) -> bool:
        nic = self._nics.get(name, _NO_NIC)
        present = node_of(name) not in self._absent and not name.endswith(POD)
        return bool(present and nic.address and nic.bandwidth and not nic.bandwidth.busy)

    def _bandwidth(self, name: str) -> Bandwidth:
        return self._nics.get(name, _NO_NIC).bandwidth or _UNTESTED


def _leaf(nic: Nic) -> str:
    return peers.leaf_of(nic) or f"rail {nic.rail}"


def _kind(nic: Nic) -> object:
    return peers.rail_of(nic), peers.leaf_of(nic), nic.bandwidth and nic.bandwidth.model
