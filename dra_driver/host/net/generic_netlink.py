"""Requests to a generic netlink family, in the calling thread's network namespace."""

import errno
import struct
from collections.abc import Mapping

from dra_driver.host.net import netlink

NESTED = 0x8000  # The kernel refuses a nest whose type lacks this bit.

_NETLINK_GENERIC = 16
_HEADER = struct.Struct("=BBxx")  # command, version
_CONTROL, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 0x10, 3, 1, 2


def ask(
    family: str, command: int, values: Mapping[int, bytes], flags: int = netlink.ACK
) -> list[dict[int, bytes]]:
    """Returns each reply's attributes. A kernel without the family raises EOPNOTSUPP."""
    try:
        [found] = _ask(_CONTROL, _GET_FAMILY, {_FAMILY_NAME: family.encode() + b"\0"}, netlink.ACK)
    except FileNotFoundError:
        raise OSError(errno.EOPNOTSUPP, f"the kernel has no {family} netlink") from None
    return _ask(netlink.number(found[_FAMILY_ID]), command, values, flags)


def _ask(
    family: int, command: int, values: Mapping[int, bytes], flags: int
) -> list[dict[int, bytes]]:
    body = _HEADER.pack(command, 1) + netlink.pack(values)
    replies = netlink.ask(_NETLINK_GENERIC, family, flags, body)
    return [netlink.attributes(reply[_HEADER.size :]) for reply in replies]
