"""What a prober knows of the path to one peer, and the state that follows from it.

A probe is missed once it is overdue, and lost only after several seconds. Misses make the prober
look closer and tell a dead path. Only lost probes count as packet loss, since late is not lost.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dra_driver.fabric.api import State
from dra_driver.fabric.probe.packets import FLOW_LABELS, Address

CLEAN_ANSWERS = 100  # A path that loses a tenth of its probes almost never answers so many running.
_MISSES, _MOST_MISSES = len(FLOW_LABELS), 60  # A path is lost only if every flow label has missed.
_PATIENT_SECONDS = 60.0
_SMALL_MISSES = 6
# A path is lossy if it loses 6 of 80 probes, at 4 or more different times.
_LOSSES, _WINDOW, _TIMES, _SAME_TIME_SECONDS = 6, 80, 4, 2.0
_LABEL_LOSSES = 4
_PROMISING_ANSWERS = 8


class Probe(NamedTuple):
    """Probe is one datagram that was sent. `number` counts those of its path."""

    path: "Path"
    target: Address
    number: int
    at: float

    @property
    def full(self) -> bool:
        return self.number % 2 == 1

    @property
    def label(self) -> int:
        return FLOW_LABELS[self.number % len(FLOW_LABELS)]


@dataclass(slots=True, eq=False)
class Path:
    """Path is what is known of one peer. Each pair of totals is for small and full probes."""

    target: Address
    state: State | None = None
    refused: bool = False  # This host could not send the last probe.
    misses: int = 0  # Overdue probes since the last answer.
    streak: int = 0  # Answers since the last lost probe.
    dead_labels: frozenset[int] = frozenset()
    sent: list[int] = field(default_factory=lambda: [0, 0])
    answered: list[int] = field(default_factory=lambda: [0, 0])
    lost: list[int] = field(default_factory=lambda: [0, 0])
    seconds: float = 0  # The sum of the round trips.
    fastest: float = math.inf
    _awaited: bool = False  # A probe that should come back has been sent since the last answer.
    _full_misses: int = 0
    _small_answers: int = 0
    _patience: int = _MISSES
    _patient_until: float = 0
    _passed: dict[int, int] = field(default_factory=dict)  # Each label's last answered number.
    _losses: deque[Probe] = field(default_factory=deque)
    _counted_from: int = 0  # The loss of an earlier probe is already explained.

    @property
    def count(self) -> int:
        return self.sent[0] + self.sent[1]

    @property
    def suspect(self) -> bool:
        """Returns whether the state is in doubt, so that more probes should go at once."""
        if self.misses >= self._patience:
            return False
        return self._awaited or (self._full_misses > 0 and self.state is not State.SMALL)

    @property
    def recovering(self) -> bool:
        return self.state is State.LOSSY and self.streak >= _PROMISING_ANSWERS

    def note_sent(self, probe: Probe) -> None:
        self.sent[probe.full] += 1
        self._awaited |= not self._is_doomed(probe)

    def forget_misses(self) -> None:
        self.misses = self._full_misses = self._small_answers = 0
        self._awaited = False

    def forget_losses(self) -> None:
        self._losses.clear()
        self._counted_from = self.count

    def answer(self, probe: Probe, now: float) -> None:
        if now > self._patient_until:
            self._patience = _MISSES
        # A path that answers after a run of misses is slow or lossy, and must not flap.
        if self.misses > 2:
            self._patience = min(max(self._patience, _MISSES + 3 * self.misses), _MOST_MISSES)
            self._patient_until = now + _PATIENT_SECONDS
        self.misses, self._awaited = 0, False
        self.streak += 1
        self.answered[probe.full] += 1
        self.seconds += now - probe.at
        self.fastest = min(self.fastest, now - probe.at)
        self._passed[probe.label] = probe.number
        if probe.full:
            self._full_misses = 0
        else:
            self._small_answers += 1
        if self.state is not State.OK and self._has_healed(probe):
            self.dead_labels -= {probe.label}
            self.state = State.PARTIAL if self.dead_labels else State.OK
            self.forget_losses()

    def miss(self, probe: Probe) -> None:
        if self._is_doomed(probe):
            return
        self.misses += 1
        self._full_misses += probe.full
        self._small_answers *= probe.full
        if self.misses >= self._patience:
            self.state, self.dead_labels = State.LOST, frozenset()
            self._full_misses = self.streak = 0
            return
        # Random loss can imitate a small MTU for a few probes.
        needed = _SMALL_MISSES * (3 if self._losses else 1)
        if min(self._full_misses, self._small_answers) >= needed:
            self.state = State.SMALL

    def lose(self, probe: Probe) -> bool:
        """Returns whether the path's state does not explain this loss."""
        self.lost[probe.full] += 1
        explained = self.state in (None, State.LOST) or self._is_doomed(probe)
        if explained or probe.number < self._counted_from:
            return False
        self.streak = 0
        self._losses.append(probe)
        while probe.number - self._losses[0].number >= _WINDOW:
            self._losses.popleft()
        if self.state in (State.OK, State.PARTIAL):
            self._weigh_losses(probe)
        return True

    def _weigh_losses(self, last: Probe) -> None:
        """Tells random loss from a dead ECMP member, whose flow labels never pass again."""
        passed = self._passed
        random = [each for each in self._losses if passed.get(each.label, -1) > each.number]
        times = {each.at // _SAME_TIME_SECONDS for each in random}
        if len(random) >= _LOSSES and len(times) >= _TIMES:
            self.state, self.dead_labels = State.LOSSY, frozenset()
        elif len(random) <= 1 and max(passed.values(), default=0) > last.number:
            own = [each for each in self._losses if each.label == last.label and each not in random]
            if len(own) >= _LABEL_LOSSES:
                self.state, self.dead_labels = State.PARTIAL, self.dead_labels | {last.label}

    def _is_doomed(self, probe: Probe) -> bool:
        return (probe.full and self.state is State.SMALL) or probe.label in self.dead_labels

    def _has_healed(self, answered: Probe) -> bool:
        match self.state:
            case State.SMALL:
                return answered.full
            case State.LOSSY:
                return self.streak >= CLEAN_ANSWERS
            case State.PARTIAL:
                return answered.label in self.dead_labels
        return True
