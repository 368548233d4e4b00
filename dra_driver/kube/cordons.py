"""The cordons of an RdmaNode. Merge patches leave its other fields and cordons alone.

A cordon is also absent after a deletion or a restore of etcd, so an uncordon leaves its time in
an annotation.
"""

import re
from datetime import UTC, datetime
from http import HTTPStatus

from dra_driver.kube import events, fields
from dra_driver.kube.client import NODES, RDMA_NODES, ApiError, Client, Object
from dra_driver.kube.objects import Cordon, RdmaNode
from dra_driver.model import DRIVER

# The CRD's schema sets these lengths.
MAX_REASON, _MAX_USER = 200, 128
# A tenant whose pod is refused reads this, in place of the operator's name and reason.
REFUSAL = "an operator has cordoned it"
_UNCORDONED = f"uncordoned.{DRIVER}/"
_DEVICE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def add(client: Client, node: str, device: str, reason: str) -> None:
    user = client.user()["username"]
    cordon = {"reason": reason, "by": user[:_MAX_USER], "at": events.timestamp()}
    _write(client, node, device, cordon, None)


def remove(client: Client, node: str, device: str, cordon: Cordon) -> None:
    """The uncordon is dated no earlier than its cordon, which a faster clock may have dated."""
    at = max(datetime.now(UTC).timestamp(), seconds(cordon.get("at", "")))
    _write(client, node, device, None, events.timestamp(at))


def of(item: RdmaNode | None) -> dict[str, Cordon]:
    return item.get("spec", {}).get("cordons", {}) if item else {}


def uncordoned_at(item: RdmaNode | None, device: str) -> str:
    return item["metadata"].get("annotations", {}).get(_UNCORDONED + device, "") if item else ""


def seconds(timestamp: str) -> float:
    """Returns the Unix time, or 0 for text that is not a time."""
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except ValueError:
        return 0


def lost_notice(node: str, device: str) -> str:
    return (
        "its cordon is missing from the RdmaNode, and stays in force until "
        f"`kubectl rdma uncordon {node} {device}`"
    )


def _write(
    client: Client, node: str, device: str, cordon: Object | None, uncordoned: str | None
) -> None:
    """Creates the RdmaNode if it is absent, owned by its Node so that both go together."""
    uid = client.get(NODES, node)["metadata"]["uid"]
    owner = fields.node_owner(node, uid)
    metadata = {"name": node, "ownerReferences": [owner]}
    head = {"apiVersion": RDMA_NODES.api_version, "kind": "RdmaNode", "metadata": metadata}
    notes = {_UNCORDONED + device: uncordoned} if _DEVICE_NAME.fullmatch(device) else {}
    patch = {"metadata": {**metadata, "annotations": notes}, "spec": {"cordons": {device: cordon}}}
    if not client.find(RDMA_NODES, node):
        try:
            client.create(RDMA_NODES, head)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
    client.merge(RDMA_NODES, patch)
