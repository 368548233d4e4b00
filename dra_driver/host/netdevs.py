"""Which network interfaces belong to an RDMA device."""

import os
import re
from dataclasses import dataclass

from dra_driver.host import sysfs

# In switchdev mode a PF's net/ also lists a representor for each of its VFs and sub-functions.
_REPRESENTOR = re.compile(r"(c\d+)?pf\d+.*")


@dataclass(frozen=True, slots=True)
class Netdevs:
    """Netdevs describes the network interfaces of one RDMA device."""

    primary: str = ""  # of the port that the attributes describe, or its bond
    all: tuple[str, ...] = ()
    bonded: bool = False
    mtu: int = 0
    default_route: bool = False


class Reader:
    """Reader finds the netdevs of any number of devices, and reads the routing table only once."""

    def __init__(self, root: str) -> None:
        self._class = f"{root}/sys/class/net"
        self._default_routes = _default_routes(root)

    def read(self, device: str, port: int, *, ethernet: bool) -> Netdevs:
        """`device` is the RDMA device's sysfs directory."""
        own = self._of_function(f"{device}/device/net")
        # The kernel says which netdev a RoCE port uses, even when that is a bond.
        named = sysfs.text(f"{device}/ports/{port}/gid_attrs/ndevs/0") if ethernet else ""
        primary = sysfs.text(f"{device}/parent") or named or _of_port(own, port)
        if not primary:
            return Netdevs(all=tuple(own))
        bond = self._bond(primary, own)
        if bond and "bond" in os.path.basename(device):  # the NIC itself has joined its ports
            primary = bond
        directory = own.get(primary, f"{self._class}/{primary}")
        members = sysfs.text(f"{directory}/bonding/slaves").split()
        return Netdevs(
            primary=primary,
            all=tuple(dict.fromkeys([primary, *own, *members])),
            bonded=bool(bond) or os.path.isdir(f"{directory}/bonding"),
            mtu=sysfs.number(f"{directory}/mtu") or 0,
            default_route=not self._default_routes.isdisjoint(self._stack(primary, directory)),
        )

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
            names = sysfs.entries(directory)
            uppers = {name.removeprefix("upper_") for name in names if name.startswith("upper_")}
            uppers |= {sysfs.link_name(f"{directory}/master")} - {""}
            unvisited += [f"{self._class}/{upper}" for upper in uppers - stack]
            stack |= uppers
        return stack


def _of_port(netdevs: dict[str, str], port: int) -> str:
    for file, read in (("dev_port", sysfs.number), ("dev_id", sysfs.hexadecimal)):
        for name, directory in netdevs.items():
            if read(f"{directory}/{file}") == port - 1:
                return name
    return next(iter(netdevs), "")


def _default_routes(root: str) -> set[str]:
    # Below a mounted /proc, net/ shows the reader's own namespace and 1/net/ the host's.
    net = (
        f"{root}/proc/1/net" if root and os.path.isdir(f"{root}/proc/1/net") else f"{root}/proc/net"
    )
    found = {row[0] for row in _rows(f"{net}/route", 8) if row[1] == row[7] == "00000000"}
    return found | {row[9] for row in _rows(f"{net}/ipv6_route", 10) if row[1] == "00"}


def _rows(path: str, columns: int) -> list[list[str]]:
    try:
        with open(path, errors="replace") as file:
            return [row for row in map(str.split, file) if len(row) >= columns]
    except OSError:
        return []
