"""Keeps the latest reading of each device, and asks no driver more than it has to."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import partial

from dra_driver.host import discovery, health, pci
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.discovery import Host, Reading, Scan
from dra_driver.model import Link

RESCAN_SECONDS = 10.0


class Scanner:
    """Scanner polls the links of the `watched` devices, and reads the others only after a change.

    Devices are known by their kernel names. `readings` is replaced whenever anything in it changes.
    """

    def __init__(self, host: Host) -> None:
        self.readings: Mapping[str, Reading] = {}
        self.gpus: list[pci.Gpu] = []
        self.watched: Collection[str] = ()
        self.used_ports: Mapping[str, Collection[int]] = {}
        self.unread: set[str] = set()  # The first reading of these has not returned.
        self._host = host
        self._scans = BlockingReads[Reading]()
        self._polls = BlockingReads[Link]()
        self._overdue: set[str] = set()  # The latest scan of these has not returned.
        self._fingerprint: object = None
        self._rescan_at = 0.0
        self._missed: Counter[str] = Counter()  # This counts the polls in a row with no answer.

    def rescan_soon(self) -> None:
        self._fingerprint = None

    def update(
        self, context: object, names: Mapping[str, str], *, everything: bool, linger: float = 0
    ) -> None:
        """Reads every device when the host or `context` has changed, or with `everything` in time.

        `names` maps kernel names to the device names that they must keep at the first scan.
        """
        fingerprint, changed = (self._host.fingerprint(), context), self._fingerprint is None
        changed |= fingerprint != self._fingerprint
        if changed or time.monotonic() >= self._rescan_at:
            self._fingerprint, self._rescan_at = fingerprint, time.monotonic() + RESCAN_SECONDS
            try:
                self._scan(None, names, thorough=changed or everything, linger=linger)
            except BaseException:
                self._fingerprint = None
                raise
            self.poll([name for name in self.watched if self._scans.blocked_for(name)])
        elif moved := self.poll(self.watched) | self._returned():
            self._scan(moved, names, thorough=True)  # The rate and the partitions follow the link.

    def poll(self, kernel_names: Iterable[str]) -> set[str]:
        """Reads links only, and returns the devices of which more than a counter has changed."""
        before = self.readings
        devices = {name: before[name].device for name in kernel_names if name in before}
        jobs = {name: partial(self._host.read_link, device) for name, device in devices.items()}
        links = {name: link for name, link in self._polls.run(jobs).items() if name in jobs}
        self._missed = Counter(
            {name: self._missed[name] + 1 for name in jobs.keys() - links.keys()}
        )
        links = {name: link for name, link in links.items() if link != before[name].link}
        if links:
            self.readings = {**before, **{n: Reading(devices[n], links[n]) for n in links}}
        return {name for name, link in links.items() if _state(link) != _state(before[name].link)}

    def is_stuck(self, kernel_name: str) -> bool:
        blocked = self._polls.blocked_for(kernel_name) > health.UNRESPONSIVE_SECONDS
        # A read also takes long if this process was frozen, but it then returns by the next poll.
        return (blocked and self._missed[kernel_name] > 2) or kernel_name in self.unread

    @property
    def any_blocked(self) -> bool:
        return self._polls.busy

    def _returned(self) -> set[str]:
        return {name for name in self._overdue if not self._scans.blocked_for(name)}

    def _scan(
        self, only: set[str] | None, names: Mapping[str, str], *, thorough: bool, linger: float = 0
    ) -> None:
        scan, before = Scan(self._host, self.used_ports), self.readings
        jobs = {}
        for name in scan.kernel_names if only is None else only.intersection(scan.kernel_names):
            if name in self.watched or name in self.unread or name not in before or thorough:
                jobs[name] = partial(scan.read, name, count=name in self.watched)
            else:
                jobs[name] = partial(scan.glance, before[name])
        done = self._scans.run(jobs, linger)
        readings = [done.get(n) or before.get(n) or scan.outline(n) for n in scan.kernel_names]
        self._overdue = (self._overdue | jobs.keys()).intersection(scan.kernel_names) - done.keys()
        self.unread = set(scan.kernel_names) - (done.keys() | before.keys() - self.unread)
        for name in before.keys() - set(scan.kernel_names):
            self._host.counters.forget(self._host.directory(name))
        known = {name: reading.device.name for name, reading in before.items()} or names
        after = {r.device.kernel_name: r for r in discovery.with_unique_names(readings, known)}
        if after != before or scan.gpus != self.gpus:
            self.readings, self.gpus = after, scan.gpus


def _state(link: Link) -> object:
    return link.port, link.state, link.rate_gbps, link.lost
