"""This agent's own Node, as the API server has it."""

import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.kube import fields, objects
from dra_driver.kube.client import NODES, Client
from dra_driver.kube.informer import Informer
from dra_driver.runtime.threads import Signal

_FIRST_LIST_SECONDS = 3.0


class Node(NamedTuple):
    """Node is the part of a Node that the agent uses. A heartbeat does not change it."""

    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    zeroed: frozenset[str]  # These resources are in its status with a capacity of 0.
    uid: str = ""


class NodeWatch:
    """NodeWatch follows one Node, and sends `changed` when a part that the agent uses does."""

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self.changed = Signal()
        selector = f"metadata.name={name}"
        self._informer = Informer(
            client, NODES, _digest, lambda *_: self.changed.send(), fieldSelector=selector
        )

    @property
    def node(self) -> Node | None:
        """Returns the Node as it was last seen, even while the API server is away."""
        return self._informer.get(("", self.name))

    def wait_for_first(self) -> None:
        """Gives up soon, because a restarted kubelet kills pods whose plugin is slow to return."""
        deadline = time.monotonic() + _FIRST_LIST_SECONDS
        while time.monotonic() < deadline and not self._informer.condition.problem:
            if self._informer.synced.wait(0.02):
                return

    def run(self, stop: threading.Event) -> None:
        self._informer.run(stop)


def _digest(node: objects.Node) -> Node:
    metadata, amounts = node["metadata"], fields.amounts(node)
    zeroed = frozenset(name for name, amount in amounts.items() if amount == "0")
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    return Node(labels, annotations, zeroed, metadata["uid"])
