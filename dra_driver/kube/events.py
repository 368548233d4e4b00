"""Kubernetes Events, written in the background at a bounded rate."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping

import tenacity

from dra_driver.kube.client import EVENTS, ApiError, Client, Object, backoff
from dra_driver.runtime.logs import one_line

log = logging.getLogger(__name__)

_BACKLOG = 2000
_KEPT_OF_A_TOPIC = 4
_PER_SECOND = 20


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
        self._added = threading.Condition()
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
        that the last word on it is always true.
        """
        event = manifest(subject, reason, message, warning, self._source)
        with self._added:
            key = subject.get("uid"), reason if topic is None else topic
            self._waiting.setdefault(key, deque(maxlen=_KEPT_OF_A_TOPIC)).append(event)
            if len(self._waiting) > _BACKLOG:
                self._waiting.popitem(last=False)
            self._added.notify()

    def _take(self) -> Object:
        with self._added:
            self._added.wait_for(lambda: self._waiting)
            key, events = self._waiting.popitem(last=False)
            event = events.popleft()
            if events:
                self._waiting[key] = events
            return event

    def run(self, stop: threading.Event) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.transient),
            wait=backoff(15),
            stop=tenacity.stop_after_delay(600),
            reraise=True,
        )
        while not stop.wait(1 / _PER_SECOND):
            event = self._take()
            try:
                retrying(self._client.create, EVENTS, event)
            except ApiError as error:
                log.warning("dropped the Event %r: %s", event["message"], error)
