"""The whole fabric as one value, which `rdma-dra fabric` prints as a table, JSON or a picture."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.fabric import findings
from dra_driver.fabric.api import Neighbour, Nic, ProbeFault, RdmaNodeStatus, all_nics, nic_id
from dra_driver.fabric.findings import Finding, Kind
from dra_driver.fabric.topology import blocks
from dra_driver.fabric.topology.blocks import Labels

_SILENT = "its prober does not answer its peers: check the agent on that node"


class Cable(NamedTuple):
    """Cable is one NIC, with where it leads and what is wrong with it."""

    device: str
    nic: Nic
    unprobed: str
    faults: tuple[Kind, ...]
    should_be: Neighbour | None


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
    """Overview needs no controller, except for the Unreachable findings."""

    nodes: list[Node]
    findings: list[Finding]

    def blocks(self) -> dict[Labels, list[Node]]:
        """Puts the nodes of no known block last."""
        found = defaultdict(list)
        for node in self.nodes:
            found[node.labels].append(node)
        return dict(sorted(found.items(), key=lambda each: (not each[0].block, each[0])))


def natural(text: str) -> str:
    """Returns a key that sorts node-2 before node-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), text)


def build(
    statuses: Mapping[str, RdmaNodeStatus],
    unreachable: Mapping[str, ProbeFault],
    labels: Mapping[str, Labels],
) -> Overview:
    layout, nics = blocks.lay_out(statuses, labels), all_nics(statuses)
    found = findings.find(statuses, unreachable, layout)
    faults: dict[str, dict[Kind, None]] = defaultdict(dict)
    for finding in found:
        for name in finding.nics:
            faults[name][finding.kind] = None

    def cable(node: str, device: str) -> Cable:
        name = nic_id(node, device)
        silent = nics[name].address and not faults[name] and findings.is_silent(name, nics)
        unprobed = _SILENT if silent else nics[name].unprobed
        return Cable(device, nics[name], unprobed, tuple(faults[name]), layout.miscabled.get(name))

    nodes = []
    for node in sorted((name for name in statuses if statuses[name].nics), key=natural):
        cables = [cable(node, device) for device in sorted(statuses[node].nics)]
        cables.sort(key=lambda each: (not each.nic.rail, natural(each.nic.rail)))
        nodes.append(Node(node, layout.labels[node], statuses[node].mode, cables))
    return Overview(nodes, found)
