"""Decides which NICs are unreachable. Blame needs witnesses, and evidence that is fresh.

A steady node writes nothing, so the age of a report is unknown and no report can convict. It can
only start an inquiry, whose name is new, so that every answer was measured after it began:

1. A NIC's own prober, running on time, says that none of its peers answers.
2. That NIC and a few witnesses on other nodes are told to probe each other now.
3. It is unreachable if nothing passed between it and any of them, and two of them reach each other.

A prober that is dead, starved or cut off from the API server says nothing, and so blames nobody.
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
    ProbeSpec,
    RdmaNodeStatus,
    StatsByPeer,
    Unreachable,
    device_in,
    nic_id,
    node_of,
)
from dra_driver.fabric.probe import peers

DEFAULT_PERCENT = 5
_PANEL, _ROUNDS = 4, 4
_CANDIDATES, _SEARCHED = 12, 256
_MAX_INQUIRIES, _MAX_OF_A_NODE = 256, 32
_INQUIRY_SECONDS = 10.0
_FIRST_REST_SECONDS, _LAST_REST_SECONDS = 1.0, 300.0
_LOOK_AGAIN_SECONDS = 2.0
_MESH_SECONDS = 1.0


class _Inquiry(NamedTuple):
    name: str
    episode: str
    addresses: Mapping[str, str]  # These are of the suspect and of its witnesses.
    deadline: float


def limit(nics: int, percent: int) -> int:
    """Returns how many of a cluster's compute NICs the probes may withhold."""
    return max(1, nics * percent // 100)


class FailureDetector:
    """FailureDetector turns each node's status into its ProbeSpec, and works only on changes."""

    def __init__(self, term: str, percent: int = DEFAULT_PERCENT) -> None:
        """`term` must be new, so that no answer to an earlier judge is taken for one to this."""
        self.verdicts: dict[str, Unreachable] = {}
        self._names = (f"inquiry-{term}-{number}" for number in itertools.count())
        self._percent = percent
        self._reports: dict[str, RdmaNodeStatus] = {}
        self._nics: dict[str, Nic] = {}
        self._compute_nics = 0
        self._mesh: peers.Mesh = {}
        self._mesh_stale, self._mesh_due = False, float("-inf")
        self._suspects: dict[str, float] = {}  # Each may be tried from this time on.
        self._rests: dict[str, float] = {}
        self._inquiries: dict[str, _Inquiry] = {}
        self._duties: Counter[str] = Counter()  # Each node takes part in this many inquiries.
        self._changed: set[str] = set()

    @property
    def idle(self) -> bool:
        """Returns whether only a new report can give `step` something to do."""
        return not (self._mesh_stale or self._inquiries or self._suspects.keys() - self.verdicts)

    def recall(self, node: str, orders: ProbeSpec) -> None:
        """Takes over an earlier judge's verdicts, which then last only as this one's would."""
        self.verdicts |= {nic_id(node, device): each for device, each in orders.verdicts.items()}

    def observe(self, node: str, report: RdmaNodeStatus | None) -> None:
        before, after = (
            self._reports.pop(node, RdmaNodeStatus()).nics,
            report.nics if report else {},
        )
        if report:
            self._reports[node] = report
        for device in before.keys() | after.keys():
            self._update(nic_id(node, device), before.get(device, Nic()), after.get(device))

    def step(self, now: float) -> set[str]:
        """Returns the nodes whose orders may have changed."""
        if self._mesh_stale and now >= self._mesh_due:
            self._remesh(now)
        for name, verdict in list(self.verdicts.items()):
            nic = self._nics.get(name)
            if not nic or not verdict.episode or verdict.episode not in (nic.episode, nic.verdict):
                del self.verdicts[name]
                self._changed.add(node_of(name))
        for name, inquiry in list(self._inquiries.items()):
            self._hear(name, inquiry, now)
        for name, due in list(self._suspects.items()):
            untried = name not in self.verdicts and name not in self._inquiries
            if untried and now >= due and len(self._inquiries) < _MAX_INQUIRIES:
                self._open(name, now)
        self._ration()
        changed, self._changed = self._changed, set()
        return changed

    def orders(self, node: str) -> ProbeSpec:
        targets, verdicts = {}, {}
        for device in self._reports.get(node, RdmaNodeStatus()).nics:
            name = nic_id(node, device)
            chosen = self._mesh.get(name, set())
            if verdict := self.verdicts.get(name):
                verdicts[device] = verdict
                chosen = chosen.union(verdict.witnesses)  # Its usual peers may all be dead too.
            if known := sorted(each for each in chosen if each in self._nics):
                targets[device] = {each: self._nics[each].address for each in known}
        inquiries = {}
        for inquiry in self._inquiries.values() if self._duties[node] else ():
            for name, address in inquiry.addresses.items():
                if node_of(name) == node:
                    others = {n: a for n, a in inquiry.addresses.items() if n != name}
                    inquiries[inquiry.name] = {device_in(name): PathTest(address, others, _ROUNDS)}
        return ProbeSpec(targets, inquiries, verdicts)

    def _update(self, name: str, old: Nic, new: Nic | None) -> None:
        if new:
            self._nics[name] = new
        else:
            del self._nics[name]
            new = Nic()
        self._compute_nics += bool(new.rail) - bool(old.rail)
        self._mesh_stale |= peers.place(old) != peers.place(new)
        if old.address != new.address:
            witnessed = (each for each, v in self.verdicts.items() if name in v.witnesses)
            self._changed.update(map(node_of, [*self._mesh.get(name, ()), *witnessed]))
        if new.episode and new.address:
            self._suspects.setdefault(name, float("-inf"))
        else:
            self._suspects.pop(name, None)
            self._rests.pop(name, None)

    def _remesh(self, now: float) -> None:
        before, self._mesh = self._mesh, peers.mesh(self._nics)
        names = before.keys() | self._mesh.keys()
        self._changed.update(node_of(n) for n in names if before.get(n) != self._mesh.get(n))
        self._mesh_stale, self._mesh_due = False, now + _MESH_SECONDS

    def _open(self, suspect: str, now: float) -> None:
        panel = self._panel(suspect) if self._duties[node_of(suspect)] < _MAX_OF_A_NODE else []
        if len(panel) < 2:
            self._suspects[suspect] = now + _LOOK_AGAIN_SECONDS
            return
        addresses = {name: self._nics[name].address for name in (suspect, *panel)}
        episode, deadline = self._nics[suspect].episode, now + _INQUIRY_SECONDS
        self._inquiries[suspect] = _Inquiry(next(self._names), episode, addresses, deadline)
        self._duties.update(map(node_of, addresses))
        self._changed.update(map(node_of, addresses))

    def _panel(self, suspect: str) -> list[str]:
        """Returns witnesses on different nodes, and on different leaves where it can."""
        leaves = Counter([self._leaf(suspect)])
        ranked: list[tuple[int, int, str]] = []
        for name in itertools.islice(filter(self._is_fit, self._related(suspect)), _CANDIDATES):
            ranked.append((leaves[self._leaf(name)], len(ranked), name))
            leaves[self._leaf(name)] += 1
        by_node = {node_of(suspect): suspect}
        for *_, name in sorted(ranked):
            by_node.setdefault(node_of(name), name)
        return list(by_node.values())[1 : 1 + _PANEL]

    def _related(self, suspect: str) -> Iterable[str]:
        """Yields the NICs that it ought to reach, by paths that have worked or a leaf in common.

        A cluster can have two fabrics that look alike, and one must not testify against the other.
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

    def _is_fit(self, name: str) -> bool:
        """Takes its peers' word that it works, since its own report may be a dead agent's."""
        nic = self._nics[name]
        if not nic.address or nic.episode or self._duties[node_of(name)] >= _MAX_OF_A_NODE:
            return False
        answering = (peer for peer, state in nic.paths.items() if state in WORKING)
        return any(self._nics.get(peer, Nic()).paths.get(name) in WORKING for peer in answering)

    def _leaf(self, name: str) -> str:
        return peers.place(self._nics[name])[2]

    def _hear(self, suspect: str, inquiry: _Inquiry, now: float) -> None:
        testimony = self._testimony(inquiry)
        ongoing = self._nics.get(suspect, Nic()).episode == inquiry.episode
        cleared = any(
            tally.answered
            for name, tallies in testimony.items()
            for peer, tally in tallies.items()
            if suspect in (name, peer)
        )
        witnesses = _witnesses(suspect, testimony) if ongoing and not cleared else ()
        if witnesses:
            self.verdicts[suspect] = Unreachable(inquiry.episode, witnesses)
        elif ongoing:
            everyone = len(testimony) == len(inquiry.addresses)
            if not (cleared or everyone or now >= inquiry.deadline):
                return
            rest = self._rests.get(suspect, _FIRST_REST_SECONDS)
            self._suspects[suspect] = now + rest
            self._rests[suspect] = min(2 * rest, _LAST_REST_SECONDS)
        del self._inquiries[suspect]
        self._duties -= Counter(map(node_of, inquiry.addresses))
        self._changed.update(map(node_of, inquiry.addresses))

    def _testimony(self, inquiry: _Inquiry) -> dict[str, StatsByPeer]:
        found = {}
        for name in inquiry.addresses:
            surveys = self._reports.get(node_of(name), RdmaNodeStatus()).surveys
            if tallies := surveys.get(inquiry.name, {}).get(device_in(name)):
                found[name] = tallies
        return found

    def _ration(self) -> None:
        """Keeps what is withheld within the limit, and lets no new verdict displace an old one."""
        room = limit(self._compute_nics, self._percent)
        for name, verdict in sorted(self.verdicts.items(), key=lambda each: not each[1].withhold):
            withhold = room > 0 and self._reports[node_of(name)].mode == ENFORCE
            room -= withhold
            if withhold != verdict.withhold:
                self.verdicts[name] = verdict._replace(withhold=withhold)
                self._changed.add(node_of(name))


def _witnesses(suspect: str, testimony: Mapping[str, StatsByPeer]) -> tuple[str, ...]:
    """Returns two that reach each other, and that failed to reach the suspect both ways."""

    def answered(sender: str, receiver: str) -> int | None:
        tally = testimony.get(sender, {}).get(receiver)
        return tally.answered if tally and tally.sent >= _ROUNDS else None

    failed = [name for name in testimony if answered(name, suspect) == answered(suspect, name) == 0]
    pairs = itertools.combinations(failed, 2)
    return next(((a, b) for a, b in pairs if answered(a, b) and answered(b, a)), ())
