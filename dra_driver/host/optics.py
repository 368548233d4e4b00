"""What a transceiver measures, from its memory: SFF-8472 (SFP), SFF-8636 (QSFP) or CMIS.

A module's alarm flags clear when they are read, and other monitors rely on them. So every range
that is read here leaves them out.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

Memory = Callable[[int, int, int, int], bytes]  # I2C address, page, offset and length

_MAIN, _SFP_DIAGNOSTICS = 0x50, 0x51
_SFP, _QSFP, _CMIS = (0x03,), (0x0C, 0x0D, 0x11), (0x18, 0x19, 0x1B, 0x1E, 0x1F, 0x20)
_UNITS_PER_WATT = 1e7


class Optics(NamedTuple):
    """Optics is one reading of a module. Powers are in watts, one for each lane."""

    serial: bytes
    celsius: float
    received: tuple[float, ...] = ()
    sent: tuple[float, ...] = ()
    # The module's own warning levels. 0 is a level that it does not give.
    low_received: float = 0
    high_celsius: float = 0


def read(memory: Memory) -> Optics | None:
    """Returns None for a module that measures nothing, as a copper cable, or of an unknown kind."""
    kind, _, status = memory(_MAIN, 0, 0, 3)
    if kind in _SFP:
        return _sff_8472(memory)
    if kind in _QSFP:
        not_ready, flat = status & 0x01, status & 0x04
        return None if not_ready else _sff_8636(memory, has_pages=not flat)
    flat = status & 0x80
    return _cmis(memory) if kind in _CMIS and not flat else None


def _sff_8472(memory: Memory) -> Optics | None:
    identity = memory(_MAIN, 0, 68, 25)
    # It must have diagnostics, calibrate them itself, and need no change of address to give them.
    if identity[-1] & 0x74 != 0x60:
        return None
    levels, values = memory(_SFP_DIAGNOSTICS, 0, 0, 40), memory(_SFP_DIAGNOSTICS, 0, 96, 10)
    return Optics(
        serial=identity[:16],
        celsius=_celsius(values),
        received=_watts(values[8:10]),
        sent=_watts(values[6:8]),
        low_received=_watts(levels[38:40])[0],
        high_celsius=_celsius(levels[4:]),
    )


def _sff_8636(memory: Memory, *, has_pages: bool) -> Optics | None:
    if memory(_MAIN, 0, 0x93, 1)[0] >= 0xA0:  # The technologies from here on are copper.
        return None
    identity, values = memory(_MAIN, 0, 0xC4, 25), memory(_MAIN, 0, 0x16, 36)
    levels = memory(_MAIN, 3, 0x84, 52) if has_pages else bytes(52)
    measures_sent = identity[-1] & 0x04
    return Optics(
        serial=identity[:16],
        celsius=_celsius(values),
        received=_watts(values[12:20]),
        sent=_watts(values[28:36]) if measures_sent else (),
        low_received=_watts(levels[50:52])[0],
        high_celsius=_celsius(levels),
    )


def _cmis(memory: Memory) -> Optics | None:
    of_module, of_lanes = memory(_MAIN, 1, 0x9F, 2)
    if not (of_module & 0x01 or of_lanes & 0x06):
        return None
    levels, lanes = memory(_MAIN, 2, 0x84, 68), memory(_MAIN, 0x11, 0x9A, 48)
    return Optics(
        serial=memory(_MAIN, 0, 0xA6, 16),
        celsius=_celsius(memory(_MAIN, 0, 0x0E, 2)),
        received=_watts(lanes[32:48]) if of_lanes & 0x04 else (),
        sent=_watts(lanes[:16]) if of_lanes & 0x02 else (),
        low_received=_watts(levels[66:68])[0],
        high_celsius=_celsius(levels),
    )


def _celsius(data: bytes) -> float:
    return int.from_bytes(data[:2], signed=True) / 256


def _watts(data: bytes) -> tuple[float, ...]:
    return tuple(value / _UNITS_PER_WATT for (value,) in struct.iter_unpack(">H", data))
