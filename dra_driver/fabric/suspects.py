"""Finds what bad paths have in common: a NIC, a leaf, or nothing less than the fabric.

Every step takes time in proportion to the number of paths.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from dra_driver.fabric.api import Nic, State, node_of, without_pod

Pair = tuple[str, str]
Paths = Mapping[Pair, State]  # Each pair of NICs is sorted, and appears once.

FEW = 4  # More faults of one kind than this are taken to have one cause.
_WORSE = 4  # A leaf is named if its share of bad paths is this many times that of its peers.


class Place(Enum):
    """Place is the part of the fabric that a suspect is."""

    NIC = auto()
    NICS = auto()  # Many NICs whose leaves are unknown.
    LEAF = auto()
    UPLINKS = auto()
    FABRIC = auto()
    PATH = auto()


class Suspect(NamedTuple):
    """Suspect is one likely cause, with the bad paths that it explains."""

    place: Place
    nics: list[str]
    pairs: list[Pair]
    among: int = 0  # For a leaf or the fabric, how many paths through it have a result.


def common_ends(paths: Paths, states: Collection[State]) -> list[str]:
    """Returns NICs whose paths are all in `states`, if two of their peers are otherwise sound."""
    if not any(state in states for state in set(paths.values())):
        return []
    ends: dict[str, dict[str, State]] = defaultdict(dict)
    for (one, other), state in paths.items():
        ends[one][other] = ends[other][one] = state
    good = {name: sum(state is State.OK for state in own.values()) for name, own in ends.items()}
    return sorted(
        name
        for name, own in ends.items()
        if all(state in states for state in own.values())
        and sum(2 * good[peer] >= max(1, len(ends[peer]) - 1) for peer in own) >= 2
    )


def explain(paths: Paths, state: State, nics: Mapping[str, Nic]) -> list[Suspect]:
    """Puts each of one fabric's paths that is in `state` down to one suspect."""
    bad = [pair for pair, each in paths.items() if each is state]
    if not bad:
        return []
    leaves = {name: end.id for name in _ends(paths) if (end := nics[name].neighbour)}
    found = list(_nics(common_ends(paths, {state}), bad, leaves))
    rest = _unexplained(bad, found)
    explained = set(bad).difference(rest)
    found += _leaves([pair for pair in paths if pair not in explained], rest, leaves)
    rest = _unexplained(rest, found)
    rails = {nics[one].rail for one, _ in rest}
    among = sum(
        nics[pair[0]].rail in rails and (paths[pair] is state or not _is_local(pair, leaves))
        for pair in paths
    )
    if len(rest) <= FEW and not len(rest) == among > 1:
        return found + [Suspect(Place.PATH, list(pair), [pair]) for pair in rest]
    if 2 * len(rest) > len(bad):  # Among so many bad paths, some have a common end by chance.
        found = [each for each in found if nics[each.nics[0]].rail not in rails]
        rest = _unexplained(bad, found)
    return [*found, Suspect(Place.FABRIC, sorted(_ends(rest)), rest, max(among, len(rest)))]


def _nics(names: list[str], bad: list[Pair], leaves: Mapping[str, str]) -> Iterator[Suspect]:
    own = defaultdict(list)
    for pair in bad:
        for name in pair:
            own[name].append(pair)
    sizes = Counter(leaves.values())
    behind = defaultdict(list)
    for name in names:
        behind[leaves.get(name, "")].append(name)
    for leaf, members in behind.items():
        if leaf and _on_several_nodes(members) and 2 * len(members) > sizes[leaf]:
            continue  # The leaf is the likelier cause.
        if not leaf and len(set(map(without_pod, members))) > FEW:
            yield Suspect(Place.NICS, members, sorted({p for name in members for p in own[name]}))
            continue
        alike = defaultdict(list)  # A NIC and its pod's address are one suspect.
        for name in members:
            alike[without_pod(name)].append(name)
        for same in alike.values():
            yield Suspect(Place.NIC, same, [pair for name in same for pair in own[name]])


def _leaves(pairs: list[Pair], bad: list[Pair], leaves: Mapping[str, str]) -> Iterator[Suspect]:
    """Names a leaf whose paths to other leaves do much worse than those leaves' other paths."""
    totals, failures = _crossings(pairs, leaves), _crossings(bad, leaves)
    total = {leaf: each.total() for leaf, each in totals.items()}
    failed = {leaf: each.total() for leaf, each in failures.items()}
    touching = defaultdict(list)
    for pair in bad:
        for leaf in {leaves[name] for name in pair if name in leaves}:
            touching[leaf].append(pair)
    for leaf, far in failures.items():
        others = sum(total[each] - totals[leaf][each] for each in far)
        others_failed = sum(failed[each] - far[each] for each in far)
        if not others or failed[leaf] * others < _WORSE * others_failed * total[leaf]:
            continue
        ends = _ends(own := touching[leaf])
        names = sorted(name for name in ends if leaves.get(name) == leaf)
        several = _on_several_nodes(names) and _on_several_nodes(ends.difference(names))
        if several and (failed[leaf] > FEW or 2 * failed[leaf] > total[leaf]):
            place = Place.LEAF if any(_is_local(pair, leaves) for pair in own) else Place.UPLINKS
            yield Suspect(place, names, own, total[leaf] + len(own) - failed[leaf])


def _crossings(pairs: Iterable[Pair], leaves: Mapping[str, str]) -> dict[str, Counter[str]]:
    """Counts the paths from each leaf to each other leaf."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for one, other in pairs:
        if (here := leaves.get(one)) and (there := leaves.get(other)) and here != there:
            found[here][there] += 1
            found[there][here] += 1
    return found


def _unexplained(pairs: list[Pair], suspects: Iterable[Suspect]) -> list[Pair]:
    explained = {pair for each in suspects for pair in each.pairs}
    return [pair for pair in pairs if pair not in explained]


def _ends(pairs: Iterable[Pair]) -> set[str]:
    return {name for pair in pairs for name in pair}


def _is_local(pair: Pair, leaves: Mapping[str, str]) -> bool:
    return pair[0] in leaves and leaves[pair[0]] == leaves.get(pair[1])


def _on_several_nodes(names: Iterable[str]) -> bool:
    return len(set(map(node_of, names))) > 1
