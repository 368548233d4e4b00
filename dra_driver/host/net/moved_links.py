"""Saves a host netdev's state before it goes to a pod, and restores it afterwards."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dra_driver.host.net import host_links, host_use, ip_config, netns, rtnetlink, sysctls
from dra_driver.model import Error, Netdev

log = logging.getLogger(__name__)

_GUID = slice(-len("00:00:00:00:00:00:00:00"), None)


def save(host_root: Path, name: str, away: Sequence[Netdev] = ()) -> Netdev:
    """Raises Error if the host cannot do without it. `away` has the netdevs that are in pods."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        interface = handle.interface(name)
        if reason := host_use.why_immovable(host_root, name):
            raise Error(f"{name} {reason}, so it is never moved: use a macvlan or ipvlan network")
        others = [each.ip_config for each in away if each.ip_config]
        config = ip_config.save(name, interface.index, others)
        return replace(host_links.snapshot(interface), ip_config=config)


def keep_shared_routes(host_root: Path, saved: Netdev) -> None:
    """Gives the host's other netdevs back the routes that they shared with one that has left."""
    if saved.ip_config:
        with netns.host(host_root):
            ip_config.keep_other_hops(saved.ip_config, saved.name)


def bring_back(host_root: Path, namespace: str, saved: Netdev, tag: str) -> None:
    """Moves to the host an IPoIB netdev that the kernel made in its device's new namespace.

    Linux does that since 6.17. An older one makes it on the host, and there is nothing to move.
    """
    with (
        netns.opened_host(host_root) as host,
        netns.entered(namespace),
        rtnetlink.connect() as handle,
    ):
        for each in handle.interfaces():
            # The pod's own child has the port's GUID too, and is known by its tag.
            if _is_on_port_of(each, saved) and tag not in (each.name, each.alias):
                handle.set(each.index, net_ns_fd=host, ifname=tag)
                return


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
        handle.set(index, mtu=saved.mtu, ifalias=tag)
        if saved.ip_config:  # Some decide what happens at link-up, as `addr_gen_mode` does.
            sysctls.write(saved.name, saved.ip_config.sysctls)
        handle.set(index, state="up" if saved.up else "down")
        if saved.ip_config:
            ip_config.restore(saved.ip_config, saved.name, index)
        else:
            _restore_plain(handle, saved, index)
        handle.set(index, ifalias=saved.alias)  # last, so that an interrupted restore is resumed
        return True


def _restore_plain(handle: rtnetlink.Socket, saved: Netdev, index: int) -> None:
    """Serves an IPoIB netdev that the kernel made anew, and a netdev that 0.1.0 moved."""
    for address in saved.addresses:
        handle.add_address(index, address)
    for route in saved.routes:
        try:
            handle.add_route(index, route)
        except OSError as error:  # The host has changed, which must not block the pod's removal.
            log.warning("cannot restore %s's route to %s: %s", saved.name, route.destination, error)


def _recognise(handle: rtnetlink.Socket, saved: Netdev, tag: str) -> rtnetlink.Interface | None:
    """When a namespace dies, the kernel returns a netdev under the pod's name for it, or `devN`."""
    if (named := handle.find(tag)) and named.kind == saved.kind:
        return named
    alike = [each for each in handle.interfaces() if each.kind == saved.kind and not each.master]
    tagged = [each for each in alike if each.alias == tag]
    # A pod may have changed the alias. A new IPoIB netdev keeps only its port's GUID.
    same_mac = [e for e in alike if _is_on_port_of(e, saved)]
    return next((found[0] for found in (tagged, same_mac) if len(found) == 1), None)


def _is_on_port_of(interface: rtnetlink.Interface, saved: Netdev) -> bool:
    same = (interface.kind, interface.mac[_GUID]) == (saved.kind, saved.mac[_GUID])
    return same and not _is_child(interface)


def _is_child(interface: rtnetlink.Interface) -> bool:
    return interface.kind == "ipoib" and bool(interface.parent)
