"""Writes the cordons of an RdmaNode. Merge patches leave its other fields and cordons alone."""

from http import HTTPStatus
from typing import Any

from dra_driver.kube import events
from dra_driver.kube.client import NODES, RDMA_NODES, ApiError, Client, Resource

# The CRD's schema sets these lengths.
MAX_REASON, _MAX_USER = 200, 128
_REVIEWS = Resource[dict[str, Any]]("authentication.k8s.io/v1", "selfsubjectreviews")


def add(client: Client, node: str, device: str, reason: str) -> None:
    """Creates the RdmaNode if it is absent, owned by its Node so that both go together."""
    user = client.create(_REVIEWS, {"metadata": {}})["status"]["userInfo"]["username"]
    cordon = {"reason": reason, "by": user[:_MAX_USER], "at": events.timestamp()}
    uid = client.get(NODES, node)["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}
    body = {
        "apiVersion": RDMA_NODES.api_version,
        "kind": "RdmaNode",
        "metadata": {"name": node, "ownerReferences": [owner]},
        "spec": {"cordons": {device: cordon}},
    }
    try:
        client.create(RDMA_NODES, body)
    except ApiError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        client.merge(RDMA_NODES, body)


def remove(client: Client, node: str, device: str) -> None:
    client.merge(RDMA_NODES, {"metadata": {"name": node}, "spec": {"cordons": {device: None}}})
