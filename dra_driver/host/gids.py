"""A port's GID table."""

from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from dra_driver.host import sysfs
from dra_driver.host.discovery import Host
from dra_driver.model import Device

Address = IPv4Address | IPv6Address

ROCE_V2 = "RoCE v2"


class Gid(NamedTuple):
    """Gid is one used slot of a port's GID table."""

    slot: int
    address: Address
    kind: str  # empty if unreadable
    netdev: str

    @property
    def automatic(self) -> bool:
        """The kernel makes such a GID for every port. It reaches only the local segment."""
        return self.address.version == 6 and self.address.is_link_local


def table(host: Host, device: Device) -> list[Gid]:
    """Returns the slots in use. There are gaps among them, and reads may block."""
    return of_port(f"{host.directory(device.kernel_name)}/ports/{device.port}")


def of_port(port: str) -> list[Gid]:
    """Returns the table of the port that has this directory in some sysfs."""
    found = []
    for slot in sysfs.numbered(f"{port}/gids"):
        try:
            gid = IPv6Address(sysfs.text(f"{port}/gids/{slot}"))
        except ValueError:
            continue
        if gid not in (IPv6Address("::"), IPv6Address("fe80::")):  # both mark an unused slot
            kind, netdev = (sysfs.text(f"{port}/gid_attrs/{n}/{slot}") for n in ("types", "ndevs"))
            found.append(Gid(slot, gid.ipv4_mapped or gid, kind, netdev))
    return found
