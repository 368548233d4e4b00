"""`rdma-dra check`: which NICs are to probe each other, and what their answers mean."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.fabric import findings
from dra_driver.fabric.api import Nic, PathStats, PathTest, State, device_in, node_of
from dra_driver.fabric.probe import peers

ROUNDS = 10
_TOLERATED_LOSSES = 1  # of the 20 probes that one end sends
_FULL_MESH = 9

Plan = dict[str, dict[str, PathTest]]  # by node, and then by device


class Outcome(NamedTuple):
    """Outcome is how one path did, seen from both of its ends."""

    ends: tuple[str, str]
    state: State
    sent: int
    answered: int
    microseconds: int
    problem: str = ""


def plan(nics: Mapping[str, Nic]) -> Plan:
    """Pairs NICs by rail, as a collective does: all with all, or each with 8 if there are more."""
    rails = defaultdict(list)
    for name, nic in sorted(nics.items()):
        if nic.address and nic.rail:
            rails[peers.family(nic.network), nic.rail].append(name)
    mesh: peers.Mesh = defaultdict(set)
    for ring in rails.values():
        size = len(ring)
        few = (1, 2, max(3, size // 4), (size - 1) // 2)
        strides = range(1, size) if size <= _FULL_MESH else few
        peers.join(mesh, ring, strides)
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
    found = [
        f"{findings.label(name, nics[name])} reaches none of its peers: check its cable and "
        + findings.far_end(nics[name].neighbour)
        for name in findings.common_ends(paths, {State.LOST})
    ]
    return found + [
        f"{findings.label(name, nics[name])} {findings.why_small(nics[name].neighbour)}"
        for name in findings.common_ends(paths, {State.SMALL})
    ]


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
        problem = f"{sent - answered} of {sent} probes were lost"
    return Outcome(ends, state, sent, answered, fastest, problem)
