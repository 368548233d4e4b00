"""A netdev's priority flow control (PFC) and DSCP map, as `dcb pfc` and `dcb app` show them."""

import os
import socket
import struct
from typing import NamedTuple

from dra_driver.host.net import netlink

_GET_DCB, _IEEE_GET = 78, 21
_HEADER = struct.Struct("=BBxx")  # family, command
_NAME, _IEEE = 1, 13
_PFC, _APP_TABLE = 2, 3
_APP = struct.Struct("=BBH")  # selector, priority, value
_DSCP_SELECTOR, _DSCP_VALUES, _PRIORITIES = 5, 64, 8


class Settings(NamedTuple):
    """Settings says which priorities are lossless, and how packets get their priority."""

    pfc: int  # Bit N is set if priority N is lossless.
    # Pairs of DSCP and priority. With no pair DSCP is not trusted, and None is an unknown map.
    dscp: tuple[tuple[int, int], ...] | None = ()
    other_rules: bool = False  # Some traffic gets its priority by EtherType or by port.


def read(netdev: str) -> Settings | None:
    """Asks in the calling thread's namespace. Returns None if the driver does not tell its PFC."""
    request = _HEADER.pack(0, _IEEE_GET) + netlink.pack({_NAME: os.fsencode(netdev) + b"\0"})
    replies = netlink.ask(socket.NETLINK_ROUTE, _GET_DCB, netlink.ACK, request)
    return parse(replies[0]) if replies else None


def parse(reply: bytes) -> Settings | None:
    ieee = netlink.attributes(netlink.attributes(reply[_HEADER.size :]).get(_IEEE, b""))
    if len(pfc := ieee.get(_PFC, b"")) < 2:
        return None
    entries = netlink.records(ieee.get(_APP_TABLE, b""), netlink.ATTRIBUTE)
    apps = [_APP.unpack(entry) for _, entry in entries if len(entry) == _APP.size]
    dscp = {
        (value, priority)
        for selector, priority, value in apps
        if selector == _DSCP_SELECTOR and value < _DSCP_VALUES and priority < _PRIORITIES
    }
    return Settings(pfc[1], tuple(sorted(dscp)), any(app[0] != _DSCP_SELECTOR for app in apps))
