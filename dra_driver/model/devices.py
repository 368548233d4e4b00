"""Devices, their links, and the terms on which they are offered."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from dra_driver.model.attributes import COMPUTE, Value
from dra_driver.model.conditions import Condition, Conditions, Reason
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
    state: int | None = None  # A PortState, or None if the file cannot be read.
    physical_state: str = ""  # Read only while the port is not active, as in "Polling".
    rate_gbps: float = 0
    downs: tuple[int | None, ...] = ()  # The port's drops, then the carrier's. Both can be reset.
    physical_downs: int | None = None  # Unlike the carrier's total, retuning does not raise it.
    lost: tuple[str, ...] = ()  # Other ports, bond members or planes that are down.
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
    board: str = ""  # Tells apart the cards that are built on one chip.
    used_ports: tuple[int, ...] = ()  # Ports that are active, or are known to have been.
    planes: str = ""  # A management-only sub-device that has a port for each plane.
    gid_slots: int = 0
    pcie_shortfall: str = ""  # How its PCIe link is narrower or slower than it can be.
    pcie_certain: bool = False  # No slot could explain that shortfall.
    unusable: str = ""  # Why it can never carry RDMA between nodes.

    @property
    def kernel_name(self) -> str:
        return str(self.attributes["rdmaDevice"])

    @property
    def netdev(self) -> str:
        return str(self.attributes["ifName"])

    @property
    def cabled_netdev(self) -> str:
        """Returns the netdev that has the cable. For a bond, that is its first member."""
        members = sorted(set(self.netdevs) - {self.netdev}) if self.bonded else []
        return members[0] if members else self.netdev

    @property
    def function(self) -> str:
        """Returns the address of its physical function, or its name if it is not on PCI."""
        own = self.pci_path[-1] if self.pci_path else self.name
        return str(self.attributes.get("pfAddress") or own)

    @property
    def card(self) -> str:
        """Returns what the physical functions of one card have in common."""
        return self.function[:-2] if self.pci_path else self.function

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


@dataclass(frozen=True, kw_only=True, slots=True)
class DeviceState:
    """DeviceState is a device together with its group and its health."""

    device: Device  # with its group's attributes
    link: Link = Link()
    group: Group | None = None
    pools: tuple[Pool, ...] = ()
    conditions: Conditions = Conditions()
    unavailable_reason: str = ""  # Why the config or the hardware keeps it from ever being offered.
    role: str = COMPUTE  # Unlike the attribute, this field is never left out or replaced.
    vf_index: int = 0  # A VF's place among the VFs of its port that are offered.

    @property
    def offered(self) -> bool:
        return not self.unavailable_reason

    @property
    def gone(self) -> bool:
        return self.conditions.find(Reason.GONE, Reason.MISSING) is not None

    def with_conditions(self, found: Iterable[Condition]) -> "DeviceState":
        conditions = Conditions.of(found, self.group.tolerate if self.group else ())
        return self if conditions == self.conditions else replace(self, conditions=conditions)

    @property
    def shares(self) -> int:
        return self.group.shares if self.group else 1

    @property
    def for_claims(self) -> bool:
        return self.offered and self.group is not None and self.group.dra

    def is_offered_as(self, resource_name: str) -> bool:
        return self.offered and self.group is not None and self.group.resource_name == resource_name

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
