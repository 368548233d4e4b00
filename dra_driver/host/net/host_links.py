"""Reads the addresses and routes that the host's netdevs have."""

import ipaddress
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dra_driver.host.net import netns, rtnetlink, vlans
from dra_driver.model import HostRoute, Netdev

ADVERTISED = 9  # The protocol number of a route that a router advertised.
_IFA_F_PERMANENT = 0x80
_UNICAST = 1
_KERNEL_PROTOCOLS = (2, ADVERTISED)  # Routes from addresses and routers come back by themselves.
_ANYWHERE = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}


def describe(host_root: Path, name: str, vlan: int = 0) -> Netdev | None:
    """Returns a netdev of the host, or its VLAN, if there is one."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        interface = handle.find(name)
        if interface and vlan:
            interface = vlans.find(handle, name, vlan)
        return snapshot(handle, interface, all_routes(handle)) if interface else None


def addresses(host_root: Path) -> list[str]:
    """Returns every address of the host, with its prefix length."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        return [address for _, address, _ in _addresses(handle)]


def all_routes(handle: rtnetlink.Socket) -> list[Any]:
    return [route for route in handle.ask("route", "dump") if route["family"] in _ANYWHERE]


def snapshot(handle: rtnetlink.Socket, interface: rtnetlink.Interface, routes: list[Any]) -> Netdev:
    own = [(text, leased) for index, text, leased in _addresses(handle) if index == interface.index]
    routers = (
        route.get("gateway")
        for route in routes
        if (route.get("oif"), route["proto"], route["dst_len"]) == (interface.index, ADVERTISED, 0)
    )
    return Netdev(
        name=interface.name,
        kind=interface.kind,
        mac=interface.mac,
        alias=interface.alias,
        mtu=interface.mtu,
        up=interface.up,
        addresses=tuple(text for text, leased in own if not leased),
        routes=tuple(_own_routes(routes, interface.index)),
        leased=tuple(text for text, leased in own if leased),
        router=next(filter(None, routers), ""),
    )


def _addresses(handle: rtnetlink.Socket) -> Iterator[tuple[int, str, bool]]:
    """Yields each address, its netdev's index, and whether IPv6 will restore it by itself."""
    for message in handle.ask("addr", "dump"):
        if message["family"] in _ANYWHERE:
            address = ipaddress.ip_address(message.get("local") or message.get("address"))
            leased = address.version == 6 and not message["flags"] & _IFA_F_PERMANENT
            if address.version == 4 or not address.is_link_local:
                yield message["index"], f"{address}/{message['prefixlen']}", leased


def _own_routes(routes: list[Any], index: int) -> list[HostRoute]:
    """Puts the routes with no gateway first, because the others may need them."""
    own = [
        HostRoute(
            destination=f"{route.get('dst') or _ANYWHERE[route['family']]}/{route['dst_len']}",
            gateway=route.get("gateway") or "",
            source=route.get("prefsrc") or "",
            table=route.get("table"),
            metric=route.get("priority") or 0,
            scope=route["scope"],
            protocol=route["proto"],
            onlink=bool(route["flags"] & rtnetlink.ONLINK),
        )
        for route in routes
        if route.get("oif") == index
        and route["type"] == _UNICAST
        and route["proto"] not in _KERNEL_PROTOCOLS
    ]
    return sorted(own, key=lambda route: bool(route.gateway))
