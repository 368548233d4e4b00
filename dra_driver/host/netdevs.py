"""Which network interfaces belong to an RDMA device."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dra_driver.host import sysfs
from dra_driver.host.net import netns
from dra_driver.host.net.links import IFF_UP
from dra_driver.runtime.exhaustion import raise_if_ours

# In switchdev mode a PF's net/ also lists a representor for each of its VFs and sub-functions.
_REPRESENTOR = re.compile(r"(c\d+)?pf\d+.*")
_REJECT, _ADVERTISED = 0x0200, 0x040000  # Flags of an IPv6 route.


@dataclass(frozen=True, slots=True)
class Netdevs:
    """Netdevs describes the network interfaces of one RDMA device."""

    primary: str = ""  # of the port that the attributes describe, or its bond
    all: tuple[str, ...] = ()
    bonded: bool = False
    mtu: int = 0
    default_route: bool = False


def members(directory: str) -> list[str]:
    """Returns the members of a bond, and nothing for any other netdev."""
    return sysfs.text(f"{directory}/bonding/slaves").split()


def is_switched_off(directory: str) -> bool:
    flags = sysfs.hexadecimal(f"{directory}/flags")
    return flags is not None and not flags & IFF_UP


def dead_members(bond: str) -> tuple[str, ...]:
    def is_dead(member: str) -> bool:
        status = sysfs.text(f"{member}/bonding_slave/mii_status")
        return status != "up" if status else sysfs.text(f"{member}/operstate") == "down"

    classes = os.path.dirname(bond)
    return tuple(f"bond member {name}" for name in members(bond) if is_dead(f"{classes}/{name}"))


def has_been_up(directory: str) -> bool:
    """Ignores carrier_down_count, which is 1 from the moment that the driver loads."""
    rises = sysfs.number(f"{directory}/carrier_up_count")
    return bool(rises) if rises is not None else sysfs.text(f"{directory}/operstate") == "up"


def has_representors(device: str) -> bool:
    net = f"{device}/device/net"
    port_names = (sysfs.text(f"{net}/{name}/phys_port_name") for name in sysfs.names(net))
    return any(map(_REPRESENTOR.fullmatch, port_names))


class Reader:
    """Reader finds the netdevs of any number of devices, and reads the routing table only once."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._class = f"{root}/sys/class/net"
        self._default_routes = _default_routes(root)

    def read(self, device: str, port: int, *, ethernet: bool) -> Netdevs:
        """`device` is the RDMA device's sysfs directory."""
        own = self._of_function(f"{device}/device/net")
        # The kernel says which netdev a RoCE port uses, even when that is a bond.
        named = self._of_first_gid(f"{device}/ports/{port}") if ethernet else ""
        primary = sysfs.text(f"{device}/parent") or named or _of_port(own, port)
        if not primary:
            return Netdevs(all=tuple(own))
        bond = self._bond(primary, own)
        if bond and "bond" in os.path.basename(device):  # the NIC itself has joined its ports
            primary = bond
        directory = own.get(primary, f"{self._class}/{primary}")
        return Netdevs(
            primary=primary,
            all=tuple(dict.fromkeys([primary, *own, *members(directory)])),
            bonded=bool(bond) or os.path.isdir(f"{directory}/bonding"),
            mtu=sysfs.number(f"{directory}/mtu") or 0,
            default_route=not self._default_routes.isdisjoint(self._stack(primary, directory)),
        )

    def directory_of(self, device: str, port: int, *, only_port: bool) -> str:
        """Returns the directory of one port's own netdev, or "" if it has none."""
        own = self._of_function(f"{device}/device/net")
        if only_port:
            return own.get(_of_port(own, port), "")
        # The netdevs of a multi-plane NIC can all have the same number.
        numbered = _numbered_as(own, port)
        return own[numbered[0]] if len(numbered) == 1 else ""

    def _of_first_gid(self, port: str) -> str:
        """NVIDIA's own driver shows a GID only to a reader in the namespace of its netdev."""
        if name := sysfs.text(f"{port}/gid_attrs/ndevs/0"):
            return name
        with netns.host_if_allowed(Path(self._root or "/")):
            return sysfs.text(f"{port}/gid_attrs/ndevs/0")

    def _of_function(self, net: str) -> dict[str, str]:
        """Maps each port's netdev to its directory, leaving out IPoIB children and representors."""
        found = {name: f"{net}/{name}" for name in sysfs.entries(net)}
        if len(found) < 2:
            return found
        return {
            name: directory
            for name, directory in found.items()
            if not _REPRESENTOR.fullmatch(sysfs.text(f"{directory}/phys_port_name"))
            and not os.path.exists(f"{directory}/parent")
        }

    def _bond(self, name: str, own: dict[str, str]) -> str:
        directory = own.get(name, f"{self._class}/{name}")
        master = sysfs.link_name(f"{directory}/master")
        is_member = os.path.isdir(f"{directory}/bonding_slave")
        return master if is_member or os.path.isdir(f"{self._class}/{master}/bonding") else ""

    def _stack(self, name: str, directory: str) -> set[str]:
        """Returns the netdev and all that are built on it, such as a VLAN on its bond."""
        stack, unvisited = {name}, [directory]
        while unvisited:
            directory = unvisited.pop()
            names = sysfs.names(directory)
            uppers = {name.removeprefix("upper_") for name in names if name.startswith("upper_")}
            uppers |= {sysfs.link_name(f"{directory}/master")} - {""}
            unvisited += [f"{self._class}/{upper}" for upper in uppers - stack]
            stack |= uppers
        return stack


def _of_port(netdevs: dict[str, str], port: int) -> str:
    return next(iter(_numbered_as(netdevs, port) or netdevs), "")


def _numbered_as(netdevs: dict[str, str], port: int) -> list[str]:
    for file, read in (("dev_port", sysfs.number), ("dev_id", sysfs.hexadecimal)):
        if found := [name for name, path in netdevs.items() if read(f"{path}/{file}") == port - 1]:
            return found
    return []


def host_net(root: str) -> str:
    """Below a mounted /proc, net/ shows the reader's own namespace and 1/net/ the host's."""
    mounted = root and os.path.isdir(f"{root}/proc/1/net")
    return f"{root}/proc/1/net" if mounted else f"{root}/proc/net"


def _default_routes(root: str) -> set[str]:
    net = host_net(root)
    ipv4 = [row for row in _rows(f"{net}/route", 8) if row[1] == row[7] == "00000000"]
    ipv6 = [r for r in _rows(f"{net}/ipv6_route", 10) if r[1] == "00" and not _hex(r[8]) & _REJECT]
    uplinks = _preferred((int(row[6]) if row[6].isdecimal() else 0, row[0]) for row in ipv4)
    # Routers advertise a default route on every rail, and this file also has each rail's own table.
    static = [row for row in ipv6 if not _hex(row[8]) & _ADVERTISED]
    best = _preferred((_hex(row[5]), row[9]) for row in (static if static or uplinks else ipv6))
    return uplinks | (best if len(best) == 1 else set())


def _preferred(routes: Iterable[tuple[int, str]]) -> set[str]:
    """Returns the netdevs of the routes with the lowest metric, since the others carry nothing."""
    ranked = sorted(routes)
    return {name for metric, name in ranked if metric == ranked[0][0]}


def _hex(text: str) -> int:
    return int(text, 16) if re.fullmatch(r"[0-9a-fA-F]{1,8}", text) else 0


def _rows(path: str, columns: int) -> list[list[str]]:
    try:
        with open(path, errors="replace") as file:
            return [row for row in map(str.split, file) if len(row) >= columns]
    except OSError as error:
        raise_if_ours(error)
        return []
