"""Evicts pods through the Eviction API at a bounded rate, and says why on each pod and owner."""

import logging
import threading
from http import HTTPStatus
from typing import NamedTuple

import prometheus_client

from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.kube import fields
from dra_driver.kube.client import PODS, ApiError, Client
from dra_driver.kube.objects import Pod
from dra_driver.model import Ref
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

EVICTED = "RdmaPodEvicted"
_CHANGED_SECONDS = 1.0

_EVICTIONS = prometheus_client.Counter("rdma_dra_controller_evictions", "Pods evicted", ["reason"])


class Limit(NamedTuple):
    """Limit allows `burst` evictions at once, and then one in each `interval` of seconds."""

    burst: int
    interval: float


CLUSTER, OWNER, NODE = Limit(100, 0.5), Limit(32, 5.0), Limit(16, 10.0)


class Evictor:
    """Evictor is the only part that evicts, so its limits cover every cause together.

    Its callers decide which pods must go. It is safe to share between threads.
    """

    def __init__(self, client: Client, events: EventWriter, clock: Clock) -> None:
        self._client = client
        self._events = events
        self._clock = clock
        self._lock = threading.Lock()
        self._rested_at: dict[tuple[Limit, str], float] = {}  # When each burst is allowed again.

    def evict(self, pod: Pod, reason: str, message: str, *, follows: bool = False) -> float:
        """Returns 0 once the pod is on its way out, or else the seconds until the next attempt.

        It evicts only the version of the pod that the caller has judged, so read the pod again for
        each attempt. It raises ApiError for a refusal, such as that of a disruption budget.

        A pod that `follows` another of its Job is part of that eviction. It is not rate limited,
        since half a job is of no use, and its owner gets no further Event.
        """
        owner = fields.controller_of(pod)
        keys = [(CLUSTER, ""), (NODE, pod["spec"].get("nodeName", ""))]
        keys += [(OWNER, owner["uid"])] if owner else []
        keys = [] if follows else keys
        with self._lock:
            now = self._clock.now()
            rested_at = {key: max(self._rested_at.get(key, now), now) for key in keys}
            wait = max(
                (at - now - (key[0].burst - 1) * key[0].interval for key, at in rested_at.items()),
                default=0,
            )
            if wait > 0:
                return wait
            try:
                self._send(pod)
            except ApiError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    return 0
                if error.status == HTTPStatus.CONFLICT:
                    return _CHANGED_SECONDS
                raise
            self._rested_at = {key: at for key, at in self._rested_at.items() if at > now}
            self._rested_at |= {key: at + key[0].interval for key, at in rested_at.items()}
        self._report(pod, reason, message, tell_owner=not follows)
        return 0

    def _send(self, pod: Pod) -> None:
        ref, version = fields.ref(pod), pod["metadata"]["resourceVersion"]
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": ref.namespace, "name": ref.name},
            "deleteOptions": {"preconditions": {"uid": ref.uid, "resourceVersion": version}},
        }
        path = PODS.path(ref.namespace, ref.name, "eviction")
        self._client.request("POST", PODS, path, body=body)

    def _report(self, pod: Pod, reason: str, message: str, *, tell_owner: bool) -> None:
        ref = fields.ref(pod)
        _EVICTIONS.labels(reason).inc()
        log.info("evicted pod %s for %s", ref, reason)
        event = DesiredEvent("Pod", ref, "evicted", EVICTED, f"evicted pod {ref.name}: {message}")
        self._events.write_once(event)
        # The pod is about to vanish, so the user will look at its owner.
        if tell_owner and (owner := fields.controller_of(pod)):
            subject = Ref(uid=owner["uid"], namespace=ref.namespace, name=owner["name"])
            self._events.write_once(
                event._replace(
                    kind=owner["kind"],
                    api_version=owner["apiVersion"],
                    subject=subject,
                    about=f"evicted/{ref.uid}",
                )
            )
