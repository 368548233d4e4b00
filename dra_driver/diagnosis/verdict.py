"""Weighs all findings about a job, and puts the first of them in one sentence."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dra_driver import phrases
from dra_driver.diagnosis import connections, devices, paths
from dra_driver.diagnosis.connections import Activity, Connections
from dra_driver.diagnosis.evidence import Evidence, Finding, Rank, Verdict
from dra_driver.fabric.inspections import FAILED
from dra_driver.fabric.path_faults import NAMED

_OPENINGS = {
    Verdict.NETWORK: "The network is at fault: ",
    Verdict.SEPARATED: "The ranks cannot reach each other by design: ",
    Verdict.NO_RDMA: "RDMA is not in use: ",
    Verdict.UNKNOWN: "It is unknown whether the network is at fault: ",
    Verdict.ELSEWHERE: "Look elsewhere: ",
}
_BLIND_SPOTS = {
    Activity.UNLISTED: "has registered memory and no listed queue pair. It may not have connected "
    "yet, or may use DEVX, as UCX does, whose queue pairs the kernel does not list",
    Activity.SHARED: "shares its NIC, and its node cannot tell which pod owns each queue pair",
}


class Diagnosis(NamedTuple):
    """Diagnosis has the findings in order of weight. The sentence tells the first."""

    verdict: Verdict
    sentence: str
    findings: list[Finding]


def diagnose(evidence: Evidence) -> Diagnosis:
    joined = Connections(evidence)
    of_devices = list(devices.find(evidence))
    failed = {name for each in of_devices if each.verdict is Verdict.NETWORK for name in each.nics}
    halted = list(_halted(evidence.ranks))
    # Ranks that wait for another, or have lost a NIC, have had no reason or no way to connect.
    excused = failed or any(map(_holds_up, evidence.ranks))
    found = [
        *(Finding(Verdict.UNKNOWN, gap) for gap in evidence.gaps),
        *of_devices,
        *_unseen(evidence),
        *_failed_connections(evidence, joined),
        *paths.find(evidence, joined, failed),
        *_blind_spots(evidence.ranks),
        *(() if excused else _without_rdma(evidence.ranks)),
        *halted,
    ]
    found.sort(key=lambda each: list(Verdict).index(each.verdict))
    if not found or found[0].verdict is Verdict.ELSEWHERE:
        pods = tuple(pod for each in halted for pod in each.pods)
        found = [Finding(Verdict.ELSEWHERE, _all_clear(evidence, halted), pods)]
    first = found[0]
    return Diagnosis(first.verdict, _OPENINGS[first.verdict] + first.message, found)


def _some(ranks: Sequence[Rank]) -> str:
    return phrases.name_some([each.pod for each in ranks], NAMED)


def _holds_up(rank: Rank) -> bool:
    return rank.stopped or rank.phase == "Pending" or bool(rank.ended and rank.phase != "Succeeded")


def _halted(ranks: Sequence[Rank]) -> Iterator[Finding]:
    stopped = [each for each in ranks if each.stopped]
    ended = sorted((each for each in ranks if each.ended), key=lambda e: e.phase == "Succeeded")
    waiting = [each for each in ranks if each.phase == "Pending" and not each.ended]
    for own, words in (
        (stopped, "a process is stopped, as by SIGSTOP or a debugger, in {}"),
        (ended, "a rank has ended: {}"),
        (waiting, "a rank has not started: {}"),
    ):
        if own:
            names = [f"{each.pod} ({each.ended})" if each.ended else each.pod for each in own]
            message = words.format(phrases.name_some(names, NAMED))
            yield Finding(Verdict.ELSEWHERE, message, tuple(each.pod for each in own))


def _unseen(evidence: Evidence) -> Iterator[Finding]:
    for rank in (each for each in evidence.ranks if each.phase != "Pending"):
        if why := rank.unseen or next((each.problem for each in rank.uses if each.problem), ""):
            message = f"the queue pairs of {rank.pod} on {rank.node} were not read, as {why}"
            yield Finding(Verdict.UNKNOWN, message, (rank.pod,))
    if not any(rank.devices for rank in evidence.ranks):
        message = "none of these pods is known to hold an RDMA device now"
        yield Finding(Verdict.UNKNOWN, f"{message}: see `kubectl rdma explain`")


def _failed_connections(evidence: Evidence, joined: Connections) -> Iterator[Finding]:
    """A failed queue pair never proves a fault, since it also fails when its peer dies."""
    gone = any(rank.ended or rank.stopped for rank in evidence.ranks)
    for rank in evidence.ranks:
        failed = (end for end in connections.ends(rank) if end.queue_pair.state in FAILED)
        for end in failed:
            peer = joined.peer(end)
            if peer.rank.ended or peer.rank.stopped if peer else gone:
                continue
            own = end.held.use and end.held.use.attributed
            whose = f"of {rank.pod}" if own else f"that may be {rank.pod}'s"
            to = f", probably to {peer.rank.pod}," if peer else ""
            message = (
                f"a connection {whose} on {end.held.label}{to} has failed. Its peer may have "
                "died, or a fault may have passed: read the ranks' logs and Events"
            )
            yield Finding(Verdict.UNKNOWN, message, (rank.pod,), (end.held.nic,))
            break


def _blind_spots(ranks: Sequence[Rank]) -> Iterator[Finding]:
    for rank in (each for each in ranks if each.phase != "Pending"):
        if words := _BLIND_SPOTS.get(connections.activity(rank)):
            yield Finding(Verdict.UNKNOWN, f"{rank.pod} {words}", (rank.pod,))
        elif not rank.unseen and len(rank.uses) < len(rank.devices):
            message = f"the node of {rank.pod} has not said what it does with each of its NICs"
            yield Finding(Verdict.UNKNOWN, message, (rank.pod,))


def _without_rdma(ranks: Sequence[Rank]) -> Iterator[Finding]:
    if own := [each for each in ranks if connections.activity(each) is Activity.NONE]:
        what = "holds a NIC and does" if len(own) == 1 else "each hold a NIC and do"
        message = (
            f"{_some(own)} {what} no RDMA, so the job has probably fallen back to TCP, or has not "
            "connected yet: read its library's log, as with NCCL_DEBUG=INFO"
        )
        yield Finding(Verdict.NO_RDMA, message, tuple(each.pod for each in own))


def _all_clear(evidence: Evidence, halted: Sequence[Finding]) -> str:
    seen = [connections.activity(each) for each in evidence.ranks if each.devices]
    pairs = (end.queue_pair for rank in evidence.ranks for end in connections.ends(rank))
    moving = sum(
        any(use.attributed and pair.moved for use in rank.uses for pair in use.queue_pairs)
        for rank in evidence.ranks
    )
    broken = any(pair.state in FAILED for pair in pairs)
    state = "connections have failed, as they do when a peer goes, but" if broken else ""
    probes = "every probed path answers" if evidence.outcomes else "its NICs' usual peers answer"
    traffic = "no traffic is moving"
    if moving:
        traffic = f"traffic is moving on {moving} of {phrases.count(len(seen), 'rank')}"
    clear = f"{state or 'no connection has failed,'} {probes}, and {traffic}"
    return "; ".join([*(each.message for each in halted), clear])
