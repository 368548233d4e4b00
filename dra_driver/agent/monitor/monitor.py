"""The loop that reads the node's devices, checks them, and replaces the snapshot."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping

from dra_driver.agent.monitor.link_records import LinkRecords
from dra_driver.agent.monitor.moves import Moves
from dra_driver.agent.monitor.scanner import RESCAN_SECONDS, Scanner
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.monitor.sources import Sources
from dra_driver.config import cautions, matching
from dra_driver.health import checks, holder_health, mtu
from dra_driver.health.observation import NodeFacts, Observation, Presence
from dra_driver.host import classification, discovery, ports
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
    GrantedDevice,
    Link,
    PortState,
    device_of,
)
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal
from dra_driver.runtime.workers import Workers

log = logging.getLogger(__name__)

_DISCOVERED = (*STANDARD_ATTRIBUTES, "simulated")
# A vanished device stays DeviceGone long enough for an alert to fire. A PF then turns Missing.
_GONE_SECONDS = 600.0
_CHECK_SECONDS, _MOST_CHECKED = 0.5, 32  # These bound what `check_links` adds to a call.


class Monitor:
    """Monitor keeps `snapshot` current, and sends `changed` when it replaces it.

    Nothing may delay the news of a dead link. So it reads sysfs on worker threads, never takes the
    ledger's lock, and leaves all writing to disk to another loop.
    """

    def __init__(self, host: Host, sources: Sources, clock: Clock) -> None:
        self.changed = Signal()
        self.snapshot = Snapshot()
        self.scanner = Scanner(host, clock)
        self.moves = Moves(clock, lambda: self.scanner.readings)
        self._host = host
        self._sources = sources
        self._ledger = sources.ledger
        self._clock = clock
        self._lock = threading.Lock()
        self._checkers = Workers("link-check", 4)
        self._links = LinkRecords(host, clock)
        self._history = NodeHistory()
        self._history_in_file: NodeHistory | None = self._history
        self._classified: Mapping[str, Classified] = {}
        self._classified_for: object = None
        self._present: Mapping[str, Reading] = {}
        self._vanished: dict[str, tuple[Reading, float]] = {}
        self._settling: Mapping[str, Reading] = {}
        self._resetting: set[str] = set()
        self._errors_due = 0.0
        self._no_devices = LastError(log)

    def read_first(self) -> None:
        """Fills the snapshot, and waits longer for a slow new device than other passes do."""
        self.reconcile(linger=discovery.FIRST_SCAN_SECONDS)

    def reconcile(self, linger: float = 0) -> None:
        """Reads what is due, and replaces the snapshot if anything has changed."""
        with self._lock:
            config = self._sources.config()
            moved = self._read(config, linger)
            facts, held = self._sources.facts(), set(self._ledger.held())
            due = self._clock.now() >= self._errors_due
            inputs = config, facts, set(moved), held, set(self._settling)
            changed = (self.scanner.readings, inputs) != self._classified_for
            if not (changed or due or self._is_recovering()):
                return
            self._classified_for = None  # If this pass fails, the next one must start again.
            if changed or (due and self._vanished):
                self._classify(config, facts, moved)
            self._count_errors(due)
            self._publish(config, facts)
            self._classified_for = self.scanner.readings, inputs
            if changed or due:
                self._sources.files.nics.set(self._history, replacing=self._history_in_file)
                self._history_in_file = self._history

    def check_links(self, units: Iterable[str]) -> None:
        """Makes a pass now if one of these devices has lost its link since the snapshot.

        A VF that has no netdev sends no event, and any event can still be on its way.
        """
        states = filter(None, map(self.snapshot.states.get, set(map(device_of, units))))
        devices = [state.device for state in states if state.link.active][:_MOST_CHECKED]

        def find_dead() -> list[str]:
            own = ((each.kernel_name, each.port) for each in devices)
            return [
                name for name, port in own if not ports.is_active(self._host.directory(name), port)
            ]

        # A read can block in the driver. The monitor's own passes report such a device.
        with contextlib.suppress(TimeoutError):
            dead = self._checkers.submit(find_dead).result(_CHECK_SECONDS) if devices else []
            for name in dead:
                self.scanner.poll_soon(name)
            if dead:
                self.reconcile()

    @contextlib.contextmanager
    def resetting(self, name: str) -> Iterator[None]:
        """Keeps a VF's state while its driver is bound again, and then reads it afresh.

        The VF stays on offer meanwhile, so that a pod that was waiting for it is not turned away.
        """
        with self._lock:
            self._resetting.add(name)
        try:
            yield
        finally:
            with self._lock:
                self._resetting.discard(name)
                self._links.forget(name)
                self._classified_for = None
                self.scanner.rescan_soon()
            self.read_first()

    def _read(self, config: Config, linger: float) -> dict[str, GrantedDevice]:
        """Updates the scanner's readings, and returns the devices that are inside pods."""
        self._follow_history_file()
        moved, held = self._moved(), self._ledger.held()
        names = {holders[0].granted.device.kernel_name: name for name, holders in held.items()}
        everything = matching.follows_link(config)
        context, due = (set(moved), config), self.moves.due()
        self.scanner.update(context, names, everything=everything, linger=linger, also=due)
        self._settling = self.moves.settling()
        # A device can enter or leave a pod during the reads, so the ledger is asked again.
        moved |= self._moved()
        self._links.note_moved(moved)
        return moved

    def _follow_history_file(self) -> None:
        """Takes over what `rdma-dra forget` or another agent has written."""
        if (stored := self._sources.files.nics.value) is self._history_in_file:
            return
        before, self._history = self._history, self._sources.files.history_of(self._host)
        for name in before.records.keys() - self._history.records.keys():
            self._links.forget(name)
            self._vanished.pop(name, None)
        self._history_in_file, self._classified_for = stored, None
        self.scanner.used_ports = self._history.used_ports()
        self.scanner.rescan_soon()

    def _is_recovering(self) -> bool:
        """Returns whether time alone can change a condition. If not, a poll needs no checks."""
        return self.scanner.any_blocked or any(
            (failure := state.conditions.affecting_pods)
            and (failure.rule.alerts or state.link.active)
            for state in self.snapshot.states.values()
        )

    def _moved(self) -> dict[str, GrantedDevice]:
        devices = (each for grant in self._ledger.grants() for each in grant.holdings)
        return {d.device.name: d for d in devices if d.device_moved or d.netdev_moved}

    def _classify(
        self, config: Config, facts: NodeFacts, moved: Mapping[str, GrantedDevice]
    ) -> None:
        """Classifies every device, and starts to poll those that have come on offer or are held."""
        self._classify_readings(config, facts, moved)
        states = [state for name, (state, _) in self._classified.items() if name in self._present]
        wanted = [s.device for s in states if s.offered or self._ledger.holders(s.device.name)]
        names = {name for device in wanted for name in (device.name, device.function_name)}
        watched = self.scanner.unread | {
            s.device.kernel_name for s in states if s.device.name in names
        }
        if self.scanner.watch(watched):
            self._classify_readings(config, facts, moved)

    def _classify_readings(
        self, config: Config, facts: NodeFacts, moved: Mapping[str, GrantedDevice]
    ) -> None:
        away = [each.device for each in self._settling.values()]
        away += [each.device for each in moved.values()]
        present = {each.device.name: each for each in _as_named(self.scanner.readings, away)}
        for name, before in self._settling.items():
            if name in present and not present[name].link.active:
                present[name] = before
        history, gpus = self._history, self.scanner.gpus
        for name, granted in moved.items():
            if reading := _as_granted(present.get(name), granted, history):
                present[name] = reading
        self._no_devices.set("" if present else f"no RDMA devices yet: {self._host.why_empty()}")
        history.learn(present.values(), gpus)
        self.scanner.used_ports = history.used_ports()
        readings = [*self._absent(present), *present.values()]
        classified = classification.classify(
            config, readings, history, gpus, facts.leaves, self._ledger.held(), facts.vf_pools
        )
        self._present, self._classified = present, classified

    def _absent(self, present: Mapping[str, Reading]) -> list[Reading]:
        """Returns the devices that are held, that left lately, or that the node should have."""
        now, records = self._clock.now(), self._history.records
        for name in self._present.keys() - present.keys():
            self._vanished[name] = Reading(self._present[name].device, Link()), now
        for name, holders in self._ledger.held().items():
            self._vanished.setdefault(name, (Reading(holders[0].granted.device, Link()), now))
        for name, (reading, since) in list(self._vanished.items()):
            over = now - since >= _GONE_SECONDS or self._host.was_removed(reading.device)
            if name in present or (over and not self._ledger.holders(name)):
                del self._vanished[name]
        absent = {name: reading for name, (reading, _) in self._vanished.items()}
        for name in records.keys() - present.keys() - absent.keys():
            if records[name].is_expected:
                absent[name] = Reading(records[name].device(name), Link())
            else:
                del records[name]
        for name in self._classified.keys() - present.keys() - absent.keys():
            self._links.forget(name)
        return list(absent.values())

    def _count_errors(self, due: bool) -> None:
        if due:
            self._errors_due = self._clock.now() + RESCAN_SECONDS
        watched = self.scanner.watched
        states = (s for s, _ in self._classified.values() if s.device.kernel_name in watched)
        self._links.count_errors(states, self._history, due)

    def _publish(self, config: Config, facts: NodeFacts) -> None:
        states: dict[str, DeviceState] = {}
        boot = self._sources.boot
        openers = holder_health.openers(self._ledger.grants(), boot)
        rail_mtus = mtu.of_rails(s for n, (s, _) in self._classified.items() if n in self._present)
        for name, (state, baseline) in sorted(self._classified.items()):
            if name in self._resetting:
                states |= {name: kept} if (kept := self.snapshot.states.get(name)) else {}
                continue
            if not (presence := self._presence(name, facts)):
                continue
            pf = self._present.get(state.device.function_name) if state.device.virtual else None
            seen = Observation(
                state=state,
                baseline=baseline,
                presence=presence,
                held=bool(self._ledger.holders(name)),
                pf_link=pf.link if pf else None,
                history=self._history.records.get(state.device.function_name) or NicHistory(),
                openers=openers,
                rail_mtus=rail_mtus,
                node=facts,
                now=self._clock.wall(),
            )
            states[name] = state.with_conditions(checks.run(seen))
            # A device whose first reading was slow needs no time to recover from that.
            unread = name in self._present and state.device.kernel_name in self.scanner.unread
            if presence is not Presence.MISSING and not unread:
                moving = name in self._settling
                states[name] = self._links.observe(states[name], self._history, moving=moving)
        before, after = self.snapshot, Snapshot(config, states, boot, facts)
        if after != before:
            self.snapshot = after
            _log_changes(before, after)
            self.changed.send()

    def _presence(self, name: str, facts: NodeFacts) -> Presence | None:
        """Returns None for an absence that is expected, as during a planned driver reload."""
        state, baseline = self._classified[name]
        if name in self._present:
            stuck = self.scanner.is_stuck(state.device.kernel_name)
            return Presence.BLOCKED if stuck else Presence.PRESENT
        if name in self._vanished and (self._ledger.holders(name) or not facts.driver_loading):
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
    if reading is None:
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


def _log_changes(before: Snapshot, after: Snapshot) -> None:
    for name, state in after.states.items():
        old = before.states.get(name)
        if not state.gone and (not old or old.gone or _summary(old) != _summary(state)):
            log.info("discovered %s", _summary(state))
            for caution in cautions.of(state):
                log.warning("%s: %s", state.device.label, caution)


def _summary(state: DeviceState) -> str:
    layer, group = state.device.attributes["linkLayer"], state.group
    resources = [pool.resource_name for pool in state.pools]
    places = [f"group {group.name}", group.resource_name] if group else resources
    offered_as = (
        f"not offered, as {state.unavailable_reason}"
        if state.unavailable_reason
        else ", ".join(filter(None, places))
    )
    return f"{state.device.label}, {layer}{', front-end' * (state.role == FRONTEND)}: {offered_as}"
