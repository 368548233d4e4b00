"""Reads the cluster's RdmaNodes, for `fabric` and `check`."""

from collections.abc import Iterator, Mapping
from http import HTTPStatus

from dra_driver.controller.cache import rdma_nodes, shapes
from dra_driver.controller.cache.rdma_nodes import RdmaNode
from dra_driver.kube import objects
from dra_driver.kube.client import ApiError, Client, Resource
from dra_driver.model import Error

NONE_YET = (
    "No node has reported its NICs. Check that the agents' pods are Ready, and that their version "
    "is at least 0.2.0."
)


class _Listed(Mapping[str, RdmaNode]):
    """_Listed parses each RdmaNode at its first use, since a check of a few nodes uses few."""

    def __init__(self, items: dict[str, objects.RdmaNode | RdmaNode]) -> None:
        self._items = items

    def __getitem__(self, name: str) -> RdmaNode:
        if not isinstance(item := self._items[name], RdmaNode):
            item = self._items[name] = rdma_nodes.read(item)
        return item

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


def fetch(
    client: Client, resource: Resource[objects.RdmaNode] = shapes.RDMA_NODES
) -> Mapping[str, RdmaNode]:
    try:
        return _Listed({item["metadata"]["name"]: item for item in client.list(resource)})
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        cure = "upgrade the chart, or apply deploy/install.yaml"
        raise Error(f"the RdmaNode CRD is not installed: {cure}") from error
