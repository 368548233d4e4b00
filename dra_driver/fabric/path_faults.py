"""Words for bad paths: what they show, and what to check at the place that they have in common."""

from collections.abc import Mapping

from dra_driver import phrases
from dra_driver.fabric.api import POD, Neighbour, Nic, State, without_pod
from dra_driver.fabric.probe import packets
from dra_driver.fabric.suspects import Place, Suspect

NAMED = 4
_SYMPTOMS = {
    State.LOST: "lose every packet",
    State.LOSSY: "lose a steady share of their packets",
    State.PARTIAL: "lose every packet of some flows",
    State.SMALL: "lose packets of full size",
}
_CHECKS = {
    State.LOST: "check",
    State.LOSSY: "check the optics and error counters of",
    State.PARTIAL: "look for a dead ECMP or LAG member at",
    State.SMALL: "check the MTU on",
}


def label(name: str, nic: Nic) -> str:
    shown = f"{without_pod(name)} ({nic.rdma_device})" if nic.rdma_device else without_pod(name)
    return f"the pod's address on {shown}" if name.endswith(POD) else shown


def far_end(neighbour: Neighbour | None) -> str:
    return str(neighbour) if neighbour else "its switch port"


def switch_of(nic: Nic) -> str:
    return nic.neighbour.switch if nic.neighbour else ""


def of_nic(name: str, nic: Nic, state: State) -> str:
    """Returns "cause: cure" for a NIC whose paths are all in `state`."""
    port = far_end(nic.neighbour)
    why = {
        State.LOST: f"reaches none of its peers: check its cable and {port}",
        State.LOSSY: "loses packets to all of its peers: check its cable and optics, and the "
        f"error counters of {port}",
        State.PARTIAL: f"loses some flows to all of its peers: {_CHECKS[State.PARTIAL]} {port}, "
        "or among that switch's uplinks",
        State.SMALL: f"passes small packets and loses those of full size: raise the MTU of {port}",
    }
    return f"{label(name, nic)} {why[state]}"


def describe(suspect: Suspect, state: State, nics: Mapping[str, Nic]) -> str:
    """Returns "cause: cure"."""
    place, names, pairs, among = suspect
    symptom, check, first = _SYMPTOMS[state], _CHECKS[state], names[0]
    flows = _flows(suspect, nics) if state is State.PARTIAL else ""
    some, switch = phrases.name_some(names, NAMED), switch_of(nics[first])
    if place is Place.NIC:
        return of_nic(first, nics[first], state) + flows
    if place is Place.PATH:
        ends = " and ".join(str(end) for name in names if (end := nics[name].neighbour))
        if state is State.LOST:
            symptom = "cannot reach each other, with no proof of which is at fault"
        cause = f"{' and '.join(names)} {symptom}"
        where = f"{ends or 'their switch ports'}, and the links between them"
    elif place is Place.NICS:
        cause = f"all paths of {len(names)} NICs {symptom} ({some})"
        where = "a switch that they share, or else their switch ports"
    elif place is Place.LEAF:
        cause = f"{len(pairs)} of {among} paths through the switch {switch} {symptom}"
        where = "that switch's ports"
    elif place is Place.UPLINKS:
        cause = f"{len(pairs)} of {among} paths from the switch {switch} to others {symptom}"
        if state is State.LOST and len(pairs) == among:
            cause = f"no NIC on the switch {switch} reaches one on another"
        where = "its uplinks"
    elif all(name.endswith(POD) for name in names):
        cause = f"{len(pairs)} paths between pods' own addresses {symptom} ({some})"
        where = "the switches' routes and filters for the pods' range"
    else:
        cause = f"{len(pairs)} of {among} paths {symptom}, with no one NIC in common ({some})"
        switches = sorted({switch_of(nics[name]) for name in names} - {""})
        leaves = phrases.name_some(switches, NAMED) or "these NICs' leaves"
        where = f"the spines, and the uplinks of {leaves}"
    return f"{cause}: {check} {where}{flows}"


def _flows(suspect: Suspect, nics: Mapping[str, Nic]) -> str:
    """Gives one path's lost flows. A switch hashes the addresses too, so each path has its own."""
    for pair in sorted(suspect.pairs):
        for one, other in (pair, pair[::-1]):
            if labels := sorted(set(nics[one].lost_flows.get(other, ())) & {*packets.FLOW_LABELS}):
                ends = [packets.address(nics[name].address) for name in (one, other)]
                hosts = [end.host for end in ends if end and not end.host.isdecimal()]
                flows = f"flow label{'s' * (len(labels) > 1)} {', '.join(map(str, labels))}"
                if len(hosts) == 2:
                    ports = ", ".join(str(packets.udp_port(each)) for each in labels)
                    flows += f" (UDP source port {ports}, between {' and '.join(hosts)})"
                return f". From {one} to {other}, trace {flows}"
    return ""
