"""The interface that a group gives its holders, and the host's state that it displaces."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_driver.model.stored import Stored

HOST_SUBNET = "host"  # This `subnet` stands for the one that each NIC has on its own host.


@dataclass(frozen=True, kw_only=True, slots=True)
class Route(Stored):
    """Route leads a pod to another subnet, by the network's gateway unless it names its own."""

    destination: str
    gateway: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Network(Stored):
    """Network describes the interface that each holder of a group's devices gets."""

    type: str  # macvlan, ipvlan, ipoib or move
    subnet: str = ""
    range_start: str = ""  # With HOST_SUBNET, these two are offsets in decimal.
    range_end: str = ""
    gateway: str = ""
    routes: tuple[Route, ...] = ()
    mtu: int = 0
    vlan: int = 0
    pkey: int = 0  # This is an IPoIB child's partition, without the membership bit.


@dataclass(frozen=True, kw_only=True, slots=True)
class HostRoute(Stored):
    """HostRoute is a route as the kernel has it, with all that it takes to make it again."""

    destination: str
    gateway: str = ""
    source: str = ""
    table: int = 254
    metric: int = 0
    scope: int = 0
    protocol: int = 0
    onlink: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class NextHop(Stored):
    """NextHop is one path of a route."""

    netdev: str
    weight: int = 1
    onlink: bool = False
    attributes: str = ""  # Its netlink attributes in hex, such as the gateway.


@dataclass(frozen=True, kw_only=True, slots=True)
class SavedRoute(Stored):
    """SavedRoute is a route's netlink message in hex, and the next hops that were taken from it."""

    message: str
    hops: tuple[NextHop, ...] = ()
    first: bool = False  # It came before other routes with its destination and metric.


@dataclass(frozen=True, kw_only=True, slots=True)
class IpConfig(Stored):
    """IpConfig is all that a move erases. Addresses, rules and neighbours are netlink, in hex."""

    index: int = 0
    saved_at: float = 0  # Lifetimes count from this Unix time.
    addresses: tuple[str, ...] = ()
    routes: tuple[SavedRoute, ...] = ()
    rules: tuple[str, ...] = ()
    neighbours: tuple[str, ...] = ()
    sysctls: Mapping[str, str] = field(default_factory=dict)
    tuned: tuple[str, ...] = ()  # These sysctls differed from the host's defaults.


@dataclass(frozen=True, kw_only=True, slots=True)
class Netdev(Stored):
    """Netdev is an interface as the host had it. The kernel forgets most of this in a move."""

    name: str
    kind: str = ""  # such as "veth" or "ipoib"; empty for hardware
    mac: str = ""
    alias: str = ""
    mtu: int = 0
    up: bool = False
    addresses: tuple[str, ...] = ()
    routes: tuple[HostRoute, ...] = ()
    leased: tuple[str, ...] = ()  # A router's advertisements gave it these IPv6 addresses.
    router: str = ""  # This router advertised a default route.
    ip_config: IpConfig | None = None  # 0.1.0 restores only the plain addresses and routes above.
