"""Makes each PF's VFs as the config asks, and hands each VF to its next holder clean."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace

from dra_driver import phrases
from dra_driver.agent.ledger.ledger import Holder, Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.vfs import obstacles
from dra_driver.agent.vfs.records import Records
from dra_driver.agent.vfs.reset import reset
from dra_driver.config import node_selector
from dra_driver.host import names, sriov
from dra_driver.host.discovery import Host
from dra_driver.host.net import host_use
from dra_driver.host.sriov import Vf
from dra_driver.host.vf_pools import VfPool
from dra_driver.model import Device, DeviceState, Error, Reason, Vfs, VfSettings, device_of
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.workers import Workers

log = logging.getLogger(__name__)

_RETRY_SECONDS = 60.0  # A failed attempt may have written to the kernel's log.
_UNFINISHED_SECONDS = 5.0
_NAMED = 3


@dataclass
class Pools:
    """Pools works on each PF in a thread of its own, since a driver can take minutes."""

    host: Host
    monitor: Monitor
    ledger: Ledger
    refresh_ledger: Callable[[], None]
    records: Records
    clock: Clock

    def __post_init__(self) -> None:
        self._workers = Workers("vfs", 16)
        self._work: dict[str, Future[None]] = {}
        self._failed: dict[str, tuple[object, float]] = {}  # What failed, and when to try again.

    def reconcile(self) -> float | None:
        """Asks for an early pass only while a pool is unfinished."""
        self._workers.start_thread()
        for name in [name for name, work in self._work.items() if work.done()]:
            self._work.pop(name).result()
        snapshot, pools = self.monitor.snapshot, self.records.all()
        if any(node_selector.is_undecided(snapshot.config, g) for g in snapshot.config.groups):
            return None  # Without the node's labels, it could take a pool for an unwanted one.
        if not (pools or any(group.vfs for group in snapshot.config.groups)):
            return None
        unfinished = bool(self._work)  # Work that is still running may have missed this change.
        for name, pf in snapshot.states.items():
            device, wanted = pf.device, pf.group.vfs if pf.group else None
            if (wanted or name in pools) and device.pci_path and not device.virtual:
                away = pf.conditions.find(Reason.GONE, Reason.MISSING, Reason.DRIVER_NOT_READY)
                failed, due = self._failed.get(name, (None, 0))
                resting = failed == (wanted, pf.link.active) and self.clock.now() < due
                if not (away or resting or name in self._work):
                    self._failed.pop(name, None)
                    self._work[name] = self._workers.submit(self._tend, pf, wanted)
                unfinished = unfinished or not self._is_complete(pools.get(name), wanted)
        return _UNFINISHED_SECONDS if unfinished else None

    @contextlib.contextmanager
    def granting(self, units: Iterable[str]) -> Iterator[None]:
        """Resets each of these VFs that an earlier pod has had, and then keeps them as they are."""
        states = self.monitor.snapshot.states
        asked = (states[name] for name in set(map(device_of, units)) if name in states)
        pooled = [each.device for each in asked if each.group and each.group.vfs]
        with contextlib.ExitStack() as locks:
            for name in sorted({device.function_name for device in pooled}):
                locks.enter_context(self.records.locked(name))
            for device in pooled:
                if pf := states.get(device.function_name):
                    self._hand_over(pf, device)
            yield

    def has(self, device: Device) -> bool:
        return bool(device.attributes["isVF"]) and device.function_name in self.records.all()

    def note_use(self, device: Device) -> None:
        """Call this before a VF's netdev goes into a pod, and before its grant is released."""
        if self.has(device):
            address = device.pci_path[-1]
            self.records.change(device.function_name, lambda pool: pool and pool.with_used(address))

    def _is_complete(self, pool: VfPool | None, wanted: Vfs | None) -> bool:
        if not (pool and wanted) or pool.problem or pool.waits_for:
            return False
        ready = sum(settings == wanted.settings for settings in pool.ready.values())
        held = (self.ledger.holders(names.for_function(address)) for address in pool.used)
        return ready == pool.count == wanted.count and all(held)

    def _hand_over(self, pf: DeviceState, device: Device) -> None:
        """The kubelet gives an extended resource to the next pod before the last grant has gone."""
        pool = self.records.all().get(pf.device.name)
        if not (pool and device.pci_path[-1] in pool.used and pf.group and pf.group.vfs):
            return
        self.refresh_ledger()
        holders = self.ledger.holders(device.name)
        # The holder of another share may be running, with nothing attached.
        shared = any(not each.granted.exclusive for each in holders)
        if not (shared or any(each.grant.claim or each.granted.attachment for each in holders)):
            for vf in sriov.vfs_of(self._directory(pf)):
                if vf.address == device.pci_path[-1]:
                    self._reset(pf, vf, pf.group.vfs.settings)

    def _tend(self, pf: DeviceState, wanted: Vfs | None) -> None:
        name = pf.device.name
        try:
            if wanted:
                self._fill(pf, wanted)
            else:
                self._give_back(pf)
        except Error as error:
            self._failed[name] = (wanted, pf.link.active), self.clock.now() + _RETRY_SECONDS
            log.warning("%s: %s", pf.device.label, error)
            self.records.note(name, problem=str(error))

    def _fill(self, pf: DeviceState, wanted: Vfs) -> None:
        name, directory = pf.device.name, self._directory(pf)
        if name not in self.records.all():
            self.records.change(name, lambda pool: pool or VfPool(before=sriov.count(directory)))
        problem = obstacles.before(pf, directory, wanted.count)
        self.records.note(name, waits_for="" if problem else self._resize(pf, wanted.count))
        # VFs that it already has stay in service while it cannot have another count.
        if not obstacles.before(pf, directory, 1):
            self._set_up(pf, wanted.settings)
        self.records.note(name, count=sriov.count(directory), problem=problem)

    def _give_back(self, pf: DeviceState) -> None:
        """Restores the count from before the pool, unless its VFs are another program's."""
        name, directory = pf.device.name, self._directory(pf)
        pool = self.records.all().get(name, VfPool())
        ours = pool.made and pool.instance in (0, sriov.instance(directory))
        if not (ours and sriov.is_writable(directory) and self._resize(pf, pool.before)):
            self.records.change(name, lambda _: None)

    def _resize(self, pf: DeviceState, count: int) -> str:
        """Returns what it waits for, or "" once the PF has that many VFs."""
        name, directory = pf.device.name, self._directory(pf)
        if sriov.count(directory) == count:
            return ""
        with self.records.locked(name):
            self.refresh_ledger()
            if users := self._users(pf):
                return phrases.name_some(users, _NAMED)
            log.info("%s: making %s", pf.device.label, phrases.count(count, "VF"))
            old, instance = self.records.all()[name], sriov.instance(directory)
            self.records.note(name, count=0, instance=0, made=True, ready={}, used=(), waits_for="")
            self.monitor.reconcile()
            try:
                sriov.set_count(directory, count)
            except OSError as error:
                if instance and instance == sriov.instance(directory):  # The old VFs remain.
                    self.records.change(name, lambda _: old)
                raise Error(obstacles.refused(count, error)) from error
        if (made := sriov.count(directory)) != count:
            raise Error(obstacles.too_few(count, made))
        return ""

    def _users(self, pf: DeviceState) -> list[str]:
        """A holder whose VF a reboot or a reload has destroyed waits for the pool, and not it."""
        holders: list[Holder] = list(self.ledger.holders(pf.device.name))
        others: list[str] = []
        for vf in sriov.vfs_of(self._directory(pf)):
            holders += (own := self.ledger.holders(names.for_function(vf.address)))
            others += [] if own else filter(None, [vf.other_user() or self._host_user(vf)])
        damaged = ["a damaged grant"] if self.ledger.damaged() else []
        return list(dict.fromkeys([*(each.grant.holder for each in holders), *others, *damaged]))

    def _set_up(self, pf: DeviceState, settings: VfSettings) -> None:
        name, directory = pf.device.name, self._directory(pf)
        pool, instance = self.records.all()[name], sriov.instance(directory)
        if pool.instance != instance:
            made = pool.made and not pool.instance
            self.records.note(name, instance=instance, made=made, ready={}, used=())
        pool, mtu = self.records.all()[name], int(pf.device.attributes["mtu"])
        if pool.pf_mtu != mtu:
            follows = not settings.mtu and pf.device.attributes["linkLayer"] == "Ethernet"
            vfs = sriov.vfs_of(directory) if follows else ()
            outdated = [
                v.address for v in vfs if v.address in pool.ready and not self._host_user(v)
            ]
            self.records.change(name, lambda p: p and replace(p.with_used(*outdated), pf_mtu=mtu))
        pool, errors = self.records.all()[name], []
        for vf in sriov.vfs_of(directory):
            try:
                if self._is_due(pool, vf, settings):
                    with self.records.locked(name):
                        self.refresh_ledger()
                        if self._is_due(self.records.all()[name], vf, settings):
                            self._reset(pf, vf, settings)
            except Error as error:  # One bad VF must not keep the others out of service.
                errors.append(error)
        if errors:
            raise errors[0]

    def _host_user(self, vf: Vf) -> str:
        state = self.monitor.snapshot.states.get(names.for_function(vf.address))
        if not (state and vf.is_up()):
            return ""
        with contextlib.suppress(OSError):  # Its netdev has just gone, and so has no user.
            if use := host_use.why_in_use(self.host.path, state.device, ()):
                return f"the host, where {vf.netdev} {use}"
        return ""

    def _is_due(self, pool: VfPool, vf: Vf, settings: VfSettings) -> bool:
        if pool.ready.get(vf.address) == settings and vf.address not in pool.used:
            return False
        new = pool.made and vf.address not in pool.ready
        held = self.ledger.holders(names.for_function(vf.address)) or self.ledger.damaged()
        if (held and not new) or vf.other_user():
            return False
        # What a holder on the host's network has left on one of our VFs is no use by the host.
        return new or (pool.made and vf.address in pool.used) or not self._host_user(vf)

    def _reset(self, pf: DeviceState, vf: Vf, settings: VfSettings) -> None:
        with self.monitor.resetting(names.for_function(vf.address)):
            try:
                reset(self.host, pf, vf, settings)
            except Error:
                self.records.change(pf.device.name, lambda p: p and p.after_reset(vf.address, None))
                raise
            self.records.change(pf.device.name, lambda p: p and p.after_reset(vf.address, settings))
        log.info("%s: VF %d is ready, at %s", pf.device.label, vf.number, vf.address)

    def _directory(self, pf: DeviceState) -> str:
        return self.host.pci_directory(pf.device.function)
