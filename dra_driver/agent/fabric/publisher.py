"""Writes the node's status into its RdmaNode, only when it differs from the stored one."""

import logging
import threading
import time
from http import HTTPStatus

from dra_driver.agent.monitor.node_watch import NodeWatch
from dra_driver.agent.monitor.rdma_node_watch import RdmaNodeWatch
from dra_driver.fabric.api import RdmaNodeStatus
from dra_driver.fabric.documents import read_status, write_status
from dra_driver.kube.client import RDMA_NODES, ApiError, Client, retry_forever
from dra_driver.kube.device_status import NODE_MANAGER
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5.0
_PAUSE_SECONDS = 0.2  # Limits the API writes that a flapping path can cause.
_ECHO_SECONDS = 30.0  # The watch should have shown us our own write by then.
_REFUSED_SECONDS = 60.0
_LASTING = (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class Publisher:
    """Publisher has its own thread, so that a lost API server never keeps a NIC withheld."""

    def __init__(self, client: Client, node: NodeWatch, watch: RdmaNodeWatch) -> None:
        self.refusal = ""
        self._condition = LastError(log, "the RdmaNode can be written again")
        self._client = client
        self._node = node
        self._watch = watch
        self._wake = threading.Event()
        self._status: RdmaNodeStatus | None = None
        self._written: tuple[object, RdmaNodeStatus | None, float] = None, None, 0
        watch.listeners.append(self._wake.set)

    def publish(self, status: RdmaNodeStatus) -> None:
        if status != self._status:
            self._status = status
            self._wake.set()

    def run(self, stop: threading.Event) -> None:
        for _ in wakeups(self._wake, stop, every=_RECHECK_SECONDS):
            self.refusal = self._try(stop) or ""
            if self.refusal:
                log.warning("%s", self.refusal)
                stop.wait(_REFUSED_SECONDS)

    def _try(self, stop: threading.Event) -> str | None:
        """Writes with retries. Returns the message of an error that a retry will not fix."""

        def write() -> str:
            try:
                if self._write():
                    stop.wait(_PAUSE_SECONDS)
            except ApiError as error:
                if error.status not in _LASTING:
                    raise
                return f"the agent may not write its RdmaNode ({error}): upgrade the chart"
            return ""

        return retry_forever(write, stop, self._condition)

    def _write(self) -> bool:
        status, item, node = self._status, self._watch.item, self._node.node
        if not (status and node and self._watch.served and self._watch.settled):
            return False
        if not item and not status.nics:  # A node with no NIC needs no object.
            return False
        version = item and item["metadata"]["resourceVersion"]
        document, (seen, written, at) = write_status(status), self._written
        if version == seen and time.monotonic() - at < _ECHO_SECONDS:
            if status == written:
                return False
        elif item and read_status(item.get("status", {})) == read_status(document):
            return False
        name = self._watch.name
        head = {"apiVersion": RDMA_NODES.api_version, "kind": "RdmaNode"}
        if not item:
            owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid}
            self._create(head | {"metadata": {"name": name, "ownerReferences": [owner]}})
        body = head | {"metadata": {"name": name}, "status": document}
        self._client.apply(RDMA_NODES, body, NODE_MANAGER, "status")
        self._written = version, status, time.monotonic()
        return True

    def _create(self, body: dict[str, object]) -> None:
        try:
            self._client.create(RDMA_NODES, body)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
