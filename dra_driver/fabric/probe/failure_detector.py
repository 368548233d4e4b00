"""Decides which NICs are unreachable, from fresh tests with witnesses on other nodes.

A steady node writes nothing, so a status has an unknown age and proves nothing. It can only start
a confirmation test. Each test has a new name, so all its results were measured after it began:

1. A NIC's own prober, running on time, says that none of its peers answers.
2. That NIC and a few witnesses on other nodes are told to probe each other now.
3. It is unreachable if nothing passed between it and any of them, and two of them reach each other.

A prober that is dead, starved or cut off from the API server sends no result, so no NIC is blamed.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dra_driver.fabric.api import (
    ENFORCE,
    HAS_WORKED,
    WORKING,
    Nic,
    PathTest,
    ProbeFault,
    ProbeSpec,
    RdmaNodeStatus,
    StatsByPeer,
    device_in,
    nic_id,
    node_of,
)
from dra_driver.fabric.probe import peers

DEFAULT_PERCENT = 5
_MAX_WITNESSES, _ROUNDS = 4, 4
_CANDIDATES, _SEARCHED = 12, 256
_MAX_TESTS, _MAX_OF_A_NODE = 256, 32
_TEST_SECONDS = 10.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 300.0
_LOOK_AGAIN_SECONDS = 2.0
_MESH_SECONDS = 1.0


class _ConfirmationTest(NamedTuple):
    name: str
    outage_id: str
    addresses: Mapping[str, str]  # of the suspect and its witnesses
    deadline: float


def limit(nics: int, percent: int) -> int:
    """Returns how many of a cluster's compute NICs the probes may withhold."""
    return max(1, nics * percent // 100)


class FailureDetector:
    """FailureDetector turns each node's status into its ProbeSpec, and works only on changes."""

    def __init__(self, term: str, percent: int = DEFAULT_PERCENT) -> None:
        """`term` must be new, so that results of an earlier detector's tests are never used."""
        self.faults: dict[str, ProbeFault] = {}
        self._names = (f"inquiry-{term}-{number}" for number in itertools.count())
        self._percent = percent
        self._statuses: dict[str, RdmaNodeStatus] = {}
        self._nics: dict[str, Nic] = {}
        self._compute_nics = 0
        self._mesh: peers.Mesh = {}
        self._mesh_stale, self._mesh_due = False, float("-inf")
        self._suspects: dict[str, float] = {}  # The earliest time of each NIC's next test.
        self._backoffs: dict[str, float] = {}
        self._tests: dict[str, _ConfirmationTest] = {}
        self._load: Counter[str] = Counter()  # The number of running tests on each node.
        self._changed: set[str] = set()

    @property
    def idle(self) -> bool:
        """Returns whether `step` has nothing to do until a status changes."""
        return not (self._mesh_stale or self._tests or self._suspects.keys() - self.faults)

    def recall(self, node: str, spec: ProbeSpec) -> None:
        """Takes over an earlier detector's findings. They end by the same rules as new ones."""
        self.faults |= {nic_id(node, name): each for name, each in spec.faults.items()}

    def observe(self, node: str, status: RdmaNodeStatus | None) -> None:
        before = self._statuses.pop(node, RdmaNodeStatus()).nics
        after = status.nics if status else {}
        if status:
            self._statuses[node] = status
        for device in before.keys() | after.keys():
            self._update(nic_id(node, device), before.get(device, Nic()), after.get(device))

    def step(self, now: float) -> set[str]:
        """Returns the nodes whose ProbeSpec may have changed."""
        if self._mesh_stale and now >= self._mesh_due:
            self._remesh(now)
        for name, finding in list(self.faults.items()):
            nic = self._nics.get(name, Nic())
            if finding.outage_id not in {nic.outage_id, nic.confirmed_outage_id} - {""}:
                del self.faults[name]
                self._changed.add(node_of(name))
        for name, test in list(self._tests.items()):
            self._evaluate(name, test, now)
        for name, due in list(self._suspects.items()):
            untested = name not in self.faults and name not in self._tests
            if untested and now >= due and len(self._tests) < _MAX_TESTS:
                self._start_test(name, now)
        self._apply_limit()
        changed, self._changed = self._changed, set()
        return changed

    def spec(self, node: str) -> ProbeSpec:
        targets, unreachable = {}, {}
        for device in self._statuses.get(node, RdmaNodeStatus()).nics:
            name = nic_id(node, device)
            chosen = self._mesh.get(name, set())
            if finding := self.faults.get(name):
                unreachable[device] = finding
                chosen = chosen.union(finding.witnesses)  # Its usual peers may all be dead too.
            if known := sorted(each for each in chosen if each in self._nics):
                targets[device] = {each: self._nics[each].address for each in known}
        tests = {}
        for test in self._tests.values() if self._load[node] else ():
            for name, address in test.addresses.items():
                if node_of(name) == node:
                    others = {n: a for n, a in test.addresses.items() if n != name}
                    tests[test.name] = {device_in(name): PathTest(address, others, _ROUNDS)}
        return ProbeSpec(targets, tests, unreachable)

    def _update(self, name: str, old: Nic, new: Nic | None) -> None:
        if new:
            self._nics[name] = new
        else:
            del self._nics[name]
            new = Nic()
        self._compute_nics += bool(new.rail) - bool(old.rail)
        self._mesh_stale |= peers.place(old) != peers.place(new)
        if old.address != new.address:
            witnessed = (each for each, v in self.faults.items() if name in v.witnesses)
            self._changed.update(map(node_of, [*self._mesh.get(name, ()), *witnessed]))
        if new.outage_id and new.address:
            self._suspects.setdefault(name, float("-inf"))
        else:
            self._suspects.pop(name, None)
            self._backoffs.pop(name, None)

    def _remesh(self, now: float) -> None:
        before, self._mesh = self._mesh, peers.mesh(self._nics)
        names = before.keys() | self._mesh.keys()
        self._changed.update(node_of(n) for n in names if before.get(n) != self._mesh.get(n))
        self._mesh_stale, self._mesh_due = False, now + _MESH_SECONDS

    def _start_test(self, suspect: str, now: float) -> None:
        busy = self._load[node_of(suspect)] >= _MAX_OF_A_NODE
        witnesses = [] if busy else self._choose_witnesses(suspect)
        if len(witnesses) < 2:
            self._suspects[suspect] = now + _LOOK_AGAIN_SECONDS
            return
        addresses = {name: self._nics[name].address for name in (suspect, *witnesses)}
        outage_id, deadline = self._nics[suspect].outage_id, now + _TEST_SECONDS
        self._tests[suspect] = _ConfirmationTest(next(self._names), outage_id, addresses, deadline)
        self._load.update(map(node_of, addresses))
        self._changed.update(map(node_of, addresses))

    def _choose_witnesses(self, suspect: str) -> list[str]:
        """Returns witnesses on different nodes, and on different leaves where it can."""
        leaves = Counter([self._leaf(suspect)])
        ranked: list[tuple[int, int, str]] = []
        candidates = filter(self._can_witness, self._related(suspect))
        for name in itertools.islice(candidates, _CANDIDATES):
            ranked.append((leaves[self._leaf(name)], len(ranked), name))
            leaves[self._leaf(name)] += 1
        by_node = {node_of(suspect): suspect}
        for *_, name in sorted(ranked):
            by_node.setdefault(node_of(name), name)
        return list(by_node.values())[1 : 1 + _MAX_WITNESSES]

    def _related(self, suspect: str) -> Iterable[str]:
        """Yields the NICs that the suspect should reach, by paths that worked or a shared leaf.

        A cluster can have two separate fabrics that look alike. Witnesses must be in the suspect's.
        """
        seen, queue = {suspect}, deque([suspect])
        while queue and len(seen) < _SEARCHED:
            one = queue.popleft()
            for other in sorted(self._mesh.get(one, set()) - seen):
                if other in self._nics and self._belong_together(one, other):
                    seen.add(other)
                    queue.append(other)
                    yield other

    def _belong_together(self, one: str, other: str) -> bool:
        states = {self._nics[one].paths.get(other), self._nics[other].paths.get(one)}
        return bool(states & HAS_WORKED) or "" != self._leaf(one) == self._leaf(other)

    def _can_witness(self, name: str) -> bool:
        """Requires a peer to report that the NIC works, since its own status may be stale."""
        nic = self._nics[name]
        if not nic.address or nic.outage_id or self._load[node_of(name)] >= _MAX_OF_A_NODE:
            return False
        answering = (peer for peer, state in nic.paths.items() if state in WORKING)
        return any(self._nics.get(peer, Nic()).paths.get(name) in WORKING for peer in answering)

    def _leaf(self, name: str) -> str:
        return peers.place(self._nics[name])[2]

    def _evaluate(self, suspect: str, test: _ConfirmationTest, now: float) -> None:
        results = self._results(test)
        ongoing = self._nics.get(suspect, Nic()).outage_id == test.outage_id
        cleared = any(
            stats.answered
            for name, stats_by_peer in results.items()
            for peer, stats in stats_by_peer.items()
            if suspect in (name, peer)
        )
        witnesses = _witnesses(suspect, results) if ongoing and not cleared else ()
        if witnesses:
            self.faults[suspect] = ProbeFault(test.outage_id, witnesses)
        elif ongoing:
            everyone = len(results) == len(test.addresses)
            if not (cleared or everyone or now >= test.deadline):
                return
            backoff = self._backoffs.get(suspect, _FIRST_RETRY_SECONDS)
            self._suspects[suspect] = now + backoff
            self._backoffs[suspect] = min(2 * backoff, _LAST_RETRY_SECONDS)
        del self._tests[suspect]
        self._load -= Counter(map(node_of, test.addresses))
        self._changed.update(map(node_of, test.addresses))

    def _results(self, test: _ConfirmationTest) -> dict[str, StatsByPeer]:
        found = {}
        for name in test.addresses:
            test_results = self._statuses.get(node_of(name), RdmaNodeStatus()).test_results
            if stats_by_peer := test_results.get(test.name, {}).get(device_in(name)):
                found[name] = stats_by_peer
        return found

    def _apply_limit(self) -> None:
        """Keeps withheld NICs within the limit. A new finding never displaces an older one."""
        room = limit(self._compute_nics, self._percent)
        for name, finding in sorted(self.faults.items(), key=lambda e: not e[1].withhold):
            withhold = room > 0 and self._statuses[node_of(name)].mode == ENFORCE
            room -= withhold
            if withhold != finding.withhold:
                self.faults[name] = finding._replace(withhold=withhold)
                self._changed.add(node_of(name))


def _witnesses(suspect: str, results: Mapping[str, StatsByPeer]) -> tuple[str, ...]:
    """Returns two NICs that reach each other, and whose paths to the suspect failed both ways."""

    def answered(sender: str, receiver: str) -> int | None:
        stats = results.get(sender, {}).get(receiver)
        return stats.answered if stats and stats.sent >= _ROUNDS else None

    failed = [name for name in results if answered(name, suspect) == answered(suspect, name) == 0]
    pairs = itertools.combinations(failed, 2)
    return next(((a, b) for a, b in pairs if answered(a, b) and answered(b, a)), ())
