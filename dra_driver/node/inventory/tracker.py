"""The node's devices, their groups and their health, kept current as one immutable snapshot."""

import dataclasses
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

from dra_driver.config import matching
from dra_driver.host import discovery, health
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.discovery import Host, Reading, Scan
from dra_driver.model import Config, Device, Fault, Holding, Link, Offer, PortState
from dra_driver.node.inventory.config_file import ConfigFile
from dra_driver.node.ledger.store import Ledger
from dra_driver.service.logs import Condition
from dra_driver.service.threads import Signal, wakeups

log = logging.getLogger(__name__)

# Port state sends no event. This leaves half a second to withdraw a device within 1.5.
POLL_SECONDS = 1.0
RESCAN_SECONDS = 10.0
_UEVENT_SETTLE_SECONDS = 0.1  # a device's netdev and nodes come in a burst
_GONE_SECONDS = 600.0  # long enough for an alert to fire on a device that vanished


@dataclass(frozen=True)
class Snapshot:
    """Snapshot is the config and every device at one moment. It is never changed, only replaced."""

    config: Config = field(default_factory=Config)
    offers: Mapping[str, Offer] = field(default_factory=dict)  # by device name, sorted


class Inventory:
    """Inventory keeps `snapshot` current and sends `changed`. No stuck device can hold it up."""

    def __init__(self, host: Host, config_file: ConfigFile, ledger: Ledger) -> None:
        self.changed = Signal()
        self.snapshot = Snapshot()
        self._host = host
        self._config_file = config_file
        self._ledger = ledger
        self._wake = threading.Event()
        self._scans = BlockingReads[Reading]()
        self._polls = BlockingReads[Link]()
        self._readings: dict[str, Reading] = {}  # by kernel name
        self._unread: set[str] = set()  # kernel names whose first reading has not returned
        self._overdue: set[str] = set()  # and those whose latest has not
        self._fingerprint: object = None
        self._rescan_at = 0.0
        self._placed: dict[str, tuple[Reading, Offer]] = {}
        self._histories: dict[str, health.History] = defaultdict(health.History)
        self._last_seen: dict[str, tuple[Device, float]] = {}
        self._empty = Condition(log)

    def read_first(self) -> None:
        """Fills the snapshot, and waits longer for a slow device than later readings do."""
        self.refresh(linger=discovery.FIRST_SCAN_SECONDS)

    def rescan_soon(self) -> None:
        self._rescan_at = 0
        self._wake.set()

    def run(self, stop: threading.Event) -> None:
        for _ in wakeups(self._wake, stop, every=POLL_SECONDS, settle=_UEVENT_SETTLE_SECONDS):
            self.refresh()

    def refresh(self, linger: float = 0) -> None:
        self._config_file.reload()
        # Asked before and after the reads, since a device can enter or leave a pod during them.
        moved = self._moved()
        fingerprint = self._host.fingerprint(), set(moved)
        readings = self._readings
        if fingerprint != self._fingerprint or time.monotonic() >= self._rescan_at:
            self._fingerprint, self._rescan_at = fingerprint, time.monotonic() + RESCAN_SECONDS
            self._scan(None, linger)
            self._poll([name for name in self._readings if self._scans.blocked_for(name)])
        elif changed := self._poll(self._readings) | self._returned():
            self._scan(changed)  # the rate, the partitions and the port in use follow the link
        if self._readings is not readings or not self._is_calm():
            self._publish(moved | self._moved())

    def _is_calm(self) -> bool:
        """Returns whether the same readings would give the same snapshot.

        It keeps an idle poll cheap.
        """
        snapshot = self.snapshot
        faults = (offer.fault for offer in snapshot.offers.values())
        blocked = map(self._polls.blocked_for, self._readings)
        return snapshot.config is self._config_file.config and not any(faults) and not any(blocked)

    def _returned(self) -> set[str]:
        return {name for name in self._overdue if not self._scans.blocked_for(name)}

    def _moved(self) -> dict[str, Holding]:
        holdings = (each for grant in self._ledger.grants() for each in grant.holdings)
        return {h.device.name: h for h in holdings if h.device_moved or h.netdev_moved}

    def _poll(self, kernel_names: Collection[str]) -> set[str]:
        """Reads links only, and returns the devices whose link changed."""
        devices = {name: self._readings[name].device for name in kernel_names}
        jobs = {name: partial(self._host.read_link, device) for name, device in devices.items()}
        links = {name: link for name, link in self._polls.run(jobs).items() if name in jobs}
        changed = {name for name, link in links.items() if link != self._readings[name].link}
        self._readings.update((name, Reading(devices[name], links[name])) for name in changed)
        return changed

    def _scan(self, only: set[str] | None, linger: float = 0) -> None:
        scan = Scan(self._host)
        jobs = {name: job for name, job in scan.jobs().items() if only is None or name in only}
        done = self._scans.run(jobs, linger)
        self._overdue = (self._overdue | jobs.keys()).intersection(scan.kernel_names) - done.keys()
        known = {name: reading.device.name for name, reading in self._readings.items()}
        if not known:
            devices = [holds[0].holding.device for holds in self._ledger.held().values()]
            known = {device.kernel_name: device.name for device in devices}
        read = done.keys() | self._readings.keys() - self._unread
        self._unread = set(scan.kernel_names) - read
        readings = [
            done.get(name) or self._readings.get(name) or scan.outline(name)
            for name in scan.kernel_names
        ]
        unique = discovery.with_unique_names(readings, known)
        self._readings = {reading.device.kernel_name: reading for reading in unique}
        if readings or self._moved():
            self._empty.clear()
        else:
            self._empty.set(f"no RDMA devices yet: {self._host.why_empty()}")

    def _publish(self, moved: Mapping[str, Holding]) -> None:
        now, config = time.monotonic(), self._config_file.config
        if config is not self.snapshot.config:
            self._placed.clear()
        readings = {reading.device.name: reading for reading in self._readings.values()}
        for name, holding in moved.items():
            if reading := _as_granted(readings.get(name), holding):
                readings[name] = reading
        self._last_seen |= {name: (reading.device, now) for name, reading in readings.items()}
        gone = self._gone(readings.keys(), now)
        offers = {}
        for name, reading in sorted({**gone, **readings}.items()):
            offer = self._place(config, reading)
            fault = health.GONE if name in gone else self._fault(offer)
            # A device that has only just appeared is not on probation for being slow to read.
            if reading.device.kernel_name not in self._unread:
                fault = self._histories[name].observe(offer.link, fault, now)
            offers[name] = dataclasses.replace(offer, fault=fault) if fault else offer
        snapshot = Snapshot(config, offers)
        before, self.snapshot = self.snapshot, snapshot
        if snapshot != before:
            _log_changes(before, snapshot)
            self.changed.send()

    def _gone(self, present: Collection[str], now: float) -> dict[str, Reading]:
        """Devices that left sysfs: for as long as they are held, and for a while in any case."""
        held = self._ledger.held()
        for name in held.keys() - self._last_seen.keys():
            self._last_seen[name] = held[name][0].holding.device, now
        gone = {}
        for name in self._last_seen.keys() - present:
            device, seen_at = self._last_seen[name]
            if name in held or now - seen_at < _GONE_SECONDS:
                gone[name] = Reading(device, Link())
            else:
                for memory in (self._last_seen, self._histories, self._placed):
                    memory.pop(name, None)
        return gone

    def _place(self, config: Config, reading: Reading) -> Offer:
        name = reading.device.name
        if name not in self._placed or self._placed[name][0] != reading:
            self._placed[name] = reading, matching.offer(config, *reading)
        return self._placed[name][1]

    def _fault(self, offer: Offer) -> Fault | None:
        name = offer.device.kernel_name
        if name in self._unread or self._polls.blocked_for(name) > health.UNRESPONSIVE_SECONDS:
            return health.UNRESPONSIVE
        return health.judge(offer.link, offer.min_rate_gbps)


def _as_granted(reading: Reading | None, holding: Holding) -> Reading | None:
    """Fills in, from the ledger's copy, what the host cannot see while it is inside a pod."""
    copy = holding.device
    if reading is None:
        link = Link(
            port=copy.port, state=PortState.ACTIVE, rate_gbps=int(copy.attributes["rateGbps"])
        )
        return Reading(copy, link) if holding.device_moved else None
    netdev = {key: copy.attributes[key] for key in ("ifName", "mtu")}
    attributes = {**reading.device.attributes, **netdev}
    device = dataclasses.replace(reading.device, attributes=attributes, netdevs=copy.netdevs)
    return Reading(device, reading.link)


def _log_changes(before: Snapshot, after: Snapshot) -> None:
    for name, offer in after.offers.items():
        old = before.offers.get(name)
        if not offer.gone and (not old or old.gone or _summary(old) != _summary(offer)):
            log.info("discovered %s", _summary(offer))


def _summary(offer: Offer) -> str:
    layer, group = offer.device.attributes["linkLayer"], offer.group
    resources = [pool.resource_name for pool in offer.pools]
    places = [f"group {group.name}", group.resource_name] if group else resources
    verdict = (
        f"not offered, as {offer.refusal}" if offer.refusal else ", ".join(filter(None, places))
    )
    return f"{offer.device.label}, {layer}: {verdict}"
