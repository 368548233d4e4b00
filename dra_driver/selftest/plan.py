"""Chooses the rails to test, and what each pod asks for. It does no I/O."""

from collections import Counter
from collections.abc import Sequence

from dra_driver import phrases
from dra_driver.controller import overview
from dra_driver.selftest import facts
from dra_driver.selftest.nodes import Nic, Node
from dra_driver.selftest.report import Report, Result, StepError

Pairs = dict[str, list[Nic]]  # For each rail, one NIC of each node.
_STATUS = "`kubectl rdma status --node NODE`"
_NO_RC = ("iwarp", "efa")


def pair(nodes: Sequence[Node], report: Report) -> Pairs:
    """Returns the rails that are free on both nodes, and tells the report why any other is not."""
    for node in nodes:
        _check_nics(node)
    pairs = {}
    rails = {rail for node in nodes for rail in node.rails}
    for rail in sorted(rails, key=lambda rail: (len(rail), rail)):
        best = [min(n.rails[rail], key=_rank) for n in nodes if rail in n.rails]
        for node, nic in zip((n for n in nodes if rail in n.rails), best, strict=True):
            report.nics[node.label, rail] = facts.of(nic.attributes)
        if lacking := [node.label for node in nodes if rail not in node.rails]:
            report.add(f"rail {rail}", Result.SKIP, f"{lacking[0]} has no NIC on it")
        elif obstacle := _obstacle(nodes, best):
            report.add(f"rail {rail}", *obstacle)
        else:
            pairs[rail] = best
    if not pairs and report.passed:
        cure = f"name two idle nodes of one fabric. {_STATUS} shows who holds each NIC"
        raise StepError("no rail is free on both nodes", cure)
    return pairs


def limits(node: Node, wanted: Sequence[Nic]) -> dict[str, int]:
    """Returns how many units get a pod these NICs, although a unit cannot name its NIC.

    The agent prefers a different port for each unit. So the pod asks for one unit for each of the
    node's rails that has a free NIC. One unit of a shared-plugin pool has all the pool's NICs.
    """
    counts = Counter[str]()
    for nics in node.rails.values():
        counts.update({nic.resource_name for nic in nics if nic.free})
    return {nic.resource_name: 1 if nic.pooled else counts[nic.resource_name] for nic in wanted}


def _check_nics(node: Node) -> None:
    nics = [nic for each in node.rails.values() for nic in each]
    if not nics:
        raise StepError(
            f"{node.label} offers no compute NIC",
            "run `rdma-dra devices` in its agent's pod. If it takes a NIC for a front-end port, "
            "give that NIC's group `role: compute`",
        )
    if any(nic.device["simulated"] for nic in nics):
        raise StepError(
            f"the NICs of {node.label} are simulated, and carry no traffic",
            "on nodes with real NICs, set the chart value `simulate: false`",
        )


def _rank(nic: Nic) -> tuple[bool, bool, int]:
    return not nic.free, nic.device["withheld"], nic.holders


def _obstacle(nodes: Sequence[Node], nics: Sequence[Nic]) -> tuple[Result, str, str] | None:
    """Gives only the reason of a withheld NIC, since its message can name switches and nodes."""
    ends = list(zip(nodes, nics, strict=True))
    for node, nic in sorted(ends, key=lambda end: _is_out_of_service(end[1])):
        if nic.device["withheld"]:
            cause = f"the NIC of {node.label} is withheld, for the reason {nic.device['reason']}"
            if _is_out_of_service(nic):
                return Result.SKIP, cause, ""
            return Result.FAIL, cause, f"{_STATUS} gives the cause and the cure"
    for node, nic in ends:
        if not nic.free:
            holders = phrases.count(nic.holders, "holder")
            return Result.SKIP, f"the NIC of {node.label} is busy, with {holders}", ""
        if nic.attributes.get("transport") in _NO_RC:
            return Result.SKIP, "the test supports only InfiniBand and RoCE", ""
    if len(layers := {nic.device["linkLayer"] for nic in nics}) > 1:
        return Result.SKIP, f"its NICs are {' and '.join(sorted(layers))}", ""
    return None


def _is_out_of_service(nic: Nic) -> bool:
    return nic.device["reason"] in overview.OUT_OF_SERVICE
