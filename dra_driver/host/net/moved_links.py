"""Saves a host netdev's state before it goes to a pod, and restores it afterwards."""

import ipaddress
import logging
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dra_driver.host.net import netns, rtnetlink
from dra_driver.model import Error, HostRoute, Netdev

log = logging.getLogger(__name__)

_IFA_F_PERMANENT = 0x80
_UNICAST = 1
_ADVERTISED = 9
_KERNEL_PROTOCOLS = (2, _ADVERTISED)  # Routes from addresses and routers come back by themselves.
_ANYWHERE = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}


def save(host_root: Path, name: str) -> Netdev:
    """Raises Error if the host cannot do without this netdev."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        interface = handle.interface(name)
        routes = [route for route in handle.ask("route", "dump") if route["family"] in _ANYWHERE]
        if reason := _why_it_stays(handle, interface, routes):
            raise Error(f"{name} {reason}, so it is never moved: use a macvlan or ipvlan network")
        return Netdev(
            name=name,
            kind=interface.kind,
            mac=interface.mac,
            alias=interface.alias,
            mtu=interface.mtu,
            up=interface.up,
            addresses=tuple(_addresses(handle, interface.index)),
            routes=tuple(_own_routes(routes, interface.index)),
        )


def restore(host_root: Path, saved: Netdev, tag: str) -> bool:
    """Makes the netdev that carries `tag` as it was. False if it is not on the host. Idempotent."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        if not (interface := _recognise(handle, saved, tag)):
            # A VF comes back from a reboot with another MAC, and has nothing to restore.
            return handle.find(saved.name) is not None
        if (interface.name, interface.up) == (saved.name, True) and interface.alias != tag:
            return True  # it never left, or the host has rebooted: one that returns is down
        index = interface.index
        if interface.name != saved.name:
            if handle.find(saved.name):
                raise Error(
                    f"it is back as {interface.name}, but {saved.name} is taken: rename that"
                )
            handle.set(index, state="down")
            handle.set(index, ifname=saved.name)
        if interface.mac != saved.mac:
            handle.set(index, address=saved.mac)
        handle.set(index, mtu=saved.mtu, state="up" if saved.up else "down")
        for address in saved.addresses:
            handle.add_address(index, address)
        for route in saved.routes:
            try:
                handle.add_route(index, route)
            except OSError as error:  # the host has changed since, and that must not pin the pod
                log.warning(
                    "cannot restore %s's route to %s: %s", saved.name, route.destination, error
                )
        handle.set(index, ifalias=saved.alias)  # last, so that an interrupted restore is resumed
        return True


def _recognise(handle: rtnetlink.Socket, saved: Netdev, tag: str) -> rtnetlink.Interface | None:
    """When a namespace dies, the kernel returns a netdev under the pod's name for it, or `devN`."""
    if (named := handle.find(tag)) and named.kind == saved.kind:
        return named
    alike = [each for each in handle.interfaces() if each.kind == saved.kind and not each.master]
    tagged = [each for each in alike if each.alias == tag]
    same_mac = [each for each in alike if each.mac == saved.mac]  # a pod may have changed the alias
    return next((found[0] for found in (tagged, same_mac) if len(found) == 1), None)


def _why_it_stays(
    handle: rtnetlink.Socket, interface: rtnetlink.Interface, routes: list[Any]
) -> str:
    if interface.kind == "bond":
        return "is a bond"
    if interface.master:
        return f"is a member of {handle.interface(interface.master).name}"
    for index in _default_route_interfaces(routes):
        while index and index != interface.index:
            index = handle.interface(index).parent
        if index:
            return "carries the host's default route"
    return ""


def _default_route_interfaces(routes: list[Any]) -> Iterator[int]:
    """Leaves out the routes that routers advertise on every rail, unless the host has no other."""
    defaults = [r for r in routes if not r["dst_len"] and r.get("table") == rtnetlink.MAIN_TABLE]
    defaults = [route for route in defaults if route["proto"] != _ADVERTISED] or defaults
    for route in defaults:
        rivals = (other for other in defaults if other["family"] == route["family"])
        if all((route.get("priority") or 0) <= (other.get("priority") or 0) for other in rivals):
            yield route.get("oif") or 0
            yield from (hop["oif"] for hop in route.get("multipath") or ())


def _addresses(handle: rtnetlink.Socket, index: int) -> Iterator[str]:
    for message in handle.ask("addr", "dump"):
        if message["index"] != index or message["family"] not in _ANYWHERE:
            continue
        address = ipaddress.ip_address(message.get("local") or message.get("address"))
        automatic = address.is_link_local or not message["flags"] & _IFA_F_PERMANENT
        if address.version == 4 or not automatic:
            yield f"{address}/{message['prefixlen']}"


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
