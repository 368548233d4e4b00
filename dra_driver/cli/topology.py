"""The tree of `rdma-dra devices --topology`: NUMA nodes, PCIe roots and switches, GPUs and NICs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dra_driver.cli import terminal
from dra_driver.cli.terminal import Cell
from dra_driver.host import pci, sysfs
from dra_driver.model import NUMA_NODE, Device


@dataclass
class _Branch:
    branches: dict[str, "_Branch"] = field(default_factory=dict)
    leaves: list[str] = field(default_factory=list)

    def at(self, titles: Sequence[str]) -> "_Branch":
        return self.branches.setdefault(titles[0], _Branch()).at(titles[1:]) if titles else self

    def titles(self) -> list[str]:
        # Addresses are hexadecimal and of one width. NUMA nodes are decimal.
        return sorted(self.branches, key=lambda t: sysfs.natural(t) if "NUMA" in t else [t])


def draw(nics: Sequence[tuple[Device, Cell]], gpus: Sequence[pci.Gpu]) -> str:
    """Returns the tree as text. Each of `nics` is a device and the status to show beside it."""
    top = _Branch()
    for gpu in gpus:
        top.at(_place(gpu.numa_node, gpu.function.path)).leaves.append(_gpu(gpu.function))
    for device, status in nics:
        place = _place(device.attributes.get(NUMA_NODE), device.pci_path)
        top.at(place).leaves.append(_nic(device, status))
    lines = []
    for title in top.titles():
        lines += [terminal.paint(title, "bold"), *_lines(top.branches[title], "")]
    return "\n".join(lines)


def _place(numa_node: object, path: Sequence[str]) -> list[str]:
    if not path:
        return ["No PCI address"]
    # After the root port, each switch is two hops: its upstream port and a downstream one.
    switches = path[-3:1:-2][::-1]
    return [
        f"NUMA node {'unknown' if numa_node is None else numa_node}",
        f"PCIe root {path[0] or 'unknown'}",
        *(f"PCIe switch {address}" for address in switches),
    ]


def _gpu(function: pci.Function) -> str:
    model = f"{function.identifier('vendor')}:{function.identifier('device')}"
    facts = f"{function.address}  {model}  {function.driver() or 'no driver'}"
    return f"{terminal.paint('GPU', 'cyan')} {terminal.paint(facts)}"


def _nic(device: Device, status: Cell) -> str:
    attributes = device.attributes
    facts = (
        device.pci_path[-1] if device.pci_path else "",
        device.kernel_name,
        device.netdev,
        f"{attributes['linkLayer']} {attributes['rateGbps']} Gb/s",
        f"VF of {attributes['pfAddress']}" if attributes["isVF"] else "",
    )
    text = terminal.paint("  ".join(filter(None, facts)))
    return f"{terminal.paint('NIC', 'bold')} {text}  {terminal.paint(*status)}"


def _lines(branch: _Branch, indent: str) -> Iterator[str]:
    children = [(leaf, _Branch()) for leaf in branch.leaves]
    children += [(terminal.paint(title), branch.branches[title]) for title in branch.titles()]
    for n, (text, child) in enumerate(children, start=1):
        last = n == len(children)
        yield f"{indent}{'└── ' if last else '├── '}{text}"
        yield from _lines(child, indent + ("    " if last else "│   "))
