"""Writes a commented NodeConfig that suits one host's devices."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from dra_driver import phrases
from dra_driver.config.parameters import API_VERSION
from dra_driver.model import COMPUTE, FRONTEND, Offer

_NAMED = 12


def propose(offers: Sequence[Offer], *, helm: bool = False) -> str:
    """`offers` are placed by the default groups, whose names and resources the rails keep."""
    groups: dict[str, list[Offer]] = defaultdict(list)
    for offer in offers:
        if offer.group and not offer.device.unusable:
            groups[FRONTEND if offer.role == FRONTEND else offer.group.name].append(offer)
    lines = ["groups:"]
    for name in sorted(groups, key=lambda name: (name == FRONTEND, name == "other", name)):
        entry = _frontend(groups[name]) if name == FRONTEND else _compute(name, groups[name])
        lines += [f"  {line}" for line in entry]
    for offer in offers:
        if offer.device.unusable:
            lines += _comment(
                f"{offer.device.kernel_name} is never offered: {offer.device.unusable}."
            )
    head = ["config:"] if helm else [f"apiVersion: {API_VERSION}", "kind: NodeConfig"]
    return "\n".join([*head, *(f"  {line}" if helm else line for line in lines)])


def _compute(name: str, members: Sequence[Offer]) -> Iterator[str]:
    first = members[0]
    layer = first.device.attributes["linkLayer"]
    yield from _comment(f"The NICs for jobs. On this host: {_names(members)}.")
    yield f"- name: {name}"
    yield f"  match: {{role: {COMPUTE}, linkLayer: {layer}}}"
    if first.group and first.group.resource_name:
        yield f"  resourceName: {first.group.resource_name}"
    rates = [offer.link.rate_gbps for offer in members if offer.link.active and not offer.fault]
    if slowest := min(rates, default=0):
        yield "  # A slower link is withheld, even on a node where all are slow."
        yield f"  minRateGbps: {slowest:g}"


def _frontend(members: Sequence[Offer]) -> Iterator[str]:
    yield from _comment(
        f"Uplink, storage and spare ports. On this host: {_names(members)}. Only a claim for the "
        f"class rdma-{FRONTEND} or rdma gets one. Remove this group to keep them from every pod."
    )
    yield f"- name: {FRONTEND}"
    yield f"  match: {{role: {FRONTEND}}}"


def _names(members: Sequence[Offer]) -> str:
    return phrases.name_some([offer.device.kernel_name for offer in members], _NAMED)


def _comment(text: str) -> list[str]:
    visible = "".join(filter(str.isprintable, text))
    return textwrap.wrap(visible, 94, initial_indent="# ", subsequent_indent="# ")
