"""Who holds what. These field names are the ledger's keys, so none can be renamed."""

from dataclasses import dataclass

from dra_driver.model.config import Parameters
from dra_driver.model.devices import Device
from dra_driver.model.network import Netdev, Network
from dra_driver.model.stored import Stored

_NAMED_PODS = 4


@dataclass(frozen=True, kw_only=True, slots=True)
class Ref(Stored):
    """Ref names a ResourceClaim or a pod. The kubelet sometimes tells only the UID or the name."""

    uid: str = ""
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid


@dataclass(frozen=True, kw_only=True, slots=True)
class Sandbox(Stored):
    """Sandbox is one life of a pod's network namespace."""

    id: str
    pod: Ref
    netns: str = ""  # a path on the host; empty for a host-network pod
    multus: bool = False  # The pod asks Multus for interfaces.


@dataclass(frozen=True, kw_only=True, slots=True)
class Attachment(Stored):
    """Attachment is a granted device's presence in a sandbox.

    It is recorded before the kernel is asked.
    """

    sandbox: Sandbox
    saved: Netdev | None = None  # what to restore after a `move`
    ipoib: Netdev | None = None  # Each move of the RDMA device destroys this, and makes it anew.
    ready: bool = False
    lost: bool = False  # It was ready, and a driver reload has since taken it from the pod.
    interface: str = ""  # this and the rest are known once it is ready
    mac: str = ""
    addresses: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class GrantedDevice(Stored):
    """GrantedDevice is one unit in a grant, on the terms that were in force when it was granted."""

    unit: str  # the name that the scheduler or the kubelet chose
    device: Device  # a copy, for when the device is gone or inside a pod
    exclusive: bool = True
    management: bool = False
    request: str = ""
    share_id: str = ""
    admin: bool = False  # adminAccess: takes no share, netdev or address
    tolerates: tuple[str, ...] = ()  # The reasons whose taint its request tolerates.
    parameters: Parameters = Parameters()
    network: Network | None = None
    # With `type: auto`, `network` is chosen for one sandbox, and is None before and after that.
    auto_network: Network | None = None
    without_interface: tuple[str, ...] = ()  # The IDs of the latest sandboxes that got none.
    traffic_class: int | None = None
    netdev_moved: bool = False  # set before the netdev enters a pod, cleared once it is back
    device_moved: bool = False  # likewise for the RDMA device, in exclusive netns mode
    address: str = ""  # reserved as an IPAddress; with its prefix length
    address_holder: Ref | None = None  # the claim or pod that the IPAddress names
    attachment: Attachment | None = None
    # After a reload, `device` is what the `restarted` containers have. The others may have these.
    stale_nodes: tuple[str, ...] = ()
    restarted: tuple[str, ...] = ()

    @property
    def required_network(self) -> Network | None:
        """Returns the interface without which its pod must not start."""
        return None if self.auto_network else self.network

    def lacks_address(self, owner: Ref) -> bool:
        """Returns whether it still needs an address that is reserved for this claim or pod."""
        owned = self.address_holder is not None and self.address_holder.uid == owner.uid
        return bool(self.network and self.network.subnet) and not (owned or self.attachment)


@dataclass(frozen=True, kw_only=True, slots=True)
class Grant(Stored):
    """Grant is one file of the ledger: all that a claim holds, or one extended-resource unit."""

    holdings: tuple[GrantedDevice, ...]
    claim: Ref | None = None
    resource_name: str = ""
    pods: tuple[Ref, ...] = ()
    granted_at: float = 0  # A Unix time.
    pod_claim_name: str = ""  # The pod's own name for a claim that was made from a template.
    boot: str = ""  # Its containers were started during this boot of the node, if that is known.

    @property
    def id(self) -> str:
        return (
            claim_grant_id(self.claim.uid) if self.claim else unit_grant_id(self.holdings[0].unit)
        )

    @property
    def attached(self) -> bool:
        """Returns whether part of it is in a sandbox, or not yet back from one."""
        return any(granted.attachment for granted in self.holdings)

    @property
    def holder(self) -> str:
        """Returns who holds it, for messages."""
        pods = ", ".join(map(str, self.pods[:_NAMED_PODS])) + ", ..." * (
            len(self.pods) > _NAMED_PODS
        )
        if self.claim:
            return f"claim {self.claim}" + (f" (pod {pods})" if pods else "")
        return f"{f'pod {pods}' if pods else 'a pod'} through {self.resource_name}"


def claim_grant_id(uid: str) -> str:
    return f"claim-{uid}"


def unit_grant_id(unit: str) -> str:
    return f"unit-{unit}"
