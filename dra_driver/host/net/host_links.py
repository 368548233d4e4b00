"""Reads the addresses and routes that the host's netdevs have."""

from pathlib import Path

from dra_driver.host.net import addresses, netns, routes, rtnetlink, vlans
from dra_driver.model import Netdev


def describe(host_root: Path, name: str, vlan: int = 0) -> Netdev | None:
    """Returns a netdev of the host, or its VLAN, if there is one."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        interface = handle.find(name)
        if interface and vlan:
            interface = vlans.find(handle, name, vlan)
        return snapshot(interface) if interface else None


def all_addresses(host_root: Path) -> list[str]:
    """Returns every address of the host, with its prefix length."""
    with netns.host(host_root):
        return [str(address) for address in addresses.read() if address.routable]


def snapshot(interface: rtnetlink.Interface) -> Netdev:
    """Describes a netdev of the calling thread's namespace."""
    own = [each for each in addresses.read(interface.index) if each.routable and each.repeatable]
    through = (route.through(interface.name) for route in routes.read() if route.unicast)
    plain = [summary for route in through for summary in route.summaries()]
    advertised = (route for route in plain if route.protocol == routes.ADVERTISED)
    routers = (route.gateway for route in advertised if route.destination.endswith("/0"))
    # Routes from addresses and routers come back by themselves.
    static = (r for r in plain if r.protocol not in (routes.KERNEL, routes.ADVERTISED))
    return Netdev(
        name=interface.name,
        kind=interface.kind,
        mac=interface.mac,
        alias=interface.alias,
        mtu=interface.mtu,
        up=interface.up,
        addresses=tuple(str(address) for address in own if not address.leased),
        # The routes with no gateway come first, because the others may need them.
        routes=tuple(sorted(static, key=lambda route: bool(route.gateway))),
        leased=tuple(str(address) for address in own if address.leased),
        router=next(filter(None, routers), ""),
    )
