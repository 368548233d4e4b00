"""A socket that receives the LLDP frames of one netdev. It never sends."""

import errno
import fcntl
import socket
import struct
from pathlib import Path

from dra_driver.fabric.topology import lldp
from dra_driver.host import sysfs
from dra_driver.host.net import netns

_SOL_PACKET, _ADD_MEMBERSHIP, _MULTICAST = 263, 1, 0
_SIOCGIFHWADDR = 0x8927
_BUFFER_BYTES = 16 * 1024  # Small, so that a flood queues only a few frames.


def identity(root: Path, netdev: str) -> tuple[int, str] | None:
    """Returns the netdev's index and MAC. A netdev that is made again has a new index."""
    directory = f"{root}/sys/class/net/{netdev}"
    index = sysfs.number(f"{directory}/ifindex")
    return (index, sysfs.text(f"{directory}/address")) if index else None


def listen(root: Path, netdev: str) -> socket.socket:
    """Raises OSError unless the netdev in `root` is the live one, and not a sample host's."""
    with netns.host(root):
        if identity(root, netdev) != (live := _live_identity(netdev)):
            raise OSError(errno.ENODEV, f"{netdev} is not the one that {root}/sys describes")
        # With protocol 0 the socket receives nothing, on any netdev, until it is bound.
        handle = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
    try:
        handle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        handle.bind((netdev, lldp.ETHER_TYPE))
        group = struct.pack("iHH8s", live[0], _MULTICAST, 6, lldp.NEAREST_BRIDGE)
        handle.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, group)
    except OSError:
        handle.close()
        raise
    return handle


def _live_identity(netdev: str) -> tuple[int, str]:
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        mac = fcntl.ioctl(handle, _SIOCGIFHWADDR, struct.pack("40s", netdev.encode()))[18:24]
    return socket.if_nametoindex(netdev), mac.hex(":")
