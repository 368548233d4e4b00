"""A pod's interface on an RDMA NIC. Every step can be repeated, and raises OSError or Error.

An interface is known by a tag, which is its name until it is configured and its alias from then on.
"""

import contextlib
import errno
import ipaddress
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dra_driver.host.net import ip_config, netns, rtnetlink, sysctls, vlans
from dra_driver.host.net.routes import spell_out_defaults
from dra_driver.model import Error, HostRoute, Netdev, Network

_MAX_NAME = 15
_FIRST_TABLE = 1000  # an interface's table, and its routes' metric, is this plus its index
_RULE_PRIORITY = 32000  # just ahead of the main table's
_MODES: dict[str, dict[str, str | int]] = {
    "macvlan": {"macvlan_mode": "bridge"},
    "ipvlan": {"ipvlan_mode": 0},  # L2
    "ipoib": {},
}
# By default any interface answers ARP for any address of the pod, which sends RDMA traffic for one
# NIC to another on the same subnet. 2 is loose reverse-path filtering.
_IPV4_SETTINGS = {"arp_ignore": "1", "arp_announce": "2", "rp_filter": "2", "arp_notify": "1"}
# The `notify` settings announce the addresses at link-up, as peers may remember another MAC.
_IPV6_SETTINGS = {"ndisc_notify": "1", "accept_ra_defrtr": "0"}
_DISABLE_IPV6 = "ipv6/conf/disable_ipv6"
_TAG = re.compile("rdma[0-9a-f]{11}")
_HINTS = {
    errno.EOPNOTSUPP: "load the {type} kernel module",
    errno.EBUSY: "a NIC cannot have both macvlan and ipvlan interfaces, or be in a bridge",
    errno.EINVAL: "it needs an Ethernet NIC; use `type: ipoib` for InfiniBand",
}


@dataclass(frozen=True, slots=True)
class PodLink:
    """PodLink is the interface with one tag in one pod, whether or not it exists yet."""

    host_root: Path
    namespace: str  # a path that this process can open
    tag: str  # a valid interface name

    def exists(self) -> bool:
        with self._inside() as handle:
            return self._find(handle) is not None

    def add(self, kind: str, parent: str, *, vlan: int = 0, pkey: int = 0) -> None:
        """Creates the interface directly in the pod, so that a failure leaves none on the host."""
        with self._on_host() as (handle, pod):
            index = vlans.ensure(handle, parent, vlan) if vlan else handle.interface(parent).index
            fields = {"ifname": self.tag, "kind": kind, "link": index, "net_ns_fd": pod}
            if pkey:
                fields["pkey"] = pkey | 0x8000
            try:
                handle.ask("link", "add", **fields, **_MODES[kind])
            except OSError as error:
                hint = _HINTS.get(error.errno or 0, "see the kernel's log").format(type=kind)
                raise Error(
                    f"cannot add a {kind} to {parent} ({error.strerror}): {hint}"
                ) from error

    def move_in(self, name: str) -> None:
        with self._on_host() as (handle, pod):
            index = handle.interface(name).index
            handle.set(index, net_ns_fd=pod, ifname=self.tag, ifalias=self.tag)

    def move_out(self, saved: Netdev) -> None:
        with netns.opened_host(self.host_root) as host, self._inside() as handle:
            # A pod with NET_ADMIN can put the tag on an interface of its own making.
            if (interface := self._find(handle)) and interface.kind == saved.kind:
                fields = {"net_ns_fd": host, "ifname": self.tag}
                wanted = {"new_ifindex": saved.ip_config.index} if saved.ip_config else {}
                try:
                    handle.set(interface.index, **fields, **wanted)
                except OSError as error:
                    if error.errno != errno.EBUSY:  # Another netdev of the host has that index.
                        raise
                    handle.set(interface.index, **fields)

    def delete(self) -> None:
        with self._inside() as handle:
            if interface := self._find(handle):
                handle.ask("link", "del", index=interface.index)

    def configure(
        self,
        name: str,
        network: Network,
        addresses: Sequence[str],
        routes: Sequence[HostRoute],
        saved: Netdev | None = None,
        *,
        ipv6: bool = True,
    ) -> rtnetlink.Interface:
        """Names the interface and brings it up. If the name is taken, it gets a numbered one.

        A moved netdev also gets what it had as `saved`. Its addresses and routes come from there
        too, unless the network has a subnet. Without `ipv6` it gets no link-local address.
        """
        config = saved.ip_config if saved else None
        carried = None if network.subnet else config
        with self._inside() as handle:
            if not (interface := self._find(handle)):
                raise OSError(errno.ENODEV, "the interface has vanished from the pod")
            index = interface.index
            if interface.name == self.tag:
                taken = {each.name for each in handle.interfaces()}
                handle.set(index, ifname=_free_name(name, taken), ifalias=self.tag)
            if network.mtu:
                _set_mtu(handle, interface, network.mtu)
            interface = handle.interface(index)
            if config:
                sysctls.write(interface.name, ip_config.pod_sysctls(config))
            _tune(interface.name, addresses, ipv6=ipv6)
            if carried:
                if carried.sysctls.get(_DISABLE_IPV6) == "0":  # A CNI plugin may have set it.
                    sysctls.write(interface.name, {_DISABLE_IPV6: "0"})
                ip_config.carry_addresses(carried, index)
            else:
                for address in addresses:
                    handle.add_address(index, address)
            handle.set(index, state="up")
            if config:
                ip_config.carry_neighbours(config, index)
            _add_rules(handle, interface, addresses, saved.leased if saved else ())
            if saved and carried:
                ip_config.carry_routes(carried, saved.name, interface.name, _table(interface))
            else:
                _add_routes(handle, interface, addresses, routes, network.gateway)
            spell_out_defaults(_table(interface))
            return interface

    def _find(self, handle: rtnetlink.Socket) -> rtnetlink.Interface | None:
        return next((i for i in handle.interfaces() if self.tag in (i.name, i.alias)), None)

    @contextmanager
    def _inside(self) -> Iterator[rtnetlink.Socket]:
        with netns.entered(self.namespace), rtnetlink.connect() as handle:
            yield handle

    @contextmanager
    def _on_host(self) -> Iterator[tuple[rtnetlink.Socket, int]]:
        with (
            netns.opened(self.namespace) as pod,
            netns.host(self.host_root),
            rtnetlink.connect() as handle,
        ):
            yield handle, pod


def delete_strays(host_root: Path) -> None:
    """Deletes pods' IPoIB children, which the kernel gives the host when their namespace dies."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        for each in handle.interfaces():
            if each.kind == "ipoib" and each.parent and _TAG.fullmatch(each.alias or each.name):
                handle.ask("link", "del", index=each.index)


def _free_name(wanted: str, taken: set[str]) -> str:
    suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(1)))
    names = (wanted[: _MAX_NAME - len(suffix)] + suffix for suffix in suffixes)
    return next(name for name in names if name not in taken)


def _set_mtu(handle: rtnetlink.Socket, interface: rtnetlink.Interface, mtu: int) -> None:
    try:
        handle.set(interface.index, mtu=mtu)
    except OSError as error:
        raise Error(
            f"the NIC does not allow MTU {mtu} ({error.strerror}; it has {interface.mtu}): "
            "lower `network.mtu`, or raise the NIC's"
        ) from error


def _tune(name: str, addresses: Sequence[str], *, ipv6: bool) -> None:
    """/proc/sys/net shows the calling thread's namespace."""
    versions = {ipaddress.ip_interface(address).version for address in addresses}
    if 4 in versions:
        for setting, value in _IPV4_SETTINGS.items():
            Path(f"/proc/sys/net/ipv4/conf/{name}/{setting}").write_text(value)
    with contextlib.suppress(FileNotFoundError):  # This kernel has no IPv6.
        for setting, value in _IPV6_SETTINGS.items():
            Path(f"/proc/sys/net/ipv6/conf/{name}/{setting}").write_text(value)
        if not ipv6:
            Path(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6").write_text("1")
    if 6 in versions:
        Path(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6").write_text("0")


def _table(interface: rtnetlink.Interface) -> int:
    return _FIRST_TABLE + interface.index


def _add_rules(
    handle: rtnetlink.Socket,
    interface: rtnetlink.Interface,
    addresses: Sequence[str],
    leased: Sequence[str],
) -> None:
    """Gives the interface a table of its own, for all that is sent from it or from its addresses.

    The main table alone would send everything for a subnet through the first NIC on it. A router
    may give it more addresses in the subnets of `leased`.
    """
    for text in addresses:
        address = ipaddress.ip_interface(text)
        own = ipaddress.ip_network(address.ip)
        rule = {"family": rtnetlink.family(address.version), "table": _table(interface)}
        handle.add("rule", "add", oifname=interface.name, priority=_RULE_PRIORITY, **rule)
        # A subnet's rule comes later, since another NIC can have an address in that subnet.
        for n, source in enumerate([own, address.network] if text in leased else [own]):
            selector = {"src": str(source[0]), "src_len": source.prefixlen}
            handle.add("rule", "add", priority=_RULE_PRIORITY + n, **selector, **rule)


def _add_routes(
    handle: rtnetlink.Socket,
    interface: rtnetlink.Interface,
    addresses: Sequence[str],
    routes: Sequence[HostRoute],
    gateway: str,
) -> None:
    table = _table(interface)
    subnets = (str(ipaddress.ip_interface(text).network) for text in addresses)
    own = [*(HostRoute(destination=to, scope=rtnetlink.SCOPE_LINK) for to in subnets), *routes]
    if gateway:
        own.append(
            HostRoute(destination="::/0" if ":" in gateway else "0.0.0.0/0", gateway=gateway)
        )
    for route in own:
        handle.add_route(interface.index, replace(route, table=table))
    for route in routes:  # the metric keeps the pod's own default route ahead of one here
        handle.add_route(interface.index, replace(route, table=rtnetlink.MAIN_TABLE, metric=table))
