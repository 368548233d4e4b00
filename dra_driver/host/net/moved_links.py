"""Saves a host netdev's state before it goes to a pod, and restores it afterwards."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dra_driver.host.net import host_links, netns, rtnetlink
from dra_driver.model import Error, Netdev

log = logging.getLogger(__name__)

_GUID = slice(-len("00:00:00:00:00:00:00:00"), None)


def save(host_root: Path, name: str) -> Netdev:
    """Raises Error if the host cannot do without this netdev."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        interface = handle.interface(name)
        routes = host_links.all_routes(handle)
        if reason := _why_it_stays(handle, interface, routes):
            raise Error(f"{name} {reason}, so it is never moved: use a macvlan or ipvlan network")
        return host_links.snapshot(handle, interface, routes)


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
        if interface.mac != saved.mac and saved.kind != "ipoib":  # Its address names a queue pair.
            handle.set(index, address=saved.mac)
        handle.set(index, mtu=saved.mtu, state="up" if saved.up else "down")
        for address in saved.addresses:
            handle.add_address(index, address)
        for route in saved.routes:
            try:
                handle.add_route(index, route)
            except OSError as error:  # the host has changed, which must not block the pod's removal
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
    # A pod may have changed the alias. A new IPoIB netdev keeps only its port's GUID.
    same_mac = [e for e in alike if e.mac[_GUID] == saved.mac[_GUID] and not _is_child(e)]
    return next((found[0] for found in (tagged, same_mac) if len(found) == 1), None)


def _is_child(interface: rtnetlink.Interface) -> bool:
    return interface.kind == "ipoib" and bool(interface.parent)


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
    defaults = [route for route in defaults if route["proto"] != host_links.ADVERTISED] or defaults
    for route in defaults:
        rivals = (other for other in defaults if other["family"] == route["family"])
        if all((route.get("priority") or 0) <= (other.get("priority") or 0) for other in rivals):
            yield route.get("oif") or 0
            yield from (hop["oif"] for hop in route.get("multipath") or ())
