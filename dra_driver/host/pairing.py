"""Gives each NIC its GPU, so that every GPU has one of its own where the hardware allows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dra_driver.host import pci
from dra_driver.model import NUMA_NODE, Device


class Pair(NamedTuple):
    """Pair is a NIC's GPU by its PCI address, and what the two share: switch, root or numa."""

    gpu: str
    distance: str


def pair(nics: Sequence[Device], gpus: Sequence[pci.Gpu]) -> dict[str, Pair]:
    """Pairs each function with a nearest GPU. NICs that tie are spread over their GPUs in order."""
    ties: dict[tuple[tuple[int, bool], tuple[str, ...]], list[str]] = defaultdict(list)
    for nic in nics:
        numa = nic.attributes.get(NUMA_NODE)
        node = None if numa is None else int(numa)
        ranks = {gpu.function.address: pci.closeness(nic.pci_path, node, gpu) for gpu in gpus}
        if any(best := max(ranks.values(), default=(0, False))):
            ties[best, tuple(gpu for gpu in ranks if ranks[gpu] == best)].append(nic.function)
    pairs: dict[str, Pair] = {}
    load: Counter[str] = Counter()
    for ((hops, _), equals), functions in sorted(ties.items(), reverse=True):
        distance = "switch" if hops >= pci.SAME_SWITCH else "root" if hops else "numa"
        share: Counter[str] = Counter()
        for n in range(len(functions)):
            # Two NICs for four GPUs go to the first and the third, as boards are laid out.
            start = n * len(equals) // len(functions)
            order = equals[start:] + equals[:start]
            share[min(order, key=lambda gpu: load[gpu] + share[gpu])] += 1
        load.update(share)
        for function, gpu in zip(functions, sorted(share.elements()), strict=True):
            pairs[function] = Pair(gpu, distance)
    return pairs
