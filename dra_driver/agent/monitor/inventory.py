"""Which devices the node has, which it has lost, and the role and group of each."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping

from dra_driver.agent.monitor.link_records import LinkRecords
from dra_driver.agent.monitor.scanner import Scanner
from dra_driver.agent.monitor.sources import Sources
from dra_driver.health.observation import NodeFacts, Presence
from dra_driver.host import classification
from dra_driver.host.classification import Classified
from dra_driver.host.discovery import Host, Reading
from dra_driver.host.nic_history import NicHistory, NodeHistory
from dra_driver.model import (
    ATTRIBUTES,
    STANDARD_ATTRIBUTES,
    Config,
    Device,
    GrantedDevice,
    Link,
    PortState,
)
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

_DISCOVERED = (*STANDARD_ATTRIBUTES, "simulated")
# A vanished device stays DeviceGone long enough for an alert to fire. A PF then turns Missing.
_GONE_SECONDS = 600.0


class Inventory:
    """Inventory joins the scanner's readings with the ledger and with the node's history."""

    def __init__(
        self, host: Host, scanner: Scanner, links: LinkRecords, sources: Sources, clock: Clock
    ) -> None:
        self.history = NodeHistory()
        self.classified: Mapping[str, Classified] = {}  # Absent devices too.
        self.present: Mapping[str, Reading] = {}
        self.vanished: dict[str, tuple[Reading, float]] = {}  # Each with the time that it left.
        self._host = host
        self._scanner = scanner
        self._links = links
        self._files = sources.files
        self._ledger = sources.ledger
        self._clock = clock
        self._in_file: NodeHistory | None = self.history
        self._no_devices = LastError(log)

    def follow_history_file(self) -> bool:
        """Takes over what `rdma-dra forget` or another agent has written, and says if any has."""
        if (stored := self._files.nics.value) is self._in_file:
            return False
        before, self.history = self.history, self._files.history_of(self._host)
        for name in before.records.keys() - self.history.records.keys():
            self._links.forget(name)
            self.vanished.pop(name, None)
        self._in_file = stored
        self._scanner.used_ports = self.history.used_ports()
        self._scanner.rescan_soon()
        return True

    def save_history(self) -> None:
        self._files.nics.set(self.history, replacing=self._in_file)
        self._in_file = self.history

    def classify(
        self,
        config: Config,
        facts: NodeFacts,
        moved: Mapping[str, GrantedDevice],
        settling: Mapping[str, Reading],
    ) -> None:
        """Classifies every device, and starts to poll those that have come on offer or are held.

        `moved` has the devices that are inside pods. `settling` has the earlier readings of the
        links that a move has left down.
        """
        self._classify_readings(config, facts, moved, settling)
        states = [state for name, (state, _) in self.classified.items() if name in self.present]
        wanted = [s.device for s in states if s.offered or self._ledger.holders(s.device.name)]
        names = {name for device in wanted for name in (device.name, device.function_name)}
        watched = self._scanner.unread | {
            s.device.kernel_name for s in states if s.device.name in names
        }
        if self._scanner.watch(watched):
            self._classify_readings(config, facts, moved, settling)

    def _classify_readings(
        self,
        config: Config,
        facts: NodeFacts,
        moved: Mapping[str, GrantedDevice],
        settling: Mapping[str, Reading],
    ) -> None:
        away = [each.device for each in settling.values()]
        away += [each.device for each in moved.values()]
        present = {each.device.name: each for each in _as_named(self._scanner.readings, away)}
        for name, before in settling.items():
            if name in present and not present[name].link.active:
                present[name] = before
        history, gpus = self.history, self._scanner.gpus
        for name, granted in moved.items():
            if reading := _as_granted(present.get(name), granted, history):
                present[name] = reading
        self._no_devices.set("" if present else f"no RDMA devices yet: {self._host.why_empty()}")
        history.learn(present.values(), gpus)
        self._scanner.used_ports = history.used_ports()
        readings = [*self._absent(present), *present.values()]
        classified = classification.classify(
            config, readings, history, gpus, facts.leaves, self._ledger.held(), facts.vf_pools
        )
        self.present, self.classified = present, classified

    def _absent(self, present: Mapping[str, Reading]) -> list[Reading]:
        """Returns the devices that are held, that left lately, or that the node should have."""
        now, records = self._clock.now(), self.history.records
        for name in self.present.keys() - present.keys():
            self.vanished[name] = Reading(self.present[name].device, Link()), now
        for name, holders in self._ledger.held().items():
            self.vanished.setdefault(name, (Reading(holders[0].granted.device, Link()), now))
        for name, (reading, since) in list(self.vanished.items()):
            over = now - since >= _GONE_SECONDS or self._host.was_removed(reading.device)
            if name in present or (over and not self._ledger.holders(name)):
                del self.vanished[name]
        absent = {name: reading for name, (reading, _) in self.vanished.items()}
        for name in records.keys() - present.keys() - absent.keys():
            if records[name].is_expected:
                absent[name] = Reading(records[name].device(name), Link())
            else:
                del records[name]
        for name in self.classified.keys() - present.keys() - absent.keys():
            self._links.forget(name)
        return list(absent.values())

    def presence(self, name: str, facts: NodeFacts) -> Presence | None:
        """Returns None for an absence that is expected, as during a planned driver reload."""
        state, baseline = self.classified[name]
        if name in self.present:
            stuck = self._scanner.is_stuck(state.device.kernel_name)
            return Presence.BLOCKED if stuck else Presence.PRESENT
        if name in self.vanished and (self._ledger.holders(name) or not facts.driver_loading):
            return Presence.GONE
        expected = facts.driver_loading or baseline.never_used or self._host.is_away(state.device)
        return Presence.MISSING if state.offered and not expected else None


def _as_named(readings: Mapping[str, Reading], away: Iterable[Device]) -> Iterable[Reading]:
    """A software device is named for its netdev, and keeps that name while a pod has the netdev."""
    named = dict(readings)
    for device in away:
        reading = named.get(device.kernel_name)
        guids = ("", device.attributes["nodeGUID"])  # A reload can give the kernel name to another.
        if reading and not device.pci_path and reading.device.attributes["nodeGUID"] in guids:
            kept = dataclasses.replace(reading.device, name=device.name)
            named[device.kernel_name] = Reading(kept, reading.link)
    return named.values()


def _as_granted(
    reading: Reading | None, granted: GrantedDevice, history: NodeHistory
) -> Reading | None:
    """Fills in, from the ledger's copy, what the host cannot see while it is inside a pod."""
    copy = granted.device
    own = {k: v for k, v in copy.attributes.items() if k in ATTRIBUTES or k in _DISCOVERED}
    copy = dataclasses.replace(copy, attributes=own)  # Its group and its role are found anew.
    # A scan that meets the device as it leaves for the pod finds only some of its files.
    if reading is None or (granted.device_moved and not _is_whole(reading)):
        # The attribute is rounded down, and would make a link of 2.5 Gb/s look slower than it was.
        whole = int(copy.attributes["rateGbps"])
        best = history.records.get(copy.function_name, NicHistory()).best_rate_gbps
        rate = best if int(best) == whole else whole
        link = Link(port=copy.port, state=PortState.ACTIVE, rate_gbps=rate)
        return Reading(copy, link) if granted.device_moved else None
    netdev = {key: copy.attributes[key] for key in ("ifName", "mtu")}
    attributes = {**reading.device.attributes, **netdev}
    device = dataclasses.replace(reading.device, attributes=attributes, netdevs=copy.netdevs)
    return Reading(device, reading.link)


def _is_whole(reading: Reading) -> bool:
    device = reading.device
    known = reading.link.state is not None and device.attributes["linkLayer"] != "Unknown"
    return known and bool(device.uverbs)
