"""Turns a host's sysfs into Devices, for any vendor."""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dra_driver.host import names, netdevs, pci, ports, sysfs
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.model import (
    ATTRIBUTES,
    MAX_ATTRIBUTE_LENGTH,
    NUMA_NODE,
    PCI_BUS_ID,
    PCIE_ROOT,
    Device,
    DeviceNode,
    Link,
    Value,
)

SIMULATED_MARKER = "rdma-dra-simulated"  # a file at the top of a sample host
FIRST_SCAN_SECONDS = 2.0  # how long a scan with nothing to fall back on waits for a slow device
_RNIC = 4  # the node_type of iWARP
_CHAR_CLASSES = ("infiniband_verbs", "infiniband_mad", "infiniband_cm")


class Reading(NamedTuple):
    """Reading is a device and its link, as one pass saw them."""

    device: Device
    link: Link


class Host:
    """Host reads the sys/, dev/ and proc/ below `root`, and never writes there."""

    def __init__(self, root: Path) -> None:
        self.root = os.path.realpath(root).rstrip("/")
        self.sys = f"{self.root}/sys"

    def directory(self, kernel_name: str) -> str:
        return f"{self.sys}/class/infiniband/{kernel_name}"

    def read_link(self, device: Device) -> Link:
        directory = self.directory(device.kernel_name)
        ethernet = device.netdev and device.attributes["linkLayer"] == "Ethernet"
        netdev = f"{self.sys}/class/net/{device.netdev}" if ethernet else ""
        numbers = [device.port] if device.attributes["ports"] == 1 else None
        return ports.link(directory, numbers or sysfs.numbered(f"{directory}/ports"), netdev)

    def fingerprint(self) -> object:
        """Returns a cheap value that changes when a device or a device node comes or goes."""
        found = []
        for directory in (f"{self.sys}/class/infiniband", f"{self.root}/dev/infiniband"):
            try:
                found.append(frozenset(os.listdir(directory)))
            except OSError:
                found.append(frozenset())
        return found

    def discover(self) -> list[Reading]:
        """Returns every device, once.

        One whose driver does not answer comes with what could be read.
        """
        scan = Scan(self)
        done = BlockingReads[Reading]().run(scan.jobs(), linger=FIRST_SCAN_SECONDS)
        readings = [done.get(name) or scan.outline(name) for name in scan.kernel_names]
        return with_unique_names(readings, {})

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


class Scan:
    """Scan is one pass over a host. It reads what devices share once, which keeps it linear."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.kernel_names = [
            name
            for name in sysfs.entries(f"{host.sys}/class/infiniband")
            if os.path.isdir(host.directory(name))
        ]
        self._simulated = os.path.exists(f"{host.root}/{SIMULATED_MARKER}")
        self._present = set(sysfs.entries(f"{host.root}/dev/infiniband"))
        self._char_devices = _char_devices(f"{host.sys}/class")
        self._rdma_cm = self._node(f"{host.sys}/class/misc/rdma_cm")
        self._gpus = pci.gpus(host.sys) if self.kernel_names else []
        self._netdevs = netdevs.Reader(host.root)

    def jobs(self) -> dict[str, Callable[[], Reading]]:
        return {name: partial(self.read, name) for name in self.kernel_names}

    def outline(self, kernel_name: str) -> Reading:
        """Returns what is known of a device without asking its driver, so without blocking."""
        return Reading(self._device(kernel_name, self._parent(kernel_name), {}), Link())

    def read(self, kernel_name: str) -> Reading:
        directory = self._host.directory(kernel_name)
        numbers = sysfs.numbered(f"{directory}/ports")
        link = ports.link(directory, numbers)
        port = f"{directory}/ports/{link.port}"
        layer = ports.link_layer(port)
        net = self._netdevs.read(directory, link.port, ethernet=layer == "Ethernet")
        parent = self._parent(kernel_name)
        attributes: dict[str, Value] = {
            "ifName": net.primary,
            "linkLayer": layer,
            "rateGbps": int(link.rate_gbps),
            "mtu": net.mtu if 0 < net.mtu < 2**31 else 0,
            "ports": len(numbers),
            "firmware": sysfs.text(f"{directory}/fw_ver"),
            "nodeGUID": sysfs.text(f"{directory}/node_guid"),
            "subnetPrefix": ports.subnet_prefix(port) if layer == "InfiniBand" else "",
            "pkeys": ports.pkeys(port),
            "defaultRoute": net.default_route,
        }
        if function := pci.function_of(parent):
            attributes |= self._pci_attributes(function)
        attributes["transport"] = _transport(directory, layer, attributes.get("kernelDriver", ""))
        device = dataclasses.replace(
            self._device(kernel_name, parent, attributes),
            port=link.port,
            netdevs=net.all,
            bonded=net.bonded,
        )
        return Reading(device, self._host.read_link(device))  # now with the netdev's counter

    def _parent(self, kernel_name: str) -> str:
        link = f"{self._host.directory(kernel_name)}/device"
        return os.path.realpath(link if os.path.lexists(link) else os.path.dirname(link))

    def _device(self, kernel_name: str, parent: str, attributes: Mapping[str, Value]) -> Device:
        function = pci.function_of(parent)
        if function:
            name = names.for_function(function.address, sysfs.number(f"{parent}/sfnum"))
        else:
            netdev = sysfs.text(f"{self._host.directory(kernel_name)}/parent")
            name = names.label(netdev or str(attributes.get("ifName", "")) or kernel_name)
        found = self._char_devices.get(kernel_name, [])
        if not any("/infiniband_verbs/" in directory for directory in found):
            found = _char_devices(parent).get(kernel_name, found)
        nodes = [node for node in map(self._node, found) if node]

        def of_kind(*kinds: str) -> tuple[DeviceNode, ...]:
            return tuple(node for node in nodes if os.path.basename(node.path).startswith(kinds))

        marks: dict[str, Value] = {"rdmaDevice": kernel_name}
        if self._simulated:
            marks["simulated"] = True
        return Device(
            name=name,
            attributes={k: _fit(v) for k, v in {**ATTRIBUTES, **attributes, **marks}.items()},
            uverbs=next(iter(of_kind("uverbs")), None),
            rdma_cm=self._rdma_cm,
            umad=of_kind("umad"),
            legacy_nodes=of_kind("issm", "ucm"),
            pci_path=function.path if function else (),
        )

    def _pci_attributes(self, function: pci.Function) -> dict[str, Value]:
        numa_node = function.numa_node()
        physical = sysfs.link_name(f"{function.directory}/physfn")
        standard: dict[str, Value | None] = {
            PCIE_ROOT: function.root or None,
            PCI_BUS_ID: function.address,
            NUMA_NODE: numa_node,
        }
        always: dict[str, Value] = {
            "vendorID": function.identifier("vendor"),
            "deviceID": function.identifier("device"),
            "kernelDriver": function.driver(),
            "isVF": bool(physical),
            "pfAddress": physical,
            "pcieSwitch": function.switch,
            "nearestGPU": pci.nearest_gpu(function, numa_node, self._gpus),
        }
        return always | {name: value for name, value in standard.items() if value is not None}

    def _node(self, directory: str) -> DeviceNode | None:
        name = os.path.basename(directory)
        if name not in self._present:
            return None
        numbers = re.fullmatch(r"(\d{1,9}):(\d{1,9})", sysfs.text(f"{directory}/dev"))
        return DeviceNode(f"/dev/infiniband/{name}", *map(int, numbers.groups() if numbers else ()))


def with_unique_names(readings: Iterable[Reading], known: Mapping[str, str]) -> list[Reading]:
    """Renames devices whose names collide, such as two on one PCI function or one netdev.

    `known` maps kernel names to the names that they already have, which they keep: a newcomer
    must not take over the name of a device that a claim holds.
    """
    unique: dict[str, Reading] = {}
    for reading in sorted(readings, key=lambda each: each.device.kernel_name not in known):
        device = reading.device
        variant = names.distinct(device.name, device.kernel_name)
        if device.name in unique or known.get(device.kernel_name) == variant:
            device = dataclasses.replace(device, name=variant)
        unique[device.name] = Reading(device, reading.link)
    return [unique[name] for name in sorted(unique)]


def _char_devices(parent: str) -> dict[str, list[str]]:
    """Returns the sysfs directories of character devices, by the RDMA device that each belongs to.

    Only `ibdev` tells: uverbs3 need not be mlx5_3's.
    """
    found = defaultdict(list)
    for kind in _CHAR_CLASSES:
        for name in sysfs.entries(f"{parent}/{kind}"):
            found[sysfs.text(f"{parent}/{kind}/{name}/ibdev")].append(f"{parent}/{kind}/{name}")
    return found


def _transport(directory: str, layer: str, driver: Value) -> str:
    if driver == "efa":
        return "efa"
    if sysfs.number(f"{directory}/node_type") == _RNIC:
        return "iwarp"
    return {"InfiniBand": "ib", "Ethernet": "roce"}.get(layer, "")


def _fit(value: Value) -> Value:
    """Cuts text to what the API takes, which it counts in bytes."""
    if not isinstance(value, str):
        return value
    return value.encode(errors="replace")[:MAX_ATTRIBUTE_LENGTH].decode(errors="ignore")
