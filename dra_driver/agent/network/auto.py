"""Chooses a sandbox's interface under `network: {type: auto}`, and tells a pod that gets none.

The choice is made when the sandbox exists, since it depends on the pod and on what the host uses
then. It goes in the grant as an ordinary network, and is attached like one.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from dra_driver.agent.network.attachments import Attachments
from dra_driver.config import cautions, host_subnet
from dra_driver.kube.events import Recorder, pod_subject
from dra_driver.model import HOST_SUBNET, Error, Grant, GrantedDevice, Network, Sandbox
from dra_driver.runtime import exhaustion

log = logging.getLogger(__name__)

NO_INTERFACE = "RdmaNoInterface"
_REMEMBERED = 256  # The API lets this many pods share a claim.


class _Declined(NamedTuple):
    why: str
    expected: bool = False  # The pod misses nothing, unless its claim names an interface.


@dataclass
class AutoNetwork:
    """AutoNetwork never refuses a pod for its network. It settles each device once a sandbox."""

    attachments: Attachments
    recorder: Recorder | None
    node_addresses: Callable[[], Collection[str]]

    def __post_init__(self) -> None:
        self._interfaces, self._ledger = self.attachments.interfaces, self.attachments.ledger
        self._lock = threading.Lock()

    def is_open(self, granted: GrantedDevice, sandbox: Sandbox) -> bool:
        """Returns whether the sandbox has neither its interface nor the news that it gets none."""
        had = granted.attachment
        if had and had.sandbox.id == sandbox.id and (had.ready or had.lost):
            return False
        asks = granted.auto_network or (granted.parameters.interface_name and not granted.network)
        return bool(asks) and sandbox.id not in granted.without_interface

    def attach(self, grant_id: str, n: int, sandbox: Sandbox, live: Callable[[], bool]) -> None:
        """Raises Error only while the device is on its way back from an earlier pod."""
        with self._lock:
            grant = self._ledger.get(grant_id)
            if not (grant and n < len(grant.holdings) and live()):
                return
            granted = grant.holdings[n]
            if not self.is_open(granted, sandbox):
                return
            try:
                with exhaustion.refusing():
                    choice = self._choose(grant, granted, sandbox)
            except OSError as error:
                choice = _Declined(f"the agent cannot read the NIC ({error}): see the kernel's log")
            while isinstance(choice, Network):
                try:
                    self._give(grant, n, choice, sandbox, live)
                    return
                except Error as error:
                    now = self._ledger.get(grant_id)
                    if not now or now.holdings[n].attachment:
                        raise
                    choice = _instead_of(choice, granted, error)
            self._decline(grant, n, sandbox, choice)

    def _choose(
        self, grant: Grant, granted: GrantedDevice, sandbox: Sandbox
    ) -> Network | _Declined:
        snapshot, had = self.attachments.monitor.snapshot, granted.attachment
        device, network = snapshot.device(granted), granted.auto_network
        transport = device.attributes.get("transport")
        if not network:
            return _Declined("its claim or its group asks for none: see the group's `network`")
        if self._interfaces.on_host_network(sandbox):
            return _Declined("the pod has hostNetwork", expected=True)
        if had and granted.network and had.sandbox.id == sandbox.id:
            return granted.network  # An earlier agent was cut off while it attached this.
        if sandbox.multus:
            return _Declined("the pod gets its interfaces from Multus", expected=True)
        if transport not in ("roce", "ib") or (transport == "ib" and not device.netdev):
            return _Declined("the NIC is neither RoCE nor IPoIB", expected=True)
        if grant.claim and (had or len(grant.pods) > 1):
            why = "several pods share its claim: give each its own, from a ResourceClaimTemplate"
            return _Declined(why, expected=transport == "ib")
        if had:
            raise Error(
                f"cannot give {device.label} to pod {sandbox.pod}: pod {had.sandbox.pod} still "
                "has it. This one starts when that has ended"
            )
        if self._interfaces.has_interface_on(sandbox, device):
            return _Declined("the pod has an interface on that NIC already", expected=True)
        if not self._interfaces.has_netdev(device):
            return _Declined("its netdev is not on the host: run `rdma-dra doctor` on the node")
        if transport == "ib":
            return replace(network, type="ipoib")
        state = snapshot.states.get(device.name)
        role, shared = state.role if state else "", not granted.exclusive
        reason = cautions.why_never_moved(device, shared=shared, role=role)
        if not (reason := reason or self._interfaces.why_in_use(device, self.node_addresses())):
            return self._move(network, granted)
        if network.subnet:
            return replace(network, pkey=0)
        return _Declined(
            f"{device.netdev} {reason}, so it stays on the host: {cautions.NEEDS_RANGE}"
        )

    def _move(self, network: Network, granted: GrantedDevice) -> Network:
        """The netdev keeps its own addresses, and takes one of the range only if it has none."""
        if network.subnet not in ("", HOST_SUBNET):
            netdev = self._interfaces.describe(self.attachments.monitor.snapshot.device(granted))
            if not (netdev and host_subnet.primary(netdev)):
                return replace(network, type="move", pkey=0)
        return Network(type="move", mtu=network.mtu)

    def _give(
        self, grant: Grant, n: int, network: Network, sandbox: Sandbox, live: Callable[[], bool]
    ) -> None:
        def choose(now: GrantedDevice) -> GrantedDevice:
            if now.attachment:
                return now
            return replace(now, network=network, address="", address_holder=None)

        self.attachments.allocator.update_device(grant.id, n, grant.holdings[n].unit, choose)
        self.attachments.assign_addresses(grant.id, sandbox.pod)
        self.attachments.attach(grant.id, n, sandbox, live)

    def _decline(self, grant: Grant, n: int, sandbox: Sandbox, declined: _Declined) -> None:
        def note(now: GrantedDevice) -> GrantedDevice:
            now = replace(
                now, without_interface=(*now.without_interface, sandbox.id)[-_REMEMBERED:]
            )
            if now.attachment:
                return now
            return replace(now, network=None, address="", address_holder=None)

        granted, pod = grant.holdings[n], sandbox.pod
        with contextlib.suppress(Error):  # Without the record, the next container asks again.
            self.attachments.allocator.update_device(grant.id, n, granted.unit, note)
        name = granted.parameters.interface_name
        if declined.expected and not name:
            return
        unused = f", and `interfaceName: {name}` has no effect" if name else ""
        message = (
            f"it has no interface on {granted.device.label}{unused}. The cause: {declined.why}"
        )
        log.warning("pod %s: %s", pod, message)
        if self.recorder:
            topic = f"{NO_INTERFACE}/{granted.unit}"
            self.recorder.record(pod_subject(pod), NO_INTERFACE, message, topic=topic)


def _instead_of(failed: Network, granted: GrantedDevice, error: Error) -> Network | _Declined:
    """Some netdevs refuse to move, as the uplink of a NIC in switchdev mode does."""
    if failed.type != "move":
        return _Declined(f"{error}. To do without one, set `network: {{type: none}}`")
    if granted.auto_network and granted.auto_network.subnet:
        return replace(granted.auto_network, pkey=0)
    return _Declined(f"{error}. Or {cautions.NEEDS_RANGE}")
