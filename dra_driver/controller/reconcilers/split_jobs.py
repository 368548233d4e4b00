"""Warns a job's pods when they hold no rail in common, which otherwise shows as a hang."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import Slice
from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.fabric.overview import natural
from dra_driver.kube import fields, objects
from dra_driver.kube.client import PODS, Client
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import Ref, device_of

NO_COMMON_RAIL = "RdmaNoCommonRail"
# Labels that group pods with different owners, such as a leader and its workers.
_JOB_LABELS = (
    "jobset.sigs.k8s.io/jobset-name",
    "training.kubeflow.org/job-name",
    "leaderworkerset.sigs.k8s.io/group-key",
    "kueue.x-k8s.io/pod-group-name",
    "scheduling.x-k8s.io/pod-group",
    "ray.io/cluster",
)
_INDEPENDENT = ("ReplicaSet", "ReplicationController", "DaemonSet", "Node")
_PAUSE_SECONDS = 0.02

Rails = frozenset[str]


class _Member(NamedTuple):
    pod: Ref
    job: str  # "namespace/name", or empty for a pod of no job.


@dataclass
class SplitJobs:
    """SplitJobs reads a pod once, and not at all if it holds every rail of its node."""

    client: Client
    cache: Cache
    events: EventWriter
    patience: float

    def __post_init__(self) -> None:
        self.queue = WorkQueue[tuple[str, str]]("rails")  # Each key names a node or a job.
        self._members: dict[str, dict[Ref, _Member]] = {}  # by node
        self._jobs: dict[str, dict[str, dict[Ref, Rails]]] = {}  # by job, and then by node
        self.cache.claims.listen(self._on_claim)
        self.cache.slices.listen(self._on_slice)

    def run(self, stop: threading.Event) -> None:
        def reconcile(key: tuple[str, str]) -> None:
            if key[0]:
                self._read_node(key[0], stop)
            else:
                self.events.set(key, _of_job(key[1], self._jobs.get(key[1], {})))

        self.queue.run(stop, reconcile)

    def _on_claim(self, _: Key, old: Claim | None, new: Claim | None) -> None:
        for each in filter(None, (old, new)):
            if each.node and each.pods:
                self.queue.add_after((each.node, ""), 1)

    def _on_slice(self, _: Key, old: Slice | None, new: Slice | None) -> None:
        for each in filter(None, (old, new)):
            if not old or any(nic.holders for nic in each.nics):
                self.queue.add_after((each.node, ""), 1)

    def _read_node(self, node: str, stop: threading.Event) -> None:
        before, held = self._members.get(node, {}), self._held(node)
        members = {pod: before.get(pod) or self._find(pod, stop) for pod in held}
        for job in {each.job for each in (*before.values(), *members.values())} - {""}:
            nodes = self._jobs.setdefault(job, {})
            nodes[node] = {m.pod: held[pod] for pod, m in members.items() if m.job == job}
            if not nodes[node]:
                del nodes[node]
            if not nodes:
                del self._jobs[job]
            self.queue.add_after(("", job), self.patience)  # Its other pods may be on their way.
        self._members[node] = members
        if not members:
            del self._members[node]

    def _held(self, node: str) -> dict[Ref, Rails]:
        nics, held = self.cache.nics(node), defaultdict[Ref, set[str]](set)
        for claim in self.cache.claims_on(node):
            devices = (nics.get(device_of(each.unit)) for each in claim.results if not each.admin)
            rails = {nic.rail for nic in devices if nic and nic.rail}
            for pod in claim.pods if rails else ():
                held[pod] |= rails
        for nic in nics.values():
            for pod in (pod for holder in nic.holders for pod in holder.pods if nic.rail):
                held[pod].add(nic.rail)
        every = {nic.rail for nic in nics.values()} - {""}
        return {pod: frozenset(rails) for pod, rails in held.items() if pod.name and rails != every}

    def _find(self, name: Ref, stop: threading.Event) -> _Member:
        stop.wait(_PAUSE_SECONDS)
        pod = self.client.find(PODS, name.name, name.namespace)
        return _Member(fields.ref(pod), job_of(pod)) if pod else _Member(name, "")


def job_of(pod: objects.Pod) -> str:
    metadata = pod["metadata"]
    labels = metadata.get("labels", {})
    names = [labels[key] for key in _JOB_LABELS if labels.get(key)]
    if (owner := fields.controller_of(pod)) and owner["kind"] not in _INDEPENDENT:
        names.append(owner["name"])
    return f"{metadata.get('namespace')}/{names[0]}" if names else ""


def _of_job(job: str, nodes: Mapping[str, Mapping[Ref, Rails]]) -> Iterator[DesiredEvent]:
    """Compares nodes and not pods, since the pods of one node must hold different NICs."""
    held = {node: Rails().union(*pods.values()) for node, pods in sorted(nodes.items())}
    counts, examples = Counter(held.values()), {rails: node for node, rails in held.items()}
    for node, own in held.items():
        # The nodes that agree with most of their job are not the ones to change.
        rivals = (rails for rails in counts if not rails & own and counts[rails] >= counts[own])
        if rails := next(rivals, None):
            message = (
                f"job {job} holds {_words(own)} on {node} and {_words(rails)} on "
                f"{examples[rails]}, so its traffic must cross rails, and hangs if they are "
                "separate networks: select one `rail` in its claims, or ask for every NIC"
            )
            yield from (
                DesiredEvent("Pod", pod, "rails", NO_COMMON_RAIL, message) for pod in nodes[node]
            )


def _words(rails: Rails) -> str:
    return f"rail{'s' * (len(rails) > 1)} {', '.join(sorted(rails, key=natural))}"
