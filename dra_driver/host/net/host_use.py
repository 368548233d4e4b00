"""Whether the host, or anyone else, uses a netdev. Each reason is a phrase to follow its name."""

import errno
import ipaddress
import socket
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

from dra_driver.host import sriov, sysfs
from dra_driver.host.net import (
    addresses,
    netlink,
    netns,
    raw_rtnetlink,
    rdma_netlink,
    routes,
    rules,
)
from dra_driver.host.net.raw_rtnetlink import Link
from dra_driver.host.net.routes import Route
from dra_driver.model import Device

_NEXTHOP_NETDEV, _QDISC_KIND = 5, 1
_ESTABLISHED, _TIME_WAIT, _CLOSED, _LISTENING = "01", "06", "07", "0A"
_DHCP_PORTS = (68, 546)
_GUID = slice(-8, None)


def find(host_root: Path, name: str) -> Link | None:
    with netns.host(host_root):
        return next((link for link in raw_rtnetlink.links() if link.name == name), None)


def why_immovable(host_root: Path, name: str) -> str:
    """Returns why a move would cut the host off or could not be undone, or ""."""
    with netns.host(host_root):
        links = {link.ifindex: link for link in raw_rtnetlink.links()}
        link = links[socket.if_nametoindex(name)]
        if link.kind == "bond":
            return "is a bond"
        if link.master:
            return f"is a member of {links[link.master].name}"
        vfs = sriov.vfs_of(f"{host_root}/sys/class/net/{name}/device")
        if any(each.is_up() or each.other_user() for each in vfs):
            return "has VFs in use, which would lose their link"
        every = routes.read()
        if any(name in _stack(uplink, links) for uplink in _uplinks(every)):
            return "carries the host's default route"
        own = {str(address.ip) for address in addresses.read(link.ifindex)}
        for route in every:
            if route.uses(name) and route.encapsulates:
                return f"has a route to {route.destination} that encapsulates"
            if route.unicast and route.source in own and not _has_own(route, name):
                return f"has the source address of the host's route to {route.destination}"
        return "has a nexthop object" if _has_nexthop_object(link) else ""


def why_in_use(host_root: Path, device: Device, node_addresses: Collection[str]) -> str:
    """Returns what would lose the device's netdev if it moved, or "". Raises OSError."""
    if reason := why_immovable(host_root, device.netdev):
        return reason
    with netns.host(host_root):
        index = socket.if_nametoindex(device.netdev)
        found = addresses.read(index)
        own = {str(address.ip) for address in found}
        if shared := own.intersection(node_addresses):
            return f"has the node's address {min(shared)}"
        if lease := next((address for address in found if address.from_dhcp), None):
            return (
                f"has a DHCP lease on {lease.ip} that no pod would renew (`type: move` suits an "
                "address that the server reserves)"
            )
        if reason := next(_sockets(own), "") or _qdisc(index):
            return reason
        if user := rdma_netlink.user(device.kernel_name):
            return f"carries RDMA for {user}"
        uppers = [e.name for e in raw_rtnetlink.links() if _is_local_child(e) and e.parent == index]
    # A tunnel that is bound to the netdev shows only in sysfs.
    entries = sysfs.entries(f"{host_root}/sys/class/net/{device.netdev}")
    uppers += [name.removeprefix("upper_") for name in entries if name.startswith("upper_")]
    if uppers:
        return f"has {uppers[0]} on top of it"
    for path in netns.others(host_root):
        try:
            if children := _children(host_root, path, index):
                return f"has {children[0].name} on top of it, in another network namespace"
        except OSError:
            if netns.is_namespace(path):  # Otherwise it has just ended, and so uses nothing.
                raise
    return ""


def has_interface_on(host_root: Path, namespace: str, device: Device) -> bool:
    """Returns whether the namespace has the device's netdev, or one that is built on that."""
    parent = find(host_root, device.netdev)
    if parent and _children(host_root, namespace, parent.ifindex):
        return True
    with netns.entered(namespace):
        inside = raw_rtnetlink.links()
    if parent:  # Older kernels do not say in which namespace an IPoIB child's parent is.
        return any(e.kind == "ipoib" and e.mac[_GUID] == parent.mac[_GUID] for e in inside)
    return any(each.bus_address in device.pci_path[-1:] for each in inside)


def _children(host_root: Path, namespace: str, index: int) -> list[Link]:
    with netns.opened_host(host_root) as host, netns.entered(namespace):
        found = [each for each in raw_rtnetlink.links() if each.parent == index]
        host_id = raw_rtnetlink.nsid(host) if found else None
    return [each for each in found if each.parent_nsid == host_id]


def _is_local_child(link: Link) -> bool:
    return link.parent not in (0, link.ifindex) and link.parent_nsid is None


def _has_own(route: Route, name: str) -> bool:
    """Two netdevs can have one address, and the route of each to its subnet is then its own."""
    return route.uses(name) or route.protocol == routes.KERNEL


def _stack(name: str, links: dict[int, Link]) -> Iterator[str]:
    link = next((each for each in links.values() if each.name == name), None)
    while link:
        yield link.name
        link = links.get(link.parent) if _is_local_child(link) else None


def _uplinks(every: list[Route]) -> Iterator[str]:
    """Leaves out the routes that routers advertise on every rail, unless the host has no other."""
    defaults = [route for route in every if route.unicast and not route.destination.prefixlen]
    general = rules.tables_for_all()
    chosen = [route for route in defaults if (route.message.head[0], route.table) in general]
    main = [route for route in defaults if route.table == routes.MAIN_TABLE]
    main = [route for route in main if route.protocol != routes.ADVERTISED] or main
    for route in main:
        rivals = (other for other in main if other.destination == route.destination)
        if all(route.metric <= other.metric for other in rivals):
            chosen.append(route)
    return (hop.netdev for route in chosen for hop in route.hops)


def _has_nexthop_object(link: Link) -> bool:
    try:
        found = raw_rtnetlink.dump(raw_rtnetlink.NEXTHOP)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:  # Linux has had them since 5.3.
            raise
        return False
    return any(each.number(_NEXTHOP_NETDEV) == link.ifindex for each in found)


def _qdisc(index: int) -> str:
    """A move destroys qdiscs and their filters. The kernel's own have no handle, and return."""
    for each in raw_rtnetlink.dump(raw_rtnetlink.QDISC):
        if each.netdev_index == index and netlink.number(each.head[8:12]):
            return f"has a {each.text(_QDISC_KIND)} qdisc, which a move would destroy"
    return ""


def _sockets(own: Collection[str]) -> Iterator[str]:
    """An unconnected UDP socket is no use of the netdev: ntpd binds one to every address."""
    for table in ("tcp", "tcp6", "udp", "udp6"):
        path = Path("/proc/thread-self/net", table)
        for row in path.read_text().splitlines()[1:] if path.exists() else ():
            _, local, _, state, *_ = row.split(None, 4)
            address, port = _endpoint(local)
            if address not in own or state in (_TIME_WAIT, _CLOSED):
                continue
            if state == _LISTENING:
                yield f"has a listener on {address} port {port}"
            elif table.startswith("tcp") or (state == _ESTABLISHED and port not in _DHCP_PORTS):
                yield f"has a connection from {address} port {port}"


def _endpoint(text: str) -> tuple[str, int]:
    """The kernel prints an address as 32-bit words, each in the machine's byte order."""
    digits, _, port = text.partition(":")
    words = (int(digits[n : n + 8], 16) for n in range(0, len(digits), 8))
    address = ipaddress.ip_address(b"".join(struct.pack("=I", word) for word in words))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)
