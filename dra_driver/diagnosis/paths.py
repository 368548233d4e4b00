"""Which of a job's NICs are to probe each other, and what the paths between them show."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from dra_driver import phrases
from dra_driver.diagnosis import connections
from dra_driver.diagnosis.connections import Activity, Connections
from dra_driver.diagnosis.evidence import Evidence, Finding, Verdict
from dra_driver.fabric import path_faults, suspects
from dra_driver.fabric.api import (
    BROKEN,
    UNREACHABLE,
    WORKING,
    Nic,
    State,
    agreed,
    node_of,
    without_pod,
)
from dra_driver.fabric.path_faults import NAMED
from dra_driver.fabric.probe import path_tests, peers
from dra_driver.fabric.suspects import Pair, Place, Suspect

_BAD = (State.LOST, State.SMALL, State.PARTIAL, State.LOSSY)


def plan(evidence: Evidence) -> path_tests.Plan:
    """Pairs NICs by rail. Ranks with no rail in common must cross rails, so the probes do too."""
    nics = {name: evidence.nics[name] for name in _holders(evidence)}
    rails = [
        {nics[each.nic].rail for each in rank.devices if each.nic in nics}
        for rank in evidence.ranks
    ]
    known = [each for each in rails if each]
    if known and not set.intersection(*known) - {""}:
        nics = {name: nic._replace(rail="any") for name, nic in nics.items()}
    return path_tests.plan(nics, brief=True)  # The regular probes add four more paths to each.


def find(evidence: Evidence, joined: Connections, failed: Collection[str]) -> Iterator[Finding]:
    """`failed` has the NICs whose own fault explains their paths."""
    holders, nics = _holders(evidence), evidence.nics

    def finding(verdict: Verdict, message: str, names: Collection[str]) -> Finding:
        pods = tuple(sorted({pod for name in names for pod in holders[name]}))
        message = f"{message} (this affects {phrases.name_some(pods, NAMED)})"
        return Finding(verdict, message, pods, tuple(sorted(set(map(without_pod, names)))))

    yield from _separated(evidence)
    paths = {
        pair: state
        for pair, state in _states(evidence, holders).items()
        if not any(without_pod(name) in failed for name in pair)
    }
    bad = [pair for pair, state in paths.items() if state is not State.OK]
    carrying = joined.carrying() if bad else set()
    apart = defaultdict(list)
    for pair in bad:
        if why := _doubt(pair, paths[pair], nics, carrying):
            del paths[pair]
            yield finding(Verdict.UNKNOWN, f"probes between {' and '.join(pair)} {why}", pair)
        elif paths[pair] is State.LOST and (why := _by_design(pair, nics)):
            del paths[pair]
            apart[why].append(pair)
    for why, pairs in apart.items():
        message = f"no probe passes between {' and '.join(pairs[0])}, {why}"
        yield finding(Verdict.SEPARATED, message, {name for pair in pairs for name in pair})
    for state in _BAD:
        for suspect in suspects.explain(paths, state, nics):
            narrowed = _narrow(suspect, state, nics)
            message = path_faults.describe(narrowed, state, nics)
            yield finding(Verdict.NETWORK, message, narrowed.nics)
    yield from _unprobed(evidence, failed)


def _holders(evidence: Evidence) -> dict[str, list[str]]:
    found = defaultdict(list)
    for rank, held in evidence.held():
        for name in held.endpoints:
            if name in evidence.nics:
                found[name].append(rank.pod)
    return found


def _states(evidence: Evidence, own: Collection[str]) -> dict[Pair, State]:
    """Takes the regular probes where both ends agree, and then the ones that were just sent."""
    found, nics = {}, evidence.nics
    for one in own:
        for other, state in nics[one].paths.items():
            inside = one < other and other in own
            if inside and (both := agreed(state, nics[other].paths.get(one))):
                found[one, other] = both
    for each in evidence.outcomes:
        # A short test can miss a light loss, and cannot tell lost flows from loss.
        steady = found.get(each.ends) in (State.PARTIAL, State.LOSSY)
        if set(each.ends).issubset(own) and (each.state is State.LOST or not steady):
            found[each.ends] = each.state
    return found


def _doubt(
    pair: Pair, state: State, nics: Mapping[str, Nic], carrying: Collection[frozenset[str]]
) -> str:
    if state is State.LOST and frozenset(map(without_pod, pair)) in carrying:
        return "are lost, yet the job's packets arrive: look for a filter that drops the probes"
    usual = {each for name in pair for each in nics[name].paths.values()}
    if state is State.LOSSY and usual.isdisjoint((State.LOSSY, State.PARTIAL)):
        return "were partly lost just now, as can happen under load: run this again"
    if any(UNREACHABLE in nics[name].tolerates for name in pair) and state is State.LOST:
        return "are lost, which their group tolerates: test the path with the job's own traffic"
    return ""


def _by_design(pair: Pair, nics: Mapping[str, Nic]) -> str:
    one, other = (nics[name] for name in pair)
    sound = all(WORKING.intersection(each.paths.values()) for each in (one, other))
    if one.rail != other.rail and sound:
        return (
            f"which work on their own rails, {one.rail or 'none'} and {other.rail or 'none'}: "
            "ask for the same rail in every pod, or connect the rails"
        )
    never = one.paths.get(pair[1]) is other.paths.get(pair[0]) is State.NEVER
    if one.network != other.network and never:
        return (
            f"and none ever has between their subnets, {one.network} and {other.network}: "
            "keep the job in one subnet, or add routes between them"
        )
    return ""


def _narrow(suspect: Suspect, state: State, nics: Mapping[str, Nic]) -> Suspect:
    """A small job has too few paths to tell two ends apart, and their usual peers can."""
    if suspect.place is not Place.PATH or state is not State.LOST:
        return suspect
    usual = {name: set(nics[name].paths.values()) - {State.IDLE} for name in suspect.nics}
    cut_off = [name for name, own in usual.items() if len(nics[name].paths) > 1 and own <= BROKEN]
    if len(cut_off) == 1 and usual[cut_off[0]] and any(own & WORKING for own in usual.values()):
        return suspect._replace(place=Place.NIC, nics=cut_off)
    return suspect


def _separated(evidence: Evidence) -> Iterator[Finding]:
    """Finds ranks that cannot exchange a packet at all, and so have no path to probe."""
    groups = defaultdict(list)
    for rank in evidence.ranks:
        networks = [each.use.network if each.use else "" for each in rank.devices]
        if networks and all(networks):
            groups[frozenset(map(peers.family, networks))].append(rank)
    for one, ranks in groups.items():
        for other, others in groups.items():
            if one.isdisjoint(other):
                sides = (
                    f"{phrases.name_some([each.pod for each in side], NAMED)} on "
                    + " and ".join(sorted(families))
                    for families, side in ((one, ranks), (other, others))
                )
                # Groups that both move traffic may be two jobs under one selector.
                busy = all(
                    Activity.MOVING in map(connections.activity, side) for side in (ranks, others)
                )
                message = (
                    f"they share no network ({'; '.join(sides)}): give them one InfiniBand "
                    "subnet and partition, or one IP family"
                )
                pods = tuple(each.pod for each in (*ranks, *others))
                yield Finding(Verdict.UNKNOWN if busy else Verdict.SEPARATED, message, pods)
                return


def _unprobed(evidence: Evidence, failed: Collection[str]) -> Iterator[Finding]:
    """With no other node in the job, a NIC's usual peers are all that can vouch for it."""
    probed = {name for each in evidence.outcomes for name in each.ends}
    planned = plan(evidence)
    alone = len({node_of(held.nic) for _, held in evidence.held()}) == 1
    for rank, held in evidence.held():
        if held.nic in failed or probed.intersection(held.endpoints):
            continue
        nic = evidence.nics.get(held.nic)
        usual = set(nic.paths.values()) - {State.IDLE} if nic else set()
        if nic is None:
            why = "its node has not reported it"
        elif not nic.address:
            why = nic.unprobed or "its prober is not running"
        elif held.function in planned.get(held.node, {}):
            why = "its node, or each of its peers' nodes, did not answer"
        elif not alone and not nic.rail:
            continue  # A front-end port beside the rails has no peers.
        elif not alone:
            why = "no other rank has a NIC that can be probed on its rail and network"
        elif usual == {State.OK}:
            continue
        else:
            why = "the background probes do not show that it works: see `kubectl rdma fabric`"
        message = f"{held.label} of {rank.pod} was not probed, as {why}"
        yield Finding(Verdict.UNKNOWN, message, (rank.pod,), (held.nic,))
