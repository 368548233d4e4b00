"""Reads the LLDP frames (IEEE 802.1AB) in which an Ethernet switch announces itself."""

import ipaddress
from collections.abc import Iterator
from typing import NamedTuple

from dra_driver.fabric.api import Neighbour, plain, switch_name

ETHER_TYPE = 0x88CC
NEAREST_BRIDGE = bytes.fromhex("0180c200000e")  # No switch forwards frames to this address.

_HEADER_BYTES = 14
_END, _CHASSIS, _PORT, _TTL, _PORT_DESCRIPTION, _NAME, _CAPABILITIES = 0, 1, 2, 3, 4, 5, 7
# Chassis IDs and port IDs number their subtypes differently.
_MAC_SUBTYPE, _ADDRESS_SUBTYPE = {_CHASSIS: 4, _PORT: 3}, {_CHASSIS: 5, _PORT: 4}
_ORGANIZATION, _PFC_PREFIX = 127, bytes.fromhex("0080c20b")  # IEEE 802.1Qaz's PFC configuration
_BRIDGE_OR_ROUTER = 0x04 | 0x10


class Announcement(NamedTuple):
    """Announcement is valid for `seconds`. With 0, the switch withdraws its earlier one."""

    neighbour: Neighbour
    seconds: int
    pfc: int | None = None  # Bit N is set if the port's priority N is lossless.


def parse(frame: bytes) -> Announcement | None:
    """Returns None for a frame that is malformed, or that comes from a host and not a switch."""
    if frame[:6] != NEAREST_BRIDGE or frame[12:_HEADER_BYTES] != ETHER_TYPE.to_bytes(2):
        return None
    try:
        fields = list(_fields(frame[_HEADER_BYTES:]))
    except ValueError:
        return None
    if [kind for kind, _ in fields[:3]] != [_CHASSIS, _PORT, _TTL]:
        return None
    values = dict(reversed(fields))  # The first of each kind counts.
    chassis, port = _identifier(_CHASSIS, values[_CHASSIS]), _identifier(_PORT, values[_PORT])
    if not chassis or len(values[_TTL]) < 2:
        return None
    enabled = int.from_bytes(values.get(_CAPABILITIES, b"")[2:4])
    if enabled and not enabled & _BRIDGE_OR_ROUTER:
        return None
    if values[_PORT][:1] == bytes([_MAC_SUBTYPE[_PORT]]):  # A MAC does not help to find a port.
        port = plain(values.get(_PORT_DESCRIPTION, b"")) or port
    neighbour = Neighbour(chassis, switch_name(values.get(_NAME, b"")), port)
    return Announcement(neighbour, int.from_bytes(values[_TTL][:2]), _pfc(fields))


def _pfc(fields: list[tuple[int, bytes]]) -> int | None:
    """The prefix is followed by a byte of capabilities, and then by the mask."""
    own = (v for kind, v in fields if kind == _ORGANIZATION and v.startswith(_PFC_PREFIX))
    return next((value[5] for value in own if len(value) >= 6), None)


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field starts with 7 bits of type and 9 of length."""
    start = 0
    while start + 2 <= len(data):
        kind, length = divmod(int.from_bytes(data[start : start + 2]), 512)
        if kind == _END:
            return
        start += 2 + length
        if start > len(data):
            raise ValueError("the field is longer than the frame")
        yield kind, data[start - length : start]


def _identifier(kind: int, value: bytes) -> str:
    subtype, body = value[0] if value else 0, value[1:]
    if subtype == _MAC_SUBTYPE[kind]:
        return plain(body.hex(":"))
    if subtype == _ADDRESS_SUBTYPE[kind] and len(body) in (5, 17):
        return plain(str(ipaddress.ip_address(body[1:])))
    text = body.rstrip(b"\0").decode(errors="replace")
    return plain(text if text.isprintable() and "\ufffd" not in text else body.hex())
