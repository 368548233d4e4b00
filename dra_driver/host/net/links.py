"""Sets a netdev of the host up, without pyroute2."""

import fcntl
import socket
import struct
from pathlib import Path

from dra_driver.host.net import netns

_SIOCGIFFLAGS, _SIOCSIFFLAGS = 0x8913, 0x8914
_IFREQ = struct.Struct("16sH22x")
IFF_UP = 1


def set_up(host_root: Path, name: str) -> None:
    """Sets a netdev of the host administratively up. Raises OSError.

    By ioctl, so that a node with no `network` in its config never loads pyroute2.
    """
    with netns.host(host_root), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        _, flags = _IFREQ.unpack(fcntl.ioctl(handle, _SIOCGIFFLAGS, _IFREQ.pack(name.encode(), 0)))
        if not flags & IFF_UP:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, _IFREQ.pack(name.encode(), flags | IFF_UP))
