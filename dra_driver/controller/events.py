"""Level-triggered Events: reconcilers set the desired Events, and only changes are written."""

import hashlib
import logging
import math
import random
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterable
from http import HTTPStatus
from typing import NamedTuple

import prometheus_client

from dra_driver.kube import events
from dra_driver.kube.client import CLAIMS, EVENTS, ApiError, Client, Object
from dra_driver.kube.objects import Event
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import DRIVER, Ref
from dra_driver.runtime.logs import one_line

log = logging.getLogger(__name__)

COMPONENT = "rdma-dra-controller"
_TOPIC_ANNOTATION, _TIME_ANNOTATION = f"{DRIVER}/topic", f"{DRIVER}/told-at"
_PER_SECOND = 20
FAILED, RECOVERED = _DEVICE_REASONS = "RdmaDeviceFailed", "RdmaDeviceRecovered"
# The rate limit for each namespace's other Events.
_NAMESPACE_BURST, _NAMESPACE_PER_SECOND = 200, 2
# For each topic: this many at once, and then one in each interval.
_BURST, _INTERVAL_SECONDS = 6, 300.0
# The API server drops an Event after an hour, so a warning that still holds is repeated.
_REPEAT_SECONDS = 3000.0
_MEMORY_SECONDS = 3600.0

_WRITTEN = prometheus_client.Counter("rdma_dra_controller_events", "Events written", ["reason"])

Topic = tuple[str, str]  # the subject's UID, and what about it


class DesiredEvent(NamedTuple):
    """DesiredEvent is a current fact about an object, to be reported as an Event."""

    kind: str
    subject: Ref
    about: str  # A later Event with the same subject and `about` replaces this one.
    reason: str
    message: str
    warning: bool = True  # else it is written only to follow a warning
    api_version: str = ""  # Needed unless the subject is a pod, a Node or of DRA's API group.
    grave: bool = False  # A failure of the fabric, which no tenant can cause.

    @property
    def goes_first(self) -> bool:
        """Returns whether it skips the queue, and its namespace's rate limit."""
        return self.grave or self.reason in _DEVICE_REASONS

    @property
    def topic(self) -> Topic:
        return self.subject.uid, self.about

    @property
    def event_name(self) -> str:
        """Returns the same name for the same text, so that a repeat only raises the count."""
        words = "\n".join((*self.topic, self.reason, self.message)).encode(errors="replace")
        return f"{self.subject.name[:200].rstrip('.-')}.{hashlib.sha256(words).hexdigest()[:16]}"


class _LastWritten(NamedTuple):
    event_name: str = ""
    warning: bool = False
    at: float = -math.inf  # `at` and `rested_at` are by the monotonic clock.
    rested_at: float = -math.inf  # When the topic's burst allowance is full again.
    stamp: float = 0  # The Unix time on the Event. It never decreases within a topic.


class EventWriter:
    """EventWriter writes each new desired Event, and repeats a warning before it expires."""

    def __init__(self, client: Client) -> None:
        self.queue = WorkQueue[Topic]("events", self._lane)
        self._client = client
        self._lock = threading.Lock()
        self._topics: dict[Hashable, frozenset[Topic]] = {}
        self._namespaces: dict[str, float] = {}  # When each burst allowance is full again.
        self._wanted: dict[Topic, DesiredEvent] = {}
        self._once: set[Topic] = set()  # These leave `_wanted` when they are written.
        self._last_written: dict[Topic, _LastWritten] = {}
        self._subjects: Counter[str] = Counter()  # of `_last_written`, for each `about`

    def recall(self) -> None:
        """Reads the Events of earlier leaders, so that a failover does not repeat them."""
        last: dict[Topic, _LastWritten] = {}
        for event in self._client.list(EVENTS, fieldSelector=f"source={COMPONENT}"):
            about = event["metadata"].get("annotations", {}).get(_TOPIC_ANNOTATION, "")
            topic = event["involvedObject"].get("uid", ""), about
            if (stamp := _time_of(event)) >= last.get(topic, _LastWritten()).stamp:
                at = time.monotonic() - max(0, time.time() - stamp)
                warning = event.get("type") == "Warning"
                last[topic] = _LastWritten(event["metadata"]["name"], warning, at, stamp=stamp)
        self._last_written, self._subjects = last, Counter(about for _, about in last)
        for topic in last:
            self.queue.add_after(topic, _MEMORY_SECONDS)

    def set(self, owner: Hashable, items: Iterable[DesiredEvent], *, urgent: bool = False) -> None:
        """Replaces all desired Events of `owner`. It never blocks."""
        with self._lock:
            cut = (each._replace(message=one_line(each.message)) for each in items)
            wanted = {each.topic: each for each in cut if self._matters(each)}
            for topic in self._topics.pop(owner, frozenset()) - wanted.keys():
                self._wanted.pop(topic, None)
            if wanted:
                self._topics[owner] = frozenset(wanted)
            for topic, desired in wanted.items():
                if self._wanted.get(topic) != desired:
                    self._wanted[topic] = desired
                    self.queue.add(topic, first=urgent)

    def write_once(self, event: DesiredEvent) -> None:
        """Reports something that happened, and so is never repeated. It never blocks."""
        with self._lock:
            self._wanted[event.topic] = event._replace(message=one_line(event.message))
            self._once.add(event.topic)
            self.queue.add(event.topic)

    def has_warned(self, about: str) -> bool:
        """Returns whether a warning with this `about` was recently written for any subject."""
        return about in self._subjects

    def warnings(self) -> list[DesiredEvent]:
        """Returns the warnings that hold now."""
        with self._lock:
            wanted = self._wanted.items()
            return [each for topic, each in wanted if each.warning and topic not in self._once]

    def run(self, stop: threading.Event) -> None:
        def reconcile(topic: Topic) -> None:
            if self._reconcile(topic):
                stop.wait(1 / _PER_SECOND)

        self.queue.run(stop, reconcile)

    def _lane(self, topic: Topic) -> tuple[int, str]:
        """Puts first the Events that no tenant can cause. Namespaces then take turns."""
        if not (desired := self._wanted.get(topic)):
            return 2, ""
        return int(not desired.goes_first), desired.subject.namespace

    def _take_turn(self, namespace: str, now: float) -> float:
        """Spends one of the namespace's Events and returns 0, or returns when to ask again."""
        rested_at = max(self._namespaces.get(namespace, now), now)
        if rested_at - now > _NAMESPACE_BURST / _NAMESPACE_PER_SECOND:
            return now + random.uniform(1, 30)
        self._namespaces = {name: at for name, at in self._namespaces.items() if at > now}
        self._namespaces[namespace] = rested_at + 1 / _NAMESPACE_PER_SECOND
        return 0

    def _matters(self, desired: DesiredEvent) -> bool:
        """Drops a Normal Event that follows no warning, so healthy claims use no memory."""
        topic = desired.topic
        return desired.warning or topic in self._wanted or topic in self._last_written

    def _reconcile(self, topic: Topic) -> bool:
        """Returns whether it wrote an Event."""
        desired, now = self._wanted.get(topic), time.monotonic()
        last = self._last_written.get(topic, _LastWritten())
        if desired is None or not (desired.warning or last.warning):
            if now - last.at < _MEMORY_SECONDS:
                self.queue.add_after(topic, last.at + _MEMORY_SECONDS - now)
            else:
                self._forget(topic)
            return False
        due = last.rested_at - (_BURST - 1) * _INTERVAL_SECONDS
        if desired.event_name == last.event_name:
            due = max(due, last.at + _REPEAT_SECONDS)
        if now >= due and not desired.goes_first:
            due = self._take_turn(desired.subject.namespace, now)
        if now < due:
            self.queue.add_after(topic, due - now)
            return False
        if topic not in self._last_written:  # before the write, as a recovery may come during it
            self._last_written[topic] = last
            self._subjects[desired.about] += 1
        stamp = max(time.time(), last.stamp + 0.001)
        self._write(desired, stamp)
        with self._lock:
            if topic in self._once:
                self._once.remove(topic)
                del self._wanted[topic]
        rested_at = max(last.rested_at, now) + _INTERVAL_SECONDS
        self._last_written[topic] = _LastWritten(
            desired.event_name, desired.warning, now, rested_at, stamp
        )
        self.queue.add_after(topic, _REPEAT_SECONDS)
        return True

    def _forget(self, topic: Topic) -> None:
        if self._last_written.pop(topic, None):
            self._subjects[topic[1]] -= 1
            if not self._subjects[topic[1]]:
                del self._subjects[topic[1]]

    def _write(self, desired: DesiredEvent, now: float) -> None:
        event = _manifest(desired, now)
        try:
            self._create_or_count(event)
        except ApiError as error:
            if error.transient or error.status == HTTPStatus.UNAUTHORIZED:
                raise
            # Such as in a namespace that is being deleted.
            log.warning("dropped the Event %r: %s", desired.message, error)
        else:
            _WRITTEN.labels(desired.reason).inc()
            log.info("%s %s: %s", desired.kind, str(desired.subject).lstrip("/"), desired.message)

    def _create_or_count(self, event: Object) -> None:
        try:
            self._client.create(EVENTS, event)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            metadata = event["metadata"]
            old = self._client.get(EVENTS, metadata["name"], metadata["namespace"])
            again = {"count": old.get("count", 1) + 1, "lastTimestamp": event["lastTimestamp"]}
            self._client.merge(EVENTS, {"metadata": metadata, **again})


def _manifest(desired: DesiredEvent, now: float) -> Object:
    ref = desired.subject
    usual = "v1" if desired.kind in ("Pod", "Node") else CLAIMS.api_version
    subject = {
        "apiVersion": desired.api_version or usual,
        "kind": desired.kind,
        **{"namespace": ref.namespace, "name": ref.name, "uid": ref.uid},
    }
    source = {"component": COMPONENT}
    event = events.manifest(subject, desired.reason, desired.message, desired.warning, source)
    # lastTimestamp has whole seconds, too coarse to tell a failure from the recovery after it.
    notes = {_TOPIC_ANNOTATION: desired.about, _TIME_ANNOTATION: f"{now:.3f}"}
    event["metadata"] |= {"name": desired.event_name, "annotations": notes}
    return event


def _time_of(event: Event) -> float:
    try:
        return float(event["metadata"]["annotations"][_TIME_ANNOTATION])
    except (KeyError, ValueError):
        return 0
