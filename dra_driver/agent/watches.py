"""What the agent watches in the API server. A field selector or a rare kind keeps each small."""

import logging
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.kube import cordons, events, fields, objects
from dra_driver.kube.client import EVENTS, NODES, PODS, RDMA_NODES, TAINT_RULES, ApiError, Client
from dra_driver.kube.dra_objects import DeviceTaintRule
from dra_driver.kube.informer import Informer, OptionalInformer
from dra_driver.model import DRIVER, Ref, device_of
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

_MIRROR = "kubernetes.io/config.mirror"
# The first lists get little time, because a restarted kubelet kills pods whose plugin is late.
_FIRST_NODE_SECONDS, _FIRST_LIST_SECONDS = 3.0, 1.0
# How often to ask whether a cluster that lacked the kind has it now.
_RDMA_NODES_SECONDS, _TAINT_RULES_SECONDS = 30.0, 300.0


class Node(NamedTuple):
    """Node is the part of a Node that the agent uses. A heartbeat does not change it."""

    labels: Mapping[str, str]
    zeroed: frozenset[str]  # Resources that its status lists with a capacity of 0.
    uid: str = ""
    allocatable: Mapping[str, int] = {}  # Only its extended resources.
    addresses: frozenset[str] = frozenset()


class Pod(NamedTuple):
    """Pod is a pod that the API server has bound to this node."""

    ref: Ref
    finished: bool  # The kubelet reports this only after every container has stopped.
    resources: Mapping[str, int]  # What it asks device plugins for.
    claim_names: tuple[str, ...] = ()  # Its claims, only while it is Pending.
    admitted: bool = True  # The kubelet has reported that it has taken the pod.
    scheduled_at: str = ""  # In whole seconds.


class Watches:
    """Watches answers from what was last seen, even while the API server is away."""

    def __init__(self, client: Client, node_name: str) -> None:
        self.node_name = node_name
        self._client = client
        # The time of each cordon that the watch saw a write remove, as `kubectl edit` would.
        self.removed_cordons: dict[str, str] = {}
        self.changed = changed = Signal()  # Sent for every kind except pods.
        own = f"metadata.name={node_name}"
        self.nodes = Informer(client, NODES, _node, lambda *_: changed.send(), fieldSelector=own)
        self.rdma_nodes = OptionalInformer[objects.RdmaNode](
            client,
            [RDMA_NODES],
            self._note_removed_cordons,
            changed.send,
            look_every=_RDMA_NODES_SECONDS,
            fieldSelector=own,
        )
        self.rules = OptionalInformer(
            client, TAINT_RULES, self._tainted, changed.send, look_every=_TAINT_RULES_SECONDS
        )
        self.pods_changed = Signal()
        self._pods = Informer(client, PODS, _pod, fieldSelector=f"spec.nodeName={node_name}")
        self._pods.listen(lambda *_: self.pods_changed.send())
        self._pods_wanted = threading.Event()

    @property
    def node(self) -> Node | None:
        return self.nodes.get(("", self.node_name))

    @property
    def rdma_node(self) -> objects.RdmaNode | None:
        return self.rdma_nodes.get(("", self.node_name))

    def node_addresses(self) -> frozenset[str]:
        return node.addresses if (node := self.node) else frozenset()

    def taint_rules(self) -> dict[str, str]:
        """Maps each tainted device, or "" for all of them, to the name of a DeviceTaintRule."""
        return {device: rule for (_, rule), device in self.rules.items().items()}

    def pods(self) -> dict[str, Pod] | None:
        """Returns this node's pods by UID in order of arrival, or None if they are not known."""
        if not self._pods_wanted.is_set():
            self._pods_wanted.set()
            self._pods.synced.wait(_FIRST_LIST_SECONDS)
        pods = self._pods.items().values()
        return {pod.ref.uid: pod for pod in pods} if self._pods.current else None

    @property
    def pods_are_current(self) -> bool:
        return self._pods.current

    def watch_pods(self, stop: threading.Event) -> None:
        """Costs the API server nothing until `pods` is first called."""
        self._pods_wanted.wait()
        self._pods.run(stop)

    def wait_for_first_lists(self) -> None:
        deadline = time.monotonic() + _FIRST_NODE_SECONDS
        while time.monotonic() < deadline and not self.nodes.last_error.problem:
            if self.nodes.synced.wait(0.02):
                break
        self.rdma_nodes.settled.wait(_FIRST_LIST_SECONDS)

    def warn(self, reason: str, message: str) -> None:
        """Logs it, and tries once to write an Event on the Node. It does not block."""
        log.warning("%s", message)
        name = self.node_name
        subject = events.node_subject(name)
        source = {"component": "rdma-dra", "host": name}

        def write() -> None:
            try:
                self._client.create(EVENTS, events.manifest(subject, reason, message, True, source))
            except ApiError as error:
                log.warning("dropped the Event %r: %s", message, error)

        threading.Thread(target=write, name="event", daemon=True).start()

    def _note_removed_cordons(self, item: objects.RdmaNode) -> objects.RdmaNode:
        """Only the very next generation of the same object shows what one write did."""
        old, new, now = self.rdma_node, item["metadata"], cordons.of(item)
        removed = {name: at for name, at in self.removed_cordons.items() if name not in now}
        was = old and (old["metadata"]["uid"], old["metadata"].get("generation", 0) + 1)
        if was == (new["uid"], new.get("generation")):
            gone = ((name, each) for name, each in cordons.of(old).items() if name not in now)
            removed |= {name: each.get("at") or events.timestamp() for name, each in gone}
        self.removed_cordons = removed
        return item

    def _tainted(self, rule: DeviceTaintRule) -> str | None:
        """Returns the device that the rule taints here, "" for all of them, or None.

        Kubernetes 1.35 dropped selection by class and by CEL, and the agent evaluates neither.
        """
        selector, effect = rule["spec"].get("deviceSelector"), rule["spec"]["taint"]["effect"]
        if selector is None or effect not in ("NoSchedule", "NoExecute"):
            return None
        if selector.get("selectors") or selector.get("deviceClassName"):
            return None
        here = selector.get("pool", self.node_name) == self.node_name
        ours = selector.get("driver", DRIVER) == DRIVER
        return device_of(selector.get("device", "")) if here and ours else None


def _node(node: objects.Node) -> Node:
    metadata, amounts = node["metadata"], fields.amounts(node)
    zeroed = frozenset(name for name, amount in amounts.items() if amount == "0")
    allocatable = node.get("status", {}).get("allocatable", {})
    extended = {name: int(fields.quantity(n)) for name, n in allocatable.items() if "/" in name}
    addresses = frozenset(each["address"] for each in node.get("status", {}).get("addresses", ()))
    return Node(metadata.get("labels", {}), zeroed, metadata["uid"], extended, addresses)


def _pod(pod: objects.Pod) -> Pod | None:
    if _MIRROR in pod["metadata"].get("annotations", {}):
        return None  # The kubelet knows a static pod by another UID, and by its directory.
    status = pod.get("status", {})
    by_claim = status.get("extendedResourceClaimStatus", {}).get("requestMappings", ())
    served = {each["resourceName"] for each in by_claim}
    bindings = (each for each in status.get("conditions", ()) if each["type"] == "PodScheduled")
    return Pod(
        fields.ref(pod),
        finished=fields.finished(pod),
        resources={n: each for n, each in fields.resource_amounts(pod).items() if n not in served},
        claim_names=fields.claim_names(pod) if status.get("phase") == "Pending" else (),
        admitted="startTime" in status,
        scheduled_at=next((each.get("lastTransitionTime") or "" for each in bindings), ""),
    )
