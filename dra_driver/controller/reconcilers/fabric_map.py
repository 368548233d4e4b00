"""Labels each Node with its fabric and its block, and writes Events about fabric faults."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from http import HTTPStatus

from dra_driver.controller.cache import rdma_nodes
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import Node
from dra_driver.controller.cache.rdma_nodes import RdmaNode
from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.fabric import findings
from dra_driver.fabric.api import node_of
from dra_driver.fabric.findings import GRAVE, Finding, Kind
from dra_driver.fabric.topology import blocks
from dra_driver.fabric.topology.blocks import BLOCK_LABEL, FABRIC_LABEL, Labels
from dra_driver.kube.client import NODES, ApiError, Client
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import Ref

log = logging.getLogger(__name__)

REPAIRED = "RdmaFabricRecovered"
_PAUSE_SECONDS = 1.0
_DUTY = 0.1  # A pass reads every status, so a large cluster gets its passes less often.
_REPAIRED_SECONDS = 60.0
_MOST_NODES = 64  # A leaf has about this many ports. A wider fault is told to only this many Nodes.

_Topic = tuple[Kind, str]


@dataclass
class FabricMap:
    """FabricMap reports a finding once it has lasted, as a fault first looks like a smaller one."""

    client: Client
    cache: Cache
    events: EventWriter
    patience: float

    def __post_init__(self) -> None:
        self.queue = WorkQueue[str]("labels")
        self.findings: list[Finding] = []
        self._labels: Mapping[str, Labels] = {}
        self._found: list[Finding] = []
        self._confirmed: set[str] = set()
        self._since: dict[_Topic, float] = {}
        self._repaired: dict[_Topic, tuple[Finding, float]] = {}
        self._wake = threading.Event()
        self.cache.rdma_nodes.listeners.append(self._on_rdma_node)
        self.cache.nodes.listen(self._on_node)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._label)

    def draw(self, stop: threading.Event) -> None:
        pause, due = _PAUSE_SECONDS, math.inf
        while not stop.wait(pause):
            current = self.cache.rdma_nodes.current and self.cache.nodes.current
            pause, started = _PAUSE_SECONDS, time.monotonic()
            if current and self._wake.is_set():
                self._wake.clear()
                self._pass(started)
                due = self._report(started)
                pause = max(_PAUSE_SECONDS, (time.monotonic() - started) / _DUTY)
            elif current and started >= due:
                due = self._report(started)

    def _on_node(self, _: Key, old: Node | None, new: Node | None) -> None:
        if not (old and new) or blocks.labels_in(old.labels) != blocks.labels_in(new.labels):
            self._wake.set()

    def _on_rdma_node(self, _: Key, old: RdmaNode | None, new: RdmaNode | None) -> None:
        if not (old and new) or _inputs(old) != _inputs(new):
            self._wake.set()

    def _pass(self, now: float) -> None:
        nodes = {name: node for (_, name), node in self.cache.nodes.items().items()}
        items = {n: item for (_, n), item in self.cache.rdma_nodes.items().items() if n in nodes}
        statuses = {name: item.status for name, item in items.items()}
        before = {name: blocks.labels_in(nodes[name].labels) for name in items}
        layout = blocks.lay_out(statuses, before)
        self._labels = layout.labels
        for name, labels in layout.labels.items():
            if labels != before[name]:
                self.queue.add(name)
        faults = rdma_nodes.faults(items)
        self._found, self._confirmed = findings.find(statuses, faults, layout), set(faults)
        self._since = {_topic(each): self._since.get(_topic(each), now) for each in self._found}

    def _report(self, now: float) -> float:
        """Reports the findings that are proven or have lasted. Returns when the next one has."""
        lasting, due = [], math.inf
        for each in self._found:
            confirmed = each.kind in GRAVE and each.subject in self._confirmed
            ripe = self._since[_topic(each)] + self.patience
            if confirmed or each.kind in (Kind.LOW_BANDWIDTH, Kind.PROBE_LIMIT) or now >= ripe:
                lasting.append(each)
            else:
                due = min(due, ripe)
        self._announce(lasting, {name for each in self._found for name in each.nics}, now)
        return due

    def _announce(self, lasting: list[Finding], troubled: set[str], now: float) -> None:
        """Sets the Events. A finding that has turned into another is not a recovery."""
        ended = self._repaired | {_topic(each): (each, now) for each in self.findings}
        self._repaired = {
            topic: (each, at)
            for topic, (each, at) in ended.items()
            if topic not in self._since and now - at < _REPAIRED_SECONDS
        }
        self.findings = lasting
        events = [event for each in lasting for event in _events(each, each.message)]
        for each, _ in self._repaired.values():
            if troubled.isdisjoint(each.nics):
                good = _events(each, f"{each.subject} no longer shows {each.kind}")
                events += (
                    event._replace(reason=REPAIRED, warning=False, grave=False) for event in good
                )
        self.events.set(REPAIRED, events)

    def _label(self, name: str) -> None:
        node, wanted = self.cache.nodes.get(("", name)), self._labels.get(name)
        if not node or not wanted or blocks.labels_in(node.labels) == wanted:
            return
        values = zip((FABRIC_LABEL, BLOCK_LABEL), wanted, strict=True)
        labels = {key: value for key, value in values if value}
        try:
            self.client.merge(NODES, {"metadata": {"name": name, "labels": labels}})
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        else:
            log.info("node %s is in %s", name, " and ".join(labels.values()))


def _topic(finding: Finding) -> _Topic:
    return finding.kind, finding.subject


def _events(finding: Finding, message: str) -> Iterable[DesiredEvent]:
    about = f"fabric/{finding.kind}/{finding.subject}"
    for node in list(dict.fromkeys(map(node_of, finding.nics)))[:_MOST_NODES]:
        # `kubectl describe node` looks for the Node's name in `uid`, where the kubelet puts it.
        subject, reason = Ref(uid=node, name=node), f"Rdma{finding.kind}"
        yield DesiredEvent("Node", subject, about, reason, message, grave=finding.kind in GRAVE)


def _inputs(item: RdmaNode) -> object:
    """Returns what the map depends on. Peers, tests and their results change far more often."""
    nics = {n: (c._replace(bandwidth=None), c.bandwidth_fault) for n, c in item.status.nics.items()}
    return item.status._replace(test_results={}, nics={}), nics, item.spec.faults
