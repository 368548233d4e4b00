"""What the conditions of a job's NICs, and the faults that witnesses confirmed, mean for it."""

from collections import defaultdict
from collections.abc import Iterator

from dra_driver import phrases
from dra_driver.diagnosis.evidence import Evidence, Failure, Finding, Held, Verdict
from dra_driver.fabric import findings, path_faults
from dra_driver.fabric.api import Nic, node_of
from dra_driver.model import Reason

# These withhold a device from new pods, and do not show that it has failed for its holder.
_UNPROVEN = (Reason.DRIVER_NOT_READY, Reason.EXPOSED, Reason.UNAVAILABLE)
_PROVEN = frozenset(each for each in Reason if each.rule.affects_pods and each not in _UNPROVEN)


def failure_of(held: Held, evidence: Evidence) -> Failure | None:
    """An RdmaNode can know of a fault first, and is all that some users may read."""
    if held.failure and held.failure.reason in _PROVEN:
        return held.failure
    nic = evidence.nics.get(held.nic, Nic())
    if nic.down:
        return Failure(Reason.LINK_DOWN, "its link is down: check the cable and the switch port")
    for name in held.endpoints:
        if (fault := evidence.faults.get(name)) and fault.reason not in nic.tolerates:
            why = findings.why_faulty(fault, nic.neighbour, arp_flux=nic.arp_flux)
            return Failure(fault.reason, why)
    return held.failure


def find(evidence: Evidence) -> Iterator[Finding]:
    found = []
    for rank, held in evidence.held():
        if failure := failure_of(held, evidence):
            end = evidence.nics.get(held.nic, Nic()).neighbour
            place = f"{held.label} on {end}" if end else held.label
            since = f" since {failure.since}" if failure.since else ""
            message = (
                f"{rank.pod} holds {place}, which has had {failure.reason}{since}: "
                f"{failure.message}"
            )
            verdict = Verdict.NETWORK if failure.reason in _PROVEN else Verdict.UNKNOWN
            order = list(Reason).index(Reason(failure.reason)) if failure.reason in _PROVEN else 0
            found.append(
                (order, Finding(verdict, message, (rank.pod,), (held.nic,), failure.since))
            )
    ordered = [each for _, each in sorted(found)]
    yield from _shared_switches([e for e in ordered if e.verdict is Verdict.NETWORK], evidence)
    yield from ordered
    yield from _near_ended_ranks(evidence)


def _shared_switches(failed: list[Finding], evidence: Evidence) -> Iterator[Finding]:
    """Names a switch if all of the job's NICs on it have failed, on three nodes or more."""
    by_nic = {each.nics[0]: each for each in failed}
    behind = defaultdict(set)
    for _, held in evidence.held():
        if end := evidence.nics.get(held.nic, Nic()).neighbour:
            behind[end.id, end.switch].add(held.nic)
    for (_, switch), names in sorted(behind.items()):
        if names <= by_nic.keys() and len(set(map(node_of, names))) > 2:
            own = [by_nic[name] for name in sorted(names)]
            pods = tuple(dict.fromkeys(each.pods[0] for each in own))
            since = min((each.since for each in own if each.since), default="")
            message = (
                f"all {len(names)} of the job's NICs on the switch {switch} have failed"
                f"{f' since {since}' * bool(since)}, under "
                f"{phrases.name_some(pods, path_faults.NAMED)}: check that switch first"
            )
            yield Finding(Verdict.NETWORK, message, pods, tuple(sorted(names)), since)


def _near_ended_ranks(evidence: Evidence) -> Iterator[Finding]:
    """A pod that has failed no longer holds its NICs, and one of them may have made it fail."""
    bad = {node_of(n): n for n, nic in evidence.nics.items() if nic.down or n in evidence.faults}
    for rank in evidence.ranks:
        if rank.phase == "Failed" and (name := bad.get(rank.node)):
            label = path_faults.label(name, evidence.nics[name])
            message = f"{rank.pod} has failed, and may have held {label}, which has a fault"
            yield Finding(Verdict.UNKNOWN, f"{message}: see the pod's Events", (rank.pod,), (name,))
