"""`rdma-dra check`: which NICs are to probe each other, and what their answers mean."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dra_driver import phrases
from dra_driver.fabric import path_faults, suspects
from dra_driver.fabric.api import POD, Nic, PathStats, PathTest, State, device_in, node_of
from dra_driver.fabric.probe import peers

ROUNDS = 10
_TOLERATED_LOSSES = 1  # of the 20 probes that one end sends
_FULL_MESH, _LARGE = 9, 32

Plan = dict[str, dict[str, PathTest]]  # by node, and then by device


class Outcome(NamedTuple):
    """Outcome is how one path did, seen from both of its ends."""

    ends: tuple[str, str]
    state: State
    sent: int
    answered: int
    microseconds: int
    problem: str = ""


def plan(nics: Mapping[str, Nic], *, brief: bool = False) -> Plan:
    """Pairs NICs by rail, as a collective does: all with all, or each with 8 if there are more.

    A `brief` plan gives each NIC of a large rail only its two neighbours. Pods' own addresses are
    paired only with each other.
    """
    rails = defaultdict(list)
    for name, nic in sorted(nics.items()):
        if nic.address and nic.rail:
            rails[peers.family(nic.network), nic.rail, name.endswith(POD)].append(name)
    mesh: dict[str, set[str]] = defaultdict(set)
    for ring in rails.values():
        size = len(ring)
        few = (1, 2, max(3, size // 4), (size - 1) // 2)
        strides = range(1, size) if size <= _FULL_MESH else few
        _join(mesh, ring, [1] if brief and size > _LARGE else strides)
    found: Plan = defaultdict(dict)
    for name, others in mesh.items():
        addresses = {other: nics[other].address for other in sorted(others)}
        found[node_of(name)][device_in(name)] = PathTest(nics[name].address, addresses, ROUNDS)
    return dict(found)


def outcomes(stats: Mapping[str, Mapping[str, PathStats]]) -> list[Outcome]:
    """Leaves out a path with no result from one end, since that end's prober may be dead."""
    return [
        _outcome((one, other), there, back)
        for one, own in sorted(stats.items())
        for other, there in sorted(own.items())
        if one < other and (back := stats.get(other, {}).get(one))
    ]


def causes(results: list[Outcome], nics: Mapping[str, Nic]) -> list[str]:
    """Names each NIC that is the common end of failed paths."""
    paths = {each.ends: each.state for each in results}
    found: dict[str, str] = {}
    # Heavy loss can take all probes of a path, or all of its large ones.
    lossy = {State.LOSSY, State.LOST, State.SMALL}
    for state, states in (
        (State.LOST, {State.LOST}),
        (State.SMALL, {State.SMALL}),
        (State.LOSSY, lossy),
    ):
        for name in suspects.common_ends(paths, states):
            found.setdefault(name, path_faults.of_nic(name, nics[name], state))
    return list(found.values())


def splits(nics: Mapping[str, Nic]) -> list[str]:
    """Names the groups of nodes that cannot exchange a packet on a rail, and so have no path."""
    rails: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name, nic in nics.items():
        if nic.rail and nic.address and not name.endswith(POD):
            rails[nic.rail][peers.family(nic.network)].add(node_of(name))
    found = defaultdict(list)
    for rail, families in sorted(rails.items()):
        if set().union(*families.values()) not in families.values():
            groups = (
                f"{phrases.name_some(sorted(nodes), path_faults.NAMED)} on {family}"
                for family, nodes in sorted(families.items())
            )
            found["; ".join(groups)].append(rail)
    return [
        f"these groups cannot reach each other on rail {', '.join(names)} ({groups}): give them "
        "one InfiniBand subnet and partition, or one IP family"
        for groups, names in found.items()
    ]


def _join(mesh: dict[str, set[str]], ring: Sequence[str], strides: Iterable[int]) -> None:
    for stride in strides:
        for index, one in enumerate(ring):
            other = ring[(index + stride) % len(ring)]
            if node_of(one) != node_of(other):
                mesh[one].add(other)
                mesh[other].add(one)


def _outcome(ends: tuple[str, str], *both: PathStats) -> Outcome:
    sent, answered = sum(2 * each.sent for each in both), sum(each.answered for each in both)
    fastest = min((each.microseconds for each in both if each.answered), default=0)
    state, problem = State.OK, ""
    if not answered:
        state, problem = State.LOST, "no probe came back"
    elif not any(each.full for each in both):
        state, problem = State.SMALL, "no probe of full size came back"
    elif all(2 * each.sent - each.answered > _TOLERATED_LOSSES for each in both):
        # Fabric loss shows at both ends. Loss at only one end means that the other host was busy.
        state, problem = State.LOSSY, f"{sent - answered} of {sent} probes were lost"
    return Outcome(ends, state, sent, answered, fastest, problem)
