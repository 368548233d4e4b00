"""A host's sysfs: where its devices are, and how their links stand. `scan` finds the devices."""

import dataclasses
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dra_driver.host import netdevs, pci, ports, sysfs
from dra_driver.host.net import rdma_netlink
from dra_driver.host.physical_drops import PhysicalDrops
from dra_driver.model import (
    Device,
    Link,
)

SIMULATED_MARKER = "rdma-dra-simulated"  # a file at the top of a sample host
_BOOT_SECONDS = 300


class Reading(NamedTuple):
    """Reading is a device and its link, as one pass saw them."""

    device: Device
    link: Link


class Host:
    """Host reads the sys/, dev/ and proc/ below `root`, and never writes there."""

    def __init__(self, root: Path) -> None:
        self.root = os.path.realpath(root).rstrip("/")
        self.path = Path(self.root or "/")
        self.sys = f"{self.root}/sys"
        self.counters = sysfs.Counters()
        self._nvswitch_slots: dict[str, bool] = {}
        real = self.identity() == "real"  # No kernel has the netdevs of a captured tree.
        self._physical_drops = PhysicalDrops(self.path) if real else None

    def directory(self, kernel_name: str) -> str:
        return f"{self.sys}/class/infiniband/{kernel_name}"

    def read_link(self, device: Device, *, count: bool = True, last: Link | None = None) -> Link:
        """Reads what can change from one second to the next. `count` adds the totals of drops.

        The rate and the firmware's total come from `last` if the link seems not to have changed.
        """
        directory = self.directory(device.kernel_name)
        ethernet = device.netdev and device.attributes["linkLayer"] == "Ethernet"
        netdev = f"{self.sys}/class/net/{device.netdev}" if ethernet else ""
        numbers = [device.port] if device.attributes["ports"] == 1 else ports.own(directory)
        counter = self.counters.number if count else None
        read = partial(ports.link, directory, numbers, netdev, device.used_ports, counter)
        link = read(last)
        # A VF may not read its port's counters, and gets zeros for them.
        if self._physical_drops and not device.virtual:
            link = self._physical_drops.add_to(link, device.netdev, partial(read, None))
        if not link.active:
            return dataclasses.replace(
                link, switched_off=bool(netdev) and netdevs.is_switched_off(netdev)
            )
        if device.planes:
            return dataclasses.replace(link, lost=ports.dead_planes(self.directory(device.planes)))
        if device.bonded and netdev:  # The port shows one member's rate, however many are up.
            speed = max(0, sysfs.number(f"{netdev}/speed") or 0) if netdevs.members(netdev) else 0
            lost = link.lost + netdevs.dead_members(netdev)
            return dataclasses.replace(link, rate_gbps=speed / 1000 or link.rate_gbps, lost=lost)
        return link

    def read_errors(self, device: Device, counters: Iterable[str]) -> dict[str, int]:
        """Returns the total of each of these counters that the device has."""
        port = f"{self.directory(device.kernel_name)}/ports/{device.port}/counters"
        netdev = f"{self.sys}/class/net/{device.netdev}/statistics"
        paths = {name: f"{netdev if name.startswith('rx_') else port}/{name}" for name in counters}
        totals = {name: self.counters.number(path) for name, path in paths.items()}
        return {name: total for name, total in totals.items() if total is not None}

    def manages_nvswitches(self, function: pci.Function) -> bool:
        slot = function.directory[:-1]
        if slot not in self._nvswitch_slots:
            self._nvswitch_slots[slot] = pci.manages_nvswitches(function)
        return self._nvswitch_slots[slot]

    def fingerprint(self) -> object:
        """Returns a cheap value that changes when a device or a device node comes or goes."""
        devices, nodes = f"{self.sys}/class/infiniband", f"{self.root}/dev/infiniband"
        # A quick reload can bring back the same names. Unlike sysfs, /dev keeps the time of that.
        return sysfs.names(devices), sysfs.names(nodes), sysfs.modified(nodes)

    def is_away(self, device: Device) -> bool:
        """Returns whether a missing NIC is in a pod's namespace, or may still get its driver."""
        directory = self.pci_directory(device.function)
        uptime = sysfs.number(f"{self.root}/proc/uptime")
        if uptime is not None and uptime < _BOOT_SECONDS and os.path.isdir(directory):
            return True
        exclusive = rdma_netlink.exclusive(self.path)
        return bool(exclusive and sysfs.names(f"{directory}/infiniband_verbs"))

    def pci_directory(self, address: str) -> str:
        return f"{self.sys}/bus/pci/devices/{address}"

    def was_removed(self, device: Device) -> bool:
        """Returns whether a missing VF was destroyed, which its PF's owner may do at any time."""
        gone = device.attributes["isVF"] and not os.path.isdir(
            self.pci_directory(device.pci_path[-1])
        )
        return bool(gone) and os.path.isdir(self.pci_directory(device.function))

    def boot_id(self) -> str:
        return sysfs.text(f"{self.root}/proc/sys/kernel/random/boot_id")

    def identity(self) -> str:
        """Tells one sample host from another, and a captured tree from a real machine."""
        if sample := sysfs.text(f"{self.root}/{SIMULATED_MARKER}"):
            return sample
        return "real" if os.path.isdir(f"{self.sys}/kernel") else "tree"

    def why_empty(self) -> str:
        if not os.path.isdir(f"{self.sys}/class"):
            return f"{self.sys} is not a sysfs: correct --host-root"
        if not os.path.isdir(f"{self.sys}/class/infiniband"):
            return (
                f"{self.sys}/class/infiniband does not exist, so the RDMA modules are not loaded: "
                "load ib_uverbs and the NIC's RDMA driver, such as mlx5_ib"
            )
        return (
            f"{self.sys}/class/infiniband is empty: "
            "load the NIC's RDMA driver, such as mlx5_ib, irdma, bnxt_re or efa"
        )
