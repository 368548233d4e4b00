"""Asks a link whether another machine has an IP address, as RFC 5227 and RFC 4862 describe.

The questions have no source address, so they change nobody's neighbour table.
"""

import contextlib
import fcntl
import socket
import struct
import time
from ipaddress import IPv4Address, IPv6Address, ip_address

_ARP, _IPV4, _IPV6 = 0x0806, 0x0800, 0x86DD
_ETHERNET, _ARP_REQUEST = 1, 1
_SOLICITATION, _ADVERTISEMENT = 135, 136
_TARGET_MAC_OPTION = b"\x02\x01"
_SOLICITED_NODES = IPv6Address("ff02::1:ff00:0").packed[:13]
_SIOCGIFHWADDR = 0x8927
_QUESTIONS = 3


def other_owner(netdev: str, address: str, seconds: float) -> str:
    """Returns the MAC of another machine that has `address`, or "" if none answers in time.

    `netdev` is in the calling thread's namespace, and `address` has no prefix length. Only Ethernet
    is asked. It raises OSError if the netdev is missing or down.
    """
    ip = ip_address(address)
    protocol = _ARP if ip.version == 4 else _IPV6
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        link.bind((netdev, protocol))
        *_, hardware, mac = link.getsockname()
        if hardware != _ETHERNET:
            return ""
        # By default, each netdev of a namespace answers ARP for the addresses of all the others.
        ours = {b"", mac, *_own_macs(link)}
        question, to = _arp_probe(ip, mac) if isinstance(ip, IPv4Address) else _solicitation(ip)
        for _ in range(_QUESTIONS):
            link.sendto(question, (netdev, protocol, 0, 0, to))
            deadline = time.monotonic() + seconds / _QUESTIONS
            while (left := deadline - time.monotonic()) > 0:
                link.settimeout(left)
                with contextlib.suppress(TimeoutError):
                    packet, origin = link.recvfrom(128)
                    if (owner := _claimant(packet, ip, origin[4])) not in ours:
                        return owner.hex(":")
    return ""


def _own_macs(handle: socket.socket) -> set[bytes]:
    found = set()
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError):  # The netdev has just left.
            request = struct.pack("40s", name.encode(errors="surrogateescape"))
            found.add(fcntl.ioctl(handle, _SIOCGIFHWADDR, request)[18:24])
    return found


def _arp_probe(ip: IPv4Address, mac: bytes) -> tuple[bytes, bytes]:
    fields = _ETHERNET, _IPV4, len(mac), len(ip.packed), _ARP_REQUEST, mac, ip.packed
    return struct.pack("!HHBBH6s10x4s", *fields), b"\xff" * 6


def _solicitation(ip: IPv6Address) -> tuple[bytes, bytes]:
    group = _SOLICITED_NODES + ip.packed[13:]
    body = struct.pack("!B7x16s", _SOLICITATION, ip.packed)
    total = sum(struct.unpack("!20H", group + body)) + len(body) + socket.IPPROTO_ICMPV6
    checksum = -total % 0xFFFF  # The complement of a ones' complement sum.
    header = struct.pack("!IHBB16x16s", 6 << 28, len(body), socket.IPPROTO_ICMPV6, 255, group)
    return header + body[:2] + checksum.to_bytes(2) + body[4:], b"\x33\x33" + group[12:]


def _claimant(packet: bytes, ip: IPv4Address | IPv6Address, sender: bytes) -> bytes:
    """Returns the MAC that a packet gives for `ip`. A switch may answer in the owner's name."""
    if ip.version == 4:
        return packet[8:14] if packet[14:18] == ip.packed else b""
    if packet[48:64] != ip.packed:
        return b""
    if (packet[6], packet[40]) != (socket.IPPROTO_ICMPV6, _ADVERTISEMENT):
        return b""
    return packet[66:72] if packet[64:66] == _TARGET_MAC_OPTION else sender
