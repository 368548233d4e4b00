"""Asks an InfiniBand port's neighbour who it is, with directed-route management packets (SMPs).

A directed route is a list of ports to leave by, so it needs no subnet manager. Only Get is sent.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dra_driver.fabric.api import Neighbour, switch_name

MANAGEMENT_CLASS, PACKET_BYTES, PERMISSIVE_LID = 0x81, 256, 0xFFFF
NODE_DESCRIPTION, NODE_INFO, PORT_INFO = 0x10, 0x11, 0x15

_GET, _GET_RESPONSE = 0x01, 0x81
# The fields are the base version, class, class version, method, status, hop pointer, hop count,
# transaction, attribute, modifier, M_Key, and the source and destination LIDs.
_HEADER = struct.Struct(">BBBBHBBQH2xIQHH")
_DATA, _PATH = slice(64, 128), 128
_RETURNING = 0x8000  # The direction bit. The rest of the status is 0 on success.
_SWITCH, _PORT_DOWN = 2, 1
_UPLINKS = 4

# Sends one packet and returns the reply, or b"" if none comes.
Transport = Callable[[bytes], bytes]


class NodeInfo(NamedTuple):
    """NodeInfo describes a node, and the port by which our packet entered it."""

    switch: bool
    ports: int
    guid: str
    port: int


def request(transaction: int, attribute: int, route: Sequence[int], modifier: int = 0) -> bytes:
    lids = PERMISSIVE_LID, PERMISSIVE_LID
    header = _HEADER.pack(
        1, MANAGEMENT_CLASS, 1, _GET, 0, 0, len(route), transaction, attribute, modifier, 0, *lids
    )
    return (header.ljust(_PATH, b"\0") + bytes([0, *route])).ljust(PACKET_BYTES, b"\0")


def payload(reply: bytes, transaction: int, attribute: int) -> bytes | None:
    """Returns the 64 bytes of data, if this is a successful answer to that request."""
    if len(reply) < _DATA.stop:
        return None
    _, kind, _, method, status, _, _, echoed, answered, *_ = _HEADER.unpack_from(reply)
    # The kernel puts its own number in the upper half of a transaction ID.
    found = kind, method, status & ~_RETURNING, echoed & 0xFFFFFFFF, answered
    wanted = MANAGEMENT_CLASS, _GET_RESPONSE, 0, transaction, attribute
    return reply[_DATA] if found == wanted else None


def node_info(data: bytes) -> NodeInfo:
    return NodeInfo(data[2] == _SWITCH, data[3], f"0x{data[12:20].hex()}", data[36])


class Walk:
    """Walk queries outwards from one local port."""

    def __init__(self, transport: Transport, port: int) -> None:
        self._transport = transport
        self._port = port
        self._transactions = itertools.count(1)

    def neighbour(self, known: Neighbour | None = None) -> Neighbour | None:
        """Returns None if no switch answers. The ports of a `known` switch are not read again."""
        leaf = self._node([self._port])
        if not leaf or not leaf.switch:
            return None
        same = known if known and known.id == leaf.guid else Neighbour(leaf.guid)
        description = self._get(NODE_DESCRIPTION, [self._port])
        name = switch_name(description.partition(b"\0")[0]) if description else same.name
        uplinks = same.uplinks or tuple(sorted(set(self._uplinks(leaf)))[:_UPLINKS])
        return Neighbour(leaf.guid, name, str(leaf.port), uplinks)

    def _uplinks(self, leaf: NodeInfo) -> Iterator[str]:
        for port in range(1, leaf.ports + 1):
            if port == leaf.port:
                continue
            if not (info := self._get(PORT_INFO, [self._port], port)):
                return  # A switch that refuses one query would keep us waiting for each of them.
            far = self._node([self._port, port]) if info[32] & 0x0F > _PORT_DOWN else None
            if far and far.switch:
                yield far.guid

    def _node(self, route: Sequence[int]) -> NodeInfo | None:
        data = self._get(NODE_INFO, route)
        return node_info(data) if data else None

    def _get(self, attribute: int, route: Sequence[int], modifier: int = 0) -> bytes | None:
        transaction = next(self._transactions)
        reply = self._transport(request(transaction, attribute, route, modifier))
        return payload(reply, transaction, attribute)
