"""One NIC's prober as a state machine: what it sends, what it answers, and what it concludes.

Its caller passes on every datagram that has arrived before each `tick`, so an answer that waited
for a busy host is never taken for a lost one.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from dra_driver.fabric.api import WORKING, BandwidthResult, PathStats, PathTest, State, StatsByPeer
from dra_driver.fabric.probe import packets
from dra_driver.fabric.probe.packets import Address, Packet
from dra_driver.fabric.probe.paths import CLEAN_ANSWERS, Path, Probe

TICK_SECONDS = 0.25
_STEADY_TICKS = 4  # A path gets one probe a second. The paths take turns, to notice silence sooner.
_OVERDUE_SECONDS = 0.45
_LOST_SECONDS, _FORGOTTEN_SECONDS = 5.0, 60.0
_STALL_SECONDS = 1.0  # After such a gap the receive queue may have overflowed.
_SILENCE_SECONDS, _MOST_SILENCE_SECONDS, _OUTAGE_MISSES = 1.2, 12.0, 2
_PATIENT_SECONDS = 60.0
_HURRIED_SECONDS = 4.0  # A new outage is probed fast for as long as its confirmation takes.
_WATCHFUL_SECONDS = 8.0
_EXCUSED_SECONDS = 10.0
_RECOVERY_ANSWERS = 2
_TEST_WAIT_SECONDS = 0.7
_TEST_PROBES_PER_TICK = 32  # Their answers must fit in the receive queue.
_BURST_ROUNDS = 4  # A longer test takes two rounds in each tick.
_ARRIVALS_PER_TICK = 256  # Far more than peers and path tests send.
MAX_PEERS, MAX_ROUNDS = 16, 40
MESSAGE_BYTES = 200 * 1024  # The limit for one message between the agent and its prober.


class Sent(Enum):
    """Sent is what became of a datagram on this host."""

    YES = auto()
    WAIT = auto()  # Its route is being resolved.
    NO_NEIGHBOUR = auto()  # ARP got no answer, so it counts as lost.
    REFUSED = auto()  # This host cannot send it, which says nothing of the fabric.


# Takes a header, the datagram's size and its flow label.
Send = Callable[[Address, bytes, int, int], Sent]


class ProbeResult(NamedTuple):
    """ProbeResult is what probes show of one NIC. It stays equal while the fabric does."""

    address: str = ""  # Empty while the NIC is not probed.
    states: Mapping[str, State] = {}
    outage_id: str = ""
    reached: bool = False  # It has been shown to work since its last outage began.
    test_results: Mapping[str, StatsByPeer] = {}  # by test name
    network: str = ""
    problem: str = ""  # Why the NIC is not probed.
    loss_id: str = ""
    clean: bool = False  # Some path has lost nothing for a long time, so the NIC is not lossy.
    lost_flows: Mapping[str, tuple[int, ...]] = {}
    bandwidth: Mapping[str, BandwidthResult] = {}  # by test name


@dataclass(slots=True)
class _Running:
    test: PathTest
    paths: dict[str, Path]
    last_sent: float = -math.inf

    @property
    def rounds(self) -> int:
        return min(self.test.rounds, MAX_ROUNDS)


class Pinger:
    """Pinger probes its peers, answers their probes, and runs path tests."""

    def __init__(self, address: Address, send: Send, clock: Callable[[], float]) -> None:
        self.address = address
        self.paths: dict[str, Path] = {}
        self.test_results: dict[str, StatsByPeer] = {}
        self.outage_id = self.loss_id = ""
        self._send = send
        self._clock = clock
        self._running: dict[str, _Running] = {}
        self._waiting: dict[int, Probe] = {}
        self._overdue: dict[int, Probe] = {}
        self._lost: dict[int, Probe] = {}
        self._sequence = address.key << 32
        self._episodes = (f"{address.key:x}-{number}" for number in itertools.count(1))
        self._ticks = self._arrivals = self._answers = 0
        self._test_room = 0  # How many more test probes may go before the next tick.
        self._ticked_at: float | None = None
        self._heard_at = clock()
        self._unanswered = False  # A probe that should come back was sent after the last answer.
        self._patience, self._patient_until = _SILENCE_SECONDS, -math.inf
        self._hurried_until = self._watchful_until = self._excused_until = -math.inf

    @property
    def silent(self) -> bool:
        """Returns whether every peer has missed its last probe."""
        return self._have_all_missed(1)

    @property
    def losing(self) -> bool:
        return bool(self.loss_id) or self._clock() < self._watchful_until

    def configure(self, peers: Mapping[str, str], tests: Mapping[str, PathTest]) -> None:
        """Sets the peers and the path tests. A peer with no valid address is left out."""
        before, self.paths = self.paths, {}
        for name, target in _targets(peers):
            path = self.paths[name] = before.get(name) or Path(target)
            if path.target != target:  # The peer's prober restarted. The path may still be good.
                path.target = target
                path.forget_misses()
                path.forget_losses()
        own = {name: each for name, each in tests.items() if each.address == str(self.address)}
        self.test_results = {name: each for name, each in self.test_results.items() if name in own}
        self._running = {
            name: self._running.get(name) or _begin(test)
            for name, test in own.items()
            if name not in self.test_results
        }

    def start_tests(self) -> None:
        """Sends the first probes of new tests without waiting for a tick, if there is room."""
        for running in self._running.values():
            if not any(path.count for path in running.paths.values()):
                self._send_test_probes(running)

    def result(self) -> ProbeResult:
        paths = self.paths.items()
        return ProbeResult(
            address=str(self.address),
            states={name: path.state for name, path in paths if path.state and not path.refused},
            outage_id=self.outage_id,
            reached=self._answers >= _RECOVERY_ANSWERS,
            test_results=dict(self.test_results),
            loss_id=self.loss_id,
            clean=self._has_clean_path(),
            lost_flows={
                n: tuple(sorted(path.dead_labels)) for n, path in paths if path.dead_labels
            },
        )

    def receive(self, sender: Address, header: bytes, size: int) -> None:
        """Answers a probe with as many bytes as it had, and never answers an answer."""
        self._arrivals += 1
        if self._arrivals > _ARRIVALS_PER_TICK or not (packet := packets.parse(header[:size])):
            return
        if packet.answer:
            self._take_answer(packet, size)
        elif size <= self.address.mtu:
            reply = packet._replace(answer=True, key=self.address.key).encode()
            self._send(sender._replace(key=packet.key, mtu=size), reply, size, packet.flow_label)

    def tick(self) -> None:
        now = self._clock()
        stalled = self._ticked_at is not None and now - self._ticked_at > _STALL_SECONDS
        if stalled or self._arrivals > _ARRIVALS_PER_TICK:
            self.discard_evidence()
        self._ticked_at, self._arrivals = now, 0
        self._expire(now)
        self._judge_silence(now)
        self._judge_loss()
        hurried = now < self._hurried_until
        doubtful, watchful = self._unanswered, now < self._watchful_until
        for turn, path in enumerate(self.paths.values(), self._ticks):
            if path.suspect or hurried or (doubtful and not path.misses):
                self._probe(path)
                self._probe(path)
            elif (
                turn % _STEADY_TICKS == 0
                or path.recovering
                or (watchful and path.state in (State.OK, State.PARTIAL))
            ):
                self._probe(path)
        self._ticks += 1
        self._test_room = _TEST_PROBES_PER_TICK
        if self._running:
            self._advance_tests(now)

    def discard_evidence(self) -> None:
        """Resets the miss counts, because this host and not the fabric may have lost answers."""
        self._waiting.clear()
        self._overdue.clear()
        self._end_silence(self._clock())
        for path in self.paths.values():
            path.forget_misses()
        self._running = {name: _begin(each.test) for name, each in self._running.items()}

    def note_traffic(self, heavy: bool) -> None:
        """Other traffic shows that the NIC works. Heavy traffic can also crowd our probes out."""
        self._end_silence(now := self._clock())
        self._excused_until, self._answers = now + _EXCUSED_SECONDS, _RECOVERY_ANSWERS
        if heavy:
            self._excuse_losses()

    def _take_answer(self, packet: Packet, size: int) -> None:
        stages = self._waiting, self._overdue, self._lost
        pending = next((each for each in stages if packet.sequence in each), {})
        probe, now = pending.get(packet.sequence), self._clock()
        if not probe or (packet.key, size) != (probe.target.key, self._size(probe)):
            return
        del pending[packet.sequence]
        if pending is self._lost:  # A queue is that deep, so other probes may not be lost either.
            self._excuse_losses()
        # A NIC that is heard again after a short silence is slow or lossy, and must not flap.
        if (gap := now - self._heard_at) < _MOST_SILENCE_SECONDS and self.silent:
            self._patience = min(max(self._patience, 3 * gap), _MOST_SILENCE_SECONDS)
            self._patient_until = now + _PATIENT_SECONDS
        probe.path.answer(probe, now)
        self._answers += 1
        self._end_silence(now)

    def _end_silence(self, now: float) -> None:
        self.outage_id, self._unanswered = "", False
        self._heard_at, self._hurried_until = now, -math.inf

    def _excuse_losses(self) -> None:
        self.loss_id = ""
        for path in self.paths.values():
            path.forget_losses()
            if path.state is State.LOSSY:
                path.state = State.OK

    def _expire(self, now: float) -> None:
        for sequence, probe in _take_older(self._waiting, now - _OVERDUE_SECONDS):
            self._overdue[sequence] = probe
            if probe.target == probe.path.target:
                probe.path.miss(probe)
        for sequence, probe in _take_older(self._overdue, now - _LOST_SECONDS):
            self._lost[sequence], path = probe, probe.path
            if probe.target == path.target and path.lose(probe) and path.state is State.OK:
                self._watchful_until = now + _WATCHFUL_SECONDS
        _take_older(self._lost, now - _FORGOTTEN_SECONDS)

    def _judge_silence(self, now: float) -> None:
        if now > self._patient_until:
            self._patience = _SILENCE_SECONDS
        overdue = now >= max(self._heard_at + self._patience, self._excused_until)
        if all(path.refused for path in self.paths.values()):
            self._end_silence(now)
        elif overdue and not self.outage_id and self._have_all_missed(_OUTAGE_MISSES):
            self.outage_id, self._answers = next(self._episodes), 0
            self._hurried_until = now + _HURRIED_SECONDS

    def _judge_loss(self) -> None:
        states = [path.state for path in self.paths.values() if path.state in WORKING]
        lossy = states.count(State.LOSSY)
        if not lossy or self._has_clean_path():
            self.loss_id = ""
        elif not self.loss_id and lossy > 1 and 2 * lossy > len(states):
            self.loss_id = next(self._episodes)

    def _have_all_missed(self, probes: int) -> bool:
        tried = [path.misses for path in self.paths.values() if path.count and not path.refused]
        return min(tried, default=0) >= probes

    def _has_clean_path(self) -> bool:
        return any(path.streak >= CLEAN_ANSWERS for path in self.paths.values())

    def _advance_tests(self, now: float) -> None:
        for name, running in list(self._running.items()):
            self._send_test_probes(running)
            rounds, paths = running.rounds, running.paths.values()
            if all(path.refused or path.count >= 2 * rounds for path in paths):
                complete = all(path.answered == path.sent for path in paths)
                if complete or now - running.last_sent >= _TEST_WAIT_SECONDS:
                    self.test_results[name] = {n: _stats(p) for n, p in running.paths.items()}
                    del self._running[name]

    def _send_test_probes(self, running: _Running) -> None:
        for path in _turns(running.paths.values(), running.rounds):
            if self._test_room and self._probe(path) is Sent.YES:
                running.last_sent = self._clock()
                self._test_room -= 1

    def _probe(self, path: Path) -> Sent:
        self._sequence += 1
        probe = self._waiting[self._sequence] = Probe(path, path.target, path.count, self._clock())
        header = Packet(False, self.address.key, self._sequence, probe.label).encode()
        sent = self._send(path.target, header, self._size(probe), probe.label)
        path.refused = sent is Sent.REFUSED or (path.refused and sent is Sent.WAIT)
        if sent in (Sent.WAIT, Sent.REFUSED):
            del self._waiting[self._sequence]
        else:
            path.note_sent(probe)
            self._unanswered |= path.suspect and path.state is not State.LOST
        return sent

    def _size(self, probe: Probe) -> int:
        return min(self.address.mtu, probe.target.mtu) if probe.full else packets.SMALL_BYTES


def _take_older(probes: dict[int, Probe], limit: float) -> list[tuple[int, Probe]]:
    taken = list(itertools.takewhile(lambda each: each[1].at <= limit, probes.items()))
    for sequence, _ in taken:
        del probes[sequence]
    return taken


def _turns(paths: Iterable[Path], rounds: int) -> Iterator[Path]:
    """Yields a test's paths, once for each probe that they may send in this tick."""
    for _ in range(2 * (_BURST_ROUNDS if rounds <= _BURST_ROUNDS else 2)):
        yield from (path for path in paths if path.count < 2 * rounds and not path.refused)


def _targets(peers: Mapping[str, str]) -> Iterable[tuple[str, Address]]:
    parsed = ((name, packets.address(text)) for name, text in peers.items())
    return [(name, target) for name, target in parsed if target][:MAX_PEERS]


def _begin(test: PathTest) -> _Running:
    return _Running(test, {name: Path(target) for name, target in _targets(test.peers)})


def _stats(path: Path) -> PathStats:
    small, full = path.answered
    return PathStats(path.sent[0], small, full, round(path.fastest * 1e6) if small or full else 0)
