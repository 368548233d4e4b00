"""The confirmation tests that are running, and each node's part in them.

Each test has a new name, so all its results were measured after it began.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dra_driver.fabric.api import (
    PACKET_LOSS,
    Nic,
    PathStats,
    PathTest,
    RdmaNodeStatus,
    device_in,
    node_of,
)
from dra_driver.fabric.probe.pinger import MAX_PEERS, MAX_ROUNDS

_SECONDS, _PROBES_PER_SECOND = 10.0, 64
_BUSY, _FULL = 24, 56  # The tests of one node. An RdmaNode has room for 64.


@dataclass
class Confirmation:
    """Confirmation is one attempt to confirm one outage, or one spell of loss."""

    suspect: str
    reason: str
    episode: str
    deadline: float = 0
    tried: set[str] = field(default_factory=set)
    parts: list[tuple[str, str]] = field(default_factory=list)  # A test's name, and who runs it.

    @property
    def rounds(self) -> int:
        return MAX_ROUNDS if self.reason == PACKET_LOSS else 4


class Confirmations:
    """Confirmations adds the nodes whose tests have changed to `changed`."""

    def __init__(self, term: str, nics: Mapping[str, Nic], changed: set[str]) -> None:
        self.running: dict[str, Confirmation] = {}
        self.busy: set[str] = set()  # These nodes should be asked for no more.
        self._names = (f"inquiry-{term}-{number}" for number in itertools.count())
        self._nics = nics
        self._changed = changed
        self._tests: dict[str, dict[str, dict[str, PathTest]]] = defaultdict(dict)

    def of(self, node: str) -> Mapping[str, Mapping[str, PathTest]]:
        return dict(self._tests.get(node, {}))

    def start(self, test: Confirmation, witnesses: Sequence[str], now: float) -> None:
        """Has the suspect and the witnesses all probe each other."""
        self.running[test.suspect], name = test, next(self._names)
        test.deadline = now + _SECONDS
        for one in (test.suspect, *witnesses):
            others = [each for each in (test.suspect, *witnesses) if each != one]
            self._add(test, name, one, others, test.rounds)

    def extend(self, test: Confirmation, targets: Sequence[str], now: float) -> bool:
        """Has the suspect alone probe more NICs. Returns False if its node has no room."""
        targets = [each for each in dict.fromkeys(targets) if each not in test.tried]
        starts = range(0, len(targets), MAX_PEERS)
        if len(self._tests[node_of(test.suspect)]) + len(starts) > _FULL:
            return False
        test.deadline = max(test.deadline, now + _SECONDS)
        for start in starts:
            some = targets[start : start + MAX_PEERS]
            self._add(test, next(self._names), test.suspect, some, test.rounds // 2)
        return True

    def end(self, test: Confirmation) -> None:
        del self.running[test.suspect]
        for name, nic in test.parts:
            del self._tests[node_of(nic)][name]
            self._note(node_of(nic))

    def results(
        self, test: Confirmation, statuses: Mapping[str, RdmaNodeStatus]
    ) -> tuple[dict[str, dict[str, PathStats]], set[str]]:
        """Returns what each NIC has measured, and the NICs that have yet to finish."""
        found: dict[str, dict[str, PathStats]] = {}
        awaited = set()
        for name, nic in test.parts:
            reported = statuses.get(node_of(nic), RdmaNodeStatus()).test_results.get(name, {})
            if device_in(nic) in reported:
                found.setdefault(nic, {}).update(reported[device_in(nic)])
            else:
                awaited.add(nic)
        return found, awaited

    def _add(
        self, test: Confirmation, name: str, nic: str, targets: Sequence[str], rounds: int
    ) -> None:
        addresses = {each: self._nics[each].address for each in targets}
        part = PathTest(self._nics[nic].address, addresses, rounds)
        self._tests[node_of(nic)][name] = {device_in(nic): part}
        test.parts.append((name, nic))
        if nic == test.suspect:
            test.tried.update(targets)
            test.deadline += 2 * rounds * len(targets) / _PROBES_PER_SECOND
        self._note(node_of(nic))

    def _note(self, node: str) -> None:
        self._changed.add(node)
        (self.busy.add if len(self._tests[node]) >= _BUSY else self.busy.discard)(node)
        if not self._tests[node]:
            del self._tests[node]
