"""The API server's view of this node's pods, watched only once someone asks."""

import threading
from typing import NamedTuple

from dra_driver.kube import fields, objects
from dra_driver.kube.client import PODS, Client
from dra_driver.kube.informer import Informer
from dra_driver.model import Ref

_MIRROR = "kubernetes.io/config.mirror"
_FIRST_LIST_SECONDS = 1.0  # brief, because the device plugin registers only after the first answer


class Pod(NamedTuple):
    """Pod is a pod that the API server has bound to this node."""

    ref: Ref
    finished: bool  # the kubelet reports this only after every container has stopped
    resource_names: frozenset[str]  # those that it asks device plugins for


class PodWatch:
    """PodWatch knows this node's pods. It costs the API server nothing until it is first asked."""

    def __init__(self, client: Client | None, node_name: str) -> None:
        selector = f"spec.nodeName={node_name}"
        self._informer = client and Informer(client, PODS, _digest, fieldSelector=selector)
        self._asked = threading.Event()

    def run(self, stop: threading.Event) -> None:
        if self._informer:
            self._asked.wait()
            self._informer.run(stop)

    def by_uid(self) -> dict[str, Pod] | None:
        """Returns None while the API server cannot tell."""
        if not (informer := self._informer):
            return None
        if not self._asked.is_set():
            self._asked.set()
            informer.synced.wait(_FIRST_LIST_SECONDS)
        return {pod.ref.uid: pod for pod in informer.items().values()} if informer.current else None


def _digest(pod: objects.Pod) -> Pod | None:
    if _MIRROR in pod["metadata"].get("annotations", {}):
        return None  # the kubelet knows a static pod by another UID, and by its directory
    status = pod.get("status", {})
    by_claim = status.get("extendedResourceClaimStatus", {}).get("requestMappings", ())
    return Pod(
        fields.ref(pod),
        finished=fields.finished(pod),
        resource_names=fields.extended_resources(pod) - {each["resourceName"] for each in by_claim},
    )
