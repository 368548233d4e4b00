"""Which of a port's addresses the prober uses. Call this from its netdev's namespace."""

import contextlib
import errno
import fcntl
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_interface
from typing import NamedTuple

from dra_driver.fabric.probe.peers import INFINIBAND
from dra_driver.host import ports, sysfs

_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B


class Source(NamedTuple):
    """Source is a slot of the GID table on RoCE, and one of the partition table on InfiniBand."""

    slot: int
    network: str
    ip: str = ""
    netdev: str = ""  # The netdev that has `ip`, which may be a VLAN on the NIC's own.


def source(port: str, netdev: str, wanted: str = "", *, in_pod: bool = False) -> Source:
    """`port` is a sysfs directory, and `wanted` an address with its prefix length.

    It raises OSError if the port has no address to use.
    """
    if ports.link_layer(port) == "InfiniBand":
        if (slot := ports.full_member_slot(port)) is None:
            raise OSError(errno.EADDRNOTAVAIL, "it is a full member of no partition")
        key = sysfs.text(f"{port}/pkeys/{slot}")
        return Source(slot, f"{INFINIBAND}{ports.subnet_prefix(port)}/{key}")
    if not (found := sorted(_roce_sources(port, netdev, wanted))):
        if wanted or in_pod:
            missing = wanted or f"the pod's {netdev}"
            raise OSError(errno.EADDRNOTAVAIL, f"it has no RoCE v2 GID for {missing}")
        cure = f"give {netdev or 'its netdev'} an IP address on the host"
        raise OSError(errno.EADDRNOTAVAIL, f"it has no RoCE v2 address: {cure}")
    return found[0][1]


def is_current(port: str, chosen: Source) -> bool:
    """Reads one slot, where `source` reads the whole table."""
    if not chosen.ip:
        return chosen.network.endswith("/" + sysfs.text(f"{port}/pkeys/{chosen.slot}"))
    return str(_ip(port, chosen.slot)) == chosen.ip


def _roce_sources(port: str, netdev: str, wanted: str) -> Iterator[tuple[tuple[int, bool], Source]]:
    """Ranks IPv4 first, and then the NIC's own netdev before a VLAN on it."""
    for slot in sysfs.numbered(f"{port}/gids"):
        ip = _ip(port, slot)
        if not ip or ip.is_link_local or sysfs.text(f"{port}/gid_attrs/types/{slot}") != "RoCE v2":
            continue
        name = sysfs.text(f"{port}/gid_attrs/ndevs/{slot}")
        # The table also has pods' addresses, under netdev names that the host may have too.
        for own in [ip_interface(wanted)] if wanted else _addresses(name):
            if own.ip == ip:
                yield (ip.version, name != netdev), Source(slot, str(own.network), str(ip), name)


def _ip(port: str, slot: int) -> IPv4Address | IPv6Address | None:
    try:
        gid = IPv6Address(sysfs.text(f"{port}/gids/{slot}"))
    except ValueError:
        return None
    return None if gid.is_unspecified else gid.ipv4_mapped or gid


def _addresses(netdev: str) -> Iterator[IPv4Interface | IPv6Interface]:
    """Yields a netdev's first IPv4 and all IPv6 addresses. pyroute2 would double our memory."""
    request = struct.pack("40s", netdev.encode())
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as handle:
        ip, mask = (fcntl.ioctl(handle, n, request)[20:24] for n in (_SIOCGIFADDR, _SIOCGIFNETMASK))
        yield IPv4Interface((ip, int.from_bytes(mask).bit_count()))
    with contextlib.suppress(OSError), open("/proc/thread-self/net/if_inet6") as table:
        for digits, _, length, *_, name in map(str.split, table):
            if name == netdev:
                yield IPv6Interface((int(digits, 16), int(length, 16)))
