"""Tells the owners of the pods that hold a failed NIC, in one Event for all of an owner's pods."""

import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dra_driver import phrases
from dra_driver.controller.events import FAILED, RECOVERED, DesiredEvent, EventWriter
from dra_driver.kube import fields
from dra_driver.kube.objects import Pod
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import Ref

_JOBSET_NAME, _JOBSET_UID = "jobset.sigs.k8s.io/jobset-name", "jobset.sigs.k8s.io/jobset-uid"
_GATHER_SECONDS = 0.5  # One switch fails many ranks, whose nodes do not all report at once.
_KEEP_SECONDS = 600.0  # The writer's rate limit can hold the Event of a recovery back.


class Owner(NamedTuple):
    """Owner is the controller of a pod, or the JobSet above it."""

    api_version: str
    kind: str
    ref: Ref


class Rank(NamedTuple):
    """Rank is a pod with a failed NIC, and what has failed."""

    name: str
    node: str
    message: str


def owners_of(pod: Pod) -> Iterator[Owner]:
    namespace, labels = fields.ref(pod).namespace, pod["metadata"].get("labels", {})
    if (owner := fields.controller_of(pod)) and owner["kind"] != "Node":
        ref = Ref(uid=owner["uid"], namespace=namespace, name=owner["name"])
        yield Owner(owner["apiVersion"], owner["kind"], ref)
        if name := labels.get(_JOBSET_NAME):  # An older JobSet sets no label for its UID.
            ref = Ref(uid=labels.get(_JOBSET_UID, ""), namespace=namespace, name=name)
            yield Owner("jobset.x-k8s.io/v1alpha2", "JobSet", ref)


class OwnerEvents:
    """OwnerEvents joins what each node reports of an owner's pods."""

    def __init__(self, events: EventWriter) -> None:
        self.queue = WorkQueue[Owner]("owners")
        self._events = events
        self._lock = threading.Lock()
        self._by_node: dict[str, Mapping[Owner, list[Rank]]] = {}
        self._warned: set[Owner] = set()

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self.reconcile)

    def set(self, node: str, ranks: Mapping[Owner, list[Rank]]) -> None:
        with self._lock:
            before = self._by_node.pop(node, {})
            if ranks:
                self._by_node[node] = ranks
        for owner in {*before, *ranks}:
            if before.get(owner) != ranks.get(owner):
                self.queue.add_after(owner, _GATHER_SECONDS)

    def reconcile(self, owner: Owner) -> None:
        with self._lock:
            ranks = [rank for each in self._by_node.values() for rank in each.get(owner, ())]
        about = f"ranks/{owner.ref}"
        event = DesiredEvent(owner.kind, owner.ref, about, FAILED, "", True, owner.api_version)
        if ranks:
            self._warned.add(owner)
            self._events.set(owner, [event._replace(message=_words(owner, ranks))], urgent=True)
        elif owner in self._warned:
            self._warned.remove(owner)
            message = "none of its pods is known to hold a failed NIC any more"
            event = event._replace(reason=RECOVERED, message=message, warning=False)
            self._events.set(owner, [event])
            self.queue.add_after(owner, _KEEP_SECONDS)
        else:
            self._events.set(owner, ())


def _words(owner: Owner, ranks: list[Rank]) -> str:
    """The command comes before the cause, since a long message is cut at its end."""
    first = min(ranks)
    target = first.name
    if owner.kind in ("Job", "JobSet"):
        target = f"{owner.kind.lower()}/{owner.ref.name}"
    return (
        f"a NIC has failed under {phrases.count(len(ranks), 'pod')}: run "
        f"`kubectl rdma diagnose {target} -n {owner.ref.namespace}`. "
        f"Pod {first.name} on {first.node} holds {first.message}"
    )
