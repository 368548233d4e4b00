"""Tells the NICs that carry a node's jobs from its uplink, storage and spare ports.

The rules use only what a fault cannot change: a NIC's place, its model, and its best rate.
A NIC is compute unless a rule shows that it is front-end.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

_USUAL_RAILS = 8  # Used as the number of GPUs when no GPU is visible.
_MANY = 4  # With 4 cards of one model, they are rails even if none has been up.


@dataclass(frozen=True, kw_only=True, slots=True)
class Nic:
    """Nic is one physical function, with the facts that its role follows from."""

    function: str
    card: str
    model: Hashable  # The same for all rails. It includes the link layer.
    ethernet: bool
    rate_gbps: float  # The best rate ever seen, or 0.
    has_been_up: bool
    uplink: bool
    gpu_switch: str  # The PCIe root port that the NIC shares with a GPU's switch, or "".


def frontend(nics: Sequence[Nic], gpus: int, undriven: int = 0) -> set[str]:
    """Returns the functions that are front-end.

    `undriven` counts the cards on the GPUs' switches that lack their RDMA driver. Only if those
    are the rails can every function be front-end.
    """
    near = [nic for nic in nics if nic.gpu_switch]
    driven = len({nic.card for nic in near})
    elsewhere = len({nic.card for nic in nics}) - driven
    rails_are_near = are_rails(undriven, gpus) and undriven + driven > elsewhere
    # Once half of the rails have their driver, the other rules have enough to go by.
    left = near if rails_are_near and undriven > driven else list(nics)
    for rule in (_unused_second_ports, _far_from_gpus, _uplinks, _lesser_models, _slower_extras):
        if len(left) < 2:
            break
        dropped = set(rule(left, gpus)) - _only_nics_of_gpus(left)
        left = [nic for nic in left if nic not in dropped] or left
    return {nic.function for nic in nics} - {nic.function for nic in left}


def are_rails(cards: int, gpus: int) -> bool:
    """Returns whether so many cards on the GPUs' switches can only be meant for their jobs."""
    return cards >= max(_MANY, gpus / 2)


def _only_nics_of_gpus(nics: Sequence[Nic]) -> set[Nic]:
    """Where GPUs have NICs on their own switches, the only one on a switch is a rail."""
    switches = _group((nic for nic in nics if nic.gpu_switch), lambda nic: nic.gpu_switch)
    return {each[0] for each in switches if len(each) == 1} if len(switches) > 1 else set()


def _unused_second_ports(nics: Sequence[Nic], gpus: int) -> Iterable[Nic]:
    """A port that no card of its model has ever used is uncabled by design."""
    for alike in _group(nics, lambda nic: nic.model):
        cabled = {nic.card for nic in alike if nic.has_been_up}
        for ports in _group(alike, lambda nic: nic.function.removeprefix(nic.card)):
            if not any(nic.has_been_up for nic in ports) and any(n.card in cabled for n in ports):
                yield from ports


def _far_from_gpus(nics: Sequence[Nic], gpus: int) -> Iterable[Nic]:
    near = [nic for nic in nics if nic.gpu_switch]
    far = [nic for nic in nics if not nic.gpu_switch]
    if len(near) < max(2, gpus / 2) or _best_rate(near) < _best_rate(far) / 2:
        return []
    # An odd number beside the GPUs means that a GPU has failed, and its rail is still a rail.
    whole = len(near) >= max(gpus, _MANY) and len(near).bit_count() == 1
    models = {nic.model for nic in near}
    return [nic for nic in far if whole or nic.model not in models]


def _uplinks(nics: Sequence[Nic], gpus: int) -> Iterable[Nic]:
    cards = {nic.card for nic in nics if nic.uplink}
    models = _group(nics, lambda nic: nic.model)
    main = max(models, key=lambda alike: _bandwidth(alike, nics))
    if not any(nic.uplink for nic in main):
        return [nic for alike in models if any(n.uplink for n in alike) for nic in alike]
    if 1 < len(main) == gpus:  # One NIC for each GPU: the host shares a rail with the jobs.
        return [nic for nic in nics if nic.uplink and nic not in main]
    others = [nic for nic in nics if nic.card not in cards]
    fit = any(
        _bandwidth(alike, nics) >= _best_rate(main) / 2
        for alike in _group(others, lambda nic: nic.model)
    )
    return [nic for nic in nics if nic.card in cards] if others and fit else []


def _lesser_models(nics: Sequence[Nic], gpus: int) -> Iterable[Nic]:
    models = _group(nics, lambda nic: nic.model)
    main = max(models, key=lambda alike: _bandwidth(alike, nics))
    for alike in models:
        same_layer = alike[0].ethernet == main[0].ethernet
        replacement = same_layer and len(alike) == 1 and len(main) + 1 == (gpus or _USUAL_RAILS)
        if replacement or _bandwidth(alike, nics) > _bandwidth(main, nics) / 2:
            continue
        if same_layer:
            lesser = _best_rate(alike) < _best_rate(main) or 0 < gpus <= len(main)
        else:  # A small Ethernet node is unlikely to have an InfiniBand front end.
            slower = alike[0].ethernet and _best_rate(alike) < _best_rate(main)
            lesser = slower or len(main) >= _MANY
        if lesser and alike is not main:
            yield from alike


def _slower_extras(nics: Sequence[Nic], gpus: int) -> Iterable[Nic]:
    """A slower NIC of the rails' model is a rail too, unless there are enough rails without it."""
    rails = gpus if gpus >= _MANY else _USUAL_RAILS
    rates = Counter(nic.rate_gbps for nic in nics)
    if rates[max(rates)] == rails < len(nics) < 2 * rails:
        return [nic for nic in nics if 0 < nic.rate_gbps < max(rates)]
    return []


def _bandwidth(alike: Sequence[Nic], nics: Sequence[Nic]) -> float:
    """A model that was never up gets the node's best rate if it could be the rails, or else 0."""
    rate = _best_rate(alike)
    if not rate:
        all_ethernet = all(nic.ethernet for nic in nics)
        rails = not alike[0].ethernet or (all_ethernet and len({n.card for n in alike}) >= _MANY)
        rate = (_best_rate(nics) or 1) if rails else 0
    return rate * len(alike)


def _best_rate(nics: Iterable[Nic]) -> float:
    return max((nic.rate_gbps for nic in nics), default=0)


def _group(nics: Iterable[Nic], key: Callable[[Nic], Hashable]) -> list[list[Nic]]:
    groups = defaultdict(list)
    for nic in nics:
        groups[key(nic)].append(nic)
    return list(groups.values())
