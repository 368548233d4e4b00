"""A netdev's pause frames, FEC counts and module memory, in the calling thread's namespace."""

import errno
import os
from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.host.net import generic_netlink, netlink

_PAUSE_GET, _FEC_GET, _EEPROM_GET = 21, 29, 31
_HEADER, _NAME, _FLAGS, _WITH_STATISTICS = 1, 2, 3, 4
_STATISTICS = 5  # In the replies about pause and about FEC alike.
_PAUSE_RECEIVE, _PAUSE_SEND = 3, 4
_PAUSE_COUNTS = {2: "send", 3: "receive"}
_OFFSET, _LENGTH, _PAGE, _I2C_ADDRESS, _DATA = 2, 3, 4, 6, 7
_FEC_COUNTS = (2, 3, 4)  # In the order of Fec's fields.


class Pause(NamedTuple):
    """Pause is the flow control of the whole link. Its keys are "send" and "receive"."""

    enabled: Mapping[str, bool]
    frames: Mapping[str, int]


class Fec(NamedTuple):
    """Fec has the totals of forward error correction. None is one that the driver lacks."""

    corrected_blocks: int | None = None
    uncorrected_blocks: int | None = None
    corrected_bits: int | None = None


def pause(netdev: str) -> Pause:
    return parse_pause(_ask(_PAUSE_GET, netdev, _WITH_STATISTICS, {}))


def fec(netdev: str) -> Fec:
    return parse_fec(_ask(_FEC_GET, netdev, _WITH_STATISTICS, {}))


def module_bytes(netdev: str, i2c_address: int, page: int, offset: int, length: int) -> bytes:
    """The range must lie within one half page of 128 bytes. It needs CAP_NET_ADMIN."""
    request = {
        _OFFSET: netlink.u32(offset),
        _LENGTH: netlink.u32(length),
        _PAGE: bytes([page]),
        _I2C_ADDRESS: bytes([i2c_address]),
    }
    data = _ask(_EEPROM_GET, netdev, 0, request).get(_DATA, b"")
    if len(data) != length:
        raise OSError(errno.EIO, f"the module gave {len(data)} of {length} bytes")
    return data


def parse_pause(reply: Mapping[int, bytes]) -> Pause:
    counts = netlink.attributes(reply.get(_STATISTICS, b""))
    switches = {"send": _PAUSE_SEND, "receive": _PAUSE_RECEIVE}
    return Pause(
        {way: any(reply.get(kind, b"")) for way, kind in switches.items()},
        {way: n for kind, way in _PAUSE_COUNTS.items() if (n := _total(counts, kind)) is not None},
    )


def parse_fec(reply: Mapping[int, bytes]) -> Fec:
    counts = netlink.attributes(reply.get(_STATISTICS, b""))
    return Fec(*(_total(counts, kind) for kind in _FEC_COUNTS))


def _total(counts: Mapping[int, bytes], kind: int) -> int | None:
    """The total comes first, and any lanes follow. A count that the driver lacks is empty."""
    value = counts.get(kind, b"")
    return netlink.number(value[:8]) if len(value) >= 8 else None


def _ask(command: int, netdev: str, flags: int, values: Mapping[int, bytes]) -> dict[int, bytes]:
    header = netlink.pack({_NAME: os.fsencode(netdev) + b"\0", _FLAGS: netlink.u32(flags)})
    request = {_HEADER | generic_netlink.NESTED: header, **values}
    return next(iter(generic_netlink.ask("ethtool", command, request)), {})
