"""Gives each node's status to the failure detector, and writes its specs into the RdmaNodes."""

import logging
import secrets
import threading
import time
from http import HTTPStatus

from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import Node
from dra_driver.fabric import documents
from dra_driver.fabric.api import ProbeSpec
from dra_driver.fabric.probe.failure_detector import FailureDetector
from dra_driver.kube.client import RDMA_NODES, ApiError, Client
from dra_driver.kube.device_status import CONTROLLER_MANAGER
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue

log = logging.getLogger(__name__)

_STEP_SECONDS, _IDLE_SECONDS = 0.1, 5.0
_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class ProbeSpecs:
    """ProbeSpecs detects on one thread and writes on another, so no test waits for a backlog."""

    def __init__(self, client: Client, cache: Cache, percent: int) -> None:
        self.queue = WorkQueue[str]("probes")
        self._client = client
        self._items, self._nodes = cache.rdma_nodes, cache.nodes
        self._detector = FailureDetector(secrets.token_hex(4), percent)
        self._wanted: dict[str, ProbeSpec] = {}
        self._lock = threading.Lock()
        self._news: set[str] = set()
        self._wake = threading.Event()
        cache.rdma_nodes.listeners.append(lambda key, *_: self._note(key[1]))
        cache.nodes.listen(self._on_node)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._write)

    def detect(self, stop: threading.Event) -> None:
        recalled = False
        while not stop.wait(_STEP_SECONDS):
            if not self._items.current:  # With only some statuses, it would undo correct specs.
                continue
            self._wake.clear()
            with self._lock:
                news, self._news = self._news, set()
            for name in sorted(news):
                item, node = self._items.get(("", name)), self._nodes.get(("", name))
                self._detector.observe(name, item and item.status, present=_is_present(node))
                if item and not recalled:
                    self._detector.recall(name, item.spec)
            recalled = True
            for name in news | self._detector.step(time.monotonic()):
                self._compare(name)
            self._wake.wait(min(max(0, self._detector.due - time.monotonic()), _IDLE_SECONDS))

    def _on_node(self, key: Key, old: Node | None, new: Node | None) -> None:
        if _is_present(old) != _is_present(new):
            self._note(key[1])

    def _note(self, name: str) -> None:
        with self._lock:
            self._news.add(name)
        self._wake.set()

    def _compare(self, name: str) -> None:
        if not (item := self._items.get(("", name))):
            self._wanted.pop(name, None)
            return
        wanted, stored = self._detector.spec(name), item.spec
        self._wanted[name] = stored if wanted == stored else wanted  # One copy is enough.
        if wanted != stored:
            urgent = (
                wanted.faults != stored.faults
                or wanted.confirmation_tests.keys() - stored.confirmation_tests
            )
            self.queue.add(name, first=bool(urgent))

    def _write(self, name: str) -> None:
        item, wanted = self._items.get(("", name)), self._wanted.get(name)
        if not item or not wanted or wanted == item.spec:
            return
        body = {
            "apiVersion": RDMA_NODES.api_version,
            "kind": "RdmaNode",
            "metadata": {"name": name, "uid": item.uid},  # The UID prevents creating an object.
            "spec": {"probes": documents.write_spec(wanted)},
        }
        try:
            self._client.apply(RDMA_NODES, body, CONTROLLER_MANAGER)
        except ApiError as error:
            if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:  # Asking again cannot help.
                log.warning("cannot give node %s its peers: %s", name, error)
            elif error.status not in _GONE:
                raise


def _is_present(node: Node | None) -> bool:
    return node is None or node.reachable
