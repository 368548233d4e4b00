"""What the controller and the commands keep of an RdmaNode."""

from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.fabric import documents
from dra_driver.fabric.api import ProbeSpec, RdmaNodeStatus, Unreachable, nic_id
from dra_driver.kube import objects


class RdmaNode(NamedTuple):
    """RdmaNode is a node's report, and the orders that are stored for it."""

    uid: str
    report: RdmaNodeStatus
    orders: ProbeSpec


def read(item: objects.RdmaNode) -> RdmaNode:
    report = documents.read_report(item.get("status", {}))
    return RdmaNode(item["metadata"]["uid"], report, documents.read_orders(item.get("spec", {})))


def verdicts(nodes: Mapping[str, RdmaNode]) -> dict[str, Unreachable]:
    """Leaves out those that their nodes have dropped, which an absent controller cannot."""
    return {
        nic_id(name, device): verdict
        for name, node in nodes.items()
        for device, verdict in node.orders.verdicts.items()
        if (nic := node.report.nics.get(device)) and verdict.episode in (nic.episode, nic.verdict)
    }
