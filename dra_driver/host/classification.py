"""Classifies every device of a node: its role, its rail, its GPU, its group, and its peers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from dra_driver.config import matching
from dra_driver.host import nic_history, pairing, pci, pf_or_vfs, roles, sysfs
from dra_driver.host.discovery import Reading
from dra_driver.host.nic_history import NicHistory, NodeHistory
from dra_driver.host.vf_pools import VfPool
from dra_driver.model import COMPUTE, FRONTEND, Config, Device, DeviceState, Value

_QUORUM = 3  # With fewer faster NICs of its model, a slower one may as well be meant.


class Baseline(NamedTuple):
    """Baseline is what its past and its peers lead us to expect of a device."""

    rate_gbps: float = 0
    rate_source: str = ""  # The end of the sentence "the link runs at 200 Gb/s, and ...".
    pcie_fault: str = ""
    never_used: bool = False  # It is a front-end port that has never been up.


class Classified(NamedTuple):
    """Classified is a device before its health checks, and the baseline that they compare with."""

    state: DeviceState
    baseline: Baseline


def classify(
    config: Config,
    readings: Sequence[Reading],
    known: NodeHistory,
    gpus: Sequence[pci.Gpu],
    leaves: Mapping[str, str] = {},
    held: Collection[str] = (),
    pools: Mapping[str, VfPool] = {},
) -> dict[str, Classified]:
    """`readings` includes the NICs that are gone, so that the others keep their roles and rails."""
    functions = _functions(readings, known)
    cards = Counter(each.device.card for each in functions.values())
    nics = {key: _nic(each, cards, known, gpus) for key, each in functions.items()}
    undriven = {card for gpu in gpus for card in gpu.undriven_cards} - cards.keys()
    inferred = roles.frontend(list(nics.values()), known.gpus, len(undriven))
    marks = _marks(functions, inferred, gpus, leaves)
    states = _matched(config, readings, marks)
    # The inferred values choose the group. A group's own role then moves the rails and the GPUs.
    chosen = {o.device.function: o.group.role for o in states if o.group and o.group.role}
    frontend = {
        key for key in functions if chosen.get(key, FRONTEND * (key in inferred)) == FRONTEND
    }
    if frontend != inferred:
        marks = _marks(functions, frontend, gpus, leaves)
        states = [
            matching.with_group(state, reading.device, marks.get(reading.device.function))
            for state, reading in zip(states, readings, strict=True)
        ]
    states = matching.without_mixed_roles(pf_or_vfs.choose(states, held, pools))
    baselines = _baselines(functions, nics, frontend)
    return {
        o.device.name: Classified(o, baselines.get(o.device.function, Baseline())) for o in states
    }


def _matched(
    config: Config, readings: Sequence[Reading], marks: Mapping[str, Mapping[str, Value]]
) -> list[DeviceState]:
    """A VF is matched after its PF, whose group it joins if that group has asked for VFs."""
    found: dict[str, DeviceState] = {}
    for device, link in sorted(readings, key=lambda each: each.device.virtual):
        parent = found.get(device.function_name) if device.attributes["isVF"] else None
        group = parent.group if parent and parent.group and parent.group.vfs else None
        found[device.name] = matching.classify(
            config, device, link, marks.get(device.function), group
        )
    return [found[each.device.name] for each in readings]


def _functions(readings: Sequence[Reading], known: NodeHistory) -> dict[str, Reading]:
    """Maps each physical function, in PCI order, to its device or else to one of its VFs."""
    found: dict[str, Reading] = {}
    for reading in sorted(readings, key=lambda each: (each.device.virtual, not each.link.active)):
        device, record = reading.device, known.records.get(reading.device.name)
        if record.usable if record else device.attributes["ports"] and not device.unusable:
            found.setdefault(device.function, reading)

    def order(key: str) -> list[str | int]:
        return [key] if found[key].device.pci_path else ["~", *sysfs.natural(key)]

    return {key: found[key] for key in sorted(found, key=order)}


def _nic(
    reading: Reading, cards: Counter[str], known: NodeHistory, gpus: Sequence[pci.Gpu]
) -> roles.Nic:
    device, link = reading
    record = known.records.get(device.name) or NicHistory(
        attributes=dict(device.attributes),
        board=device.board,
        best_rate_gbps=link.rate_gbps if link.active else 0,
        uplink=bool(device.attributes["defaultRoute"]),
        beside_gpu=nic_history.is_beside_gpu(device, gpus),
    )
    card = device.card
    model = (record.attributes.get(key) for key in ("vendorID", "deviceID", "linkLayer"))
    return roles.Nic(
        function=device.function,
        card=card,
        model=(*model, record.board or cards[card]),
        ethernet=record.attributes.get("linkLayer") == "Ethernet",
        rate_gbps=record.best_rate_gbps,
        has_been_up=bool(link.active or record.used_ports),
        uplink=record.uplink,
        gpu_switch=device.pci_path[1] if record.beside_gpu else "",
    )


def _marks(
    functions: Mapping[str, Reading],
    frontend: set[str],
    gpus: Sequence[pci.Gpu],
    leaves: Mapping[str, str],
) -> dict[str, dict[str, Value]]:
    """Returns the attributes of each function that depend on the node's other NICs."""
    marks: dict[str, dict[str, Value]] = {}
    for role in (COMPUTE, FRONTEND):
        keys = [key for key in functions if (key in frontend) == (role == FRONTEND)]
        pairs = pairing.pair([functions[key].device for key in keys], gpus)
        for rail, key in enumerate(keys):
            marks[key] = {"role": role, "rail": rail} if role == COMPUTE else {"role": role}
            if leaf := leaves.get(functions[key].device.function_name):
                marks[key]["leafSwitch"] = leaf
            if key in pairs:
                marks[key] |= {"nearestGPU": pairs[key].gpu, "gpuDistance": pairs[key].distance}
    return marks


def _baselines(
    functions: Mapping[str, Reading], nics: Mapping[str, roles.Nic], frontend: set[str]
) -> dict[str, Baseline]:
    peers: dict[Hashable, dict[str, Reading]] = defaultdict(dict)
    for key, reading in functions.items():
        peers[nics[key].model, key in frontend][key] = reading
    baselines = {}
    for alike in peers.values():
        rates = Counter(link.rate_gbps for _, link in alike.values() if link.active)
        shortfalls = Counter(device.pcie_shortfall for device, _ in alike.values())
        for key, (device, _) in alike.items():
            rate, source = (0, "") if key in frontend else _due_rate(nics[key], rates)
            never_used = key in frontend and not nics[key].has_been_up
            baselines[key] = Baseline(rate, source, _pcie_fault(device, shortfalls), never_used)
    return baselines


def _due_rate(nic: roles.Nic, rates: Counter[float]) -> tuple[float, str]:
    """Expects nothing if all are equally slow, since then the fabric was changed on purpose."""
    if len(rates) == 1 and rates.total() > 1:
        return 0, ""
    fastest = max(rates, default=0)
    if (
        rates[fastest] >= _QUORUM
        and 3 * rates[fastest] >= 2 * rates.total()
        and fastest > nic.rate_gbps
    ):
        return fastest, f"the other rails at {fastest:g}"
    return nic.rate_gbps, f"ran at {nic.rate_gbps:g} before"


def _pcie_fault(device: Device, shortfalls: Counter[str]) -> str:
    """A shortfall that every NIC of a model has is how the machine is built."""
    by_design = len(shortfalls) == 1 and shortfalls.total() > 1
    certain = device.pcie_certain and not by_design
    # Where the slot cannot be seen, it may be a generation older than its neighbours.
    narrower = "" in shortfalls and "GT/s" not in device.pcie_shortfall
    return device.pcie_shortfall if certain or narrower else ""
