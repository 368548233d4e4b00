"""Devices, their links and faults, and the terms on which they are offered."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, StrEnum

from dra_driver.model.attributes import COMPUTE, Value
from dra_driver.model.config import Group, Pool
from dra_driver.model.stored import Stored

_SUB_FUNCTION = re.compile(r"pci-.*-sf\d+")


class PortState(IntEnum):
    """PortState names the numbers in a port's `state` file."""

    NOP = 0
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4
    ACTIVE_DEFER = 5


@dataclass(frozen=True, kw_only=True, slots=True)
class Link:
    """Link is one reading of the port that describes a device, and of its other parts."""

    port: int = 1
    state: int | None = None  # This is a PortState, or None if the file cannot be read.
    physical_state: str = ""  # It is read only while the port is not active, as in "Polling".
    rate_gbps: float = 0
    downs: tuple[int | None, ...] = ()  # These totals of drops saturate, and can be reset.
    lost: tuple[str, ...] = ()  # These other ports, bond members or planes are down.
    switched_off: bool = False  # Its Ethernet netdev is administratively down.

    @property
    def active(self) -> bool:
        return self.state in (PortState.ACTIVE, PortState.ACTIVE_DEFER)


@dataclass(frozen=True, slots=True)
class DeviceNode(Stored):
    """DeviceNode is a character device, at the path that the host and a container both use."""

    path: str
    major: int = 0  # 0 if unknown
    minor: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Device(Stored):
    """Device is one entry of /sys/class/infiniband, under a name that outlasts reboots."""

    name: str  # a DNS label that survives reboots and kernel renames
    attributes: Mapping[str, Value]
    port: int = 1  # the one that the attributes describe
    uverbs: DeviceNode | None = None
    rdma_cm: DeviceNode | None = None
    umad: tuple[DeviceNode, ...] = ()
    legacy_nodes: tuple[DeviceNode, ...] = ()  # issm and ucm, for shared-plugin pools alone
    netdevs: tuple[str, ...] = ()  # of every port, bond members included
    bonded: bool = False  # `ifName` is a bond or a member of one
    pci_path: tuple[str, ...] = ()  # The root complex comes first, and the function last.
    board: str = ""  # This tells apart the cards that are built on one chip.
    used_ports: tuple[int, ...] = ()  # These are active, or are known to have been.
    planes: str = ""  # This management-only sub-device has a port for each plane.
    gid_slots: int = 0
    pcie_shortfall: str = ""  # This says how its PCIe link is narrower or slower than it can be.
    pcie_certain: bool = False  # No slot could explain that shortfall.
    unusable: str = ""  # This says why it can never carry RDMA between nodes.

    @property
    def kernel_name(self) -> str:
        return str(self.attributes["rdmaDevice"])

    @property
    def netdev(self) -> str:
        return str(self.attributes["ifName"])

    @property
    def function(self) -> str:
        """Returns the address of its physical function, or its name if it is not on PCI."""
        own = self.pci_path[-1] if self.pci_path else self.name
        return str(self.attributes.get("pfAddress") or own)

    @property
    def function_name(self) -> str:
        """Returns the device name of its physical function, which is its own unless it is a VF."""
        return "pci-" + re.sub("[:.]", "-", self.function) if self.virtual else self.name

    @property
    def virtual(self) -> bool:
        """Returns whether it is a VF or a sub-function, which software makes and removes."""
        return bool(self.attributes.get("isVF") or _SUB_FUNCTION.fullmatch(self.name))

    @property
    def simulated(self) -> bool:
        return bool(self.attributes.get("simulated"))

    @property
    def label(self) -> str:
        """Returns every name that an operator might search for, for messages."""
        return f"{self.name} ({', '.join(filter(None, (self.kernel_name, self.netdev)))})"

    @property
    def names(self) -> set[str]:
        """Returns all that an operator may call it on a command line."""
        return {self.name, self.kernel_name, self.netdev, *self.netdevs, *self.pci_path[-1:]} - {""}

    @property
    def variable(self) -> tuple[str, str]:
        """Returns its environment variable.

        The name is unique because CDI never merges variables.
        """
        name = self.name.upper().replace("-", "_")
        return f"RDMA_DEVICE_{name}", f"{self.kernel_name}:{self.port}"

    def nodes(self, *, management: bool = False) -> tuple[DeviceNode, ...]:
        """Returns what a container that holds this device gets."""
        if not self.uverbs:
            return ()
        umad = self.umad if management else ()
        return (self.uverbs, *umad, *filter(None, [self.rdma_cm]))

    @property
    def pool_nodes(self) -> tuple[DeviceNode, ...]:
        """Returns what a shared-plugin pool gives a container: every node of the device."""
        return (*self.nodes(management=True), *self.legacy_nodes)


class Reason(StrEnum):
    """Reason says why a device cannot be had, in taints, Events, conditions and metrics."""

    LINK_DOWN = "LinkDown"
    NO_SUBNET_MANAGER = "NoSubnetManager"
    SLOW_LINK = "SlowLink"
    FLAPPING = "Flapping"
    RECOVERING = "Recovering"
    UNRESPONSIVE = "Unresponsive"
    GONE = "DeviceGone"
    DEGRADED = "Degraded"
    ERROR_RATE = "ErrorRate"
    MISSING = "Missing"
    UNREACHABLE = "Unreachable"
    DRIVER_NOT_READY = "DriverNotReady"
    SPARE = "Spare"
    CORDONED = "Cordoned"
    EXPOSED = "Exposed"
    REPLACED = "Replaced"  # Only a holder has this: its container predates a driver reload.
    UNAVAILABLE = "Unavailable"  # A reader says this of a reason from a later release.
    # The rest are no fault of the link.
    HELD = "Held"
    EXTENDED_RESOURCE_ONLY = "ExtendedResourceOnly"


@dataclass(frozen=True, slots=True)
class Fault:
    """Fault is what is wrong with a device. Its message reads "cause: cure"."""

    reason: Reason
    message: str

    @property
    def adjective(self) -> str:
        return "unhealthy" if self.alarming else "out of service"

    @property
    def alarming(self) -> bool:
        """Returns False for a state that withholds a device, but that nobody has to mend."""
        return self.reason not in (Reason.SPARE, Reason.CORDONED)


@dataclass(frozen=True, kw_only=True, slots=True)
class DeviceState:
    """DeviceState is a device together with its group and its health."""

    device: Device  # with its group's attributes
    link: Link = Link()
    group: Group | None = None
    pools: tuple[Pool, ...] = ()
    fault: Fault | None = None
    refusal: str = ""  # This says why it is not offered.
    tolerated: Fault | None = None  # This is reported, but its group does not withhold for it.
    masked: Fault | None = None  # A cordon hides this from the operator, but not from holders.
    role: str = COMPUTE  # Unlike the attribute, this is never left out or replaced.

    @property
    def offered(self) -> bool:
        return not self.refusal

    @property
    def gone(self) -> bool:
        return self.trouble is not None and self.trouble.reason in (Reason.GONE, Reason.MISSING)

    @property
    def exposed(self) -> bool:
        return self.trouble is not None and self.trouble.reason is Reason.EXPOSED

    @property
    def trouble(self) -> Fault | None:
        """Returns what is wrong with the device for a pod that has it, which a cordon is not."""
        return self.masked if self.fault and self.fault.reason is Reason.CORDONED else self.fault

    @property
    def alarm(self) -> Fault | None:
        """Returns the fault that an operator should hear of, whether or not it withholds."""
        return self.fault if self.fault and self.fault.alarming else self.tolerated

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
        """Returns the names of its shares: device-plugin IDs, and replicas in a ResourceSlice."""
        name = self.device.name
        return (name,) if self.shares == 1 else tuple(f"{name}-s{n}" for n in range(self.shares))


_SHARE_SUFFIX = re.compile(r"-s\d+$")


def device_of(unit: str) -> str:
    """Returns the device that a unit is a share of. No device's own name ends like a share's."""
    return _SHARE_SUFFIX.sub("", unit)
