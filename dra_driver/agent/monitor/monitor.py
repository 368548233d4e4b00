"""The loop that reads the node's devices, checks them, and replaces the snapshot."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator, Mapping

from dra_driver.agent.monitor.inventory import Inventory
from dra_driver.agent.monitor.link_records import LinkRecords
from dra_driver.agent.monitor.moves import Moves
from dra_driver.agent.monitor.scanner import RESCAN_SECONDS, Scanner
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.monitor.sources import Sources
from dra_driver.config import cautions, matching
from dra_driver.health import checks, holder_health, mtu
from dra_driver.health.observation import NodeFacts, Observation, Presence
from dra_driver.host import ports
from dra_driver.host.discovery import Host, Reading
from dra_driver.host.nic_history import NicHistory
from dra_driver.host.scan import FIRST_SCAN_SECONDS
from dra_driver.model import (
    FRONTEND,
    Config,
    DeviceState,
    GrantedDevice,
    device_of,
)
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal
from dra_driver.runtime.workers import Workers

log = logging.getLogger(__name__)

_POLL_AGAIN_SECONDS = 0.1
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
        self._inventory = Inventory(host, self.scanner, self._links, sources, clock)
        self._classified_for: object = None
        self._settling: Mapping[str, Reading] = {}
        self._resetting: set[str] = set()
        self._errors_due = 0.0
        self._openers: holder_health.Openers = {}

    def read_first(self) -> None:
        """Fills the snapshot, and waits longer for a slow new device than other passes do."""
        self.reconcile(linger=FIRST_SCAN_SECONDS)

    def reconcile(self, linger: float = 0) -> float | None:
        """Reads what is due, and replaces the snapshot if anything has changed."""
        with self._lock:
            self._update(linger)
            return _POLL_AGAIN_SECONDS if self.scanner.to_poll_again else None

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

    def _update(self, linger: float) -> None:
        config = self._sources.config()
        moved = self._read(config, linger)
        facts, held = self._sources.facts(), set(self._ledger.held())
        due = self._clock.now() >= self._errors_due
        inputs = config, facts, set(moved), held, set(self._settling), self.scanner.gpus
        changed = (self.scanner.readings, inputs) != self._classified_for
        if not (changed or due or self._is_recovering()):
            return
        self._classified_for = None  # If this pass fails, the next one must start again.
        if changed := changed or (due and bool(self._inventory.vanished)):
            self._inventory.classify(config, facts, moved, self._settling)
        self._count_errors(due)
        self._publish(config, facts, changed=changed)
        self._classified_for = self.scanner.readings, inputs
        if changed or due:
            self._inventory.save_history()

    def _read(self, config: Config, linger: float) -> dict[str, GrantedDevice]:
        """Updates the scanner's readings, and returns the devices that are inside pods."""
        if self._inventory.follow_history_file():
            self._classified_for = None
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

    def _is_recovering(self) -> bool:
        """Returns whether time alone can change a condition. If not, a poll needs no checks."""
        return self.scanner.any_blocked or any(
            (failure := state.conditions.affecting_pods)
            and (failure.rule.alerts or state.link.active)
            for state in self.snapshot.states.values()
            if state.conditions
        )

    def _moved(self) -> dict[str, GrantedDevice]:
        devices = self._ledger.holdings()
        return {d.device.name: d for d in devices if d.device_moved or d.netdev_moved}

    def _count_errors(self, due: bool) -> None:
        if due:
            self._errors_due = self._clock.now() + RESCAN_SECONDS
        watched = self.scanner.watched
        states = (
            s for s, _ in self._inventory.classified.values() if s.device.kernel_name in watched
        )
        self._links.count_errors(states, self._inventory.history, due)

    def _steady(self) -> set[str]:
        """Returns the devices that have no condition, and whose links have had no trouble."""
        records = self._inventory.history.records
        troubled = {name for name, record in records.items() if record.errors or record.drops}
        return {
            name
            for name, state in self.snapshot.states.items()
            if not (state.conditions or (troubled and state.device.function_name in troubled))
        }

    def _publish(self, config: Config, facts: NodeFacts, *, changed: bool) -> None:
        """Checks every device if anything has `changed`, and else only those that time affects."""
        states: dict[str, DeviceState] = {}
        boot, inventory = self._sources.boot, self._inventory
        openers = holder_health.openers(self._ledger.grants(), boot)
        changed = changed or self.scanner.any_blocked or openers != self._openers
        self._openers, steady = openers, set() if changed else self._steady()
        if not changed and steady == inventory.classified.keys():
            return
        rail_mtus = mtu.of_rails(
            s for n, (s, _) in inventory.classified.items() if n in inventory.present
        )
        for name, (state, baseline) in sorted(inventory.classified.items()):
            if name in steady or name in self._resetting:
                states |= {name: kept} if (kept := self.snapshot.states.get(name)) else {}
                continue
            if not (presence := inventory.presence(name, facts)):
                continue
            pf = inventory.present.get(state.device.function_name) if state.device.virtual else None
            seen = Observation(
                state=state,
                baseline=baseline,
                presence=presence,
                held=bool(self._ledger.holders(name)),
                pf_link=pf.link if pf else None,
                history=inventory.history.records.get(state.device.function_name) or NicHistory(),
                openers=openers,
                rail_mtus=rail_mtus,
                node=facts,
                now=self._clock.wall(),
            )
            states[name] = state.with_conditions(checks.run(seen))
            # A device whose first reading was slow needs no time to recover from that.
            unread = name in inventory.present and state.device.kernel_name in self.scanner.unread
            if presence is not Presence.MISSING and not unread:
                moving = name in self._settling
                states[name] = self._links.observe(states[name], inventory.history, moving=moving)
        before, after = self.snapshot, Snapshot(config, states, boot, facts)
        if after != before:
            self.snapshot = after
            _log_changes(before, after)
            self.changed.send()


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
