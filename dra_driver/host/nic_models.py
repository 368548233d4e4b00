"""The NIC models that can do RDMA, and whether a PCI function of one lacks its RDMA driver."""

from typing import NamedTuple

from dra_driver.host import sysfs


class Family(NamedTuple):
    """Family is the NIC models that the same kernel modules drive."""

    modules: str
    plain_ethernet: bool = False  # often installed with no thought of RDMA


_NETWORK_CLASS, _INFINIBAND_CLASSES = 0x02, (0x0207, 0x0C06)
_MELLANOX = 0x15B3
# By vendor, then device. No PCI class tells that an Ethernet NIC can do RDMA.
_FAMILIES = (
    (_MELLANOX, "1002 1003 1004 1007 673c 6750", Family("mlx4_core mlx4_ib")),
    (0x1D0F, "efa0 efa1 efa2 efa3", Family("efa")),
    (0x8086, "1591 1592 1593 1599 159a 159b", Family("ice irdma", plain_ethernet=True)),
    (0x8086, "37d0 37d1 37d2 37d3", Family("i40e irdma", plain_ethernet=True)),
    (0x14E4, "16d7 1750 1751 1752 1760", Family("bnxt_en bnxt_re", plain_ethernet=True)),
    (0x1DD8, "1002 1003", Family("ionic ionic_rdma", plain_ethernet=True)),
)
# These keep a function from the kernel on purpose, for a virtual machine or DPDK.
_PASS_THROUGH = ("vfio", "uio", "stub")


def undriven(directory: str) -> Family | None:
    """Returns the family of a function that should have an RDMA device, here or in a pod."""
    family = _family(directory)
    if not family or any(
        sysfs.entries(f"{directory}/{kind}") for kind in ("infiniband", "infiniband_verbs")
    ):
        return None
    driver = sysfs.link_name(f"{directory}/driver")
    return None if any(word in driver for word in _PASS_THROUGH) else family


def _family(directory: str) -> Family | None:
    code = sysfs.hexadecimal(f"{directory}/class") or 0
    infiniband = code >> 8 in _INFINIBAND_CLASSES
    if code >> 16 != _NETWORK_CLASS and not infiniband:
        return None
    vendor, device = (
        sysfs.hexadecimal(f"{directory}/{file}") or 0 for file in ("vendor", "device")
    )
    for maker, models, family in _FAMILIES:
        if vendor == maker and f"{device:04x}" in models.split():
            return family
    if vendor == _MELLANOX:
        return Family("mlx5_core mlx5_ib")
    return Family("") if infiniband else None
