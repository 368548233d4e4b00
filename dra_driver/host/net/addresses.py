"""A netdev's addresses, in the calling thread's network namespace."""

import ipaddress
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

from dra_driver.host.net import netlink, raw_rtnetlink
from dra_driver.host.net.raw_rtnetlink import ADDRESS, Message

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

_PEER, _LOCAL, _LABEL, _LIFETIMES, _FLAGS = 1, 2, 3, 6, 8
_TEMPORARY, _NO_DAD, _DAD_FAILED, _PERMANENT, _MAKES_TEMPORARY = 0x1, 0x2, 0x8, 0x80, 0x100
_FOREVER = 2**32 - 1
_RENEWAL_SECONDS = 60  # A lease that ran out in the pod lasts this long, for the host to renew it.


class Address(NamedTuple):
    """Address is one address of a netdev, with its peer, label, flags and lifetimes."""

    message: Message

    @classmethod
    def from_hex(cls, text: str) -> "Address":
        return cls(raw_rtnetlink.parse(ADDRESS, bytes.fromhex(text)))

    def __str__(self) -> str:
        return f"{self.ip}/{self.message.head[1]}"

    @property
    def ip(self) -> Ip:
        attributes = self.message.attributes
        return ipaddress.ip_address(attributes.get(_LOCAL) or attributes[_PEER])

    @property
    def flags(self) -> int:
        return self.message.number(_FLAGS)

    @property
    def routable(self) -> bool:
        """An address from 169.254/16 counts, since some rails have no other."""
        return self.ip.version == 4 or not self.ip.is_link_local

    @property
    def leased(self) -> bool:
        return self.ip.version == 6 and not self.flags & _PERMANENT

    @property
    def from_dhcp(self) -> bool:
        """An address that expires is a lease, unless it is from a prefix that a router gave."""
        return not self.flags & _PERMANENT and (self.ip.version == 4 or self.message.head[1] == 128)

    @property
    def repeatable(self) -> bool:
        """Only the kernel can make a privacy address, and a duplicate is another machine's."""
        return self.ip.version == 4 or not self.flags & (_TEMPORARY | _DAD_FAILED)


def read(index: int | None = None) -> list[Address]:
    return [
        Address(message)
        for message in raw_rtnetlink.dump(ADDRESS)
        if message.head[0] in raw_rtnetlink.IP_FAMILIES and index in (None, message.netdev_index)
    ]


def in_order_of_adding(addresses: Iterable[Address]) -> list[Address]:
    """The kernel lists IPv4 addresses oldest first, and IPv6 addresses newest first."""
    listed = list(addresses)
    ipv6 = [each for each in reversed(listed) if each.ip.version == 6]
    return [each for each in listed if each.ip.version == 4] + ipv6


def restore(address: Address, index: int, elapsed: int) -> None:
    """Adds the address with what is left of its lifetimes."""
    message = address.message.on_netdev(index)
    if lifetimes := message.attributes.get(_LIFETIMES):
        preferred, valid = (remaining(n, elapsed) for n in struct.unpack_from("=II", lifetimes))
        message.attributes[_LIFETIMES] = struct.pack("=II8x", preferred, valid)
    _add_at_once(message)
    if address.ip.version == 6 and not address.flags & _NO_DAD:
        raw_rtnetlink.add(ADDRESS, message, raw_rtnetlink.REPLACE)


def carry(address: Address, index: int) -> None:
    """Adds the address for good, since nothing in a pod renews a lease."""
    message = address.message.on_netdev(index)
    message.attributes.pop(_LABEL, None)
    message.attributes.pop(_LIFETIMES, None)
    message.attributes[_FLAGS] = netlink.u32(address.flags & ~_MAKES_TEMPORARY)
    _add_at_once(message)


def remaining(lifetime: int, elapsed: int) -> int:
    if lifetime == _FOREVER:
        return lifetime
    return max(lifetime - elapsed, min(lifetime, _RENEWAL_SECONDS))


def _add_at_once(message: Message) -> None:
    """While IPv6 looks for a duplicate, an address has no GID and is no route's source."""
    flags = message.number(_FLAGS) | (_NO_DAD if message.head[0] == socket.AF_INET6 else 0)
    attributes = message.attributes | {_FLAGS: netlink.u32(flags)}
    raw_rtnetlink.add(ADDRESS, Message(message.head, attributes))
