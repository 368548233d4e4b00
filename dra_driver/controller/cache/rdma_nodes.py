"""What the controller and the commands keep of an RdmaNode."""

from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.fabric import documents
from dra_driver.fabric.api import ProbeFault, ProbeSpec, RdmaNodeStatus, nic_id
from dra_driver.kube import objects


class RdmaNode(NamedTuple):
    """RdmaNode is a node's status and its stored probe spec."""

    uid: str
    status: RdmaNodeStatus
    spec: ProbeSpec


def read(item: objects.RdmaNode) -> RdmaNode:
    status = documents.read_status(item.get("status", {}))
    return RdmaNode(item["metadata"]["uid"], status, documents.read_spec(item.get("spec", {})))


def faults(nodes: Mapping[str, RdmaNode]) -> dict[str, ProbeFault]:
    """Leaves out findings that the node has cleared, which stay in the spec with no controller."""
    return {
        nic_id(name, device): finding
        for name, node in nodes.items()
        for device, finding in node.spec.faults.items()
        if (nic := node.status.endpoints.get(device)) and finding.outage_id in nic.episodes
    }
