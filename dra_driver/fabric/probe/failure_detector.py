"""Decides which NICs are unreachable or lossy, from fresh tests with witnesses on other nodes.

A steady node writes nothing, so a status has an unknown age and proves nothing. It can only start
a confirmation test:

1. A NIC's own prober, running on time, says that none of its peers answers, or that most lose.
2. That NIC and a few witnesses are told to probe each other now. It also probes a member of every
   other part of its rail, since the fabric may be split.
3. It is at fault if all those paths are bad, and two witnesses have a good path to each other.

A prober that is dead, starved or cut off from the API server sends no result, so no NIC is blamed.
"""

import heapq
import math
from dataclasses import dataclass

from dra_driver.fabric.api import (
    PACKET_LOSS,
    UNREACHABLE,
    Nic,
    ProbeFault,
    ProbeSpec,
    RdmaNodeStatus,
    State,
    nic_id,
    node_of,
)
from dra_driver.fabric.probe import limit, packets, peers, witnesses
from dra_driver.fabric.probe.confirmations import Confirmation, Confirmations
from dra_driver.fabric.probe.membership import Membership
from dra_driver.fabric.probe.peers import Rail

_MAX_TESTS, _MOST_PEERS = 64, 10
# NICs with one cause report within these times of each other. Nobody is blamed before that, and a
# NIC that reports later has another cause.
_TOGETHER_SECONDS = {UNREACHABLE: 0.8, PACKET_LOSS: 12.0}
_FIRST_RETRY_SECONDS = {UNREACHABLE: 1.0, PACKET_LOSS: 4.0}
_LAST_RETRY_SECONDS, _LONGEST_PAUSE_SECONDS = 300.0, 30.0
_SOON_SECONDS = 0.1


@dataclass
class _Suspicion:
    reason: str
    episode: str
    since: float
    due: float = math.inf
    attempts: int = 0


@dataclass
class _Parked:
    """_Parked has one rail's suspects that cannot be tested until something on it changes."""

    names: set[str]
    version: int
    due: float
    pause: float


class FailureDetector:
    """FailureDetector turns each node's status into its ProbeSpec, and works only on changes."""

    def __init__(self, term: str, percent: int = limit.DEFAULT_PERCENT) -> None:
        """`term` must be new, so that results of an earlier detector's tests are never used."""
        self.faults: dict[str, ProbeFault] = {}
        self._percent = percent
        self.members = Membership(self.faults)
        self._nics = self.members.nics
        self._changed: set[str] = set()
        self._tests = Confirmations(term, self._nics, self._changed)
        self._news: dict[str, None] = {}
        self._suspects: dict[str, _Suspicion] = {}
        self._queue: list[tuple[float, str]] = []  # A heap. An entry unlike `due` is void.
        self._parked: dict[Rail, _Parked] = {}
        # A good NIC that has lost its peers gets one that it reaches. A faulty NIC gets several, so
        # that it can return even if its own peers have died unnoticed.
        self._extra_peers: dict[str, tuple[str, ...]] = {}
        self._limit_stale = False

    @property
    def due(self) -> float:
        """Returns when `step` next has work, if no status changes before."""
        versions = self.members.versions
        parked = (each.due for rail, each in self._parked.items() if each.version != versions[rail])
        queued = self._queue[0][0] if self._queue else math.inf
        return -math.inf if self._tests.running else min(self.members.due, queued, *parked)

    def recall(self, node: str, spec: ProbeSpec) -> None:
        """Takes over an earlier detector's findings. They end by the same rules as new ones."""
        for device, fault in spec.faults.items():
            self._set_fault(name := nic_id(node, device), fault)
            self._extra_peers[name] = tuple(spec.peers.get(device, ()))

    def observe(self, node: str, status: RdmaNodeStatus | None, *, present: bool = True) -> None:
        """A node is not `present` while its kubelet is silent, as when it is powered off."""
        self._news |= dict.fromkeys(self.members.observe(node, status, present))
        self._limit_stale = True

    def step(self, now: float, slow: dict[str, ProbeFault] | None = None) -> set[str]:
        """Returns the nodes whose ProbeSpec may have changed. `slow` shares the probes' limit."""
        news, self._news = self._news, {}
        for name in news:
            self._follow(name, now)
        self.members.step(now)
        for test in list(self._tests.running.values()):
            self._evaluate(test, now)
        self._unpark(now)
        while self._queue and self._queue[0][0] <= now and len(self._tests.running) < _MAX_TESTS:
            due, name = heapq.heappop(self._queue)
            if name in self._suspects and self._suspects[name].due == due:
                self._start_test(name, self._suspects[name], now)
        if not self._suspects:
            self.members.forget_components()
        if self._limit_stale or slow:
            self._changed |= limit.apply(self.members, self._percent, [self.faults, slow or {}])
            self._limit_stale = False
        extras = self._extra_peers.items() if news else ()
        relying = (name for name, others in extras if not news.keys().isdisjoint(others))
        disturbed = [*self.members.mesh.take_disturbed(), *relying]
        changed = self._changed.union(map(node_of, disturbed))
        self._changed.clear()
        return changed

    def spec(self, node: str) -> ProbeSpec:
        targets, faults = {}, {}
        for device in self.members.statuses.get(node, RdmaNodeStatus()).endpoints:
            name = nic_id(node, device)
            chosen = self.members.mesh.peers(name)
            for extra in self._extra_peers.get(name, ()):
                if extra in self._nics and len(chosen) < _MOST_PEERS:
                    chosen.add(extra)
            if chosen:
                targets[device] = {each: self._nics[each].address for each in sorted(chosen)}
            if name in self.faults:
                faults[device] = self.faults[name]
        return ProbeSpec(targets, self._tests.of(node), faults)

    def _follow(self, name: str, now: float) -> None:
        nic, fault = self._nics.get(name, Nic()), self.faults.get(name)
        if fault and fault.outage_id not in nic.episodes:
            self._set_fault(name, fault := None)
        if name in self._extra_peers and not fault:
            own = (nic.paths.get(peer) for peer in self.members.mesh.peers(name))
            if not nic.address or State.OK in own:
                del self._extra_peers[name]
                self._changed.add(node_of(name))
        reason, episode = (
            (UNREACHABLE, nic.outage_id) if nic.outage_id else (PACKET_LOSS, nic.loss_id)
        )
        settled = fault and fault.reason in (reason, UNREACHABLE)
        absent = node_of(name) in self.members.absent
        if settled or absent or not (episode and nic.address and peers.rail_of(nic)):
            self._suspects.pop(name, None)
        elif name not in self._suspects or self._suspects[name].episode != episode:
            self._suspects[name] = _Suspicion(reason, episode, now)
            self._schedule(name, now)

    def _schedule(self, name: str, due: float) -> None:
        if name in self._suspects:
            self._suspects[name].due = due
            heapq.heappush(self._queue, (due, name))

    def _retry(self, name: str, now: float) -> None:
        if suspicion := self._suspects.get(name):
            pause = _FIRST_RETRY_SECONDS[suspicion.reason] * 2 ** min(suspicion.attempts, 9)
            suspicion.attempts += 1
            self._schedule(name, now + min(pause, _LAST_RETRY_SECONDS))

    def _park(self, name: str, now: float) -> None:
        rail = peers.rail_of(self._nics[name])
        assert rail
        parked = self._parked.setdefault(rail, _Parked(set(), 0, now, _SOON_SECONDS))
        if not parked.names:
            parked.pause = min(2 * parked.pause, _LONGEST_PAUSE_SECONDS)
            parked.version, parked.due = self.members.versions[rail], now + parked.pause
        parked.names.add(name)

    def _unpark(self, now: float) -> None:
        for rail, parked in list(self._parked.items()):
            if parked.version == self.members.versions[rail] or now < parked.due:
                continue
            names, parked.names = sorted(parked.names & self._suspects.keys()), set()
            for name in names:
                self._schedule(name, now)
            if not names:
                del self._parked[rail]

    def _view(self, name: str, suspicion: _Suspicion, now: float) -> witnesses.Suspect | None:
        rail = peers.rail_of(self._nics[name])
        components = rail and self.members.components(rail, suspicion.reason, now)
        seed = peers.shuffle_key(f"{name} {suspicion.episode} {suspicion.attempts}")
        return witnesses.Suspect(name, self._nics, components, seed) if components else None

    def _start_test(self, name: str, suspicion: _Suspicion, now: float) -> None:
        if name in self._tests.running or node_of(name) in self._tests.busy:
            return self._schedule(name, now + _SOON_SECONDS)
        if not (view := self._view(name, suspicion, now)):
            return self._schedule(name, now + _SOON_SECONDS)
        siblings = self.members.statuses[node_of(name)].nics.values()
        chosen = view.witnesses(siblings, self._tests.busy)
        if len(chosen) < 2 or (untried := view.untried(chosen)) is None:
            return self._park(name, now)
        test = Confirmation(name, suspicion.reason, suspicion.episode)
        self._tests.start(test, chosen, now)
        self._tests.extend(test, [*view.first_targets(), *untried], now)
        return None

    def _evaluate(self, test: Confirmation, now: float) -> None:
        name, suspicion = test.suspect, self._suspects.get(test.suspect)
        results, awaited = self._tests.results(test, self.members.statuses)
        ongoing = suspicion if suspicion and suspicion.episode == test.episode else None
        if alibi := witnesses.alibi(name, results, test.reason):
            self._extra_peers[name] = (alibi,)
        elif ongoing and now < test.deadline:
            covered = self._cover_components(test, ongoing, now)
            proof = witnesses.proof(name, results, test.reason, test.rounds)
            if proof and covered and name not in awaited:
                self._blame(test, proof)
            elif proof or awaited:
                return
        elif name in awaited and now < test.deadline and not suspicion:
            return  # An answer in this test may have ended the outage, and gives an alibi.
        self._tests.end(test)
        if ongoing:
            self._retry(name, now)

    def _cover_components(self, test: Confirmation, suspicion: _Suspicion, now: float) -> bool:
        """Adds the parts of the rail that have appeared. Returns whether none can be missing."""
        together = suspicion.since + _TOGETHER_SECONDS[test.reason]
        test.deadline = max(test.deadline, together + 1)
        if not (view := self._view(test.suspect, suspicion, now)):
            return False

        def has_other_cause(name: str) -> bool:
            alone, own = len(view.components.of[name]) == 1, self._suspects.get(name)
            return alone and not (own and own.since <= together)

        if untried := view.untried(test.tried, has_other_cause):
            self._tests.extend(test, untried, now)
        return untried == [] and now >= together

    def _blame(self, test: Confirmation, proof: witnesses.Proof) -> None:
        name = test.suspect
        host = packets.host_of(self._nics[name].address)
        withheld = name in self.faults and self.faults[name].withhold
        fault = ProbeFault(
            test.episode, proof.witnesses, withheld, test.reason, host, proof.percent
        )
        self._set_fault(name, fault)
        self._extra_peers[name] = tuple(sorted(test.tried, key=peers.shuffle_key)[:_MOST_PEERS])
        del self._suspects[name]

    def _set_fault(self, name: str, fault: ProbeFault | None) -> None:
        if fault:
            self.faults[name] = fault
        else:
            del self.faults[name]
        self.members.refresh(name)
        self._news[name], self._limit_stale = None, True
        self._changed.add(node_of(name))
