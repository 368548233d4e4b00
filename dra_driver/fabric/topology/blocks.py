"""Works out blocks, fabrics and wrong cables from each NIC's neighbour."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dra_driver.fabric.api import (
    HAS_WORKED,
    WORKING,
    Neighbour,
    Nic,
    RdmaNodeStatus,
    all_nics,
    nic_id,
    node_of,
)
from dra_driver.fabric.probe import peers
from dra_driver.model import DRIVER

FABRIC_LABEL, BLOCK_LABEL = f"{DRIVER}/fabric", f"{DRIVER}/block"
_STRAYS_AMONG = 8  # If over 1 in 8 NICs of a rail use another leaf, that is taken as design.

Wiring = tuple[tuple[str, str], ...]  # Each pair is a rail and the ID of its leaf.


class Labels(NamedTuple):
    """Labels holds the values of a Node's two labels, each empty if it has none."""

    fabric: str = ""
    block: str = ""


@dataclass(frozen=True)
class Layout:
    """Layout is the map of a cluster."""

    labels: Mapping[str, Labels]
    miscabled: Mapping[str, Neighbour]  # Where each NIC should be. The port may be unknown.


def lay_out(statuses: Mapping[str, RdmaNodeStatus], before: Mapping[str, Labels]) -> Layout:
    """Keeps the labels in `before` where possible, also for a node with unknown neighbours."""
    cables = {node: _cables(node, status) for node, status in sorted(statuses.items())}
    rails = {node: sum(bool(nic.rail) for nic in statuses[node].nics.values()) for node in statuses}
    # Wait for most of a node's neighbours, since the first could be its one wrong cable.
    mapped = {node: found for node, found in cables.items() if 2 * len(found) > rails[node]}
    blocks = _blocks(mapped, before, rails)
    miscabled: dict[str, Neighbour] = {}
    for members in blocks:
        miscabled |= _strays({n: nic for node in members for n, nic in mapped[node].items()})
    miscabled = _with_ports(miscabled, cables)
    labels = {node: before.get(node, Labels()) for node in statuses}
    for members, name in zip(blocks, _block_names(blocks, mapped, before), strict=True):
        labels |= {node: labels[node]._replace(block=name) for node in members}
    fabrics = [
        members
        for members in _fabrics(statuses, blocks, miscabled, labels)
        if len(members) > 1 or members[0] in mapped
    ]
    for members, name in zip(fabrics, _fabric_names(fabrics, labels), strict=True):
        labels |= {node: labels[node]._replace(fabric=name) for node in members}
    return Layout(labels, miscabled)


class _Cable(NamedTuple):
    rail: str
    end: Neighbour


def _cables(node: str, status: RdmaNodeStatus) -> dict[str, _Cable]:
    return {
        nic_id(node, device): _Cable(nic.rail, nic.neighbour)
        for device, nic in sorted(status.nics.items())
        if nic.rail and nic.neighbour
    }


def _blocks(
    mapped: Mapping[str, Mapping[str, _Cable]],
    before: Mapping[str, Labels],
    rails: Mapping[str, int],
) -> list[list[str]]:
    """Makes blocks of the commonest wirings. Other nodes join one with half of their leaves.

    Nodes that already form a block go first, and join another only with most of their NICs.
    """
    settled = _settled(mapped, before, rails)
    staying = {node for _, nodes in settled for node in nodes}
    alike: dict[Wiring, list[str]] = defaultdict(list)
    for node in (node for node in mapped if node not in staying):
        alike[tuple(sorted((rail, end.id) for rail, end in mapped[node].values()))].append(node)
    blocks: list[list[str]] = []
    owners: dict[str, int] = {}
    waiting = [*settled, *sorted(alike.items(), key=lambda each: (-len(each[1]), -len(each[0])))]
    for last_pass in (False, True):
        todo, waiting = waiting, []
        for wiring, nodes in todo:
            shared = Counter(owners[leaf] for _, leaf in wiring if leaf in owners)
            [(index, count)] = shared.most_common(1) or [(0, 0)]
            needed = rails[nodes[0]] + 1 if nodes[0] in staying else len(wiring)
            if 2 * count < needed:
                owners = {leaf: len(blocks) for _, leaf in wiring} | owners
                blocks.append(list(nodes))
            elif last_pass or 2 * count > len(wiring):
                blocks[index] += nodes
            else:  # A block with the other half of these leaves may still be created.
                waiting.append((wiring, nodes))
    return sorted(blocks, key=len, reverse=True)


def _settled(
    mapped: Mapping[str, Mapping[str, _Cable]],
    before: Mapping[str, Labels],
    rails: Mapping[str, int],
) -> list[tuple[Wiring, list[str]]]:
    """Returns each labelled block's usual wiring, and the nodes that have not left it."""
    members = defaultdict(list)
    for node in mapped:
        members[before.get(node, Labels()).block].append(node)
    found = []
    for nodes in (nodes for label, nodes in members.items() if label):
        votes = _votes(cable for node in nodes for cable in mapped[node].values())
        usual = {rail: leaves.most_common(1)[0][0] for rail, leaves in votes.items()}
        away = {n: sum(usual[rail] != end.id for rail, end in mapped[n].values()) for n in nodes}
        if staying := [node for node in nodes if 2 * away[node] <= rails[node]]:
            found.append((tuple(usual.items()), staying))
    return sorted(found, key=lambda each: -len(each[1]))


def _votes(cables: Iterable[_Cable]) -> dict[str, Counter[str]]:
    """Counts the cables of each rail by their leaf."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for rail, end in cables:
        votes[rail][end.id] += 1
    return votes


def _strays(cables: Mapping[str, _Cable]) -> dict[str, Neighbour]:
    """Returns the right leaf for each NIC that is not on its rail's usual leaf in this block."""
    votes = _votes(cables.values())
    switches = {end.id: end for _, end in cables.values()}
    commonest = {rail: leaves.most_common(1)[0] for rail, leaves in votes.items()}
    found = {}
    for name, (rail, end) in cables.items():
        usual, count = commonest[rail]
        own = votes[rail][end.id]
        if count > own and own <= max(1, count // _STRAYS_AMONG):
            found[name] = Neighbour(usual, switches[usual].name)
    return found


def _with_ports(
    miscabled: Mapping[str, Neighbour], cables: Mapping[str, Mapping[str, _Cable]]
) -> dict[str, Neighbour]:
    """Finds the right port from the node's other cables, or from the cable that took its place."""
    if not miscabled:
        return {}
    ends = {name: end for each in cables.values() for name, (_, end) in each.items()}
    right = {(end.id, end.port) for name, end in ends.items() if name not in miscabled}
    swaps = defaultdict(list)
    for name, wanted in miscabled.items():
        swaps[ends[name].id, wanted.id].append(ends[name].port)
    found = {}
    for name, wanted in miscabled.items():
        habits = {ends[each].port for each in cables[node_of(name)] if each not in miscabled}
        if len(habits) != 1 or (wanted.id, *habits) in right:
            habits = set()
        swapped = swaps[wanted.id, ends[name].id]
        ports = swapped if len(swapped) == 1 else habits
        found[name] = wanted._replace(port=next(iter(ports), ""))
    return found


def _block_names(
    blocks: Collection[list[str]],
    mapped: Mapping[str, Mapping[str, _Cable]],
    before: Mapping[str, Labels],
) -> list[str]:
    """A block keeps the name that most of its nodes have, unless a larger one has taken it."""
    leaves = (min(mapped[members[0]].values()).end for members in blocks)
    return _distinct_names(
        ([before.get(node, Labels()).block for node in members] for members in blocks),
        ((leaf.name or "block", leaf.id) for leaf in leaves),
    )


def _fabric_names(fabrics: Collection[list[str]], before: Mapping[str, Labels]) -> list[str]:
    return _distinct_names(
        ([before[node].fabric for node in members] for members in fabrics),
        (("fabric", min(members)) for members in fabrics),
    )


def _distinct_names(old: Iterable[list[str]], new: Iterable[tuple[str, str]]) -> list[str]:
    """Gives each group its usual old name if no earlier group has it, or else a new one."""
    kept: list[str] = []
    taken: set[str] = set()
    for names in old:
        kept.append(_usual(name for name in names if name not in taken))
        taken.add(kept[-1])
    for index, (words, identity) in enumerate(new):
        seed = ""
        while not kept[index]:
            name, seed = _name(words, identity + seed), f"{seed}+"
            kept[index] = "" if name in taken else name
        taken.add(kept[index])
    return kept


def _fabrics(
    statuses: Mapping[str, RdmaNodeStatus],
    blocks: Iterable[list[str]],
    miscabled: Collection[str],
    before: Mapping[str, Labels],
) -> list[list[str]]:
    """Joins the nodes that share a block, a switch or an IP subnet, or that reach each other.

    A path that no longer works may be an outage, or a node that was moved. So it joins only groups
    that have the same label already. The largest fabric comes first.
    """
    parents: dict[str, str] = {}

    def root(item: str) -> str:
        while (parent := parents.setdefault(item, item)) != item:
            parents[item] = parents[parent]
            item = parent
        return item

    def groups(links: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
        for one, other in links:
            parents[root(one)] = root(other)
        found = defaultdict(list)
        for node in sorted(statuses):
            found[root(node)].append(node)
        return found

    nics = {n: nic for n, nic in all_nics(statuses).items() if nic.rail and n not in miscabled}
    strong, weak = {(node, members[0]) for members in blocks for node in members}, set()
    for name, nic in nics.items():
        node = node_of(name)
        for other in _ties(nic):
            strong.add((node, other))
        for peer, state in nic.paths.items():
            if name >= peer or peer not in nics:
                continue
            back = nics[peer].paths.get(name)
            if state in WORKING and back in WORKING:
                strong.add((node, node_of(peer)))
            elif state in HAS_WORKED and back in HAS_WORKED:
                weak.add((node, node_of(peer)))
    usual = {
        key: _usual(before[node].fabric for node in members)
        for key, members in groups(strong).items()
    }
    alike = [(one, other) for one, other in weak if usual[root(one)] == usual[root(other)]]
    return sorted(groups(alike).values(), key=len, reverse=True)


def _ties(nic: Nic) -> Iterable[str]:
    """Yields what the NIC connects its node to. The prefixes cannot clash with a node's name."""
    if nic.neighbour:
        for each in (nic.neighbour.id, *nic.neighbour.uplinks):
            yield f"switch {each}"
    if nic.network and not nic.network.startswith(peers.INFINIBAND):  # IB names often repeat.
        yield f"subnet {nic.network}"


def _usual(names: Iterable[str]) -> str:
    counts = Counter(filter(None, names))
    return min(counts, key=lambda name: (-counts[name], name), default="")


def _name(words: str, identity: str) -> str:
    """Returns a valid label value, whatever a switch calls itself."""
    slug = re.sub("[^a-z0-9]+", "-", words.lower())[:40].strip("-") or "block"
    return f"{slug}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"


def labels_in(labels: Mapping[str, str]) -> Labels:
    return Labels(labels.get(FABRIC_LABEL, ""), labels.get(BLOCK_LABEL, ""))
