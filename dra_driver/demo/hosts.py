"""Synthetic sysfs trees, shaped like real ones. They stand in for hardware."""

import ipaddress
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dra_driver.host.discovery import SIMULATED_MARKER

_STATES = {
    "DOWN": ("1: DOWN", "2: Polling"),
    "INIT": ("2: INIT", "5: LinkUp"),
    "ACTIVE": ("4: ACTIVE", "5: LinkUp"),
}
_COUNTERS = (
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "port_xmit_wait",
    "port_rcv_data",
    "port_rcv_errors",
    "port_rcv_packets",
    "port_xmit_data",
    "port_xmit_discards",
    "port_xmit_packets",
    "symbol_error",
)


def write(directory: Path, files: Mapping[str, object]) -> None:
    """Replaces each file in one step, since a reader of sysfs never sees half a value."""
    for name, value in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(f".{path.name}")
        staged.write_text(f"{value}\n")
        staged.replace(path)


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


@dataclass(frozen=True)
class Nic:
    """Nic is one RDMA device of a synthetic tree. Its methods change it as hardware would."""

    directory: Path  # the RDMA device's
    parent: Path  # its PCI function's or sub-function's
    links: tuple[Path, ...]  # its entries in class directories and in dev/

    def set_state(self, state: str, port: int = 1) -> None:
        logical, physical = _STATES[state]
        write(self.directory / f"ports/{port}", {"phys_state": physical, "state": logical})

    def set_rate(self, gbps: float, port: int = 1) -> None:
        write(self.directory, {f"ports/{port}/rate": f"{gbps:g} Gb/sec (4X NDR)"})

    def set_counter(self, name: str, value: int, port: int = 1) -> None:
        write(self.directory, {f"ports/{port}/counters/{name}": value})

    def set_pcie(self, width: int = 16, speed: float = 32) -> None:
        """Trains the link of a Gen5 x16 card in a slot that can do the same."""
        best = {"max_link_width": 16, "max_link_speed": "32.0 GT/s PCIe"}
        now = {"current_link_width": width, "current_link_speed": f"{speed:.1f} GT/s PCIe"}
        write(self.parent, best | now)
        write(self.parent.parent, best)

    def set_address(self, address: str) -> None:
        """Enters the RoCE v2 GID of an IPv4 address of the port's netdev."""
        gid = ipaddress.IPv6Address(f"::ffff:{address}").packed.hex(":", 2)
        (netdev,) = (path.name for path in (self.parent / "net").iterdir())
        slot = {"gids/3": gid, "gid_attrs/types/3": "RoCE v2", "gid_attrs/ndevs/3": netdev}
        write(self.directory / "ports/1", slot)

    def add_empty_gid_slots(self) -> None:
        """Gives an Ethernet port a table of ConnectX's size. The kernel lists empty slots too."""
        port = self.directory / "ports/1"
        if (port / "link_layer").read_text().strip() == "Ethernet":
            slots = (f"gids/{n}" for n in range(255))
            write(port, {s: ":".join(["0000"] * 8) for s in slots if not (port / s).exists()})

    def remove(self) -> None:
        for path in self.links:
            path.unlink(missing_ok=True)
        for kind in ("infiniband_verbs", "infiniband_mad", "net"):
            shutil.rmtree(self.parent / kind, ignore_errors=True)
        shutil.rmtree(self.directory)


class HostTree:
    """HostTree writes sys/, dev/ and proc/ below `root`. Device nodes are empty files.

    A `simulated` host marks its devices so, and gives them the numbers of /dev/null, so that a real
    container runtime can inject them.
    """

    def __init__(self, root: Path, *, simulated: bool = False) -> None:
        self.root = root
        self.sys = root / "sys"
        self.nics: dict[str, Nic] = {}
        self._simulated = simulated
        self._next_uverbs = 0
        for directory in ("sys/class/infiniband", "sys/class/net", "proc/net"):
            (root / directory).mkdir(parents=True, exist_ok=True)
        self._char_device(self.sys / "devices/virtual/misc/rdma_cm", 10, 121)
        write(self.sys / "module", {"ib_core/parameters/netns_mode": "Y"})
        if simulated:
            write(root, {SIMULATED_MARKER: "This tree is synthetic. Its NICs carry no traffic."})

    def add_function(
        self, path: str, *, vendor: str, device: str, kind: int, driver: str = "", numa: int = 0
    ) -> Path:
        """`path` leads from the root complex through any bridges: pci0000:3a/0000:3b:00.0."""
        directory = self.sys / "devices" / path
        identity = {"vendor": f"0x{vendor}", "device": f"0x{device}", "class": f"0x{kind:06x}"}
        write(directory, {**identity, "numa_node": numa})
        link(self.sys / "bus/pci/devices" / directory.name, directory)
        if driver:
            (self.sys / "bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
            link(directory / "driver", self.sys / "bus/pci/drivers" / driver)
        return directory

    def set_default_route(self, netdev: str) -> None:
        header = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT"
        route = f"{netdev} 00000000 010200C0 0003 0 0 100 00000000 0 0 0"
        write(self.root, {"proc/net/route": f"{header}\n{route}"})

    def add_gpu(self, path: str, numa: int = 0, device: str = "2330") -> Path:
        return self.add_function(
            path, vendor="10de", device=device, kind=0x030200, driver="nvidia", numa=numa
        )

    def add_netdev(self, name: str, parent: Path | None = None, **files: object) -> Path:
        directory = (parent or self.sys / "devices/virtual") / "net" / name
        write(directory, {"mtu": 1500, "dev_port": 0, "flags": "0x1003", **files})
        link(self.sys / "class/net" / name, directory)
        return directory

    def add_nic(
        self,
        name: str,
        at: str | Path | None,
        *,
        netdev: str = "",
        link_layer: str = "InfiniBand",
        rate: float = 400,
        state: str = "ACTIVE",
        ports: int = 1,
        uverbs: int | None = None,
        vendor: str = "15b3",
        device: str = "1021",
        driver: str = "mlx5_core",
        numa: int = 0,
        files: Mapping[str, object] = {},
    ) -> Nic:
        """`at` is a PCI path, a parent directory that exists, or None for a software device.

        `files` adds to or overrides those of the RDMA device.
        """
        infiniband = link_layer == "InfiniBand"
        parent = at or self.sys / "devices/virtual"
        if isinstance(parent, str):
            parent = parent if "/" in parent else f"pci{parent[:7]}/{parent}"
            kind = 0x020700 if infiniband else 0x020000
            parent = self.add_function(
                parent, vendor=vendor, device=device, kind=kind, driver=driver, numa=numa
            )
        uverbs = self._next_uverbs if uverbs is None else uverbs
        self._next_uverbs = max(self._next_uverbs, uverbs + 1)
        directory = parent / "infiniband" / name
        guid = f"a088:c203:0000:{uverbs:04x}"
        write(directory, {"node_guid": guid, "node_type": "1: CA", "fw_ver": "28.41.1000"})
        links = [self.sys / "class/infiniband" / name]
        links += self._char_device(parent / f"infiniband_verbs/uverbs{uverbs}", 231, 192, name)
        for kind_name, base in (("umad", 0), ("issm", 64))[: 1 + infiniband]:
            links += self._char_device(
                parent / f"infiniband_mad/{kind_name}{uverbs}", 231, base, name
            )
        if netdev:
            self.add_netdev(netdev, parent, mtu=4092 if infiniband else 9000)
            links.append(self.sys / "class/net" / netdev)
        if at:
            link(directory / "device", parent)
        elif netdev:
            write(directory, {"parent": netdev})
        nic = Nic(directory, parent if at else directory, tuple(links))
        for port in range(1, ports + 1):
            table = {"gids/0": f"fe80:0000:0000:0000:{guid}", "pkeys/0": "0xffff"}
            counters = {f"counters/{counter}": 0 for counter in _COUNTERS}
            write(directory / f"ports/{port}", {"link_layer": link_layer, **table, **counters})
            nic.set_state(state, port)
            nic.set_rate(rate, port)
        write(directory, files)
        link(links[0], directory)  # last, so that a running agent finds the device whole
        self.nics[name] = nic
        return nic

    def _char_device(self, directory: Path, major: int, base: int, ibdev: str = "") -> list[Path]:
        index = int("".join(filter(str.isdigit, directory.name)) or 0)
        numbers = "1:3" if self._simulated else f"{major}:{base + index}"
        write(directory, {"dev": numbers, **({"ibdev": ibdev} if ibdev else {})})
        entry = self.sys / "class" / directory.parent.name / directory.name
        link(entry, directory)
        node = self.root / "dev/infiniband" / directory.name
        node.parent.mkdir(parents=True, exist_ok=True)
        node.touch()
        return [entry, node]


def gpu_server(root: Path) -> HostTree:
    """Writes two sockets and eight PCIe switches, each with a GPU and an InfiniBand NIC."""
    host = HostTree(root, simulated=True)
    for n in range(8):
        bus, numa = 0x10 + 0x18 * n, n // 4
        switch = f"pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0"
        host.add_gpu(f"{switch}/0000:{bus + 2:02x}:00.0/0000:{bus + 3:02x}:00.0", numa)
        slot = f"{switch}/0000:{bus + 2:02x}:01.0/0000:{bus + 4:02x}:00.0"
        host.add_nic(f"mlx5_{n}", slot, netdev=f"ib{n}", numa=numa)
    return host
