"""Routes of every table, in the calling thread's network namespace.

Next hops name their netdevs, because an index can change as a netdev moves.
"""

import errno
import ipaddress
import socket
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dra_driver.host.net import addresses, netlink, raw_rtnetlink
from dra_driver.host.net.raw_rtnetlink import ROUTE, Message
from dra_driver.model import HostRoute, NextHop, SavedRoute

MAIN_TABLE = 254
KERNEL, ADVERTISED = 2, 9  # The protocols of a route that an address or a router made.

_DESTINATION, _FROM, _NETDEV, _GATEWAY, _METRIC, _SOURCE = 1, 2, 4, 5, 6, 7
_MULTIPATH, _REALM, _CACHE, _TABLE, _VIA, _EXPIRES = 9, 11, 12, 15, 18, 23
_ENCAP_TYPE, _ENCAP = 21, 22
_OF_A_HOP = (_GATEWAY, _VIA, _REALM, _ENCAP_TYPE, _ENCAP)
_UNICAST, _ONLINK, _CLONED = 1, 0x4, 0x200
_HOP = struct.Struct("=HBBi")  # length, flags, weight less one, netdev
_TICKS_PER_SECOND = 100


@dataclass(frozen=True, slots=True)
class Route:
    """Route is a route as the kernel has it. `message` has everything but the next hops."""

    message: Message
    hops: tuple[NextHop, ...]

    @classmethod
    def from_saved(cls, saved: SavedRoute) -> "Route":
        return cls(raw_rtnetlink.parse(ROUTE, bytes.fromhex(saved.message)), saved.hops)

    @property
    def destination(self) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
        anywhere = bytes(4 if self.message.head[0] == socket.AF_INET else 16)
        address = self.message.attributes.get(_DESTINATION, anywhere)
        return ipaddress.ip_network((address, self.message.head[1]), strict=False)

    @property
    def source(self) -> str:
        return _address(self.message.attributes.get(_SOURCE))

    @property
    def table(self) -> int:
        return self.message.number(_TABLE)

    @property
    def metric(self) -> int:
        return self.message.number(_METRIC)

    @property
    def protocol(self) -> int:
        return self.message.head[5]

    @property
    def unicast(self) -> bool:
        return self.message.head[7] == _UNICAST

    @property
    def direct(self) -> bool:
        return not any({_GATEWAY, _VIA} & _attributes(hop).keys() for hop in self.hops)

    @property
    def encapsulates(self) -> bool:
        return any(_ENCAP in _attributes(hop) for hop in self.hops)

    @property
    def key(self) -> object:
        """Routes with one key compete for the same packets."""
        named = (self.message.attributes.get(each) for each in (_DESTINATION, _FROM))
        return self.message.head[:4], *named, self.table, self.metric

    def uses(self, netdev: str) -> bool:
        return any(hop.netdev == netdev for hop in self.hops)

    def shares_a_hop_with(self, other: "Route") -> bool:
        return self.key == other.key and bool(paths(self.hops) & paths(other.hops))

    def through(self, netdev: str) -> "Route":
        return replace(self, hops=tuple(hop for hop in self.hops if hop.netdev == netdev))

    def placed(self, table: int, metric: int) -> "Route":
        return self._with({_TABLE: netlink.u32(table), _METRIC: netlink.u32(metric)})

    def halves(self) -> list["Route"]:
        """Returns the two routes that together lead where this one does."""
        head = self.message.head
        longer = Message(head[:1] + bytes([head[1] + 1]) + head[2:], self.message.attributes)
        route = replace(self, message=longer)
        return [route._with({_DESTINATION: half[0].packed}) for half in self.destination.subnets()]

    def without_source(self) -> "Route":
        return self._with({_SOURCE: b""})

    def lasting(self) -> "Route":
        return self._with({_EXPIRES: b""})

    def aged(self, elapsed: int) -> "Route":
        left = addresses.remaining(self.message.number(_EXPIRES), elapsed)
        return self._with({_EXPIRES: netlink.u32(left)}) if left else self

    def summaries(self) -> list[HostRoute]:
        """Returns one plain route for each next hop."""
        return [
            HostRoute(
                destination=str(self.destination),
                gateway=_address(_attributes(hop).get(_GATEWAY)),
                source=self.source,
                table=self.table,
                metric=self.metric,
                scope=self.message.head[6],
                protocol=self.protocol,
                onlink=hop.onlink,
            )
            for hop in self.hops
        ]

    def _with(self, changes: Mapping[int, bytes]) -> "Route":
        merged = {**self.message.attributes, **changes}
        attributes = {kind: value for kind, value in merged.items() if value}
        return replace(self, message=Message(self.message.head, attributes))


def read() -> list[Route]:
    names = {index: name for name, index in _indexes().items()}
    return [
        _decode(message, names)
        for message in raw_rtnetlink.dump(ROUTE)
        if message.head[0] in raw_rtnetlink.IP_FAMILIES and not _flags(message) & _CLONED
    ]


def add(route: Route, how: int = raw_rtnetlink.APPEND) -> None:
    """Leaves out a source address that is in another namespace, and so would be refused."""
    try:
        raw_rtnetlink.add(ROUTE, _encode(route), how)
    except OSError as error:
        if error.errno != errno.EINVAL or not route.source:
            raise
        raw_rtnetlink.add(ROUTE, _encode(route.without_source()), how)


def spell_out_defaults(table: int) -> None:
    """Adds the halves of the table's default routes. UCX 1.19 skips a route with no destination."""
    own = [route for route in read() if route.table == table and route.unicast]
    present = {route.destination for route in own}
    for default in (route for route in own if not route.destination.prefixlen):
        for half in default.halves():
            if half.destination not in present:
                add(half)


def delete(route: Route) -> None:
    raw_rtnetlink.delete(ROUTE, _encode(route))


def paths(hops: Iterable[NextHop]) -> set[tuple[str, str]]:
    """Leaves out the weights, which the kernel does not report for a route with one hop."""
    return {(hop.netdev, hop.attributes) for hop in hops}


def _decode(message: Message, names: Mapping[int, str]) -> Route:
    def hop(index: int, flags: int, weight: int, attributes: Mapping[int, bytes]) -> NextHop:
        own = {kind: attributes[kind] for kind in _OF_A_HOP if kind in attributes}
        return NextHop(
            netdev=names.get(index, ""),
            weight=weight,
            onlink=bool(flags & _ONLINK),
            attributes=netlink.pack(own).hex(),
        )

    hops, rest = [], message.attributes.get(_MULTIPATH, b"")
    while len(rest) >= _HOP.size:
        length, flags, weight, index = _HOP.unpack_from(rest)
        hops.append(hop(index, flags, weight + 1, netlink.attributes(rest[_HOP.size : length])))
        rest = rest[max(length, _HOP.size) :]
    if not hops and _NETDEV in message.attributes:
        hops.append(hop(message.number(_NETDEV), _flags(message), 1, message.attributes))
    dropped = (*_OF_A_HOP, _NETDEV, _MULTIPATH, _CACHE)
    attributes = {kind: value for kind, value in message.attributes.items() if kind not in dropped}
    cache = message.attributes.get(_CACHE)
    if cache and (ticks := struct.unpack_from("=i", cache, 8)[0]):
        attributes[_EXPIRES] = netlink.u32(max(1, ticks // _TICKS_PER_SECOND))
    # The kernel refuses the flags that it reports, such as `linkdown`.
    return Route(Message(message.head[:8] + bytes(4), attributes), tuple(hops))


def _encode(route: Route) -> Message:
    head, attributes = route.message.head[:8], dict(route.message.attributes)
    if len(route.hops) == 1:
        [hop] = route.hops
        attributes |= {**_attributes(hop), _NETDEV: netlink.u32(socket.if_nametoindex(hop.netdev))}
        return Message(head + netlink.u32(_ONLINK * hop.onlink), attributes)
    attributes[_MULTIPATH] = b""
    for hop in route.hops:
        own, index = bytes.fromhex(hop.attributes), socket.if_nametoindex(hop.netdev)
        start = _HOP.pack(_HOP.size + len(own), _ONLINK * hop.onlink, hop.weight - 1, index)
        attributes[_MULTIPATH] += start + own
    return Message(head + bytes(4), attributes)


def _indexes() -> dict[str, int]:
    return {link.name: link.ifindex for link in raw_rtnetlink.links()}


def _attributes(hop: NextHop) -> dict[int, bytes]:
    return netlink.attributes(bytes.fromhex(hop.attributes))


def _flags(message: Message) -> int:
    return netlink.number(message.head[8:12])


def _address(packed: bytes | None) -> str:
    return str(ipaddress.ip_address(packed)) if packed else ""
