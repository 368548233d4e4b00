"""Lists the fabric's faults, each once and at its most likely cause."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from dra_driver import phrases
from dra_driver.fabric import path_faults, suspects
from dra_driver.fabric.api import (
    BROKEN,
    ENFORCE,
    LOW_BANDWIDTH,
    PACKET_LOSS,
    POD,
    WORKING,
    Neighbour,
    Nic,
    ProbeFault,
    RdmaNodeStatus,
    State,
    agreed,
    all_endpoints,
    all_nics,
    device_in,
    node_of,
    without_pod,
)
from dra_driver.fabric.bandwidth import rates
from dra_driver.fabric.path_faults import NAMED, far_end, label, switch_of
from dra_driver.fabric.probe import packets
from dra_driver.fabric.suspects import Pair, Paths, Place, Suspect
from dra_driver.fabric.topology.blocks import Layout

_CLUSTER = "cluster"


class Kind(StrEnum):
    """Kind sorts findings, gravest first, in `fabric`, in metrics and, after "Rdma", in Events."""

    SWITCH_FAILED = "SwitchFailed"
    UNREACHABLE = "Unreachable"
    PACKET_LOSS = "PacketLoss"
    LOW_BANDWIDTH = "LowBandwidth"
    PROBE_LIMIT = "ProbeLimit"
    DUPLICATE_ADDRESS = "DuplicateAddress"
    MISCABLED = "Miscabled"
    MTU_TOO_SMALL = "MtuTooSmall"
    PATH_FAILED = "PathFailed"


GRAVE = frozenset(
    {Kind.SWITCH_FAILED, Kind.UNREACHABLE, Kind.PACKET_LOSS, Kind.LOW_BANDWIDTH, Kind.PROBE_LIMIT}
)
_VERBS = {
    Kind.UNREACHABLE: "is unreachable",
    Kind.PACKET_LOSS: "loses packets",
    Kind.LOW_BANDWIDTH: "is slow",
}
_RANKS = {kind: rank for rank, kind in enumerate(Kind)}
_KINDS = {
    State.LOST: Kind.PATH_FAILED,
    State.LOSSY: Kind.PACKET_LOSS,
    State.PARTIAL: Kind.PATH_FAILED,
    State.SMALL: Kind.MTU_TOO_SMALL,
}


class Finding(NamedTuple):
    """Finding is one fault. Its message reads "cause: cure"."""

    kind: Kind
    subject: str  # A NIC, a pod's address on one, a switch, a path, a fabric or the cluster.
    nics: tuple[str, ...]
    message: str


def find(
    statuses: Mapping[str, RdmaNodeStatus], faults: Mapping[str, ProbeFault], layout: Layout
) -> list[Finding]:
    nics = endpoints(statuses)
    faults = {name: each for name, each in sorted(faults.items()) if name in nics}
    found = _dead_switches(all_nics(statuses))
    explained = {name for finding in found for name in finding.nics}
    for name, fault in faults.items():  # A NIC sorts before its pod's address.
        if without_pod(name) not in explained:
            explained.add(name)
            found.append(_confirmed(name, nics[name], fault))
    slow = {name: nic.bandwidth_fault for name, nic in nics.items() if nic.bandwidth_fault}
    found += (_confirmed(name, nics[name], fault) for name, fault in slow.items())
    found += _over_limit(statuses, slow | faults)
    for host, names in _duplicates(nics, layout):
        explained.update(names)
        users = phrases.name_some([label(name, nics[name]) for name in names], NAMED)
        message = f"the address {host} is on {len(names)} NICs ({users}): give each its own"
        found.append(Finding(Kind.DUPLICATE_ADDRESS, names[0], _nics_of(names), message))
    found += (_miscabled(name, nics[name], wanted) for name, wanted in layout.miscabled.items())
    for fabric, paths in _agreed_paths(nics, layout, explained).items():
        for state in _KINDS:
            each = suspects.explain(paths, state, nics)
            found += (_suspected(suspect, state, fabric, nics) for suspect in each)
    return sorted(found, key=lambda each: (_RANKS[each.kind], each.subject))


def endpoints(statuses: Mapping[str, RdmaNodeStatus]) -> dict[str, Nic]:
    """Returns the NICs, and the pods' addresses, each with the cable of the NIC that it is on."""
    found = all_endpoints(statuses)
    for name, own in found.items():
        if name.endswith(POD) and (nic := found.get(without_pod(name))):
            found[name] = own._replace(rdma_device=nic.rdma_device, neighbour=nic.neighbour)
    return found


def why_faulty(fault: ProbeFault, neighbour: Neighbour | None, *, arp_flux: bool = False) -> str:
    """Returns "cause: cure"."""
    witnesses, port = " and ".join(fault.witnesses), far_end(neighbour)
    target = "this NIC"
    if fault.host:
        target += f" at LID {fault.host}" if fault.host.isdecimal() else f" at {fault.host}"
    if fault.reason == LOW_BANDWIDTH:
        return (
            f"it moves {fault.percent}% of the {rates.text(fault.expected)} that "
            f"{', '.join(fault.witnesses)} move between each other: check its PCIe link, its "
            f"cable, and any rate limit on {port}. Then run `kubectl rdma check --bandwidth`"
        )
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


def is_silent(name: str, nics: Mapping[str, Nic]) -> bool:
    """Returns whether only the NIC's peers report its paths lost, as when its agent is dead."""
    paths, lost = nics[name].paths, False
    for peer in paths:
        reported = nics[peer].paths.get(name) if peer in nics else None
        if reported in WORKING:
            return False
        lost = lost or reported in BROKEN
    return lost and BROKEN.isdisjoint(paths.values())


def _confirmed(name: str, nic: Nic, fault: ProbeFault) -> Finding:
    kind = Kind(fault.reason) if fault.reason in _VERBS else Kind.UNREACHABLE
    why = why_faulty(fault, nic.neighbour, arp_flux=nic.arp_flux)
    return Finding(kind, name, (without_pod(name),), f"{label(name, nic)} {_VERBS[kind]}, as {why}")


def _agreed_paths(
    nics: Mapping[str, Nic], layout: Layout, explained: Collection[str]
) -> Mapping[str, Paths]:
    """Returns each fabric's paths whose ends agree."""
    fabrics = {
        name: layout.labels[node_of(name)].fabric
        for name in nics
        if name not in explained and without_pod(name) not in explained
    }
    found: dict[str, dict[Pair, State]] = defaultdict(dict)
    for one, here in fabrics.items():
        for other, state in nics[one].paths.items():
            if one >= other or (there := fabrics.get(other)) is None:
                continue
            back, paths = nics[other].paths.get(one), found[here or there]
            if (both := agreed(state, back)) is State.LOST:
                unrouted = state is back is State.NEVER and nics[one].network != nics[other].network
                if not unrouted and (here == there or not here or not there):
                    paths[one, other] = both
            elif both:
                paths[one, other] = both
    return found


def _suspected(suspect: Suspect, state: State, fabric: str, nics: Mapping[str, Nic]) -> Finding:
    place, names, pairs, among = suspect
    subject, failed = fabric or _CLUSTER, place is Place.FABRIC and 4 * len(pairs) >= among
    if place in (Place.LEAF, Place.UPLINKS):
        subject, failed = switch_of(nics[names[0]]), len(pairs) == among
    elif place is not Place.FABRIC:
        subject = " ".join(names) if place is Place.PATH else names[0]
    kind = Kind.SWITCH_FAILED if failed and state is State.LOST else _KINDS[state]
    return Finding(kind, subject, _nics_of(names), path_faults.describe(suspect, state, nics))


def _nics_of(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(without_pod, names)))


def _duplicates(nics: Mapping[str, Nic], layout: Layout) -> Iterator[tuple[str, list[str]]]:
    """Yields each IP address that several NICs of one fabric report, with those NICs."""
    users = defaultdict(list)
    for name, nic in nics.items():
        if (host := packets.host_of(nic.address)) and not host.isdecimal():
            users[layout.labels[node_of(name)].fabric, host].append(name)
    for (_, host), names in users.items():
        if len(names) > 1 and packets.address(nics[names[0]].address):
            # A dead node's status can still show an address that has since gone to another pod.
            live = sorted(name for name in names if not is_silent(name, nics))
            if len(_nics_of(live)) > 1:
                yield host, live


def _dead_switches(nics: Mapping[str, Nic]) -> list[Finding]:
    """Finds switches whose NICs all failed. Ignores a NIC that is up and not probed."""
    behind, found = defaultdict(list), []
    for name, nic in nics.items():
        if nic.neighbour and (nic.down or nic.address):
            behind[nic.neighbour.id].append(name)
    for names in behind.values():
        failed = [name for name in sorted(names) if _has_failed(name, nics)]
        most = len(set(map(node_of, failed))) > 1 and 2 * len(failed) > len(names)
        if most and all(is_silent(name, nics) for name in set(names).difference(failed)):
            switch = switch_of(nics[failed[0]])
            message = (
                f"all {len(failed)} NICs on the switch {switch} have failed together "
                f"({phrases.name_some(failed, NAMED)}): check that switch, and not the NICs"
            )
            found.append(Finding(Kind.SWITCH_FAILED, switch, tuple(failed), message))
    if len(found) <= suspects.FEW:
        return found
    switches = phrases.name_some(sorted(each.subject for each in found), NAMED)
    message = (
        f"all NICs on {len(found)} switches have failed together ({switches}): check what those "
        "switches share, such as power, a subnet manager or a change of config"
    )
    everyone = tuple(sorted(name for each in found for name in each.nics))
    return [Finding(Kind.SWITCH_FAILED, "switches", everyone, message)]


def _has_failed(name: str, nics: Mapping[str, Nic]) -> bool:
    """An outage counts only if a peer also reports the loss, as peers' probers may be dead."""
    nic = nics[name]
    agreed = (nics[peer].paths.get(name) in BROKEN for peer in nic.paths if peer in nics)
    return nic.down or bool(nic.confirmed_outage_id) or (bool(nic.outage_id) and any(agreed))


def _over_limit(
    statuses: Mapping[str, RdmaNodeStatus], faults: Mapping[str, ProbeFault]
) -> Iterable[Finding]:
    enforced = {
        name: fault
        for name, fault in faults.items()
        if (status := statuses[node_of(name)]).mode == ENFORCE
        and fault.reason not in status.endpoints[device_in(name)].tolerates
    }
    withheld = {without_pod(name) for name, fault in enforced.items() if fault.withhold}
    if spared := [name for name in _nics_of(enforced) if name not in withheld]:
        message = (
            f"probes have withheld their limit of {phrases.count(len(withheld), 'NIC')}, so these "
            f"stay on offer although they are faulty ({phrases.name_some(spared, NAMED)}): mend "
            "the fabric, cordon them, or raise probes.maxWithheldPercent"
        )
        yield Finding(Kind.PROBE_LIMIT, _CLUSTER, tuple(spared), message)


def _miscabled(name: str, nic: Nic, wanted: Neighbour) -> Finding:
    message = (
        f"{label(name, nic)} is cabled to {nic.neighbour}, and the rest of its block has rail "
        f"{nic.rail} on {wanted.switch}: move the cable to "
        f"{wanted if wanted.port else f'a free port of {wanted}'}"
    )
    return Finding(Kind.MISCABLED, name, (name,), message)
