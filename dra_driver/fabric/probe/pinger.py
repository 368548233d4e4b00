"""One NIC's prober as a state machine: what it sends, what it answers, and what it concludes.

Its caller passes on every datagram that has arrived before each `tick`, so an answer that waited
for a busy host is never taken for a lost one.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dra_driver.fabric.api import PathStats, PathTest, State, StatsByPeer
from dra_driver.fabric.probe import packets
from dra_driver.fabric.probe.packets import Address, Packet

TICK_SECONDS = 0.25
_STEADY_TICKS = 4  # A path gets one probe a second, or one each tick while it is suspect.
_OVERDUE_SECONDS = 0.45
_LOST_SECONDS = 5.0  # Until then a late answer still counts.
_STALL_SECONDS = 1.0  # After such a gap the receive queue may have overflowed.
_MISSES = 6
_RECOVERY_ANSWERS = 2
_TEST_WAIT_SECONDS = 0.7
_ARRIVALS_PER_TICK = 256  # Far more than peers and path tests send.
MAX_PEERS, MAX_ROUNDS = 16, 40
MESSAGE_BYTES = 200 * 1024  # The limit for one message between the agent and its prober.

# Takes a header and the datagram's size. Returns False if sending is not possible yet.
Send = Callable[[Address, bytes, int], bool]


@dataclass(slots=True)
class Path:
    """Path is what is known of one peer. Each pair of totals is for small and full probes."""

    target: Address
    state: State | None = None
    misses: int = 0  # Consecutive overdue probes.
    full_misses: int = 0
    small_answers: int = 0  # Consecutive answered small probes.
    full_next: bool = False
    sent: list[int] = field(default_factory=lambda: [0, 0])
    answered: list[int] = field(default_factory=lambda: [0, 0])
    lost: list[int] = field(default_factory=lambda: [0, 0])
    seconds: float = 0  # The sum of the round trips.
    fastest: float = _LOST_SECONDS

    @property
    def suspect(self) -> bool:
        if self.state is State.SMALL:
            return self.misses > 1
        return 0 < self.misses < _MISSES or self.full_misses > 0

    def forget(self) -> None:
        self.misses = self.full_misses = self.small_answers = 0

    def miss(self, full: bool) -> None:
        self.misses += 1
        self.full_misses += full
        self.small_answers *= full
        if self.misses >= _MISSES:
            self.state, self.full_misses = State.LOST, 0
        elif self.full_misses >= _MISSES and self.small_answers >= _MISSES:
            self.state = State.SMALL

    def answer(self, full: bool, seconds: float) -> None:
        self.misses = 0
        self.answered[full] += 1
        self.seconds += seconds
        self.fastest = min(self.fastest, seconds)
        if full:
            self.full_misses = 0
        else:
            self.small_answers += 1
        if full or self.state is not State.SMALL:
            self.state = State.OK


class ProbeResult(NamedTuple):
    """ProbeResult is what probes show of one NIC. It stays equal while the fabric does."""

    address: str = ""  # Empty while the NIC is not probed.
    states: Mapping[str, State] = {}
    outage_id: str = ""
    reached: bool = False  # Some peer has answered several probes in a row.
    test_results: Mapping[str, StatsByPeer] = {}  # by test name
    network: str = ""
    problem: str = ""  # Why the NIC is not probed.


class _Probe(NamedTuple):
    path: Path
    target: Address
    full: bool
    at: float


@dataclass(slots=True)
class _Running:
    test: PathTest
    paths: dict[str, Path]
    last_sent: float = 0


class Pinger:
    """Pinger probes its peers, answers their probes, and runs path tests."""

    def __init__(self, address: Address, send: Send, clock: Callable[[], float]) -> None:
        self.address = address
        self.paths: dict[str, Path] = {}
        self.test_results: dict[str, StatsByPeer] = {}
        self._send = send
        self._clock = clock
        self._running: dict[str, _Running] = {}
        self._waiting: dict[int, _Probe] = {}
        self._overdue: dict[int, _Probe] = {}
        self._sequence = address.key << 32
        self._ticks = self._arrivals = self._outages = 0
        self._ticked_at: float | None = None
        self.outage_id = ""

    def configure(self, peers: Mapping[str, str], tests: Mapping[str, PathTest]) -> None:
        """Sets the peers and the path tests. A peer with no valid address is left out."""
        before, self.paths = self.paths, {}
        for name, target in _targets(peers):
            path = self.paths[name] = before.get(name) or Path(target)
            if path.target != target:  # The peer's prober restarted. The path may still be good.
                path.target = target
                path.forget()
        own = {name: each for name, each in tests.items() if each.address == str(self.address)}
        self.test_results = {name: each for name, each in self.test_results.items() if name in own}
        self._running = {
            name: self._running.get(name) or _begin(test)
            for name, test in own.items()
            if name not in self.test_results
        }

    def result(self) -> ProbeResult:
        states = {name: path.state for name, path in self.paths.items() if path.state}
        reached = any(path.small_answers >= _RECOVERY_ANSWERS for path in self.paths.values())
        test_results = dict(self.test_results)
        return ProbeResult(str(self.address), states, self.outage_id, reached, test_results)

    def receive(self, host: str, queue: int, header: bytes, size: int) -> None:
        """Answers a probe with as many bytes as it had, and never answers an answer."""
        self._arrivals += 1
        if self._arrivals > _ARRIVALS_PER_TICK or not (packet := packets.parse(header[:size])):
            return
        if not packet.answer:
            if size <= self.address.mtu:
                reply = Packet(True, self.address.key, packet.sequence).encode()
                self._send(Address(host, queue, packet.key, size), reply, size)
            return
        pending = self._waiting if packet.sequence in self._waiting else self._overdue
        probe = pending.get(packet.sequence)
        if probe and (packet.key, size) == (probe.target.key, self._size(probe.target, probe.full)):
            del pending[packet.sequence]
            probe.path.answer(probe.full, self._clock() - probe.at)
            if self.outage_id and any(path is probe.path for path in self.paths.values()):
                self.outage_id = ""

    def tick(self) -> None:
        now = self._clock()
        stalled = self._ticked_at is not None and now - self._ticked_at > _STALL_SECONDS
        if stalled or self._arrivals > _ARRIVALS_PER_TICK:
            self.discard_evidence()
        self._ticked_at, self._arrivals = now, 0
        self._expire(now)
        if not self.paths:
            self.outage_id = ""
        elif not self.outage_id and all(path.misses >= _MISSES for path in self.paths.values()):
            self._outages += 1
            self.outage_id = f"{self.address.key:x}-{self._outages}"
        steady, self._ticks = self._ticks % _STEADY_TICKS == 0, self._ticks + 1
        for path in self.paths.values():
            if (steady or path.suspect) and self._probe(path, path.full_next):
                path.full_next = not path.full_next
        for name, running in list(self._running.items()):
            self._advance(name, running, now)

    def discard_evidence(self) -> None:
        """Resets the miss counts, because this host and not the fabric may have lost answers."""
        self._waiting.clear()
        self._overdue.clear()
        self.outage_id = ""
        for path in self.paths.values():
            path.forget()
        self._running = {name: _begin(each.test) for name, each in self._running.items()}

    def _expire(self, now: float) -> None:
        for sequence in _older(self._waiting, now - _OVERDUE_SECONDS):
            probe = self._overdue[sequence] = self._waiting.pop(sequence)
            if probe.target == probe.path.target:
                probe.path.miss(probe.full)
        for sequence in _older(self._overdue, now - _LOST_SECONDS):
            probe = self._overdue.pop(sequence)
            probe.path.lost[probe.full] += probe.target == probe.path.target

    def _advance(self, name: str, running: _Running, now: float) -> None:
        rounds, paths = min(running.test.rounds, MAX_ROUNDS), running.paths.values()
        for path in paths:
            for full in (False, True):
                if path.sent[full] < rounds:
                    self._probe(path, full)
                    running.last_sent = now
        complete = all(path.answered == [rounds, rounds] for path in paths)
        if complete or now - running.last_sent >= _TEST_WAIT_SECONDS:
            self.test_results[name] = {peer: _stats(path) for peer, path in running.paths.items()}
            del self._running[name]

    def _probe(self, path: Path, full: bool) -> bool:
        self._sequence += 1
        header = Packet(False, self.address.key, self._sequence).encode()
        self._waiting[self._sequence] = _Probe(path, path.target, full, self._clock())
        if not self._send(path.target, header, self._size(path.target, full)):
            del self._waiting[self._sequence]
            return False
        path.sent[full] += 1
        return True

    def _size(self, target: Address, full: bool) -> int:
        return min(self.address.mtu, target.mtu) if full else packets.SMALL_BYTES


def _older(probes: Mapping[int, _Probe], limit: float) -> list[int]:
    return [sequence for sequence, probe in probes.items() if probe.at <= limit]


def _targets(peers: Mapping[str, str]) -> Iterable[tuple[str, Address]]:
    parsed = ((name, packets.address(text)) for name, text in peers.items())
    return [(name, target) for name, target in parsed if target][:MAX_PEERS]


def _begin(test: PathTest) -> _Running:
    return _Running(test, {name: Path(target) for name, target in _targets(test.peers)})


def _stats(path: Path) -> PathStats:
    small, full = path.answered
    return PathStats(path.sent[0], small, full, round(path.fastest * 1e6) if small or full else 0)
