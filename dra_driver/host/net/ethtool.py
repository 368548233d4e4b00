"""A netdev's driver statistics, as `ethtool -S` prints them.

One read is dozens of firmware commands on mlx5, and waits while the netdev is being reconfigured.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import socket
import struct
from pathlib import Path

from dra_driver.host.net import netns

_SIOCETHTOOL, _GET_STRINGS, _GET_STATISTICS, _STATISTICS_SET = 0x8946, 0x1B, 0x1D, 1
_IFREQ = struct.Struct("16sP16x")
_NAME, _VALUE = struct.Struct("32s"), struct.Struct("=Q")
# The kernel writes as many items as the driver has at that moment, whatever the buffer's size, and
# `ethtool -L` can multiply them between two calls. Pages that stay unwritten cost nothing.
_BUFFER_BYTES = 32 << 20
_TRIES = 3


def statistics(host_root: Path, netdev: str) -> dict[str, int]:
    """Returns every counter of a netdev of the host. Raises OSError, also if it has none."""
    with netns.host(host_root):
        return statistics_here(netdev)


def statistics_here(netdev: str) -> dict[str, int]:
    """Does as `statistics` does, for a netdev of the calling thread's namespace."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _ in range(_TRIES):
            names = _items(handle, netdev, (_GET_STRINGS, _STATISTICS_SET), _NAME)
            values = _items(handle, netdev, (_GET_STATISTICS,), _VALUE)
            if len(names) == len(values):
                pairs = zip(names, values, strict=True)
                return {_text(name): _VALUE.unpack(value)[0] for name, value in pairs}
    raise OSError(errno.EAGAIN, f"the counters of {netdev} keep changing")


def _items(
    handle: socket.socket, netdev: str, command: tuple[int, ...], item: struct.Struct
) -> list[bytes]:
    """A reply repeats the command's words, and adds a count and that many items."""
    header = struct.Struct(f"={len(command) + 1}I")
    with mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE) as buffer:
        header.pack_into(buffer, 0, *command, 0)
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        fcntl.ioctl(handle, _SIOCETHTOOL, _IFREQ.pack(os.fsencode(netdev), address))
        end = header.size + header.unpack_from(buffer)[-1] * item.size
        return [buffer[start : start + item.size] for start in range(header.size, end, item.size)]


def _text(name: bytes) -> str:
    return name.partition(b"\0")[0].decode(errors="replace")
