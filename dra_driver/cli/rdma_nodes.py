"""Reads the cluster's RdmaNodes, for `fabric` and `check`."""

from http import HTTPStatus

from dra_driver.controller.cache import rdma_nodes
from dra_driver.controller.cache.rdma_nodes import RdmaNode
from dra_driver.kube.client import RDMA_NODES, ApiError, Client
from dra_driver.model import Error

NONE_YET = (
    "No node has reported its NICs. Check that the agents' pods are ready, and as new as this "
    "command."
)


def fetch(client: Client) -> dict[str, RdmaNode]:
    try:
        return {item["metadata"]["name"]: rdma_nodes.read(item) for item in client.list(RDMA_NODES)}
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        cure = "upgrade the chart, or apply deploy/install.yaml"
        raise Error(f"the cluster lacks the RdmaNode CRD: {cure}") from error
