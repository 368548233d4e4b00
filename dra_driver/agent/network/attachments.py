"""Puts each granted device's interface, or the device itself, into its pod, and takes it back.

The ledger records an attachment before the kernel is asked for it, and forgets it only once all is
back, so any agent can finish what another began.
"""

import contextlib
import hashlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dra_driver.agent.allocator import grants
from dra_driver.agent.allocator.allocator import Allocator
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.agent.network.ipam import Ipam
from dra_driver.config import cautions
from dra_driver.health import holder_health
from dra_driver.model import Attachment, Error, Grant, GrantedDevice, Network, Ref, Sandbox
from dra_driver.runtime import exhaustion
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

# The kernel empties a dead namespace within seconds. What has not returned by now was unplugged.
RETURN_SECONDS = 30.0


@dataclass
class Attachments:
    """Attachments keeps the kernel and the ledger in step about what is in which sandbox."""

    monitor: Monitor
    ledger: Ledger
    allocator: Allocator
    ipam: Ipam
    interfaces: Interfaces
    clock: Clock

    def __post_init__(self) -> None:
        # An agent with a prober replaces this, to close it around each change that affects it.
        self.pause_probes: Callable[[GrantedDevice], contextlib.AbstractContextManager[object]]
        self.pause_probes = contextlib.nullcontext
        self._lock = threading.RLock()
        self._awaited_since: dict[str, float] = {}

    def needed(self, granted: GrantedDevice, sandbox: Sandbox) -> bool:
        networked = granted.network and sandbox.id not in granted.without_interface
        return bool(networked) or (not granted.admin and self.interfaces.exclusive)

    @contextlib.contextmanager
    def reserved_addresses(self, grant: Grant, owner: Ref) -> Iterator[grants.Addresses]:
        """Reserves what the grant lacks. An address that the block does not record is released."""
        with self.ipam.reserving(grant, owner) as reserve:
            yield {
                (n, granted.network): reserve(self._resolved(granted), self._owner(granted))
                for n, granted in enumerate(grant.holdings)
                if granted.lacks_address(owner)
            }

    def assign_addresses(self, grant_id: str, pod: Ref) -> None:
        """Gives an extended resource's pod its address. A claim has had its own since prepare."""
        grant = self.ledger.get(grant_id)
        if not grant or not any(d.lacks_address(grant.claim or pod) for d in grant.holdings):
            return
        owner = grant.claim or pod
        self.drop_addresses(grant, keep=owner)  # A full subnet has only the last pod's address.
        with self.reserved_addresses(grant, owner) as addresses:
            self.allocator.update(grant_id, lambda g: grants.with_addresses(g, owner, addresses))

    def drop_addresses(self, grant: Grant, keep: Ref | None = None) -> None:
        """Releases each address that is in no sandbox, unless it is reserved for `keep`."""

        def drop(granted: GrantedDevice) -> GrantedDevice:
            kept = granted.attachment or (keep and not granted.lacks_address(keep))
            return granted if kept else replace(granted, address="", address_holder=None)

        self.allocator.update(grant.id, lambda g: replace(g, holdings=tuple(map(drop, g.holdings))))
        self.ipam.changed.send()

    def attach(self, grant_id: str, n: int, sandbox: Sandbox, live: Callable[[], bool]) -> None:
        """Puts the grant's device `n` in the sandbox, unless `live` says that it has stopped."""
        with self._changing_kernel():
            granted = self._device(grant_id, n)
            if granted and self.needed(granted, sandbox) and live():
                with _explained(f"cannot give {granted.device.label} to pod {sandbox.pod}"):
                    self._attach(grant_id, n, granted, sandbox)

    def repair(self, grant_id: str, live: Callable[[Sandbox], bool]) -> None:
        """Puts back what a driver reload took from a running pod. Raises Error until it has."""
        for n, granted in self._devices(grant_id):
            had, tag = granted.attachment, _tag(grant_id, n)
            if had and (had.lost or (had.ready and self.interfaces.may_have_lost(granted, had))):
                what = f"cannot give {granted.device.label} back to pod {had.sandbox.pod}"
                with self._changing_kernel(), _explained(what):
                    if self._device(grant_id, n) == granted and live(had.sandbox):
                        self._repair(grant_id, n, granted, had, tag)

    def detach(
        self,
        grant_id: str,
        sandbox_id: str | None = None,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Takes the grant out of that sandbox, or any. Raises Error until all is back."""
        grant = self.allocator.current(grant_id)  # The other agent may have attached it.
        holdings = grant.holdings if isinstance(grant, Grant) else ()
        if any(granted.address for granted in holdings):
            self.ipam.changed.send()  # A release usually follows.
        if not any(granted.attachment for granted in holdings):
            return
        failures = []
        with self._changing_kernel():
            for n, granted in self._devices(grant_id):
                had = granted.attachment
                if had and sandbox_id in (None, had.sandbox.id) and wanted():
                    try:
                        self._detach(grant_id, n)
                    except Error as error:
                        failures.append(error)
        if failures:
            raise failures[0]

    @contextlib.contextmanager
    def _changing_kernel(self) -> Iterator[None]:
        assert not self.allocator.in_transaction, "this lock comes before the ledger's"
        with self._lock:
            yield

    def _owner(self, granted: GrantedDevice) -> Callable[[str], str]:
        device = self.monitor.snapshot.device(granted)
        vlan = granted.network.vlan if granted.network else 0
        return lambda address: self.interfaces.other_owner(device, vlan, address)

    def _resolved(self, granted: GrantedDevice) -> Network:
        assert granted.network
        with _explained(f"cannot choose an address for {granted.device.label}"):
            return self.interfaces.resolve(granted.network, self.monitor.snapshot.device(granted))

    def _attach(self, grant_id: str, n: int, granted: GrantedDevice, sandbox: Sandbox) -> None:
        tag, begun = _tag(grant_id, n), granted.attachment
        if begun and begun.sandbox.id != sandbox.id:
            raise Error(
                f"pod {begun.sandbox.pod} still has it. This one starts when that has ended"
            )
        if begun and (begun.ready or begun.lost):
            self._repair(grant_id, n, granted, begun, tag)
            return
        if not begun:
            granted = self._begin(grant_id, n, granted, sandbox)
        assert granted.attachment
        try:
            with self.pause_probes(granted), self._moving(granted):
                done = self.interfaces.enter(granted, granted.attachment, tag)
        except (OSError, Error):
            with contextlib.suppress(Error):  # The record stays, so a later pass retries.
                self._detach(grant_id, n)
            raise
        self._note(grant_id, n, granted, attachment=done)
        what = " ".join([done.interface, *done.addresses]).strip() or "its RDMA device"
        log.info("gave pod %s %s, on %s", sandbox.pod, what, granted.device.label)

    def _repair(
        self, grant_id: str, n: int, granted: GrantedDevice, had: Attachment, tag: str
    ) -> None:
        if not had.lost:
            lost = self.interfaces.lost_interface(granted, had, tag)
            if not (lost or self.interfaces.lost_device(granted, had)):
                return
            had = replace(had, ready=False, lost=True)
            self._note(grant_id, n, granted, attachment=had)
        state = self.monitor.snapshot.states.get(granted.device.name)
        if not state or state.gone:
            raise Error("the device has not returned")
        # The pod keeps the interface's name, whatever the host now calls the netdev.
        wishes = replace(granted.parameters, interface_name=had.interface)
        with self.pause_probes(granted):
            done = self.interfaces.enter(
                replace(granted, device=state.device, parameters=wishes), had, tag
            )
        self._note(grant_id, n, granted, attachment=replace(done, lost=False))
        log.info("gave pod %s its part of %s again", had.sandbox.pod, state.device.label)

    def _note(self, grant_id: str, n: int, granted: GrantedDevice, **fields: Any) -> None:
        """Sets only these fields, since another writer may have changed others in the meantime."""
        self.allocator.update_device(grant_id, n, granted.unit, lambda now: replace(now, **fields))

    def _begin(
        self, grant_id: str, n: int, granted: GrantedDevice, sandbox: Sandbox
    ) -> GrantedDevice:
        """Records the attachment, and what to restore on the host, before the kernel is asked."""
        network, device, exclusive = granted.network, granted.device, self.interfaces.exclusive
        # Names and numbers can change between a grant and a sandbox, as across a reboot. The
        # kubelet keeps giving a unit's pod the node that it was allocated with.
        snapshot = self.monitor.snapshot
        state, grant = snapshot.states.get(device.name), self.ledger.get(grant_id)
        if state and grant and (grant.claim or state.device.uverbs == device.uverbs):
            device = state.device
        if network and (reason := cautions.unfit(device, network, shared=not granted.exclusive)):
            raise Error(f"it {reason}")
        if exclusive and not granted.exclusive:
            raise Error(
                "it is shared, and in exclusive RDMA netns mode only one pod can see it: set "
                "`shares: 1`, or use hostNetwork"
            )
        moves = network and network.type == "move"
        saved = self.interfaces.save(device, self.ledger.netdevs_in_pods()) if moves else None
        if moves or exclusive:
            self.allocator.vfs.note_use(device)
        ipoib = self.interfaces.save_ipoib(device) if exclusive else None

        def begin(now: GrantedDevice) -> GrantedDevice:
            if now.network != network or now.lacks_address((grant and grant.claim) or sandbox.pod):
                raise Error("it changed hands meanwhile. The kubelet will try again")
            if grant and holder_health.is_replaced(grant, now, device, snapshot.boot):
                # A container that has started can still open the old nodes, so they stay recorded.
                now = holder_health.brought_up_to_date(now, device)
            attachment = Attachment(sandbox=sandbox, saved=saved, ipoib=ipoib)
            return replace(
                now,
                device=device,
                attachment=attachment,
                netdev_moved=bool(saved),
                device_moved=exclusive,
            )

        return self.allocator.update_device(grant_id, n, granted.unit, begin)

    def _detach(self, grant_id: str, n: int) -> None:
        granted = self._device(grant_id, n)
        if granted and granted.attachment:
            # The pause lasts until the ledger is written, or the prober would enter the pod again.
            with self.pause_probes(granted):
                self._take_back(grant_id, n, granted, granted.attachment)

    def _take_back(
        self, grant_id: str, n: int, granted: GrantedDevice, attachment: Attachment
    ) -> None:
        tag = _tag(grant_id, n)
        what = f"{granted.device.label} back from pod {attachment.sandbox.pod}"
        with _explained(f"cannot take {what}"), self._moving(granted):
            back = self.interfaces.leave(granted, attachment, tag)
            if granted.network and granted.network.vlan and self._is_last_on_vlan(granted):
                self.interfaces.remove_vlan(granted.device, granted.network.vlan)
        if back:
            log.info("took %s", what)
        elif (
            self.clock.now() - self._awaited_since.setdefault(tag, self.clock.now())
            < RETURN_SECONDS
        ):
            raise Error(f"waiting for the kernel to give {what}")
        else:
            log.error("the kernel never gave %s: see `ip link` and `rdma dev` on the node", what)
        self._awaited_since.pop(tag, None)
        cleared: dict[str, Any] = {"attachment": None, "netdev_moved": False, "device_moved": False}
        if granted.auto_network:  # The next sandbox gets a choice of its own.
            cleared |= {"network": None, "address": "", "address_holder": None}
        self._note(grant_id, n, granted, **cleared)

    def _moving(self, granted: GrantedDevice) -> contextlib.AbstractContextManager[None]:
        moves = self.monitor.moves
        return moves.moving(granted.device) if granted.netdev_moved else contextlib.nullcontext()

    def _is_last_on_vlan(self, granted: GrantedDevice) -> bool:
        def place(each: GrantedDevice) -> object:
            return each.attachment and each.network and (each.device.netdev, each.network.vlan)

        return sum(place(each) == place(granted) for each in self.ledger.holdings()) == 1

    def _devices(self, grant_id: str) -> list[tuple[int, GrantedDevice]]:
        grant = self.ledger.get(grant_id)
        return list(enumerate(grant.holdings)) if grant else []

    def _device(self, grant_id: str, n: int) -> GrantedDevice | None:
        return dict(self._devices(grant_id)).get(n)


def _tag(grant_id: str, n: int) -> str:
    return "rdma" + hashlib.sha256(f"{grant_id}/{n}".encode()).hexdigest()[:11]


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        with exhaustion.refusing():
            yield
    except OSError as error:
        raise Error(f"{what}: {error.strerror or error}. See the node's kernel log") from error
    except Error as error:
        raise Error(f"{what}: {error}") from error
