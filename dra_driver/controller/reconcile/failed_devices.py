"""Tells the pods that hold a device when it fails and when it recovers."""

import threading
from collections.abc import Iterator

from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import Nic, Slice
from dra_driver.controller.events import Notice, Notices
from dra_driver.kube import fields
from dra_driver.kube.client import PODS, Client
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import Ref, device_of

FAILED, RECOVERED = "RdmaDeviceFailed", "RdmaDeviceRecovered"


class FailedDevices:
    """FailedDevices gives each pod an Event when a device that it holds fails or recovers."""

    def __init__(self, client: Client, cache: Cache, notices: Notices) -> None:
        self.queue = WorkQueue[str]("holders")  # of nodes
        self._client = client
        self._cache = cache
        self._notices = notices
        cache.claims.listen(self._on_claim)
        cache.slices.listen(self._on_slice)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._reconcile)

    def _on_claim(self, key: Key, _: Claim | None, new: Claim | None) -> None:
        self._notices.declare((FAILED, key), _of_claim(new) if new else (), urgent=True)

    def _on_slice(self, _: Key, old: Slice | None, new: Slice | None) -> None:
        for each in filter(None, (old, new)):
            if any(nic.holders for nic in each.nics):
                self.queue.add(each.node)

    def _reconcile(self, node: str) -> None:
        notices: list[Notice] = []
        for nic in self._cache.nics(node).values():
            about = f"extended/{node}/{nic.name}"
            # Finding a pod's UID costs a request, which a NIC that never failed does not need.
            if nic.holders and (nic.fault or self._notices.has_warned(about)):
                notices += self._of_nic(node, nic, about)
        self._notices.declare((FAILED, node), notices, urgent=True)

    def _of_nic(self, node: str, nic: Nic, about: str) -> Iterator[Notice]:
        words = f"{nic.label}: {nic.fault.message}" if nic.fault else f"{nic.label} is healthy"
        for holder in nic.holders:
            for pod in filter(None, (self._find(name, node) for name in holder.pods)):
                yield _notice(pod, about, f"{words} ({holder.resource_name})", ok=not nic.fault)

    def _find(self, name: Ref, node: str) -> Ref | None:
        pod = self._client.find(PODS, name.name, name.namespace) if name.name else None
        return fields.ref(pod) if pod and pod["spec"].get("nodeName") == node else None


def _of_claim(claim: Claim) -> Iterator[Notice]:
    for result in claim.results:
        # One topic a claim and device: two claims of a pod can hold shares of the same one.
        about = f"claim/{claim.ref.name}/{device_of(result.unit)}"
        if ready := result.ready:
            # The node's messages name the device. The controller's are about all of them.
            words = ready.message
            if not words.startswith(device_of(result.unit)):
                words = f"{device_of(result.unit)}: {words}"
            for pod in claim.pods:
                yield _notice(pod, about, f"{words} (claim {claim.ref.name})", ok=ready.ok)


def _notice(pod: Ref, about: str, message: str, *, ok: bool) -> Notice:
    return Notice("Pod", pod, about, RECOVERED if ok else FAILED, message, warning=not ok)
