"""The driver's nouns, as frozen values with no I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum

DRIVER = "rdma.dra.internal"
# On a ResourceSlice: a JSON list of the node's devices that cannot be claimed now, and why.
WITHHELD_ANNOTATION = f"{DRIVER}/withheld"
UNHEALTHY_TAINT = f"{DRIVER}/unhealthy"

PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
PCI_BUS_ID = "resource.kubernetes.io/pciBusID"
NUMA_NODE = "resource.kubernetes.io/numaNode"

Value = str | int | bool

# A CEL selector that reads a missing attribute aborts the whole allocation, so every device has
# all of these. Each maps to its value when unknown.
ATTRIBUTES: Mapping[str, Value] = {
    "rdmaDevice": "",
    "ifName": "",
    "linkLayer": "Unknown",
    "transport": "",
    "rateGbps": 0,
    "mtu": 0,
    "ports": 0,
    "vendorID": "",
    "deviceID": "",
    "kernelDriver": "",
    "firmware": "",
    "nodeGUID": "",
    "subnetPrefix": "",
    "pkeys": "",
    "isVF": False,
    "pfAddress": "",
    "defaultRoute": False,
    "pcieSwitch": "",
    "nearestGPU": "",
    "group": "",
    "shared": False,
}
# These are left out when unknown, so that matchAttribute never matches two unknowns.
STANDARD_ATTRIBUTES: Mapping[str, Value] = {PCIE_ROOT: "", PCI_BUS_ID: "", NUMA_NODE: 0}
MAX_ATTRIBUTE_LENGTH = 64


class Error(Exception):
    """A failure whose message names the cause and the cure, and is fit to show as it is."""


class UsageError(Error):
    """A bad flag or config."""


class PortState(IntEnum):
    """The numbers in a port's `state` file."""

    NOP = 0
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4
    ACTIVE_DEFER = 5


@dataclass(frozen=True, kw_only=True, slots=True)
class Link:
    """One reading of a device's lowest-numbered active port, or else its first."""

    port: int = 1
    state: int | None = None  # a PortState; None if unreadable
    physical_state: str = ""  # such as "Polling"; read only when the port is not active
    rate_gbps: float = 0
    downs: tuple[int | None, ...] = ()  # running totals of drops, which saturate and are reset

    @property
    def active(self) -> bool:
        return self.state in (PortState.ACTIVE, PortState.ACTIVE_DEFER)


@dataclass(frozen=True, slots=True)
class DeviceNode:
    """A character device, at the path that both the host and a container know it by."""

    path: str
    major: int = 0  # 0 if unknown
    minor: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    """An entry of /sys/class/infiniband."""

    name: str  # a DNS label that survives reboots and kernel renames
    attributes: Mapping[str, Value]
    port: int = 1  # the one that the attributes describe
    uverbs: DeviceNode | None = None
    rdma_cm: DeviceNode | None = None
    umad: tuple[DeviceNode, ...] = ()
    legacy_nodes: tuple[DeviceNode, ...] = ()  # issm and ucm, for shared-plugin pools alone
    netdevs: tuple[str, ...] = ()  # of every port, bond members included
    bonded: bool = False  # `ifName` is a bond or a member of one
    pci_path: tuple[str, ...] = ()  # the root complex, each bridge, then the function

    @property
    def kernel_name(self) -> str:
        return str(self.attributes["rdmaDevice"])

    @property
    def netdev(self) -> str:
        return str(self.attributes["ifName"])

    @property
    def simulated(self) -> bool:
        return bool(self.attributes.get("simulated"))

    @property
    def label(self) -> str:
        """Every name that an operator might search for, for messages."""
        return f"{self.name} ({', '.join(filter(None, (self.kernel_name, self.netdev)))})"

    @property
    def variable(self) -> tuple[str, str]:
        """Its environment variable. The name is unique because CDI never merges variables."""
        name = self.name.upper().replace("-", "_")
        return f"RDMA_DEVICE_{name}", f"{self.kernel_name}:{self.port}"

    def nodes(self, *, management: bool = False) -> tuple[DeviceNode, ...]:
        """What a container that holds this device gets."""
        if not self.uverbs:
            return ()
        umad = self.umad if management else ()
        return (self.uverbs, *umad, *filter(None, [self.rdma_cm]))

    @property
    def pool_nodes(self) -> tuple[DeviceNode, ...]:
        """What a container gets from a shared-plugin pool: every node that the device has."""
        return (*self.nodes(management=True), *self.legacy_nodes)


class Reason(StrEnum):
    """Why a device cannot be had. These appear in taints, Events, conditions and metrics."""

    LINK_DOWN = "LinkDown"
    NO_SUBNET_MANAGER = "NoSubnetManager"
    SLOW_LINK = "SlowLink"
    FLAPPING = "Flapping"
    RECOVERING = "Recovering"
    UNRESPONSIVE = "Unresponsive"
    GONE = "DeviceGone"
    # The rest are no fault of the link.
    HELD = "Held"
    EXTENDED_RESOURCE_ONLY = "ExtendedResourceOnly"


@dataclass(frozen=True, slots=True)
class Fault:
    reason: Reason
    message: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    destination: str
    gateway: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Network:
    """The netdev that a group's holders get."""

    type: str  # macvlan, ipvlan or move
    subnet: str = ""
    range_start: str = ""
    range_end: str = ""
    gateway: str = ""
    routes: tuple[Route, ...] = ()
    mtu: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Group:
    """A set of devices and the terms on which they are offered."""

    name: str
    match: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    exclude: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    resource_name: str = ""
    dra: bool = True
    shares: int = 1
    min_rate_gbps: float = 0
    management: bool = False
    attributes: Mapping[str, Value] = field(default_factory=dict)
    network: Network | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Pool:
    """A k8s-rdma-shared-dev-plugin resource: `units` tickets, each good for all of its NICs."""

    resource_name: str
    units: int = 0
    selectors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Config:
    """A node's config: groups if it is native, pools if it is the shared plugin's."""

    groups: tuple[Group, ...] = ()
    pools: tuple[Pool, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Parameters:
    """A claim's or class's RdmaConfig."""

    interface_name: str = ""
    attach_network: bool = True
    nccl_env: bool = True


@dataclass(frozen=True, kw_only=True, slots=True)
class Offer:
    """A device as the config and its link make it."""

    device: Device  # with its group's attributes
    link: Link = Link()
    group: Group | None = None
    pools: tuple[Pool, ...] = ()
    fault: Fault | None = None
    refusal: str = ""  # why it is not offered

    @property
    def offered(self) -> bool:
        return not self.refusal

    @property
    def gone(self) -> bool:
        return self.fault is not None and self.fault.reason is Reason.GONE

    @property
    def shares(self) -> int:
        return self.group.shares if self.group else 1

    @property
    def for_claims(self) -> bool:
        return self.offered and self.group is not None and self.group.dra

    @property
    def management(self) -> bool:
        return self.group is not None and self.group.management

    @property
    def min_rate_gbps(self) -> float:
        return self.group.min_rate_gbps if self.group else 0

    @property
    def units(self) -> tuple[str, ...]:
        """The names of its shares: device-plugin IDs, and replicas in a ResourceSlice."""
        name = self.device.name
        return (name,) if self.shares == 1 else tuple(f"{name}-s{n}" for n in range(self.shares))


_SHARE_SUFFIX = re.compile(r"-s\d+$")


def device_of(unit: str) -> str:
    """The device that a unit is a share of. No device's own name ends like a share's."""
    return _SHARE_SUFFIX.sub("", unit)


@dataclass(frozen=True, kw_only=True, slots=True)
class Ref:
    """A ResourceClaim or a pod. The kubelet sometimes tells only the UID, or only the name."""

    uid: str = ""
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid


@dataclass(frozen=True, kw_only=True, slots=True)
class HostRoute:
    destination: str
    gateway: str = ""
    source: str = ""
    table: int = 254
    metric: int = 0
    scope: int = 0
    protocol: int = 0
    onlink: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Netdev:
    """A netdev as the host had it. The kernel forgets most of this when it changes namespace."""

    name: str
    kind: str = ""  # such as "veth" or "ipoib"; empty for hardware
    mac: str = ""
    alias: str = ""
    mtu: int = 0
    up: bool = False
    addresses: tuple[str, ...] = ()
    routes: tuple[HostRoute, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Sandbox:
    """One life of a pod's network namespace."""

    id: str
    pod: Ref
    netns: str = ""  # a path on the host; empty for a host-network pod


@dataclass(frozen=True, kw_only=True, slots=True)
class Attachment:
    """A holding's presence in a sandbox. It is recorded before anything is moved or made."""

    sandbox: Sandbox
    saved: Netdev | None = None  # what to restore after a `move`
    ready: bool = False
    interface: str = ""  # this and the rest are known once it is ready
    mac: str = ""
    addresses: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Holding:
    """One allocation result or device-plugin unit, on the terms in force when it was granted."""

    unit: str  # the name that the scheduler or the kubelet chose
    device: Device  # a copy, for when the device is gone or inside a pod
    exclusive: bool = True
    management: bool = False
    request: str = ""
    share_id: str = ""
    admin: bool = False  # adminAccess: takes no hold, netdev or address
    parameters: Parameters = Parameters()
    network: Network | None = None
    netdev_moved: bool = False  # set before the netdev enters a pod, cleared once it is back
    device_moved: bool = False  # likewise for the RDMA device, in exclusive netns mode
    address: str = ""  # reserved as an IPAddress; with its prefix length
    address_holder: Ref | None = None  # the claim or pod that the IPAddress names
    attachment: Attachment | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Grant:
    """What one claim holds, or one unit of an extended resource: a file in the ledger."""

    holdings: tuple[Holding, ...]
    claim: Ref | None = None
    resource_name: str = ""
    pods: tuple[Ref, ...] = ()
    granted_at: float = 0  # Unix time

    @property
    def id(self) -> str:
        return (
            claim_grant_id(self.claim.uid) if self.claim else unit_grant_id(self.holdings[0].unit)
        )

    @property
    def attached(self) -> bool:
        """Part of it is in a sandbox, or not yet back from one."""
        return any(holding.attachment for holding in self.holdings)

    @property
    def holder(self) -> str:
        """Who holds it, for messages."""
        pods = ", ".join(map(str, self.pods))
        if self.claim:
            return f"claim {self.claim}" + (f" (pod {pods})" if pods else "")
        return f"{f'pod {pods}' if pods else 'a pod'} through {self.resource_name}"


def claim_grant_id(uid: str) -> str:
    return f"claim-{uid}"


def unit_grant_id(unit: str) -> str:
    return f"unit-{unit}"
