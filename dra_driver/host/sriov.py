"""A PF's VFs in sysfs. The writes can block in the driver for minutes, and raise OSError."""

import os
from typing import NamedTuple

from dra_driver.host import sysfs
from dra_driver.host.net.links import IFF_UP


class Vf(NamedTuple):
    """Vf is one VF, with the number by which its PF knows it."""

    number: int
    address: str
    directory: str

    @property
    def netdev(self) -> str:
        """Returns "" if it has none on the host. IPoIB children have longer names."""
        return min(sysfs.names(f"{self.directory}/net"), key=len, default="")

    @property
    def rdma_device(self) -> str:
        """Returns "" until the device can be opened."""
        names = sysfs.entries(f"{self.directory}/infiniband")
        return names[0] if names and sysfs.names(f"{self.directory}/infiniband_verbs") else ""

    @property
    def mac(self) -> str:
        return sysfs.text(f"{self.directory}/net/{self.netdev}/address")

    def other_user(self) -> str:
        """Says who has the VF, as far as sysfs shows it, or returns ""."""
        if sysfs.link_name(f"{self.directory}/driver").endswith(("vfio-pci", "vfio_pci")):
            return "a virtual machine"
        # The directory stays while its netdev is in a namespace that this sysfs does not show.
        moved = os.path.isdir(f"{self.directory}/net") and not self.netdev
        return "another network namespace" * moved

    def is_up(self) -> bool:
        flags = self.netdev and sysfs.hexadecimal(f"{self.directory}/net/{self.netdev}/flags")
        return bool(flags and flags & IFF_UP)


def vfs_of(pf: str) -> list[Vf]:
    """`pf` is the PF's directory."""
    numbers = (name.removeprefix("virtfn") for name in sysfs.names(pf))
    links = {int(n): f"{pf}/virtfn{n}" for n in numbers if n.isdecimal()}
    return [Vf(n, sysfs.link_name(links[n]), links[n]) for n in sorted(links)]


def count(pf: str) -> int:
    """Counts the links, since a read of sriov_numvfs waits for the PF's lock."""
    return sum(name.startswith("virtfn") for name in sysfs.names(pf))


def most(pf: str) -> int:
    return sysfs.number(f"{pf}/sriov_totalvfs") or 0


def instance(pf: str) -> int:
    """Returns a number that changes when the VFs are made again, or 0 if there are none."""
    try:
        return os.stat(f"{pf}/virtfn0").st_ino
    except FileNotFoundError:
        return 0


def is_writable(pf: str) -> bool:
    return os.access(f"{pf}/sriov_numvfs", os.W_OK)


def set_count(pf: str, number: int) -> None:
    """The kernel goes from one count to another only through 0, which destroys every VF."""
    _write(f"{pf}/sriov_numvfs", 0)
    if number:
        _write(f"{pf}/sriov_numvfs", number)


def unbind(vf: Vf) -> None:
    if os.path.exists(f"{vf.directory}/driver"):
        _write(f"{vf.directory}/driver/unbind", vf.address)


def bind(sys: str, vf: Vf) -> None:
    """The kernel chooses the driver, so this also serves a VF that a crash left with none."""
    _write(f"{sys}/bus/pci/drivers_probe", vf.address)


def _write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, f"{value}\n".encode())
    finally:
        os.close(descriptor)
