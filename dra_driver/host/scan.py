"""Turns a host's sysfs into Devices, for any vendor."""

import copy
import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from dra_driver.host import names, netdevs, pci, ports, sysfs
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.discovery import SIMULATED_MARKER, Host, Reading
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

FIRST_SCAN_SECONDS = 2.0  # how long a scan with nothing to fall back on waits for a slow device
_RNIC = 4  # the node_type of iWARP
_MELLANOX = "15b3"
_NVSWITCH = "it manages this board's NVSwitches, and reaches no other node"
_NO_GIDS = (
    "it has no GID table, so it cannot do RoCE: use its VFs if it is in switchdev mode, or else "
    "turn RoCE on (devlink parameter enable_roce)"
)
CHAR_CLASSES = ("infiniband_verbs", "infiniband_mad", "infiniband_cm")


def discover(host: Host, used_ports: Mapping[str, Collection[int]] = {}) -> list[Reading]:
    """Reads every device once. One whose driver does not answer comes with what is known."""
    scan = Scan(host, used_ports)
    done = BlockingReads[Reading]().run(scan.jobs(), linger=FIRST_SCAN_SECONDS)
    readings = [done.get(name) or scan.outline(name) for name in scan.kernel_names]
    return with_unique_names(readings, {})


class Scan:
    """Scan is one pass over a host. It reads what devices share once, which keeps it linear."""

    def __init__(self, host: Host, used_ports: Mapping[str, Collection[int]] = {}) -> None:
        """`used_ports` has the ports that each physical function is remembered to have used."""
        self._host = host
        self._used_ports = used_ports
        self._simulated = os.path.exists(f"{host.root}/{SIMULATED_MARKER}")
        self._present = set(sysfs.entries(f"{host.root}/dev/infiniband"))
        self._char_devices = _char_devices(f"{host.sys}/class")
        self._rdma_cm = self._node(f"{host.sys}/class/misc/rdma_cm")
        listed = sysfs.entries(f"{host.sys}/class/infiniband")
        listed = [name for name in listed if os.path.isdir(host.directory(name))]
        owners = {name: owner for name in listed if (owner := self._owner(name))}
        self._sub_devices = {owner: name for name, owner in owners.items()}
        self.kernel_names = [name for name in listed if name not in owners]
        self.gpus = pci.gpus(host.sys) if self.kernel_names else []
        self._netdevs = netdevs.Reader(host.root)
        self._shortfalls: dict[str, tuple[str, bool]] = {}
        self._pci_directories: dict[str, str] = {}

    def again(self, used_ports: Mapping[str, Collection[int]]) -> "Scan":
        """Returns a new pass over the same devices, for a host where none has come or gone."""
        scan = copy.copy(self)
        scan._used_ports, scan._shortfalls = used_ports, {}
        scan._netdevs = netdevs.Reader(self._host.root)
        return scan

    def jobs(self) -> dict[str, Callable[[], Reading]]:
        return {name: partial(self.read, name) for name in self.kernel_names}

    def outline(self, kernel_name: str) -> Reading:
        """Returns what is known of a device without asking its driver, so without blocking."""
        return Reading(self._device(kernel_name, self._parent(kernel_name), {}), Link())

    def read(self, kernel_name: str, *, count: bool = False, last: Device | None = None) -> Reading:
        """Reads a counter of an active port only with `count`, as it may not be on offer.

        With `last`, it looks for new partitions only where a subnet manager would put them. A VF
        then also keeps its PCI attributes and device nodes, which last as long as it does.
        """
        directory = self._host.directory(kernel_name)
        outline = last if last and last.virtual else self._identify(kernel_name)
        numbers = ports.own(directory)
        is_bridge = self._is_bridge(outline, numbers)
        used = () if is_bridge else self._ports_in_use(outline, numbers)
        number = (
            numbers[0] if len(numbers) == 1 else ports.link(directory, numbers, "", used, None).port
        )
        port = f"{directory}/ports/{number}"
        layer = ports.link_layer(port)
        infiniband = layer == "InfiniBand"
        of_port: dict[str, Value] = {
            "linkLayer": layer,
            "transport": _transport(directory, layer, outline.attributes["kernelDriver"]),
            "ports": len(numbers),
            "firmware": sysfs.text(f"{directory}/fw_ver"),
            "nodeGUID": sysfs.text(f"{directory}/node_guid"),
            "subnetPrefix": ports.subnet_prefix(port) if infiniband else "",
            "pkeys": _pkeys(port, layer, last),
        }
        slots = ports.gid_slots(port) if layer == "Ethernet" else 0
        no_roce = layer == "Ethernet" and outline.uverbs and not slots
        device = dataclasses.replace(
            outline,
            attributes={**outline.attributes, **{k: _fit(v) for k, v in of_port.items()}},
            port=number,
            board=sysfs.text(f"{directory}/board_id")[:MAX_ATTRIBUTE_LENGTH],
            used_ports=used,
            planes=self._sub_devices.get(kernel_name, ""),
            gid_slots=slots,
            unusable=_NVSWITCH if is_bridge else _NO_GIDS if no_roce else "",
        )
        device = self._with_surroundings(device)
        link = self._host.read_link(device, count=count)
        attributes = {**device.attributes, "rateGbps": int(link.rate_gbps)}
        return Reading(dataclasses.replace(device, attributes=attributes), link)

    def glance(self, reading: Reading) -> Reading:
        """Brings the netdev and the PCIe link up to date, and asks nothing of the RDMA driver."""
        return Reading(self._with_surroundings(reading.device), reading.link)

    def _identify(self, kernel_name: str) -> Device:
        parent = self._parent(kernel_name)
        function = pci.function_of(parent)
        return self._device(kernel_name, parent, self._pci_attributes(function) if function else {})

    def _with_surroundings(self, device: Device) -> Device:
        directory = self._host.directory(device.kernel_name)
        ethernet = device.attributes["linkLayer"] == "Ethernet"
        net = self._netdevs.read(directory, device.port, ethernet=ethernet)
        attributes = {
            **device.attributes,
            "ifName": _fit(net.primary),
            "mtu": net.mtu if 0 < net.mtu < 2**31 else 0,
            "defaultRoute": net.default_route,
        }
        name, shortfall, certain = device.name, "", False
        if device.pci_path:
            shortfall, certain = self._shortfall(device.function)
        else:
            name = self._name(device.kernel_name, "", None, net.primary)
        return dataclasses.replace(
            device,
            name=name,
            attributes=attributes,
            netdevs=net.all,
            bonded=net.bonded,
            pcie_shortfall=shortfall,
            pcie_certain=certain,
        )

    def _shortfall(self, address: str) -> tuple[str, bool]:
        if address not in self._pci_directories:
            self._pci_directories[address] = os.path.realpath(self._host.pci_directory(address))
        if address not in self._shortfalls:  # All VFs have the link of their PF.
            self._shortfalls[address] = pci.shortfall(self._pci_directories[address])
        return self._shortfalls[address]

    def _is_bridge(self, device: Device, numbers: list[int]) -> bool:
        if device.attributes["vendorID"] != _MELLANOX or device.virtual or not numbers:
            return False
        port = f"{self._host.directory(device.kernel_name)}/ports/{numbers[0]}"
        function = pci.function_of(self._parent(device.kernel_name))
        infiniband = ports.link_layer(port) == "InfiniBand"
        return bool(function and infiniband and self._host.manages_nvswitches(function))

    def _ports_in_use(self, device: Device, numbers: list[int]) -> tuple[int, ...]:
        """Returns the ports that are active, or that the kernel or the agent has seen active."""
        if device.virtual:
            return ()
        directory = self._host.directory(device.kernel_name)

        def in_use(port: int) -> bool:
            if port in self._used_ports.get(device.name, ()) or ports.is_active(directory, port):
                return True
            netdev = self._netdevs.directory_of(directory, port, only_port=len(numbers) == 1)
            return ports.has_dropped(directory, port, numbers, netdev, self._host.counters.number)

        return tuple(filter(in_use, numbers))

    def _owner(self, kernel_name: str) -> str:
        """Returns the device of which this is a management-only part, such as smi0's, or ""."""
        if _has_verbs(self._char_devices.get(kernel_name, ())):
            return ""
        parent = self._parent(kernel_name)
        if not pci.function_of(parent) or not self._char_devices.get(kernel_name):
            return ""
        siblings = sysfs.entries(f"{parent}/infiniband")
        return next((n for n in siblings if _has_verbs(self._char_devices.get(n, ()))), "")

    def _name(
        self, kernel_name: str, parent: str, function: pci.Function | None, netdev: str
    ) -> str:
        if function:
            return names.for_function(function.address, sysfs.number(f"{parent}/sfnum"))
        own = sysfs.text(f"{self._host.directory(kernel_name)}/parent")
        return names.label(own or netdev or kernel_name)

    def _parent(self, kernel_name: str) -> str:
        link = f"{self._host.directory(kernel_name)}/device"
        return os.path.realpath(link if os.path.lexists(link) else os.path.dirname(link))

    def _device(self, kernel_name: str, parent: str, attributes: Mapping[str, Value]) -> Device:
        function = pci.function_of(parent)
        name = self._name(kernel_name, parent, function, "")
        found = self._char_devices.get(kernel_name, [])
        if not _has_verbs(found):
            found = _char_devices(parent).get(kernel_name, found)
        if sub_device := self._sub_devices.get(kernel_name):
            found = found + self._char_devices[sub_device]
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
        had = known.get(device.kernel_name, device.name)
        if device.name in unique or had != device.name:
            variant = names.distinct(device.name, device.kernel_name)
            if device.name in unique or had == variant:
                device = dataclasses.replace(device, name=variant)
        unique[device.name] = Reading(device, reading.link)
    return [unique[name] for name in sorted(unique)]


def _pkeys(port: str, layer: str, last: Device | None) -> str:
    if layer == "Ethernet":  # RoCE has one partition, and some drivers have 65,535 slots for it.
        return ports.pkeys(port, 0)
    if last and (known := str(last.attributes["pkeys"])):
        return ports.pkeys(port, known.count(",") + 1)
    return ports.pkeys(port)


def _has_verbs(directories: Iterable[str]) -> bool:
    return any("/infiniband_verbs/" in directory for directory in directories)


def _char_devices(parent: str) -> dict[str, list[str]]:
    """Returns the sysfs directories of character devices, by the RDMA device that each belongs to.

    Only the `ibdev` file shows the owner: uverbs3 may not belong to mlx5_3.
    """
    found = defaultdict(list)
    for kind in CHAR_CLASSES:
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
