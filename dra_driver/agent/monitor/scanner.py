"""Keeps the latest reading of each device, and asks no driver more than it has to.

On mlx5 a port's state and its rate are 5 firmware commands each. So a PF's state is read each
second, its rate and drops at each rescan, and all else in turn, once a minute. A VF is read in its
turn, and whenever its PF or its netdev changes.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from queue import SimpleQueue

from dra_driver.host import pci
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.discovery import Host, Reading
from dra_driver.host.scan import Scan, with_unique_names
from dra_driver.model import Link
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal

RESCAN_SECONDS = 10.0
_UNRESPONSIVE_SECONDS = 5.0
_TURNS = 6


class Scanner:
    """Scanner polls the links of the `watched` devices, and reads the others only after a change.

    Devices are known by their kernel names. `readings` is replaced whenever anything in it changes.
    """

    def __init__(self, host: Host, clock: Clock) -> None:
        self.rescan_requested = Signal()
        self.poll_requested = Signal()
        self.to_poll_again: set[str] = set()  # The next update reads these links once more.
        self.readings: Mapping[str, Reading] = {}
        self.gpus: list[pci.Gpu] = []
        self.watched: Collection[str] = ()
        self.used_ports: Mapping[str, Collection[int]] = {}
        self.unread: set[str] = set()  # Devices whose first reading has not returned.
        self._host = host
        self._clock = clock
        # Other threads put a device here to have it read again, or None for a full rescan.
        self._requests: SimpleQueue[str | None] = SimpleQueue()
        self._scans = BlockingReads[Reading]()
        self._polls = BlockingReads[Link]()
        self._overdue: set[str] = set()  # Devices whose latest scan has not returned.
        self._outdated: set[str] = set()  # Devices that changed after their late scan began.
        self._outline_at: dict[str, float] = {}  # An unread device is left out until this time.
        self._fingerprint: object = None
        self._listing: Scan | None = None  # The latest scan that listed the host's devices.
        self._rescan_at = 0.0
        self._turn = 0
        self._missed: Counter[str] = Counter()  # Polls in a row that got no answer.
        self._read_in_full: set[str] = set()  # Devices whose links the latest scan has read.
        self._families: dict[str, list[str]] = {}  # A PF comes first, and its VFs follow it.
        self._families_of: object = None

    def rescan_soon(self) -> None:
        """Schedules a full rescan. Any thread may call it."""
        self._requests.put(None)
        self.rescan_requested.send()

    def poll_soon(self, name: str) -> None:
        """Schedules a read of this device or netdev, or with "" of all. Any thread may call it."""
        readings = self.readings
        for each in self.watched:
            if name in ("", each) or (each in readings and name in readings[each].device.netdevs):
                self._requests.put(each)
                self.poll_requested.send()

    def watch(self, kernel_names: set[str]) -> bool:
        """Sets the devices to poll. Returns whether any is new, and so has just been polled."""
        new = kernel_names.difference(self.watched, self.unread)
        self.watched = kernel_names
        if new:
            self._poll(new)
        return bool(new)

    def update(
        self,
        context: object,
        names: Mapping[str, str],
        *,
        everything: bool,
        linger: float = 0,
        also: Collection[str] = (),
    ) -> None:
        """Reads every device when the host or `context` has changed, or with `everything` in turn.

        `names` maps kernel names to the device names that they must keep at the first scan. The
        links of the devices in `also` are read in any case.
        """
        requests = {self._requests.get() for _ in range(self._requests.qsize())}
        if None in requests:
            self._fingerprint = None
        fingerprint = self._host.fingerprint(), context
        changed = fingerprint != self._fingerprint
        due = self._clock.now() >= self._rescan_at
        before = self.readings
        if changed:
            self._outdated |= self._scans.uncollected()
        if changed or due:
            self._fingerprint, self._rescan_at = fingerprint, self._clock.now() + RESCAN_SECONDS
            self._turn += 1
            if changed or self._turn % _TURNS == 0:  # The fingerprint does not cover the GPUs.
                self._listing = None
            job = self._thorough if changed else partial(self._routine, everything=everything)
            try:
                self._scan(job, names, linger)
            except BaseException:
                self._fingerprint = None
                raise
        announced = set(filter(None, requests))
        asked = {*announced, *self.to_poll_again, *also}
        families = self._group_families()
        stuck = {*self._missed, *(name for name in self._overdue if name in self.watched)}
        unseen = {name for name in families if due and name not in self._read_in_full}
        moved = self._poll({*families, *asked, *stuck}, fully=unseen | asked)
        # A port's state can change a moment after its netdev's event.
        self.to_poll_again = announced - moved
        for head in () if changed else families.keys() & before.keys():
            if head in self.readings and before[head].link != self.readings[head].link:
                moved.update(families[head])
        self._outdated |= moved & self._scans.uncollected()
        # The rate and the partitions follow the link.
        self._read_again(moved | self._returned(), names)
        outdated = self._outdated - self._scans.uncollected()
        self._read_again(outdated, names)
        self._outdated -= outdated

    def _poll(self, kernel_names: Iterable[str], fully: Collection[str] | None = None) -> set[str]:
        """Reads links only, and returns the devices of which more than a counter has changed.

        Those outside `fully` cost no more than their state, unless that has changed.
        """
        before = self.readings
        polled = {name: before[name] for name in kernel_names if name in before}
        jobs = {
            name: partial(
                self._host.read_link, device, last=None if fully is None or name in fully else link
            )
            for name, (device, link) in polled.items()
        }
        links = {name: link for name, link in self._polls.run(jobs).items() if name in jobs}
        self._missed = Counter(
            {name: self._missed[name] + 1 for name in jobs.keys() - links.keys()}
        )
        links = {name: link for name, link in links.items() if link != before[name].link}
        if links:
            self.readings = {**before, **{n: Reading(before[n].device, links[n]) for n in links}}
        return {name for name, link in links.items() if _state(link) != _state(before[name].link)}

    def is_stuck(self, kernel_name: str) -> bool:
        return kernel_name in self.unread or any(
            self._is_blocked(name) for name in (kernel_name, self._head_of(kernel_name))
        )

    @property
    def any_blocked(self) -> bool:
        return self._polls.busy

    def _is_blocked(self, kernel_name: str) -> bool:
        blocked = self._polls.blocked_for(kernel_name) > _UNRESPONSIVE_SECONDS
        # A read also takes long if this process was frozen, but it then returns by the next poll.
        return blocked and self._missed[kernel_name] > 2

    def _head_of(self, kernel_name: str) -> str:
        """A VF has the firmware of its PF, and is stuck when that is."""
        stuck = (name for name in self._missed if kernel_name in self._families.get(name, ()))
        return next(stuck, kernel_name)

    def _group_families(self) -> dict[str, list[str]]:
        """Groups the watched devices by the one that is polled: their PF, or else one of them."""
        if self._families_of != (self.readings, self.watched):
            self._families, self._families_of = {}, (self.readings, self.watched)
            heads: dict[str, str] = {}
            own = [reading for name, reading in self.readings.items() if name in self.watched]
            # A VF that is down may be so by itself, and would then say nothing of the others.
            for device, _ in sorted(own, key=lambda r: (r.device.virtual, not r.link.active)):
                head = heads.setdefault(device.function, device.kernel_name)
                head = head if device.virtual else device.kernel_name
                self._families.setdefault(head, []).append(device.kernel_name)
        return self._families

    def _returned(self) -> set[str]:
        return {name for name in self._overdue if not self._scans.blocked_for(name)}

    def _read_again(self, which: Collection[str], names: Mapping[str, str]) -> None:
        if which:
            self._scan(lambda scan, n: self._thorough(scan, n) if n in which else None, names)

    def _thorough(self, scan: Scan, name: str) -> Callable[[], Reading]:
        return partial(scan.read, name, count=name in self.watched)

    def _routine(self, scan: Scan, name: str, *, everything: bool) -> Callable[[], Reading] | None:
        if name in self.unread or not (last := self.readings.get(name)):
            return self._thorough(scan, name)
        has_turn = (zlib.crc32(name.encode()) + self._turn) % _TURNS == 0
        if has_turn and (name in self.watched or everything):
            return partial(scan.read, name, count=name in self.watched, last=last.device)
        return partial(scan.glance, last) if has_turn or not last.device.virtual else None

    def _scan(
        self,
        job_for: Callable[[Scan, str], Callable[[], Reading] | None],
        names: Mapping[str, str],
        linger: float = 0,
    ) -> None:
        if self._listing:
            scan = self._listing.again(self.used_ports)
        else:
            scan = self._listing = Scan(self._host, self.used_ports)
        before = self.readings
        jobs = {name: job for name in scan.kernel_names if (job := job_for(scan, name))}
        done = self._scans.run(jobs, linger)
        self._read_in_full = {
            n for n in done if n not in before or done[n].link is not before[n].link
        }
        self._overdue = (self._overdue | jobs.keys()).intersection(scan.kernel_names) - done.keys()
        self.unread = set(scan.kernel_names) - (done.keys() | before.keys() - self.unread)
        early = self._just_arrived()
        readings = [
            done.get(n) or before.get(n) or scan.outline(n)
            for n in scan.kernel_names
            if n not in early
        ]
        for name in before.keys() - set(scan.kernel_names):
            self._host.counters.forget(self._host.directory(name))
        known = {name: reading.device.name for name, reading in before.items()} or names
        after = {r.device.kernel_name: r for r in with_unique_names(readings, known)}
        if after != before or scan.gpus != self.gpus:
            self.readings, self.gpus = after, scan.gpus

    def _just_arrived(self) -> set[str]:
        """Returns the unread devices that have just arrived, as a driver that loads is slow.

        The first scan leaves none out: it has waited for them, and a claim may hold them.
        """
        now = self._clock.now()
        deadline = now + _UNRESPONSIVE_SECONDS if self._turn > 1 else now
        self._outline_at = {name: self._outline_at.get(name, deadline) for name in self.unread}
        return {name for name, at in self._outline_at.items() if now < at}


def _state(link: Link) -> object:
    return link.port, link.state, link.rate_gbps, link.lost
