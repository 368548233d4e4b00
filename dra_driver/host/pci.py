"""PCI functions, and where they sit in the PCIe tree."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dra_driver.host import sysfs

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_3D_CONTROLLER, _ACCELERATOR, _DISPLAY = 0x0302, 0x12, 0x03
# A plain display controller is a GPU only from these. From others it is the BMC's console.
_GPU_VENDORS = (0x10DE, 0x1002)


@dataclass(frozen=True, slots=True)
class Function:
    """Function is one PCI function. Its place is fixed, and its methods read sysfs anew."""

    directory: str
    # The root complex ("" if the function is not below one), each bridge, then the function.
    path: tuple[str, ...]

    @property
    def address(self) -> str:
        return self.path[-1]

    @property
    def root(self) -> str:
        return self.path[0]

    @property
    def switch(self) -> str:
        """Returns the upstream port of the nearest switch.

        The shortest path through a switch is: root, root port, upstream, downstream, function.
        """
        return self.path[-3] if len(self.path) >= 5 else ""

    def numa_node(self) -> int | None:
        node = sysfs.number(f"{self.directory}/numa_node")
        return node if node is not None and 0 <= node < 2**31 else None

    def identifier(self, file: str) -> str:
        """Reads the file `vendor` or `device`, as four hex digits."""
        value = sysfs.hexadecimal(f"{self.directory}/{file}")
        return "" if value is None else f"{value:04x}"

    def driver(self) -> str:
        return sysfs.link_name(f"{self.directory}/driver")


@dataclass(frozen=True, slots=True)
class Gpu:
    """Gpu is a PCI function that computes, as against a console's display adapter."""

    function: Function
    numa_node: int | None


def function_of(directory: str) -> Function | None:
    """Returns the PCI function at or nearest above a sysfs directory with no links in its path."""
    head, found, tail = directory.rpartition("/sys/devices/")
    parts = tail.split("/")
    hops = [n for n, part in enumerate(parts) if _ADDRESS.fullmatch(part)]
    if not hops:
        return None
    root = parts[0] if found and parts[0].startswith("pci") else ""
    return Function(
        head + found + "/".join(parts[: hops[-1] + 1]), (root, *(parts[n] for n in hops))
    )


def gpus(sys: str) -> list[Gpu]:
    found = []
    for address in sorted(sysfs.entries(f"{sys}/bus/pci/devices")):
        link = f"{sys}/bus/pci/devices/{address}"
        if _is_gpu(link) and (function := function_of(os.path.realpath(link))):
            found.append(Gpu(function, function.numa_node()))
    return found


def _is_gpu(directory: str) -> bool:
    code = sysfs.hexadecimal(f"{directory}/class") or 0
    if code >> 8 == _3D_CONTROLLER or code >> 16 == _ACCELERATOR:
        return True
    return code >> 16 == _DISPLAY and sysfs.hexadecimal(f"{directory}/vendor") in _GPU_VENDORS


def shared_hops(one: Sequence[str], other: Sequence[str]) -> int:
    """Returns how much of the way from the root two paths share. More is closer."""
    shared = 0
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            break
        shared += bool(mine)
    return shared


def nearest_gpu(function: Function, numa_node: int | None, candidates: Iterable[Gpu]) -> str:
    """Returns the closest in the tree, else one on the same NUMA node.

    One across sockets is not near.
    """

    def closeness(gpu: Gpu) -> tuple[int, bool]:
        local = numa_node is not None and gpu.numa_node == numa_node
        return shared_hops(function.path, gpu.function.path), local

    best = max(candidates, key=closeness, default=None)
    return best.function.address if best and any(closeness(best)) else ""
