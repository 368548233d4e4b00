"""The interface that a group gives its holders, and the host's state that it displaces."""

from dataclasses import dataclass

from dra_driver.model.stored import Stored


@dataclass(frozen=True, kw_only=True, slots=True)
class Route(Stored):
    destination: str
    gateway: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Network(Stored):
    """The netdev that a group's holders get."""

    type: str  # macvlan, ipvlan or move
    subnet: str = ""
    range_start: str = ""
    range_end: str = ""
    gateway: str = ""
    routes: tuple[Route, ...] = ()
    mtu: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class HostRoute(Stored):
    destination: str
    gateway: str = ""
    source: str = ""
    table: int = 254
    metric: int = 0
    scope: int = 0
    protocol: int = 0
    onlink: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Netdev(Stored):
    """A netdev as the host had it. The kernel forgets most of this when it changes namespace."""

    name: str
    kind: str = ""  # such as "veth" or "ipoib"; empty for hardware
    mac: str = ""
    alias: str = ""
    mtu: int = 0
    up: bool = False
    addresses: tuple[str, ...] = ()
    routes: tuple[HostRoute, ...] = ()
