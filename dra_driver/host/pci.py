"""PCI functions, and where they sit in the PCIe tree."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dra_driver.host import nic_models, sysfs

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_3D_CONTROLLER, _ACCELERATOR, _DISPLAY = 0x0302, 0x12, 0x03
# A display controller is a GPU only from these vendors. From others it is the BMC's console.
_GPU_VENDORS = (0x10DE, 0x1002)
SAME_SWITCH = 3  # Two paths then share the root, a root port and a switch's upstream port.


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
    undriven_cards: frozenset[str] = frozenset()  # NICs on its switch that lack an RDMA driver.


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
    bus = f"{sys}/bus/pci/devices"
    links = [f"{bus}/{address}" for address in sorted(sysfs.entries(bus))]
    # A virtual function is not a further GPU or card.
    links = [link for link in links if not os.path.islink(f"{link}/physfn")]
    found = _functions(filter(_is_gpu, links))
    nics = _functions(filter(nic_models.undriven, links)) if found else []

    def cards_beside(gpu: Function) -> frozenset[str]:
        near = (nic for nic in nics if shared_hops(nic.path, gpu.path) >= SAME_SWITCH)
        return frozenset(nic.address[:-2] for nic in near)

    return [Gpu(gpu, gpu.numa_node(), cards_beside(gpu)) for gpu in found]


def _functions(links: Iterable[str]) -> list[Function]:
    return [function for link in links if (function := function_of(os.path.realpath(link)))]


def _is_gpu(directory: str) -> bool:
    code = sysfs.hexadecimal(f"{directory}/class") or 0
    if code >> 8 == _3D_CONTROLLER or code >> 16 == _ACCELERATOR:
        return True
    return code >> 16 == _DISPLAY and sysfs.hexadecimal(f"{directory}/vendor") in _GPU_VENDORS


def manages_nvswitches(function: Function) -> bool:
    """Returns whether this is the card through which an HGX board's NVSwitches are managed.

    It looks like an InfiniBand NIC, and only some of its functions carry the mark. The read is
    slow.
    """
    parent, slot = os.path.dirname(function.directory), function.address[:-1]
    siblings = (name for name in sysfs.entries(parent) if name.startswith(slot))
    return any("SMDL=SW_MNG" in sysfs.text(f"{parent}/{name}/vpd") for name in siblings)


def shortfall(directory: str) -> tuple[str, bool]:
    """Says how a link on the way to a function is below what both of its ends can do, or "".

    The flag is false if the far end cannot be seen, since a slower slot could be the reason.
    """
    whose = "its PCIe link"
    while _ADDRESS.fullmatch(os.path.basename(directory)):
        slot = os.path.dirname(directory)
        for file, form in (("link_width", "x{:g}"), ("link_speed", "{:g} GT/s")):
            now = _link_value(f"{directory}/current_{file}")
            own, far = (_link_value(f"{end}/max_{file}") for end in (directory, slot))
            if 0 < now < (best := min(own, far or own)):
                text = f"{whose} runs at {form.format(now)}, and can do {form.format(best)}"
                return text, bool(far) or now <= own / 4
        # The two ports of one switch have no link between them.
        directory, whose = os.path.dirname(slot), "the uplink of its PCIe switch"
    return "", False


def _link_value(path: str) -> float:
    """Returns 0 for a link that is unknown, which a virtual one shows as 0, 63, 255 or Unknown."""
    found = re.match(r"\d{1,3}(\.\d)?(?![\d.])", sysfs.text(path))
    return float(found[0]) if found and found[0] not in ("63", "255") else 0


def shared_hops(one: Sequence[str], other: Sequence[str]) -> int:
    """Returns how much of the way from the root two paths share. More is closer."""
    shared = 0
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            break
        shared += bool(mine)
    return shared


def closeness(path: Sequence[str], numa_node: int | None, gpu: Gpu) -> tuple[int, bool]:
    """Ranks by the tree, and then by the NUMA node. All zeros means that the GPU is not near."""
    local = numa_node is not None and gpu.numa_node == numa_node
    return shared_hops(path, gpu.function.path), local
