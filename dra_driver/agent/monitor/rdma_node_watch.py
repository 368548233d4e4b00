"""This agent's own RdmaNode, in a cluster that has that kind."""

import threading
from collections.abc import Callable

from dra_driver.kube.client import RDMA_NODES, Client
from dra_driver.kube.informer import OptionalInformer
from dra_driver.kube.objects import RdmaNode

_LOOK_SECONDS = 30.0
_FIRST_LIST_SECONDS = 1.0


class RdmaNodeWatch:
    """RdmaNodeWatch calls its listeners on its own thread, after each change and each list."""

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self.listeners: list[Callable[[], None]] = []
        self._informer = OptionalInformer[RdmaNode](
            client,
            [RDMA_NODES],
            lambda item: item,
            self._tell,
            look_every=_LOOK_SECONDS,
            fieldSelector=f"metadata.name={name}",
        )

    @property
    def item(self) -> RdmaNode | None:
        """Returns the object as it was last seen, even while the API server is away."""
        return self._informer.get(("", self.name))

    @property
    def settled(self) -> bool:
        """Returns whether the API server has said if there is such an object."""
        return self._informer.settled.is_set()

    @property
    def served(self) -> bool:
        return self._informer.served

    def run(self, stop: threading.Event) -> None:
        self._informer.run(stop)

    def wait_for_first(self) -> None:
        self._informer.settled.wait(_FIRST_LIST_SECONDS)

    def _tell(self) -> None:
        for listener in self.listeners:
            listener()
