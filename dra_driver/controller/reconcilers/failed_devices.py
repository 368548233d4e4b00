"""Tells the pods that hold a device when it fails and when it recovers."""

import functools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dra_driver.controller.cache.claims import Claim, Result
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import Nic, Slice
from dra_driver.controller.events import FAILED, RECOVERED, DesiredEvent, EventWriter
from dra_driver.kube import fields
from dra_driver.kube.client import PODS, Client
from dra_driver.kube.device_status import ReadyStatus
from dra_driver.kube.informer import Key
from dra_driver.kube.objects import Pod
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import Ref, device_of

_GROUP_SECONDS = 15.0  # Nothing that we watch changes as a pod joins or leaves a PodGroup.


class _News(NamedTuple):
    """_News is what each pod of a claim is to hear about one of its devices."""

    about: str
    message: str
    ok: bool


@dataclass
class FailedDevices:
    """FailedDevices gives each pod an Event when a device that it holds fails or recovers."""

    client: Client
    cache: Cache
    writer: EventWriter

    def __post_init__(self) -> None:
        self.queue = WorkQueue[str]("holders")  # of nodes
        self._lock = threading.Lock()
        self.cache.claims.listen(self._on_claim)
        self.cache.slices.listen(self._on_slice)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._reconcile)

    def _on_claim(self, key: Key, old: Claim | None, new: Claim | None) -> None:
        if new and new.results and new.for_group:  # The watch must not wait for a request.
            self.queue.add(new.node)
        elif new and new.results:
            self._set_events(key, new, _news(new, self.cache.nics(new.node)), new.pods)
        elif old and old.results:
            with self._lock:
                self.writer.set((FAILED, key), ())

    def _set_events(
        self, key: Key, claim: Claim, news: Iterable[_News], pods: Collection[Ref]
    ) -> None:
        desired = (_event(pod, n.about, n.message, ok=n.ok) for n in news for pod in pods)
        with self._lock:  # The watch of claims and our own thread must not overtake each other.
            if self.cache.claims.get(key) is claim:
                self.writer.set((FAILED, key), desired, urgent=True)

    def _on_slice(self, _: Key, old: Slice | None, new: Slice | None) -> None:
        for each in filter(None, (old, new)):
            if any(nic.holders or nic.conditions for nic in each.nics):
                self.queue.add(each.node)

    def _reconcile(self, node: str) -> None:
        nics, desired = self.cache.nics(node), list[DesiredEvent]()
        pods_in = functools.cache(functools.partial(self._running, node))
        for key in self.cache.claim_keys_on(node):
            if claim := self.cache.claims.get(key):
                news = list(_news(claim, nics))
                members = self._group_pods(claim, news, pods_in) if claim.for_group else []
                self._set_events(key, claim, news, [*claim.pods, *members])
        for nic in nics.values():
            desired += self._of_nic(node, nic)
        self.writer.set((FAILED, node), desired, urgent=True)

    def _group_pods(
        self, claim: Claim, news: Collection[_News], pods_in: Callable[[str], list[Pod]]
    ) -> list[Ref]:
        """Finding them costs a request, which a claim that never failed is spared."""
        failed = not all(each.ok for each in news)
        if not (failed or any(self.writer.has_warned(each.about) for each in news)):
            return []
        near = pods_in(claim.ref.namespace)
        if failed:
            self.queue.add_after(claim.node, _GROUP_SECONDS)
        return [fields.ref(pod) for pod in near if claim.ref.name in fields.claim_names(pod)]

    def _running(self, node: str, namespace: str) -> list[Pod]:
        pods = self.client.list(PODS, namespace, fieldSelector=f"spec.nodeName={node}")
        return [pod for pod in pods if not fields.finished(pod)]

    def _of_nic(self, node: str, nic: Nic) -> Iterator[DesiredEvent]:
        about = f"extended/{node}/{nic.name}"
        for holder in dict.fromkeys(nic.holders):
            failure = nic.failure_of(holder)
            # Finding a pod's UID costs a request, which a NIC that never failed does not need.
            if failure or self.writer.has_warned(about):
                words = (
                    f"{nic.label}: {failure.description}" if failure else f"{nic.label} is healthy"
                )
                for pod in filter(None, (self._find(name, node) for name in holder.pods)):
                    yield _event(pod, about, f"{words} ({holder.resource_name})", ok=not failure)

    def _find(self, name: Ref, node: str) -> Ref | None:
        pod = self.client.find(PODS, name.name, name.namespace) if name.name else None
        return fields.ref(pod) if pod and pod["spec"].get("nodeName") == node else None


def _ready_status(result: Result, nic: Nic | None) -> ReadyStatus | None:
    """Falls back on the slice, because the API server refuses any status for some claims."""
    if not nic or (result.ready and not result.ready.ok):
        return result.ready
    if failure := nic.conditions.affecting_pods:
        return ReadyStatus(False, failure.reason, f"{nic.label}: {failure.description}")
    return result.ready or ReadyStatus(True, "DeviceHealthy", f"{nic.label} is healthy")


def _news(claim: Claim, nics: Mapping[str, Nic]) -> Iterator[_News]:
    for result in claim.results:
        # One topic a claim and device: two claims of a pod can hold shares of the same one.
        about = f"claim/{claim.ref.name}/{device_of(result.unit)}"
        if ready := _ready_status(result, nics.get(device_of(result.unit))):
            # The node's messages name the device. The controller's are about all of them.
            words = ready.message
            if not words.startswith(device_of(result.unit)):
                words = f"{device_of(result.unit)}: {words}"
            yield _News(about, f"{words} (claim {claim.ref.name})", ready.ok)


def _event(pod: Ref, about: str, message: str, *, ok: bool) -> DesiredEvent:
    return DesiredEvent("Pod", pod, about, RECOVERED if ok else FAILED, message, warning=not ok)
