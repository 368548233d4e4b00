"""A socket that receives the LLDP frames of one netdev. It never sends."""

import contextlib
import ctypes
import errno
import fcntl
import socket
import struct
from pathlib import Path

from dra_driver.fabric.topology import lldp
from dra_driver.host import sysfs
from dra_driver.host.net import netns

_SOL_PACKET, _ADD_MEMBERSHIP, _MULTICAST = 263, 1, 0
_ATTACH_FILTER, _IGNORE_OUTGOING, _ALL_TYPES = 26, 23, 3
_SIOCGIFHWADDR = 0x8927
_BUFFER_BYTES = 16 * 1024  # Small, so that a flood queues only a few frames.
# Classic BPF's operations, and the offset at which it reads a frame's direction.
_LOAD_WORD, _LOAD_HALF, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x28, 0x15, 0x06
_PACKET_TYPE = 2**32 - 0x1000 + 4
# Each is an operation, how many to skip if true and if false, and an operand.
_INCOMING_LLDP = (
    (_LOAD_HALF, 0, 0, 12),
    (_JUMP_IF_EQUAL, 0, 7, lldp.ETHER_TYPE),
    (_LOAD_WORD, 0, 0, 0),
    (_JUMP_IF_EQUAL, 0, 5, int.from_bytes(lldp.NEAREST_BRIDGE[:4])),
    (_LOAD_HALF, 0, 0, 4),
    (_JUMP_IF_EQUAL, 0, 3, int.from_bytes(lldp.NEAREST_BRIDGE[4:])),
    (_LOAD_WORD, 0, 0, _PACKET_TYPE),
    (_JUMP_IF_EQUAL, 1, 0, socket.PACKET_OUTGOING),
    (_RETURN, 0, 0, 0xFFFF),
    (_RETURN, 0, 0, 0),
)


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
        _attach_filter(handle)
        # From Linux 4.20, this spares the host a clone of each frame that it sends.
        with contextlib.suppress(OSError):
            handle.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
        # Open vSwitch takes a port's frames before any socket that is bound to one type sees them.
        handle.bind((netdev, _ALL_TYPES))
        group = struct.pack("iHH8s", live[0], _MULTICAST, 6, lldp.NEAREST_BRIDGE)
        handle.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, group)
    except OSError:
        handle.close()
        raise
    return handle


def _attach_filter(handle: socket.socket) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in _INCOMING_LLDP))
    program = struct.pack("HP", len(_INCOMING_LLDP), ctypes.addressof(code))
    handle.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)


def _live_identity(netdev: str) -> tuple[int, str]:
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        mac = fcntl.ioctl(handle, _SIOCGIFHWADDR, struct.pack("40s", netdev.encode()))[18:24]
    return socket.if_nametoindex(netdev), mac.hex(":")
