"""The node's devices, their groups and their health, kept current as one immutable snapshot."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor import scanner, verdicts
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.memory_file import MemoryFile
from dra_driver.agent.monitor.verdicts import FaultSource
from dra_driver.config import cautions, matching
from dra_driver.health import checks, error_history, holder_health
from dra_driver.host import classification, discovery
from dra_driver.host.classification import Classified
from dra_driver.host.discovery import Host, Reading
from dra_driver.host.nic_history import NicHistory, NodeHistory
from dra_driver.model import (
    ATTRIBUTES,
    FRONTEND,
    STANDARD_ATTRIBUTES,
    Config,
    Device,
    DeviceState,
    Fault,
    GrantedDevice,
    Link,
    PortState,
    Reason,
)
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import Signal, wakeups

log = logging.getLogger(__name__)

# This is the net for a port that sends no event.
POLL_SECONDS = 1.0
RESCAN_SECONDS = scanner.RESCAN_SECONDS
_UEVENT_SETTLE_SECONDS = 0.1  # A device's netdev and nodes come in a burst.
_DISCOVERED = (*STANDARD_ATTRIBUTES, "simulated")
_GONE_SECONDS = 600.0  # This lets an alert fire on a VF that vanished. A PF then turns Missing.


@dataclass(frozen=True)
class Snapshot:
    """Snapshot is the config and every device at one moment. It is never changed, only replaced."""

    config: Config = field(default_factory=Config)
    states: Mapping[str, DeviceState] = field(
        default_factory=dict
    )  # These are sorted by device name.
    boot: str = ""  # This changes at each boot of the node, and is empty if it is not known.

    def devices(self) -> dict[str, Device]:
        return {name: state.device for name, state in self.states.items() if not state.gone}

    def device(self, granted: GrantedDevice) -> Device:
        """Returns the device as it is now, since a reboot can rename and renumber it."""
        state = self.states.get(granted.device.name)
        return state.device if state else granted.device


class Monitor:
    """Monitor keeps `snapshot` current and sends `changed`. No stuck device can hold it up."""

    def __init__(
        self,
        host: Host,
        config_file: ConfigFile,
        ledger: Ledger,
        sources: Sequence[FaultSource] = (),
        boot: str = "",
        leaves: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """`leaves` names each physical function's switch. One of `sources` says when it changes."""
        self.changed = Signal()
        self.snapshot = Snapshot()
        self._host = host
        self._config_file = config_file
        self._ledger = ledger
        self._sources = sources
        self._boot = boot
        self._leaves = leaves
        self._wake = threading.Event()
        self._scanner = scanner.Scanner(host)
        self._memory = MemoryFile(ledger)
        self._verdicts = verdicts.Verdicts(host)
        self._placed: Mapping[str, Classified] = {}
        self._placed_for: object = None
        self._present: Mapping[str, Reading] = {}
        self._vanished: dict[str, tuple[Reading, float]] = {}
        self._errors_due = 0.0
        self._news = threading.Event()
        self._empty = LastError(log)
        for source in sources:
            source.changed.connect(self._news)
            source.changed.connect(self._wake)

    def read_first(self) -> None:
        """Fills the snapshot, and waits longer for a slow device than later readings do."""
        self.refresh(linger=discovery.FIRST_SCAN_SECONDS)

    def rescan_soon(self) -> None:
        self._scanner.rescan_soon()
        self._wake.set()

    def poll_soon(self, name: str) -> None:
        """Takes news of a port, by the name of its device or its netdev. "" stands for all."""
        if self._scanner.suspect(name):
            self._wake.set()

    def run(self, stop: threading.Event) -> None:
        for _ in wakeups(self._wake, stop, every=POLL_SECONDS, settle=_UEVENT_SETTLE_SECONDS):
            self.refresh()

    def refresh(self, linger: float = 0) -> None:
        """Reads what is due, and replaces the snapshot if anything has changed."""
        self._config_file.reload()
        config, held = self._config_file.config, self._ledger.held()
        self._follow_memory()
        moved = self._moved()
        kept = {holders[0].granted.device.kernel_name: name for name, holders in held.items()}
        everything = matching.follows_link(config)
        self._scanner.update((set(moved), id(config)), kept, everything=everything, linger=linger)
        # A device can enter or leave a pod during the reads, so we ask both before and after.
        moved |= self._moved()
        self._verdicts.note_moved(moved)
        due = time.monotonic() >= self._errors_due
        situation = self._scanner.readings, config, set(moved), set(held)
        changed = situation != self._placed_for or self._news.is_set() or (due and self._vanished)
        if changed or due or not self._is_calm():
            self._placed_for = None  # A pass that is cut short must be made again.
            if changed:
                self._news.clear()
                self._place(config, moved)
            self._count_errors(due)
            self._publish(config)
            self._placed_for = self._scanner.readings, *situation[1:]
        if changed or due:
            self._memory.save()

    def _follow_memory(self) -> None:
        before = self._memory.memory.records
        if self._memory.reload(self._host.identity()):
            for name in before.keys() - self._memory.memory.records.keys():
                self._verdicts.forget(name)
                self._vanished.pop(name, None)
            self._scanner.used_ports = self._memory.memory.used_ports()
            self._scanner.rescan_soon()
            self._news.set()

    def _is_calm(self) -> bool:
        """Returns whether the same readings give the same snapshot, which keeps a poll cheap."""
        recovering = any(
            state.trouble and (state.trouble.alarming or state.link.active)
            for state in self.snapshot.states.values()
        )
        return not (recovering or self._scanner.any_blocked)

    def _moved(self) -> dict[str, GrantedDevice]:
        holdings = (each for grant in self._ledger.grants() for each in grant.holdings)
        return {h.device.name: h for h in holdings if h.device_moved or h.netdev_moved}

    def _place(self, config: Config, moved: Mapping[str, GrantedDevice]) -> None:
        """Places every device, and starts to poll those that have come on offer or are held."""
        self._place_readings(config, moved)
        watched = {
            state.device.kernel_name
            for name, (state, _) in self._placed.items()
            if name in self._present and (state.offered or self._ledger.holders(name))
        }
        watched |= self._scanner.unread
        new, self._scanner.watched = watched.difference(self._scanner.watched), watched
        if new := new - self._scanner.unread:
            self._scanner.poll(new)
            self._place_readings(config, moved)

    def _place_readings(self, config: Config, moved: Mapping[str, GrantedDevice]) -> None:
        present = {reading.device.name: reading for reading in self._scanner.readings.values()}
        for name, granted in moved.items():
            if reading := _as_granted(present.get(name), granted, self._memory.memory):
                present[name] = reading
        if present:
            self._empty.clear()
        else:
            self._empty.set(f"no RDMA devices yet: {self._host.why_empty()}")
        memory, gpus = self._memory.memory, self._scanner.gpus
        memory.learn(present.values(), gpus)
        self._scanner.used_ports = memory.used_ports()
        readings = [*self._absent(present), *present.values()]
        placed = classification.place(config, readings, memory, gpus, self._leaves())
        self._present, self._placed = present, placed

    def _absent(self, present: Mapping[str, Reading]) -> list[Reading]:
        """Returns the devices that are held, that left lately, or that the node should have."""
        now, records = time.monotonic(), self._memory.memory.records
        for name in self._present.keys() - present.keys():
            self._vanished[name] = Reading(self._present[name].device, Link()), now
        for name, holders in self._ledger.held().items():
            self._vanished.setdefault(name, (Reading(holders[0].granted.device, Link()), now))
        for name, (_, since) in list(self._vanished.items()):
            if name in present or (now - since >= _GONE_SECONDS and not self._ledger.holders(name)):
                del self._vanished[name]
        absent = {name: reading for name, (reading, _) in self._vanished.items()}
        for name in records.keys() - present.keys() - absent.keys():
            if records[name].is_expected:
                absent[name] = Reading(records[name].device(name), Link())
            else:
                del records[name]
        for name in self._placed.keys() - present.keys() - absent.keys():
            self._verdicts.forget(name)
        return list(absent.values())

    def _count_errors(self, due: bool) -> None:
        if due:
            self._errors_due = time.monotonic() + RESCAN_SECONDS
        states = [
            state
            for name, (state, _) in self._placed.items()
            if state.device.kernel_name in self._scanner.watched
            and (due or not self._verdicts.has_totals(name))
        ]
        self._verdicts.count_errors(states, self._memory.memory)

    def _publish(self, config: Config) -> None:
        states, openers = {}, holder_health.openers(self._ledger.grants(), self._boot)
        for name, placed in sorted(self._placed.items()):
            if (found := self._faults(name, placed)) is not None:
                if name in self._present and (
                    leak := holder_health.exposure(placed.state.device, openers)
                ):
                    found = [leak, *found]
                states[name] = checks.with_faults(placed.state, found)
        snapshot = Snapshot(config, states, self._boot)
        before, self.snapshot = self.snapshot, snapshot
        if snapshot != before:
            _log_changes(before, snapshot)
            self.changed.send()

    def _faults(self, name: str, placed: Classified) -> list[Fault] | None:
        """Returns the faults in order of precedence, or None for an absence that is no news."""
        state, memory = placed.state, self._memory.memory
        device, held = state.device, bool(self._ledger.holders(name))
        outside = [fault for source in self._sources if (fault := source.fault(state))]
        reloading = any(fault.reason is Reason.DRIVER_NOT_READY for fault in outside)
        cordons = [fault for fault in outside if fault.reason is Reason.CORDONED]
        judge = partial(self._verdicts.judge, placed, memory, held=held, in_repair=bool(cordons))
        if name in self._vanished and (held or not reloading):
            return [*cordons, *judge(instead=checks.GONE)]
        if name not in self._present:
            quiet = reloading or placed.baseline.never_used or self._host.is_away(device)
            return [*cordons, checks.missing(device)] if state.offered and not quiet else None
        if device.kernel_name in self._scanner.unread:
            # A device is not on probation for a slow first reading.
            return [*cordons, checks.UNRESPONSIVE]
        stuck = checks.UNRESPONSIVE if self._scanner.is_stuck(device.kernel_name) else None
        own = judge(instead=stuck)
        worn = error_history.worn(state, memory, time.time())
        if own and not own[0].alarming:
            return [*cordons, *own]
        # A link that is down says more than its record does, and a record more than a recovery.
        return [*outside, *worn, *own] if state.link.active else [*outside, *own, *worn]


def _as_granted(
    reading: Reading | None, granted: GrantedDevice, memory: NodeHistory
) -> Reading | None:
    """Fills in, from the ledger's copy, what the host cannot see while it is inside a pod."""
    copy = granted.device
    own = {k: v for k, v in copy.attributes.items() if k in ATTRIBUTES or k in _DISCOVERED}
    copy = dataclasses.replace(copy, attributes=own)  # Its group and its role are found anew.
    if reading is None:
        # The attribute is rounded down, and would make a link of 2.5 Gb/s look slower than it was.
        whole = int(copy.attributes["rateGbps"])
        best = memory.records.get(copy.function_name, NicHistory()).best_rate_gbps
        rate = best if int(best) == whole else whole
        link = Link(port=copy.port, state=PortState.ACTIVE, rate_gbps=rate)
        return Reading(copy, link) if granted.device_moved else None
    netdev = {key: copy.attributes[key] for key in ("ifName", "mtu")}
    attributes = {**reading.device.attributes, **netdev}
    device = dataclasses.replace(reading.device, attributes=attributes, netdevs=copy.netdevs)
    return Reading(device, reading.link)


def _log_changes(before: Snapshot, after: Snapshot) -> None:
    for name, state in after.states.items():
        old = before.states.get(name)
        if not state.gone and (not old or old.gone or _summary(old) != _summary(state)):
            log.info("discovered %s", _summary(state))
            for caution in cautions.of(state):
                log.warning("%s: %s", state.device.label, caution.message)


def _summary(state: DeviceState) -> str:
    layer, group = state.device.attributes["linkLayer"], state.group
    resources = [pool.resource_name for pool in state.pools]
    places = [f"group {group.name}", group.resource_name] if group else resources
    verdict = (
        f"not offered, as {state.refusal}" if state.refusal else ", ".join(filter(None, places))
    )
    return f"{state.device.label}, {layer}{', front-end' * (state.role == FRONTEND)}: {verdict}"
