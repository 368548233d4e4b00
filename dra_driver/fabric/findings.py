"""Lists the fabric's faults, each once and at its most likely cause."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from dra_driver import phrases
from dra_driver.fabric.api import (
    BROKEN,
    ENFORCE,
    PACKET_LOSS,
    Neighbour,
    Nic,
    ProbeFault,
    RdmaNodeStatus,
    State,
    all_nics,
    node_of,
)
from dra_driver.fabric.topology.blocks import Layout

_NAMED = 4

Paths = Mapping[tuple[str, str], State]  # Each pair of NICs is sorted, and appears once.


class Kind(StrEnum):
    """Kind sorts findings, in `fabric`, in metrics and, after "Rdma", in Events."""

    SWITCH_FAILED = "SwitchFailed"
    UNREACHABLE = "Unreachable"
    PACKET_LOSS = "PacketLoss"
    PROBE_LIMIT = "ProbeLimit"
    MISCABLED = "Miscabled"
    MTU_TOO_SMALL = "MtuTooSmall"
    PATH_FAILED = "PathFailed"


class Finding(NamedTuple):
    """Finding is one fault. Its message reads "cause: cure"."""

    kind: Kind
    subject: str  # A NIC, a switch, a path or the cluster.
    nics: tuple[str, ...]
    message: str


def find(
    statuses: Mapping[str, RdmaNodeStatus], unreachable: Mapping[str, ProbeFault], layout: Layout
) -> list[Finding]:
    nics = all_nics(statuses)
    unreachable = {name: each for name, each in sorted(unreachable.items()) if name in nics}
    paths = _agreed_paths(nics, layout)
    found = list(_dead_switches(nics))
    explained = {name for finding in found for name in finding.nics}
    for name in unreachable.keys() - explained:
        message = f"{label(name, nics[name])} is unreachable, as "
        message += why_faulty(unreachable[name], nics[name].neighbour)
        found.append(Finding(Kind.UNREACHABLE, name, (name,), message))
    found += _over_limit(statuses, unreachable)
    found += (_miscabled(name, nics[name], wanted) for name, wanted in layout.miscabled.items())
    paths = _without(paths, explained | unreachable.keys())
    for finding, crossing in _isolated_switches(nics, paths):
        found.append(finding)
        paths = {pair: state for pair, state in paths.items() if pair not in crossing}
    for name in common_ends(paths, {State.SMALL}):
        message = f"{label(name, nics[name])} {why_small(nics[name].neighbour)}"
        found.append(Finding(Kind.MTU_TOO_SMALL, name, (name,), message))
        paths = _without(paths, {name})
    found += (_path(pair, state, nics) for pair, state in paths.items() if state is not State.OK)
    return sorted(found, key=lambda each: (list(Kind).index(each.kind), each.subject))


def label(name: str, nic: Nic) -> str:
    return f"{name} ({nic.rdma_device})" if nic.rdma_device else name


def far_end(neighbour: Neighbour | None) -> str:
    return str(neighbour) if neighbour else "its switch port"


def why_faulty(fault: ProbeFault, neighbour: Neighbour | None, *, arp_flux: bool = False) -> str:
    """Returns "cause: cure"."""
    witnesses, port = " and ".join(fault.witnesses), far_end(neighbour)
    target = "this NIC"
    if fault.host:
        target += f" at LID {fault.host}" if fault.host.isdecimal() else f" at {fault.host}"
    if fault.reason == PACKET_LOSS:
        cause = f"{witnesses} reach each other but lose {fault.percent}% of probes to {target}"
        cure = f"check its cable and optics, and the error counters of {port}"
    else:
        cause = f"{witnesses} reach each other but not {target}, although its link is up"
        cure = f"check its cable, and the VLAN, partition and routes of {port}"
    if arp_flux:
        cause += ", and the likely cause is that the host's arp_ignore lets another NIC answer ARP"
        cure = f"set the sysctl net.ipv4.conf.all.arp_ignore to 1, or else {cure}"
    return f"{cause}: {cure}"


def why_small(neighbour: Neighbour | None) -> str:
    return (
        f"passes small packets and loses those of full size: raise the MTU of {far_end(neighbour)}"
    )


def common_ends(paths: Paths, states: Collection[State]) -> list[str]:
    """Returns NICs whose paths are all in `states`, if two of their peers have an OK path."""
    ends: dict[str, dict[str, State]] = defaultdict(dict)
    for (one, other), state in paths.items():
        ends[one][other] = ends[other][one] = state
    return [
        name
        for name, own in sorted(ends.items())
        if all(state in states for state in own.values())
        and sum(State.OK in ends[peer].values() for peer in own) >= 2
    ]


def is_silent(name: str, nics: Mapping[str, Nic]) -> bool:
    """Returns whether only the NIC's peers report its paths lost, as when its agent is dead."""
    reported = [nics[peer].paths.get(name) for peer in nics[name].paths if peer in nics]
    states = [state for state in reported if state and state is not State.IDLE]
    own = BROKEN.intersection(nics[name].paths.values())
    return bool(states) and BROKEN.issuperset(states) and not own


def _agreed_paths(nics: Mapping[str, Nic], layout: Layout) -> Paths:
    """Uses a path's state only if both ends agree, since one end's prober may be dead."""
    found = {}
    for one, nic in nics.items():
        for other, state in nic.paths.items():
            back = nics[other].paths.get(one) if one < other and other in nics else None
            if state is back is State.NEVER:
                fabrics = {layout.labels[node_of(each)].fabric for each in (one, other)}
                if len(fabrics - {""}) > 1:
                    continue
            if state in BROKEN and back in BROKEN:
                found[one, other] = State.LOST
            elif state is back is not State.IDLE:
                found[one, other] = state
    return found


def _without(paths: Paths, names: Collection[str]) -> Paths:
    return {(a, b): state for (a, b), state in paths.items() if a not in names and b not in names}


def _dead_switches(nics: Mapping[str, Nic]) -> Iterator[Finding]:
    """Finds switches whose NICs all failed. Ignores a NIC that is up and not probed."""
    behind = defaultdict(list)
    for name, nic in nics.items():
        if nic.neighbour and (nic.down or nic.address):
            behind[nic.neighbour.id].append(name)
    for names in behind.values():
        failed = [name for name in sorted(names) if _has_failed(name, nics)]
        quiet = all(name in failed or is_silent(name, nics) for name in names) if failed else False
        if quiet and len(set(map(node_of, failed))) > 1 and 2 * len(failed) > len(names):
            switch = _switch(nics[failed[0]])
            message = (
                f"all {len(failed)} NICs on the switch {switch} have failed together "
                f"({phrases.name_some(failed, _NAMED)}): check that switch, and not the NICs"
            )
            yield Finding(Kind.SWITCH_FAILED, switch, tuple(failed), message)


def _has_failed(name: str, nics: Mapping[str, Nic]) -> bool:
    """An outage counts only if a peer also reports the loss, as peers' probers may be dead."""
    nic = nics[name]
    agreed = (nics[peer].paths.get(name) in BROKEN for peer in nic.paths if peer in nics)
    return nic.down or bool(nic.confirmed_outage_id) or (bool(nic.outage_id) and any(agreed))


def _isolated_switches(
    nics: Mapping[str, Nic], paths: Paths
) -> Iterator[tuple[Finding, set[tuple[str, str]]]]:
    crossing: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
    for pair in paths:
        ends = [end.id for name in pair if (end := nics[name].neighbour)]
        if len(set(ends)) == 2:
            for leaf, name in zip(ends, pair, strict=True):
                crossing[leaf][pair] = name
    for own in crossing.values():
        names = sorted(set(own.values()))
        others = {node_of(name) for pair in own for name in pair if name not in names}
        several = len(set(map(node_of, names))) > 1 and len(others) > 1
        if several and all(paths[pair] is State.LOST for pair in own):
            switch = _switch(nics[names[0]])
            message = f"no NIC on the switch {switch} reaches one on another: check its uplinks"
            yield Finding(Kind.SWITCH_FAILED, switch, tuple(names), message), set(own)


def _switch(nic: Nic) -> str:
    return nic.neighbour.switch if nic.neighbour else ""


def _over_limit(
    statuses: Mapping[str, RdmaNodeStatus], unreachable: Mapping[str, ProbeFault]
) -> Iterable[Finding]:
    enforced = [name for name in unreachable if statuses[node_of(name)].mode == ENFORCE]
    if spared := [name for name in enforced if not unreachable[name].withhold]:
        withheld = phrases.count(len(enforced) - len(spared), "NIC")
        message = (
            f"probes have withheld their limit of {withheld}, so these stay on offer although they "
            f"are unreachable ({phrases.name_some(spared, _NAMED)}): mend the fabric, cordon them, "
            "or raise probes.maxWithheldPercent"
        )
        yield Finding(Kind.PROBE_LIMIT, "cluster", tuple(spared), message)


def _miscabled(name: str, nic: Nic, wanted: Neighbour) -> Finding:
    message = (
        f"{label(name, nic)} is cabled to {nic.neighbour}, and the rest of its block has rail "
        f"{nic.rail} on {wanted.switch}: move the cable to "
        f"{wanted if wanted.port else f'a free port of {wanted}'}"
    )
    return Finding(Kind.MISCABLED, name, (name,), message)


def _path(pair: tuple[str, str], state: State, nics: Mapping[str, Nic]) -> Finding:
    ends = " and ".join(str(end) for name in pair if (end := nics[name].neighbour))
    ports = ends or "their switch ports"
    if state is State.SMALL:
        kind, what = Kind.MTU_TOO_SMALL, "lose packets of full size: check the MTU on"
    else:
        kind, what = (
            Kind.PATH_FAILED,
            "cannot reach each other, with no proof of which is at fault: check",
        )
    message = f"{pair[0]} and {pair[1]} {what} {ports}, and the links between them"
    return Finding(kind, " ".join(pair), pair, message)
