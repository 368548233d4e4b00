"""Writes the node's status into its RdmaNode, only when it differs from the stored one."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

from dra_driver.agent.watches import Watches
from dra_driver.fabric.api import RdmaNodeStatus
from dra_driver.fabric.documents import read_status, write_status
from dra_driver.fabric.probe.write_budget import WriteBudget
from dra_driver.kube import fields
from dra_driver.kube.client import RDMA_NODES, ApiError, Client, Object
from dra_driver.kube.device_status import NODE_MANAGER
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.05  # The least time between two writes, whatever has changed.
_ECHO_SECONDS = 30.0  # The watch should have shown us our own write by then.
_REFUSED_SECONDS = 60.0
_LASTING = (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class Publisher:
    """Publisher has its own thread, so that a lost API server never keeps a NIC withheld."""

    def __init__(self, client: Client, watches: Watches, clock: Clock) -> None:
        self.refusal = ""  # An error that a quick retry will not fix.
        self._client = client
        self._watches = watches
        self._clock = clock
        self._changed = Signal()
        self.triggers = self._changed, watches.changed
        self._status: RdmaNodeStatus | None = None
        self._report: Object = {}
        self._answers: Object = {}
        self._written: tuple[object, Object, float] = None, {}, 0
        self._paused_until = 0.0
        self._budget = WriteBudget()
        self._wait = 0.0  # The time until the budget allows the write that is due.

    def publish(self, status: RdmaNodeStatus, report: Object) -> None:
        if (status, report) != (self._status, self._report):
            self._report, self._status = report, status
            self._changed.send()

    def answer(self, inspections: Mapping[str, Object]) -> None:
        """Takes the answers to `spec.inspections`. Each is kept until its request goes."""
        self._answers = dict(inspections)
        self._changed.send()

    def reconcile(self) -> float | None:
        if (pause := self._paused_until - self._clock.now()) > 0:
            return pause
        self._wait = 0
        try:
            pause, self.refusal = _PAUSE_SECONDS * self._write(), ""
        except ApiError as error:
            if error.status not in _LASTING:
                raise
            self.refusal = f"the agent may not write its RdmaNode ({error}): upgrade the chart"
            log.warning("%s", self.refusal)
            pause = _REFUSED_SECONDS
        self._paused_until = self._clock.now() + pause
        return self._wait or None

    def _write(self) -> bool:
        status, item, node = self._status, self._watches.rdma_node, self._watches.node
        if not (status and node and self._watches.rdma_nodes.served):
            return False
        if not item and not status.nics:  # A node with no NIC needs no object.
            return False
        version = item and item["metadata"]["resourceVersion"]
        document = {**write_status(status), "agent": self._report}
        stored, (seen, written, at) = item.get("status", {}) if item else {}, self._written
        now = self._clock.now()
        if written and version == seen and now - at < _ECHO_SECONDS:
            stored = written
        old, new = read_status(stored), read_status(document)
        # An older CRD drops the report. Writing it again at each echo would never end.
        reported = stored.get("agent", written.get("agent") if stored else None)
        answered, asked = stored.get("inspections", {}), item.get("spec", {}) if item else {}
        answers = {
            name: answer
            for name, answer in (self._answers | answered).items()
            if name in asked.get("inspections", {})
        }
        if answers:
            document["inspections"] = answers
        # A person is waiting for an answer, so it neither waits for the budget nor spends it.
        if reported == document["agent"] and answers.keys() == answered.keys():
            if old == new:
                return False
            if wait := self._budget.wait(old, new, now):
                self._wait = wait
                return False
            self._budget.spend(old, new, now)
        name = self._watches.node_name
        head = {"apiVersion": RDMA_NODES.api_version, "kind": "RdmaNode"}
        if not item:
            owner = fields.node_owner(name, node.uid)
            self._create(head | {"metadata": {"name": name, "ownerReferences": [owner]}})
        body = head | {"metadata": {"name": name}, "status": document}
        self._client.apply(RDMA_NODES, body, NODE_MANAGER, "status")
        self._written = version, document, self._clock.now()
        return True

    def _create(self, body: dict[str, object]) -> None:
        try:
            self._client.create(RDMA_NODES, body)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
