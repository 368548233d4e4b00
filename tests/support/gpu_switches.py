"""Synthetic hosts whose GPUs each have a PCIe switch."""

from tests.support.hosts import ETHERNET

POLLARA = {"vendor": "1dd8", "device": "1002", "driver": "ionic"}


def add_gpus_with_nics(tree, count, driven=0, gpus=8, model=POLLARA):
    """Each GPU has a switch, and `count` have a NIC on it. Only `driven` have an RDMA device."""
    for n in range(gpus):
        bus = 0x40 + 8 * n
        switch = f"pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0/0000:{bus + 2:02x}"
        tree.add_gpu(f"{switch}:00.0/0000:{bus + 3:02x}:00.0")
        at = f"{switch}:01.0/0000:{bus + 4:02x}:00.0"
        if n < driven:
            tree.add_nic(f"rail{n}", at, netdev=f"rail{n}", **model, **ETHERNET)
        elif n < count:
            tree.add_function(at, kind=0x020000, **model)
