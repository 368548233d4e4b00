"""pyroute2, with its errors as OSError. It costs 9 MiB, so import this only where it is needed."""

import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pyroute2 import IPRoute, NetlinkDumpInterrupted, NetlinkError

from dra_driver.host.net.links import IFF_UP
from dra_driver.model import HostRoute

MAIN_TABLE = 254
SCOPE_LINK = 253
ONLINK = 0x4  # a route flag
_DUMP_TRIES = 5
_IFA_F_NODAD = 0x2


@dataclass(frozen=True, kw_only=True, slots=True)
class Interface:
    """Interface is a netdev as one netlink reply described it."""

    index: int
    name: str
    kind: str
    mac: str
    alias: str
    mtu: int
    up: bool
    master: int  # the index of its bond or bridge, or 0
    parent: int  # the index of the netdev that it is stacked on, or 0
    vlan: int = 0


class Socket:
    """Socket speaks rtnetlink.

    It must be opened, used and closed in one thread and one namespace.
    """

    def __init__(self) -> None:
        self._route = IPRoute()

    def close(self) -> None:
        self._route.close()

    def ask(self, noun: str, verb: str, **fields: Any) -> list[Any]:
        for _ in range(_DUMP_TRIES):
            try:
                return list(getattr(self._route, noun)(verb, **fields))
            except NetlinkDumpInterrupted:  # as when another pod's veth comes or goes
                continue
            except NetlinkError as error:
                raise OSError(error.code, os.strerror(error.code)) from error
        raise OSError(errno.EAGAIN, f"the kernel's {noun} table keeps changing")

    def interfaces(self) -> list[Interface]:
        return [_interface(message) for message in self.ask("link", "dump")]

    def interface(self, which: str | int) -> Interface:
        key = "ifname" if isinstance(which, str) else "index"
        return _interface(self.ask("link", "get", **{key: which})[0])

    def find(self, name: str) -> Interface | None:
        try:
            return self.interface(name)
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return None

    def set(self, index: int, **fields: Any) -> None:
        self.ask("link", "set", index=index, **fields)

    def add_address(self, index: int, text: str) -> None:
        address = ipaddress.ip_interface(text)
        fields: dict[str, Any] = {"address": str(address.ip)}
        if address.version == 6:  # else it is tentative for a second or two, and has no GID
            fields["flags"] = _IFA_F_NODAD
        elif address.network.prefixlen < 31:
            fields["broadcast"] = str(address.network.broadcast_address)
        self.add("addr", index=index, prefixlen=address.network.prefixlen, **fields)

    def add_route(self, index: int, route: HostRoute) -> None:
        destination = ipaddress.ip_network(route.destination)
        optional = {
            "dst": route.destination if destination.prefixlen else "",
            "gateway": route.gateway,
            "prefsrc": route.source,
            "priority": route.metric,
            "proto": route.protocol,
            "flags": ONLINK if route.onlink else 0,
        }
        fields = {key: value for key, value in optional.items() if value}
        fields |= {"family": family(destination.version), "scope": route.scope}
        # `add` would refuse a route that another interface also has.
        self.add("route", "append", oif=index, table=route.table, **fields)

    def add(self, noun: str, verb: str = "add", **fields: Any) -> None:
        """Succeeds if the object is there already."""
        try:
            self.ask(noun, verb, **fields)
        except FileExistsError:
            return


@contextmanager
def connect() -> Iterator[Socket]:
    handle = Socket()
    try:
        yield handle
    finally:
        handle.close()


def family(ip_version: int) -> int:
    return socket.AF_INET if ip_version == 4 else socket.AF_INET6


def _interface(message: Any) -> Interface:
    kind = message.get(("linkinfo", "kind")) or ""
    stacked = kind != "veth" and message.get("link_netnsid") is None  # a veth's link is its peer
    parent = message.get("link") if stacked else 0
    return Interface(
        index=message["index"],
        name=message.get("ifname"),
        kind=kind,
        mac=message.get("address") or "",
        alias=message.get("ifalias") or "",
        mtu=message.get("mtu"),
        up=bool(message["flags"] & IFF_UP),
        master=message.get("master") or 0,
        parent=parent if parent and parent != message["index"] else 0,
        vlan=message.get(("linkinfo", "data", "vlan_id")) if kind == "vlan" else 0,
    )
