"""Gives the statuses to the failure detector and the bandwidth scheduler, and writes the specs."""

import logging
import secrets
import threading
import time
from http import HTTPStatus

from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import Node
from dra_driver.fabric import documents
from dra_driver.fabric.api import ProbeSpec, nic_id
from dra_driver.fabric.bandwidth.scheduler import Scheduler
from dra_driver.fabric.probe.failure_detector import FailureDetector
from dra_driver.fabric.usual_qos import UsualQos
from dra_driver.kube.client import RDMA_NODES, ApiError, Client
from dra_driver.kube.device_status import CONTROLLER_MANAGER
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue

log = logging.getLogger(__name__)

_STEP_SECONDS, _IDLE_SECONDS = 0.1, 5.0
_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class ProbeSpecs:
    """ProbeSpecs detects on one thread and writes on another, so no test waits for a backlog."""

    def __init__(self, client: Client, cache: Cache, percent: int, bandwidth_hours: int) -> None:
        self.queue = WorkQueue[str]("probes")
        self._client = client
        self._items, self._nodes = cache.rdma_nodes, cache.nodes
        self._detector = FailureDetector(term := secrets.token_hex(4), percent)
        members, self._tests_bandwidth = self._detector.members, bandwidth_hours > 0
        self._bandwidth = Scheduler(term, members.nics, members.absent, 3600 * bandwidth_hours)
        self._qos = UsualQos()
        self._wanted: dict[str, ProbeSpec] = {}
        self._lock = threading.Lock()
        self._news: set[str] = set()
        self._wake = threading.Event()
        cache.rdma_nodes.listeners.append(lambda key, *_: self._note(key[1]))
        cache.nodes.listen(self._on_node)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._write)

    def detect(self, stop: threading.Event) -> None:
        recalled, next_step = False, 0.0
        while not stop.wait(max(0, next_step - time.monotonic())):
            next_step = time.monotonic() + _STEP_SECONDS
            if not self._items.current:  # With only some statuses, it would undo correct specs.
                continue
            self._wake.clear()
            with self._lock:
                news, self._news = self._news, set()
            for name in sorted(news):
                item, node = self._items.get(("", name)), self._nodes.get(("", name))
                self._detector.observe(name, item and item.status, present=_is_present(node))
                self._qos.observe(name, item.status.nics if item else {})
                if item and not recalled:
                    self._recall(name, item.spec)
            recalled = True
            news |= self._qos.step(time.monotonic())
            if self._tests_bandwidth:
                news |= self._bandwidth.step(time.time())
            for name in news | self._detector.step(time.monotonic(), self._bandwidth.faults):
                self._compare(name)
            next_step = time.monotonic() + _STEP_SECONDS  # News after a quiet time does not wait.
            self._wake.wait(min(max(0, self._detector.due - time.monotonic()), _IDLE_SECONDS))

    def _recall(self, node: str, spec: ProbeSpec) -> None:
        self._detector.recall(node, spec)
        if self._tests_bandwidth:  # With no tests, nothing would show that such a NIC is mended.
            self._bandwidth.faults |= {nic_id(node, d): f for d, f in spec.bandwidth_faults.items()}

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
        slow, stored = self._bandwidth.faults, item.spec
        wanted = self._detector.spec(name)._replace(
            usual_qos=self._qos.of(name),
            bandwidth_tests=self._bandwidth.runs.orders(name),
            bandwidth_faults={d: f for d in item.status.nics if (f := slow.get(nic_id(name, d)))},
        )
        self._wanted[name] = stored if wanted == stored else wanted  # One copy is enough.
        if wanted != stored:
            urgent = (
                wanted.faults != stored.faults
                or wanted.bandwidth_tests != stored.bandwidth_tests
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
