"""Kubernetes Events, written in the background at a bounded rate."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping

from dra_driver.kube.client import EVENTS, ApiError, Client, Object
from dra_driver.model import Ref
from dra_driver.runtime.logs import one_line
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

_BACKLOG = 2000
_KEPT_OF_A_TOPIC = 4
_PAUSE_SECONDS = 0.05


def timestamp(seconds: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def manifest(
    subject: Mapping[str, str], reason: str, message: str, warning: bool, source: Mapping[str, str]
) -> Object:
    now = timestamp()
    return {
        "metadata": {
            # Named here, so that a retry of a write that did land makes no second Event.
            "name": f"{subject['name'][:200].rstrip('.-')}.{time.time_ns():x}",
            "namespace": subject.get("namespace") or "default",
        },
        "involvedObject": dict(subject),
        "reason": reason,
        "message": one_line(message),
        "type": "Warning" if warning else "Normal",
        "source": dict(source),
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


class Recorder:
    """Recorder writes Events in the background, so that `record` never blocks or fails."""

    def __init__(self, client: Client, component: str, host: str = "") -> None:
        self._client = client
        self._source = {"component": component, "host": host}
        self._lock = threading.Lock()
        self.changed = Signal()
        self._waiting: OrderedDict[Hashable, deque[Object]] = OrderedDict()

    def record(
        self,
        subject: Mapping[str, str],
        reason: str,
        message: str,
        *,
        warning: bool = True,
        topic: str | None = None,
    ) -> None:
        """`subject` is an ObjectReference: apiVersion, kind, name, uid and any namespace.

        When Events come faster than they can be written, the oldest of a `topic` gives way, so
        that the latest Event on it is always written.
        """
        event = manifest(subject, reason, message, warning, self._source)
        with self._lock:
            key = subject.get("uid"), reason if topic is None else topic
            self._waiting.setdefault(key, deque(maxlen=_KEPT_OF_A_TOPIC)).append(event)
            if len(self._waiting) > _BACKLOG:
                self._waiting.popitem(last=False)
        self.changed.send()

    def write_next(self) -> float | None:
        """Writes one Event, and returns the pause before the next. Raises if a retry may help."""
        with self._lock:
            if not self._waiting:
                return None
            key, events = next(iter(self._waiting.items()))
            event = events[0]
        try:
            self._client.create(EVENTS, event)
        except ApiError as error:
            if error.transient:
                raise
            log.warning("dropped the Event %r: %s", event["message"], error)
        with self._lock:
            if events[0] is event:  # Otherwise newer Events have already pushed it out.
                events.popleft()
            self._waiting.pop(key, None)
            if events:
                self._waiting[key] = events
        return _PAUSE_SECONDS


def node_subject(name: str) -> dict[str, str]:
    """`kubectl describe node` looks for the Node's name in `uid`, where the kubelet puts it."""
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}


def pod_subject(pod: Ref) -> dict[str, str]:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "namespace": pod.namespace,
        "name": pod.name,
        "uid": pod.uid,
    }
