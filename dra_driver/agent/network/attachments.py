"""Puts each holding's interface and RDMA device into its pod's sandbox, and takes them back.

The ledger records an attachment before the kernel is asked for it, and forgets it only once all is
back, so any agent can finish what another began.
"""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.network import interfaces
from dra_driver.agent.network.ipam import Ipam
from dra_driver.health import holder_health
from dra_driver.model import (
    Attachment,
    DeviceState,
    Error,
    Grant,
    GrantedDevice,
    Network,
    Ref,
    Sandbox,
)
from dra_driver.runtime import exhaustion

log = logging.getLogger(__name__)

# The kernel empties a dead namespace within seconds. What has not returned by now was unplugged.
RETURN_SECONDS = 30.0
SHARED_MODE = "run `rdma system set netns shared` on the node"


class NriStatus(Protocol):
    """NriStatus says whether the container runtime will tell us of a new pod."""

    @property
    def problem(self) -> str:
        """Returns "" while it will, and otherwise the cause and the cure."""


class Attachments:
    """Attachments keeps the kernel and the ledger in step about what is in which sandbox.

    Only `needed`, `check` and `refusal` may be called inside a ledger transaction.
    """

    def __init__(
        self,
        *,
        monitor: Monitor,
        ledger: Ledger,
        addresses: Ipam,
        kernel: interfaces.Interfaces,
        nri: NriStatus,
    ) -> None:
        self._monitor = monitor
        self._ledger = ledger
        self._addresses = addresses
        self._kernel = kernel
        self._nri = nri
        self._lock = threading.RLock()
        self._awaited_since: dict[str, float] = {}

    def needed(self, granted: GrantedDevice) -> bool:
        return bool(granted.network) or (not granted.admin and self._kernel.exclusive)

    def refusal(self, state: DeviceState) -> str:
        """Returns why a pod that got this device now would start without its network, or ""."""
        if not (group := state.group):
            return self._refusal(GrantedDevice(unit="", device=state.device), state.shares)
        granted = GrantedDevice(
            unit="",
            device=state.device,
            network=group.network,
            traffic_class=group.traffic_class,
            limits=group.limits,
        )
        return self._refusal(granted, state.shares)

    def check(self, grant: Grant, old: Grant | None) -> None:
        """Raises Error if a claim's pod would not get all that it asked for."""
        if old and old.holdings != grant.holdings and old.attached:
            raise Error(f"{old.holder} still has its earlier devices. The pod starts once it ends")
        for granted in grant.holdings:
            if granted.network and len(grant.pods) > 1:
                raise Error(several_pods(grant, grant.pods))
            if refusal := self._refusal(granted, 1 if granted.exclusive else 2):
                raise Error(refusal)

    @contextlib.contextmanager
    def addresses_for(self, planned: Grant, holder: Ref) -> Iterator[Callable[[Grant], Grant]]:
        """Reserves what `planned` lacks, and yields a function that fills it into a later plan.

        An address that is not in the ledger by the end of the block is released.
        """
        with self._addresses.reserving(planned, holder) as reserve:
            lacking = [
                (n, net) for n, h in enumerate(planned.holdings) if (net := _lacks(h, holder))
            ]
            reserved = [(n, net, reserve(self._resolved(planned, n))) for n, net in lacking]

            def fill(grant: Grant) -> Grant:
                holdings = list(grant.holdings)
                for n, network, address in reserved:
                    if n < len(holdings) and _lacks(holdings[n], holder) == network:
                        holdings[n] = replace(holdings[n], address=address, address_holder=holder)
                if lacks_address(grant := replace(grant, holdings=tuple(holdings)), holder):
                    raise Error(
                        "its group's `network` changed meanwhile. The kubelet will try again"
                    )
                return grant

            yield fill

    def reserve(self, grant_id: str, pod: Ref | None = None) -> None:
        """Gives each holding the address that it lacks. A unit's belongs to `pod`."""
        grant = self._ledger.get(grant_id)
        if not grant or not (holder := grant.claim or pod):
            return
        lacking = [n for n, granted in enumerate(grant.holdings) if _lacks(granted, holder)]
        if not lacking:
            return
        with self._addresses.reserving(grant, holder) as reserve:
            for n in lacking:  # in a full subnet, the last pod's address is the one that we need
                self._drop_address(grant_id, n)
            reserved = {n: reserve(self._resolved(grant, n)) for n in lacking}
            for n, address in reserved.items():
                with self._ledger.transaction():
                    if (granted := self._holding(grant_id, n)) and _lacks(granted, holder):
                        self._put(
                            grant_id, n, replace(granted, address=address, address_holder=holder)
                        )

    def drop_addresses(self, grant: Grant) -> None:
        for n in range(len(grant.holdings)):
            self._drop_address(grant.id, n)
        self._addresses.wake.set()

    def attach(self, grant_id: str, sandbox: Sandbox, live: Callable[[], bool]) -> None:
        """Makes the grant whole in the sandbox, unless `live` says that it stopped meanwhile."""
        with self._changing_kernel():
            for n, granted in self._holdings(grant_id):
                if self.needed(granted) and live():
                    with _explained(f"cannot give {granted.device.label} to pod {sandbox.pod}"):
                        self._attach(grant_id, n, granted, sandbox)

    def repair(self, grant_id: str, live: Callable[[Sandbox], bool]) -> None:
        """Puts back what a driver reload took from a running pod. Raises Error until it has."""
        for n, granted in self._holdings(grant_id):
            had, tag = granted.attachment, _tag(grant_id, n)
            if had and (had.lost or (had.ready and self._kernel.may_have_lost(granted, had))):
                what = f"cannot give {granted.device.label} back to pod {had.sandbox.pod}"
                with self._changing_kernel(), _explained(what):
                    if self._holding(grant_id, n) == granted and live(had.sandbox):
                        self._repair(grant_id, n, granted, had, tag)

    def detach(
        self,
        grant_id: str,
        sandbox_id: str | None = None,
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Takes the grant out of that sandbox, or any. Raises Error until all is back."""
        with self._ledger.transaction():  # the other agent of a rolling update may have attached it
            holdings = self._holdings(grant_id)
        if any(granted.address for _, granted in holdings):
            self._addresses.wake.set()  # a release usually follows
        if not any(granted.attachment for _, granted in holdings):
            return
        failures = []
        with self._changing_kernel():
            for n, granted in self._holdings(grant_id):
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
        assert not self._ledger.in_transaction, "this lock comes before the ledger's"
        with self._lock:
            yield

    def _resolved(self, grant: Grant, n: int) -> Network:
        granted = grant.holdings[n]
        assert granted.network
        with _explained(f"cannot choose an address for {granted.device.label}"):
            return self._kernel.resolve(granted.network, self._monitor.snapshot.device(granted))

    def _refusal(self, granted: GrantedDevice, shares: int) -> str:
        network, device = granted.network, granted.device
        if network and (reason := interfaces.unfit(device, network, shared=shares > 1)):
            return reason
        if device.attributes["transport"] == "efa" and not granted.admin and self._kernel.exclusive:
            return f"{device.label} is EFA, which cannot enter a pod's namespace: {SHARED_MODE}"
        if not (problem := self._nri.problem):
            return ""
        needs = {
            "its group's `network`": network,
            "its group's `limits`": granted.limits,
            "its group's `trafficClass`": granted.traffic_class is not None,
            "exclusive RDMA netns mode": self.needed(granted),
        }
        need = next(filter(needs.get, needs), "")
        return need and f"{device.label} needs NRI for {need}, and {problem}"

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
            done = self._kernel.enter(granted, granted.attachment, tag)
        except (OSError, Error):
            with contextlib.suppress(Error):  # the record stays, and so it is tried again
                self._detach(grant_id, n)
            raise
        self._note(grant_id, n, done)
        what = " ".join([done.interface, *done.addresses]).strip() or "its RDMA device"
        log.info("gave pod %s %s, on %s", sandbox.pod, what, granted.device.label)

    def _repair(
        self, grant_id: str, n: int, granted: GrantedDevice, had: Attachment, tag: str
    ) -> None:
        if not had.lost:
            lost = self._kernel.lost_interface(granted, had, tag)
            if not (lost or self._kernel.lost_device(granted, had)):
                return
            self._note(grant_id, n, had := replace(had, ready=False, lost=True))
        state = self._monitor.snapshot.states.get(granted.device.name)
        if not state or state.gone:
            raise Error("the device has not returned")
        # The pod keeps the interface's name, whatever the host now calls the netdev.
        wishes = replace(granted.parameters, interface_name=had.interface)
        done = self._kernel.enter(
            replace(granted, device=state.device, parameters=wishes), had, tag
        )
        self._note(grant_id, n, replace(done, lost=False))
        log.info("gave pod %s its part of %s again", had.sandbox.pod, state.device.label)

    def _note(self, grant_id: str, n: int, attachment: Attachment) -> None:
        """Changes the attachment alone, since a container may have restarted in the meantime."""
        with self._ledger.transaction():
            if granted := self._holding(grant_id, n):
                self._put(grant_id, n, replace(granted, attachment=attachment))

    def _begin(
        self, grant_id: str, n: int, granted: GrantedDevice, sandbox: Sandbox
    ) -> GrantedDevice:
        network, device = granted.network, granted.device
        # Names and numbers can change between a grant and a sandbox, as across a reboot. The
        # kubelet keeps giving a unit's pod the node that it was allocated with.
        snapshot = self._monitor.snapshot
        state, grant = snapshot.states.get(device.name), self._ledger.get(grant_id)
        if state and grant and (grant.claim or state.device.uverbs == device.uverbs):
            device = state.device
        if state and grant and holder_health.is_replaced(grant, granted, device, snapshot.boot):
            # Whether or not the pod has started, this must not hide what it may still open.
            granted = holder_health.brought_up_to_date(granted, device)
        if network and (reason := interfaces.unfit(device, network, shared=not granted.exclusive)):
            raise Error(reason)
        if _lacks(granted, (grant and grant.claim) or sandbox.pod):
            raise Error(
                "it changed hands meanwhile, and has no address. The kubelet will try again"
            )
        if self._kernel.exclusive and not granted.exclusive:
            raise Error(
                "it is shared, and in exclusive RDMA netns mode only one pod can see it: set "
                "`shares: 1`, or use hostNetwork"
            )
        saved = self._kernel.save(device) if network and network.type == "move" else None
        ipoib = self._kernel.save_ipoib(device) if self._kernel.exclusive else None
        granted = replace(
            granted,
            device=device,
            attachment=Attachment(sandbox=sandbox, saved=saved, ipoib=ipoib),
            netdev_moved=bool(saved),
            device_moved=self._kernel.exclusive,
        )
        self._put(grant_id, n, granted)
        return granted

    def _detach(self, grant_id: str, n: int) -> None:
        granted, tag = self._holding(grant_id, n), _tag(grant_id, n)
        if not granted or not (attachment := granted.attachment):
            return
        what = f"{granted.device.label} back from pod {attachment.sandbox.pod}"
        with _explained(f"cannot take {what}"):
            back = self._kernel.leave(granted, attachment, tag)
            if granted.network and granted.network.vlan and self._is_last_on_vlan(granted):
                self._kernel.remove_vlan(granted.device, granted.network.vlan)
        if back:
            log.info("took %s", what)
        elif (
            time.monotonic() - self._awaited_since.setdefault(tag, time.monotonic())
            < RETURN_SECONDS
        ):
            raise Error(f"waiting for the kernel to give {what}")
        else:
            log.error("the kernel never gave %s: see `ip link` and `rdma dev` on the node", what)
        self._awaited_since.pop(tag, None)
        gone = replace(granted, attachment=None, netdev_moved=False, device_moved=False)
        self._put(grant_id, n, gone)

    def _is_last_on_vlan(self, granted: GrantedDevice) -> bool:
        def place(each: GrantedDevice) -> object:
            return each.attachment and each.network and (each.device.netdev, each.network.vlan)

        everyone = (each for grant in self._ledger.grants() for each in grant.holdings)
        return sum(place(each) == place(granted) for each in everyone) == 1

    def _drop_address(self, grant_id: str, n: int) -> None:
        with self._ledger.transaction():
            if (granted := self._holding(grant_id, n)) and not granted.attachment:
                self._put(grant_id, n, replace(granted, address="", address_holder=None))

    def _holdings(self, grant_id: str) -> list[tuple[int, GrantedDevice]]:
        grant = self._ledger.get(grant_id)
        return list(enumerate(grant.holdings)) if grant else []

    def _holding(self, grant_id: str, n: int) -> GrantedDevice | None:
        return dict(self._holdings(grant_id)).get(n)

    def _put(self, grant_id: str, n: int, granted: GrantedDevice) -> None:
        with self._ledger.transaction():
            grant = self._ledger.get(grant_id)
            if not grant or [h.unit for h in grant.holdings[n : n + 1]] != [granted.unit]:
                raise Error(f"{granted.device.label} was released meanwhile")
            if grant.holdings[n] != granted:
                holdings = (*grant.holdings[:n], granted, *grant.holdings[n + 1 :])
                self._ledger.put(replace(grant, holdings=holdings))


def several_pods(grant: Grant, pods: tuple[Ref, ...]) -> str:
    return (
        f"claim {grant.claim} is used by several pods ({', '.join(map(str, pods))}), but its "
        "interface can be in only one: give each pod its own claim through a "
        "ResourceClaimTemplate, or set `attachNetwork: false`"
    )


def lacks_address(grant: Grant, holder: Ref) -> bool:
    return any(_lacks(granted, holder) for granted in grant.holdings)


def _lacks(granted: GrantedDevice, holder: Ref) -> Network | None:
    """Returns the network from which the holding needs an address for `holder`."""
    owned = granted.address_holder and granted.address_holder.uid == holder.uid
    if granted.network and granted.network.subnet and not owned and not granted.attachment:
        return granted.network
    return None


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
