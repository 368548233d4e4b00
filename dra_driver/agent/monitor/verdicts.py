"""Turns each placed device into an offer with its verdict, from the present and from the past."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

from dra_driver.health import checks, error_history
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.classification import Classified
from dra_driver.host.discovery import Host
from dra_driver.host.nic_history import NodeHistory
from dra_driver.model import DeviceState, Fault, Reason
from dra_driver.runtime.threads import Signal

_MOVE_SECONDS = 60.0  # By then a link is back on the host, and its drops have been counted.


class FaultSource(Protocol):
    """FaultSource knows of faults that the host does not show, and sends `changed` for each."""

    changed: Signal

    def fault(self, state: DeviceState) -> Fault | None:
        """Answers from memory, because it is asked for every device."""


class Verdicts:
    """Verdicts judges links by their readings, their recent history and their error counters."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._histories: dict[str, checks.History] = defaultdict(checks.History)
        self._reads = BlockingReads[dict[str, int]]()
        self._totals: dict[str, Mapping[str, int]] = {}
        self._moved_until: dict[str, float] = {}

    def note_moved(self, names: Iterable[str]) -> None:
        """A move into a pod or out of it takes the link down, and so can the pod."""
        self._moved_until.update(dict.fromkeys(names, time.monotonic() + _MOVE_SECONDS))

    def forget(self, name: str) -> None:
        self._moved_until.pop(name, None)
        self._histories.pop(name, None)
        self._totals.pop(name, None)

    def count_errors(self, states: Sequence[DeviceState], memory: NodeHistory) -> None:
        """Reads the error counters of these devices, and notes each rise in their records."""
        jobs = {
            state.device.name: partial(
                self._host.read_errors, state.device, error_history.limits_of(state)
            )
            for state in states
            if state.link.active and state.device.name in memory.records
        }
        for name, totals in self._reads.run(jobs).items():
            if record := memory.records.get(name):
                error_history.note_errors(record, self._totals.get(name, {}), totals, time.time())
                self._totals[name] = totals

    def has_totals(self, name: str) -> bool:
        return name in self._totals

    def judge(
        self,
        placed: Classified,
        memory: NodeHistory,
        *,
        held: bool,
        in_repair: bool,
        instead: Fault | None,
    ) -> list[Fault]:
        """Returns every fault of a device.

        `instead` stands for a reading that cannot be had. What befalls a device `in_repair` stays
        off its record.
        """
        state, name = placed.state, placed.state.device.name
        found = [instead] if instead else checks.faults(state, placed.baseline, held=held)
        history = self._histories[name]
        now = checks.with_faults(state, found).fault
        lasting = history.observe(state.link, now, time.monotonic())
        if history.dropped or in_repair or not state.link.active:
            self._totals.pop(name, None)  # A link that trains counts errors, and is none the worse.
        moved = time.monotonic() < self._moved_until.get(name, 0)
        meant = in_repair or moved or state.link.switched_off
        if history.dropped and not meant and (record := memory.records.get(name)):
            error_history.note_drop(record, time.time())
        if now and now.reason in (Reason.GONE, Reason.MISSING, Reason.SPARE):
            return found
        return [lasting, *found] if lasting else found
