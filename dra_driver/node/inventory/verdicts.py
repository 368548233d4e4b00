"""Turns each placed device into an offer with its verdict, from the present and from the past."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from dra_driver.host import health, wear
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.discovery import Host
from dra_driver.host.memory import Memory
from dra_driver.host.placement import Placed
from dra_driver.model import ERRORS_PER_HOUR, Fault, Offer, Reason
from dra_driver.service.threads import Signal


class FaultSource(Protocol):
    """FaultSource knows of faults that the host does not show, and sends `changed` for each."""

    changed: Signal

    def fault(self, offer: Offer) -> Fault | None:
        """Answers from memory, because it is asked for every device."""


class Verdicts:
    """Verdicts judges links by their readings, their recent history and their error counters."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._histories: dict[str, health.History] = defaultdict(health.History)
        self._reads = BlockingReads[dict[str, int]]()
        self._totals: dict[str, Mapping[str, int]] = {}

    def forget(self, name: str) -> None:
        self._histories.pop(name, None)
        self._totals.pop(name, None)

    def count_errors(self, offers: Sequence[Offer], memory: Memory) -> None:
        """Reads the error counters of these devices, and notes each rise in their records."""
        jobs = {
            offer.device.name: partial(self._host.read_errors, offer.device, _limits(offer))
            for offer in offers
            if offer.link.active and offer.device.name in memory.records
        }
        for name, totals in self._reads.run(jobs).items():
            if record := memory.records.get(name):
                wear.note_errors(record, self._totals.get(name, {}), totals, time.time())
                self._totals[name] = totals

    def has_totals(self, name: str) -> bool:
        return name in self._totals

    def judge(
        self, placed: Placed, memory: Memory, *, held: bool, in_repair: bool, instead: Fault | None
    ) -> list[Fault]:
        """Returns every fault of a device.

        `instead` stands for a reading that cannot be had. What befalls a device `in_repair` stays
        off its record.
        """
        offer, name = placed.offer, placed.offer.device.name
        found = [instead] if instead else health.faults(offer, placed.norm, held=held)
        history = self._histories[name]
        now = health.with_faults(offer, found).fault
        lasting = history.observe(offer.link, now, time.monotonic())
        if history.dropped or in_repair or not offer.link.active:
            self._totals.pop(name, None)  # A link that trains counts errors, and is none the worse.
        meant = in_repair or offer.link.switched_off
        if history.dropped and not meant and (record := memory.records.get(name)):
            wear.note_drop(record, time.time())
        if now and now.reason in (Reason.GONE, Reason.MISSING, Reason.SPARE):
            return found
        return [lasting, *found] if lasting else found


def worn(offer: Offer, name: str, memory: Memory) -> list[Fault]:
    """Returns the slow faults of the link of `name`, which is the device itself or a VF's PF."""
    record = memory.records.get(name)
    return list(wear.faults(record, _limits(offer), name, time.time())) if record else []


def _limits(offer: Offer) -> Mapping[str, int]:
    return offer.group.errors_per_hour if offer.group else ERRORS_PER_HOUR
