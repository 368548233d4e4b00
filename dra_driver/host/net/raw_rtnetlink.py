"""rtnetlink messages as the kernel wrote them, in the calling thread's network namespace.

A message that is sent back whole keeps every attribute, also those that this code does not know.
"""

import contextlib
import socket
import struct
from typing import NamedTuple

from dra_driver.host.net import netlink
from dra_driver.host.net.links import IFF_UP

# Each of these is a RTM_NEW type. Its RTM_DEL is one higher, and its RTM_GET two.
LINK, ADDRESS, ROUTE, NEIGHBOUR, RULE, QDISC, NSID, NEXTHOP = 16, 20, 24, 28, 32, 36, 88, 104
REPLACE, EXCLUSIVE, APPEND, PREPEND = 0x100, 0x200, 0x800, 0
IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)

_CREATE = 0x400
_HEAD_BYTES = {LINK: 16, ADDRESS: 8, ROUTE: 12, NEIGHBOUR: 12, RULE: 12, QDISC: 20, NEXTHOP: 8}
_MAC, _NAME, _PARENT, _MASTER, _INFO, _PARENT_NSID, _BUS_ADDRESS = 1, 3, 5, 10, 18, 37, 56
_KIND = 1
_NSID, _NSID_FD = 1, 3
_PAIRS = ("veth", "netkit")  # The link of such a netdev is its peer, and not its parent.


class Message(NamedTuple):
    """Message is one object of the kernel: a fixed header, and attributes by their number."""

    head: bytes
    attributes: dict[int, bytes]

    def __bytes__(self) -> bytes:
        return self.head + netlink.pack(self.attributes)

    def number(self, attribute: int) -> int:
        return netlink.number(self.attributes.get(attribute, b""))

    def text(self, attribute: int) -> str:
        return netlink.text(self.attributes.get(attribute, b""))

    @property
    def netdev_index(self) -> int:
        """Links, addresses, neighbours and qdiscs all have it at this place."""
        return netlink.number(self.head[4:8])

    def on_netdev(self, index: int) -> "Message":
        return Message(self.head[:4] + netlink.u32(index) + self.head[8:], dict(self.attributes))


class Link(NamedTuple):
    """Link is a netdev, with its place among the others."""

    ifindex: int
    name: str
    kind: str
    mac: bytes
    up: bool
    master: int
    parent: int
    parent_nsid: int | None  # Set if the parent is in another namespace.
    bus_address: str


def parse(kind: int, data: bytes) -> Message:
    return Message(data[: _HEAD_BYTES[kind]], netlink.attributes(data[_HEAD_BYTES[kind] :]))


def dump(kind: int, head: bytes = b"") -> list[Message]:
    request = head or bytes(_HEAD_BYTES[kind])
    replies = netlink.ask(socket.NETLINK_ROUTE, kind + 2, netlink.DUMP, request)
    return [parse(kind, reply) for reply in replies]


def add(kind: int, message: Message, how: int = EXCLUSIVE) -> None:
    """Succeeds if the object is there already."""
    with contextlib.suppress(FileExistsError):
        netlink.ask(socket.NETLINK_ROUTE, kind, netlink.ACK | _CREATE | how, bytes(message))


def delete(kind: int, message: Message) -> None:
    netlink.ask(socket.NETLINK_ROUTE, kind + 1, netlink.ACK, bytes(message))


def links() -> list[Link]:
    return [_link(message) for message in dump(LINK)]


def nsid(namespace: int) -> int:
    """Returns the number by which this namespace knows the one with that descriptor."""
    request = bytes(4) + netlink.pack({_NSID_FD: netlink.u32(namespace)})
    [reply] = netlink.ask(socket.NETLINK_ROUTE, NSID + 2, netlink.ACK, request)
    return netlink.number(netlink.attributes(reply[4:])[_NSID])


def _link(message: Message) -> Link:
    info = netlink.attributes(message.attributes.get(_INFO, b""))
    kind = netlink.text(info.get(_KIND, b""))
    return Link(
        ifindex=message.netdev_index,
        name=message.text(_NAME),
        kind=kind,
        mac=message.attributes.get(_MAC, b""),
        up=bool(struct.unpack_from("=I", message.head, 8)[0] & IFF_UP),
        master=message.number(_MASTER),
        parent=0 if kind in _PAIRS else message.number(_PARENT),
        parent_nsid=message.number(_PARENT_NSID) if _PARENT_NSID in message.attributes else None,
        bus_address=message.text(_BUS_ADDRESS),
    )
