"""The whole fabric as one value, which `rdma-dra fabric` prints as a table, JSON or a picture."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.fabric import findings
from dra_driver.fabric.api import (
    POD,
    WORKING,
    Neighbour,
    Nic,
    ProbeFault,
    RdmaNodeStatus,
    State,
    nic_id,
)
from dra_driver.fabric.findings import Finding, Kind
from dra_driver.fabric.topology import blocks
from dra_driver.fabric.topology.blocks import Labels

_SILENT = "its prober does not answer its peers: check the agent on that node"
_NO_PROBER = "it has no prober"
_NO_PEER = "it has no peer: probes need the controller, and another node on its rail and network"
_IDLE = "none of its peers is probed now"
_UNANSWERED = "no peer answers it, and nothing shows which end is at fault: run `check` on its node"
_NOT_FROM_PROBES = frozenset({Kind.LOW_BANDWIDTH, Kind.MISCABLED, Kind.DUPLICATE_ADDRESS})


class Cable(NamedTuple):
    """Cable is one NIC, with where it leads and what is wrong with it."""

    device: str
    nic: Nic
    unprobed: str
    faults: tuple[Kind, ...]
    should_be: Neighbour | None
    pod: Nic | None = None  # A pod's own address on this NIC.
    pod_unprobed: str = ""


class Node(NamedTuple):
    """Node has its cables in the order of their rails."""

    name: str
    labels: Labels
    mode: str
    cables: list[Cable]

    @property
    def rails(self) -> list[Cable]:
        return [cable for cable in self.cables if cable.nic.rail]


class Overview(NamedTuple):
    """Overview needs no controller, except for the faults that witnesses confirm."""

    nodes: list[Node]
    findings: list[Finding]

    def blocks(self) -> dict[Labels, list[Node]]:
        """Puts the nodes of no known block last."""
        found = defaultdict(list)
        for node in self.nodes:
            found[node.labels].append(node)
        return dict(sorted(found.items(), key=lambda each: (not each[0].block, each[0])))


@functools.lru_cache(256)  # Every node has the same few rails.
def natural(text: str) -> str:
    """Returns a key that sorts node-2 before node-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), text)


def build(
    statuses: Mapping[str, RdmaNodeStatus],
    confirmed: Mapping[str, ProbeFault],
    labels: Mapping[str, Labels],
) -> Overview:
    layout, nics = blocks.lay_out(statuses, labels), findings.endpoints(statuses)
    found = findings.find(statuses, confirmed, layout)
    faults: dict[str, dict[Kind, None]] = defaultdict(dict)
    for finding in found:
        for name in finding.nics:
            faults[name][finding.kind] = None

    def cable(node: str, device: str) -> Cable:
        name = nic_id(node, device)
        nic, pod = nics[name], nics.get(name + POD)
        blamed = bool(faults[name].keys() - _NOT_FROM_PROBES)
        unprobed = _why_unprobed(name, nics, blamed=blamed) if nic.rail else nic.unprobed
        pod_unprobed = _why_unprobed(name + POD, nics, blamed=blamed) if pod else ""
        if pod and not pod_unprobed:
            unprobed = ""
        wanted = layout.miscabled.get(name)
        return Cable(device, nic, unprobed, tuple(faults[name]), wanted, pod, pod_unprobed)

    nodes = []
    for node in sorted((name for name in statuses if statuses[name].nics), key=natural):
        cables = [cable(node, device) for device in sorted(statuses[node].nics)]
        cables.sort(key=lambda each: (not each.nic.rail, natural(each.nic.rail)))
        nodes.append(Node(node, layout.labels[node], statuses[node].mode, cables))
    return Overview(nodes, found)


def _why_unprobed(name: str, nics: Mapping[str, Nic], *, blamed: bool) -> str:
    """Returns "" only if probes show that the NIC works, or that it has a fault."""
    nic = nics[name]
    if nic.unprobed or not nic.address:
        return nic.unprobed or _NO_PROBER
    if blamed:
        return ""
    if findings.is_silent(name, nics):
        return _SILENT
    if State.OK in nic.paths.values():
        return ""
    states = {
        state
        for peer, state in nic.paths.items()
        if state is not State.NEVER or (peer in nics and nics[peer].network == nic.network)
    }
    if states & WORKING:
        return ""
    return _UNANSWERED if states - {State.IDLE} else _IDLE if states else _NO_PEER
