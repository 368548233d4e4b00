"""Copies what discovery reads of a host. It opens only the files that are named here."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from dra_driver.doctor import machine
from dra_driver.doctor.aliases import Aliases
from dra_driver.host import pci, sysfs
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.discovery import SIMULATED_MARKER, Host, Reading
from dra_driver.host.net import netns
from dra_driver.host.netdevs import host_net
from dra_driver.host.scan import CHAR_CLASSES

_DEVICE_FILES = ("node_type", "fw_ver", "board_id", "hca_type")
_PORT_FILES = ("state", "phys_state", "rate", "link_layer")
_FUNCTION_FILES = ("vendor", "device", "class", "numa_node")
_PCIE_FILES = ("current_link_width", "current_link_speed", "max_link_width", "max_link_speed")
_NETDEV_FILES = (
    *("mtu", "flags", "type", "dev_port", "dev_id", "operstate", "speed", "phys_port_name"),
    *("carrier_up_count", "carrier_down_count", "bonding_slave/mii_status"),
)
_NAMING_DIRECTORIES = ("net", "infiniband")  # Their entries are netdevs and RDMA devices.
_STUCK_SECONDS = 5.0
_NOTHING = "0" * 32


class Capture:
    """Capture holds a copy of a host's tree, with each path relative to its root and aliased."""

    def __init__(self, host: Host, aliases: Aliases) -> None:
        self.files: dict[str, str] = {}
        self.links: dict[str, str] = {}
        self.directories: set[str] = set()
        self._host = host
        self._aliases = aliases

    def take(self, readings: Iterable[Reading]) -> list[str]:
        """Returns the devices whose drivers did not answer in time."""
        self._shared_files()
        known = {each.device.kernel_name: each for each in readings}
        names = sysfs.entries(f"{self._host.sys}/class/infiniband")
        for name in names:
            self._outline(self._host.directory(name))
        jobs = {name: partial(self._device, name, known.get(name)) for name in names}
        reads = BlockingReads[None]()
        done, saved, moved_at = reads.run(jobs), 0, time.monotonic()
        # A large table on a busy host takes long too, so only a lack of progress counts.
        while len(done) < len(names) and time.monotonic() - moved_at < _STUCK_SECONDS:
            time.sleep(0.1)
            done |= reads.run({})
            if len(self.files) > saved:
                saved, moved_at = len(self.files), time.monotonic()
        return [name for name in names if name not in done]

    def _shared_files(self) -> None:
        root, sys = self._host.root, self._host.sys
        self._copy(root, SIMULATED_MARKER, "proc/uptime", "sys/class/misc/rdma_cm/dev")
        self._copy(sys, "module/ib_core/parameters/netns_mode")
        for path in ("class/infiniband", "class/net", "module/ib_uverbs", "module/rdma_ucm"):
            self._follow(f"{sys}/{path}")
        for name in sysfs.entries(f"{root}/dev/infiniband"):
            if not os.path.isdir(f"{root}/dev/infiniband/{name}"):
                self.files[f"dev/infiniband/{name}"] = ""
        for address in sysfs.entries(f"{sys}/bus/pci/devices"):
            function = f"{sys}/bus/pci/devices/{address}"
            self._copy(function, *_FUNCTION_FILES)
            self._follow(f"{function}/driver")
            self._follow(f"{function}/physfn")
        self._char_devices(f"{sys}/class")
        self._default_routes()

    def _outline(self, directory: str) -> None:
        """Saves what asks nothing of the driver, so that even a stuck device is in the bundle."""
        self._follow(directory)
        self._copy(f"{directory}/device", "sfnum")
        self._follow(f"{directory}/device")
        self._char_devices(f"{directory}/device")

    def _device(self, name: str, reading: Reading | None) -> None:
        directory = self._host.directory(name)
        self._copy(directory, *_DEVICE_FILES)
        self._copy(directory, "node_guid", through=self._aliases.addresses)
        self._copy(directory, "parent", through=self._names)
        netdevs = {*sysfs.entries(f"{directory}/device/net"), sysfs.text(f"{directory}/parent")}
        for number in sysfs.numbered(f"{directory}/ports"):
            port = f"{directory}/ports/{number}"
            self._copy(port, *_PORT_FILES, *(f"pkeys/{n}" for n in sysfs.numbered(f"{port}/pkeys")))
            # NVIDIA's own driver shows a GID only to a reader in the namespace of its netdev.
            with netns.host_if_allowed(self._host.path):
                netdevs |= self._gids(port)
            if reading and not reading.device.unusable and not reading.device.virtual:
                self._counters(port, every=reading.link.active and reading.link.port == number)
        for netdev in sysfs.entries(f"{directory}/device/net"):
            self._netdev(f"{directory}/device/net/{netdev}")
        seen = {""}
        while netdevs := netdevs - seen:
            seen.add(netdev := netdevs.pop())
            netdevs |= self._netdev(f"{self._host.sys}/class/net/{netdev}")
        if function := pci.function_of(os.path.realpath(f"{directory}/device")):
            self._pcie(function, reading)

    def _gids(self, port: str) -> set[str]:
        """Returns the netdevs that the table names. An empty slot has no attributes to read."""
        netdevs = set()
        for slot in sysfs.numbered(f"{port}/gids"):
            gid = self._copy(port, f"gids/{slot}", through=self._aliases.addresses)
            if not slot or gid.removeprefix("fe80").strip("0:"):
                self._copy(port, f"gid_attrs/types/{slot}")
                netdevs.add(self._copy(port, f"gid_attrs/ndevs/{slot}", through=self._names))
        return netdevs

    def _counters(self, port: str, *, every: bool) -> None:
        """A refused read can put an error in the kernel's log, so this asks what the agent does."""
        kinds = ("counters", "hw_counters") if every else ()
        names = {f"{kind}/{name}" for kind in kinds for name in sysfs.entries(f"{port}/{kind}")}
        for name in sorted(names | {"counters/link_downed"}):
            value = self._host.counters.number(f"{port}/{name}")
            if value is not None and (path := self._follow(f"{port}/{name}")):
                self.files[path] = str(value)

    def _netdev(self, directory: str) -> set[str]:
        """Returns the netdevs that it is built on, and those that are built on it."""
        self._copy(directory, *_NETDEV_FILES)
        self._copy(directory, "parent", through=self._names)
        members = self._copy(directory, "bonding/slaves", through=self._names).split()
        uppers = [name for name in sysfs.entries(directory) if name.startswith("upper_")]
        for name in ("master", "bonding", "bonding_slave", *uppers):
            self._follow(f"{directory}/{name}")
        master = sysfs.link_name(f"{directory}/master")
        return {master, *members, *(name.removeprefix("upper_") for name in uppers)}

    def _pcie(self, function: pci.Function, reading: Reading | None) -> None:
        directory = function.directory
        # The real file has serial numbers, and is slow to read.
        if reading and reading.device.unusable and self._host.manages_nvswitches(function):
            self.files[f"{self._follow(directory)}/vpd"] = "SMDL=SW_MNG"
        self._copy(f"{directory}/physfn", *_PCIE_FILES)
        for _ in function.path[1:]:
            self._copy(directory, *_PCIE_FILES)
            directory = os.path.dirname(directory)

    def _char_devices(self, parent: str) -> None:
        for kind in CHAR_CLASSES:
            for name in sysfs.entries(f"{parent}/{kind}"):
                self._copy(f"{parent}/{kind}/{name}", "dev", "abi_version")
                self._copy(f"{parent}/{kind}/{name}", "ibdev", through=self._names)

    def _default_routes(self) -> None:
        """Keeps only the netdev, flags and metric of each."""
        net, name = Path(host_net(self._host.root)), self._aliases.name
        ipv4, ipv6 = (
            map(str.split, machine.read(net / file).splitlines())
            for file in ("route", "ipv6_route")
        )
        self.files["proc/net/route"] = "\n".join(
            " ".join([name(row[0]), row[1], row[1], *row[3:]])
            for row in ipv4
            if len(row) >= 8 and row[1] == row[7] == "00000000"
        )
        self.files["proc/net/ipv6_route"] = "\n".join(
            " ".join([_NOTHING, "00", _NOTHING, "00", _NOTHING, *row[5:9], name(row[9])])
            for row in ipv6
            if len(row) >= 10 and row[1] == "00"
        )

    def _names(self, text: str) -> str:
        return " ".join(map(self._aliases.name, text.split()))

    def _copy(self, directory: str, *names: str, through: Callable[[str], str] = str) -> str:
        """Returns the last file's real text. One that refuses a read is saved empty."""
        text = ""
        for name in names:
            if path := self._follow(f"{directory}/{name}"):
                text = sysfs.text(f"{directory}/{name}")
                self.files[path] = through(text)
        return text

    def _follow(self, path: str) -> str:
        """Saves each link on the way to a path. Returns where it ends, or "" if that is nowhere."""
        here = self._host.root
        for part in filter(None, path.removeprefix(here).split("/")):
            step = f"{here}/{part}"
            here = os.path.realpath(step) if os.path.islink(step) else step
            if not here.startswith(f"{self._host.root}/") or not os.path.lexists(step):
                return ""
            if here != step:
                self.links[self._alias(step)] = self._alias(here)
            if os.path.isdir(here):
                self.directories.add(self._alias(here))
        return self._alias(here)

    def _alias(self, path: str) -> str:
        parts = path.removeprefix(f"{self._host.root}/").split("/")
        for n, (above, part) in enumerate(zip(["", *parts], parts.copy(), strict=False)):
            if above in _NAMING_DIRECTORIES:
                parts[n] = self._aliases.name(part)
            elif part.startswith("upper_"):
                parts[n] = f"upper_{self._aliases.name(part.removeprefix('upper_'))}"
        return "/".join(parts)
