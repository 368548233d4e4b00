"""The datagram with which the two ends of a bandwidth test keep in step.

Each end repeats its whole state, so a lost or doubled datagram does no harm.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

QUEUE_PAIRS = 4  # One alone does not fill a link of 400 Gb/s.
_MAGIC = b"rdbw\x01"
_FORMAT = struct.Struct(f">5s16sB?QIIQ{QUEUE_PAIRS}I")


class Stage(IntEnum):
    ASKED = 1
    READY = 2  # Its NIC is quiet, and it has made its offer.
    CONNECTED = 3
    SENT = 4
    DONE = 5
    STOPPED = 6


class Offer(NamedTuple):
    """Offer is what the peer needs to write into one end's buffer."""

    sequence: int = 0
    key: int = 0
    address: int = 0
    queues: tuple[int, ...] = (0,) * QUEUE_PAIRS


class Message(NamedTuple):
    """Message is one end's state. `rate` is what it has sent, in bits a second."""

    secret: str
    stage: int = Stage.ASKED
    starved: bool = False
    rate: int = 0
    offer: Offer = Offer()

    def encode(self) -> bytes:
        *numbers, queues = self.offer
        head = _MAGIC, self.secret.encode(), self.stage, self.starved, self.rate
        return _FORMAT.pack(*head, *numbers, *queues)


def parse(data: bytes) -> Message | None:
    if len(data) < _FORMAT.size or not data.startswith(_MAGIC):
        return None
    _, secret, stage, starved, rate, sequence, key, address, *queues = _FORMAT.unpack_from(data)
    offer = Offer(sequence, key, address, tuple(queues))
    return Message(secret.decode(errors="replace"), stage, starved, min(rate, 2**62), offer)
