"""Kubernetes Events, written in the background at a bounded rate."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Mapping

import tenacity

from dra_driver.kube.client import EVENTS, ApiError, Client, Object, backoff

log = logging.getLogger(__name__)

_BACKLOG = 1000
_PER_SECOND = 20
_MAX_MESSAGE = 1024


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
        "message": message[:_MAX_MESSAGE],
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
        self._queue: queue.Queue[Object] = queue.Queue(_BACKLOG)

    def record(
        self, subject: Mapping[str, str], reason: str, message: str, *, warning: bool = True
    ) -> None:
        """`subject` is an ObjectReference: apiVersion, kind, name, uid and any namespace."""
        event = manifest(subject, reason, message, warning, self._source)
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(event)

    def run(self, stop: threading.Event) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.transient),
            wait=backoff(15),
            stop=tenacity.stop_after_delay(600),
            reraise=True,
        )
        while not stop.wait(1 / _PER_SECOND):
            event = self._queue.get()
            try:
                retrying(self._client.create, EVENTS, event)
            except ApiError as error:
                log.warning("dropped the Event %r: %s", event["message"], error)
