"""List, then watch: a local copy of a set of objects."""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any, Generic, TypeVar

from dra_driver.kube.client import ApiError, Client, Resource, retry_forever
from dra_driver.kube.objects import Stored
from dra_driver.runtime.exhaustion import raise_if_ours
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

T = TypeVar("T")
S = TypeVar("S", bound=Stored)
Key = tuple[str, str]  # namespace and name
Listener = Callable[[Key, T | None, T | None], None]

_WATCH_SECONDS = (300, 600)  # spread, so that a cluster's watches do not renew together
_STEADY_SECONDS = 1.0
_CATCH_UP_SECONDS = 1
_NO_OBJECT = "metadata.name=-"  # a field selector


class Informer(Generic[T]):
    """Informer keeps `digest(object)` for each object, and nothing for one whose digest is None.

    Whenever a digest changes, `on_change(key, old, new)` and then each later listener runs on the
    informer's thread.
    """

    def __init__(
        self,
        client: Client,
        resource: Resource[S],
        digest: Callable[[S], T | None],
        on_change: Listener[T] = lambda *_: None,
        *,
        namespace: str = "",
        **selectors: str,
    ) -> None:
        self.name = resource.plural
        self.synced = threading.Event()  # set after the first list
        self.current = False  # false while the copy may be behind
        self.last_error = LastError(log, f"watching {resource.plural} again")
        self.on_list: Callable[[], None] = lambda: None
        self.on_not_found: Callable[[], None] = lambda: None  # The kind is not served any more.
        self.resource: Resource[Any] = resource
        self._client = client
        self._digest: Callable[[Any], T | None] = digest
        self._listeners = [on_change]
        self._namespace = namespace
        self._selectors = selectors
        self._items: dict[Key, T] = {}
        self._version = ""

    def listen(self, listener: Listener[T]) -> None:
        self._listeners.append(listener)

    def get(self, key: Key) -> T | None:
        return self._items.get(key)

    def items(self) -> dict[Key, T]:
        return self._items.copy()

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            retry_forever(lambda: self._follow(stop), stop, self.last_error)

    def _follow(self, stop: threading.Event) -> None:
        """Returns if the watch held for a while, which resets the back-off."""
        started = None
        try:
            if not self._version:
                self._list()
            elif not self.current:
                self._catch_up(stop)
            started = time.monotonic()
            self._watch(stop, random.randint(*_WATCH_SECONDS))
            if not stop.is_set() and time.monotonic() - started < _STEADY_SECONDS:
                raise ApiError(0, f"the watch of {self.resource.plural} ended at once")
        except ApiError as error:
            self.current = False
            # A server that is away or busy is spared a new list from each of its clients.
            if error.status not in (0, HTTPStatus.TOO_MANY_REQUESTS):
                self._version = ""
            if error.status == HTTPStatus.NOT_FOUND:
                self.on_not_found()
            if started is None or time.monotonic() - started < _STEADY_SECONDS:
                raise
            if error.status != HTTPStatus.GONE:
                log.info("the watch of %s broke: %s", self.resource.plural, error)
                time.sleep(random.uniform(0, 0.5))

    def _list(self) -> None:
        unseen = set(self._items)
        for page in self._client.pages(self.resource, self._namespace, **self._selectors):
            for item in page["items"] or ():
                unseen.discard(_key(item))
                self._store(_key(item), self._read(item))
        for key in unseen:
            self._store(key, None)
        self._version = page["metadata"]["resourceVersion"]
        self.current = True
        self.synced.set()
        self.last_error.clear()
        self.on_list()

    def _catch_up(self, stop: threading.Event) -> None:
        """Reads what a broken watch has missed. The copy is current only after that."""
        # After a restore of etcd our version may be in the future. A watch would wait for it in
        # silence, but this list of nothing fails.
        since = {"resourceVersion": self._version, "resourceVersionMatch": "NotOlderThan"}
        list(self._client.pages(self.resource, self._namespace, fieldSelector=_NO_OBJECT, **since))
        started = time.monotonic()
        self._watch(stop, _CATCH_UP_SECONDS)
        if time.monotonic() - started < _CATCH_UP_SECONDS:  # It may have been cut short.
            self._list()
            return
        self.current = True
        self.last_error.clear()
        self.on_list()

    def _watch(self, stop: threading.Event, seconds: int) -> None:
        for event in self._client.watch(
            self.resource, self._namespace, self._version, seconds, **self._selectors
        ):
            if stop.is_set():
                return
            item = event["object"]
            if event["type"] != "BOOKMARK":
                self._store(_key(item), None if event["type"] == "DELETED" else self._read(item))
            self._version = item["metadata"]["resourceVersion"]

    def _read(self, item: Stored) -> T | None:
        """Keeps what we last knew of an object that cannot be read, so that it stops no watch."""
        try:
            return self._digest(item)
        except Exception as error:
            raise_if_ours(error)
            log.warning("cannot read %s %s: %r", self.resource.plural, "/".join(_key(item)), error)
            return self._items.get(_key(item))

    def _store(self, key: Key, new: T | None) -> None:
        old = self._items.get(key)
        if new == old:
            return
        if new is None:
            del self._items[key]
        else:
            self._items[key] = new
        for listener in self._listeners:
            listener(key, old, new)


def _key(item: Stored) -> Key:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]


class _WithdrawnError(Exception):
    """The cluster has stopped serving every version of an optional kind."""


class OptionalInformer(Generic[T]):
    """OptionalInformer follows a kind that a cluster may lack, and has no items while it does."""

    def __init__(
        self,
        client: Client,
        versions: Sequence[Resource[S]],
        digest: Callable[[S], T | None],
        on_change: Callable[[], None],
        *,
        look_every: float,
        **selectors: str,
    ) -> None:
        self.settled = threading.Event()  # It has listed the kind, or has found it absent.
        self.listeners: list[Listener[T]] = []
        self._client = client
        self._versions: Sequence[Resource[Any]] = versions
        self._digest: Callable[[Any], T | None] = digest
        self._on_change = on_change
        self._look_every = look_every
        self._selectors = selectors
        self._informer: Informer[T] | None = None

    @property
    def served(self) -> bool:
        return bool(self._informer and self._informer.synced.is_set())

    @property
    def current(self) -> bool:
        return bool(self._informer and self._informer.current)

    def get(self, key: Key) -> T | None:
        return self._informer.get(key) if self._informer else None

    def items(self) -> dict[Key, T]:
        return self._informer.items() if self._informer else {}

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            # A loop that is started again keeps its informer, as a new one would say "not served".
            if informer := self._informer or self._look(stop):
                with contextlib.suppress(_WithdrawnError):
                    informer.run(stop)
            else:
                self._settle()
                stop.wait(self._look_every)

    def _find(self) -> Resource[Any] | None:
        return self._client.first_served(self._versions, required=True, **self._selectors)

    def _look(self, stop: threading.Event) -> Informer[T] | None:
        if resource := retry_forever(self._find, stop, LastError(log)):
            informer = Informer(self._client, resource, self._digest, self._tell, **self._selectors)
            informer.on_list = self._settle
            informer.on_not_found = partial(self._look_again, informer)
            self._informer = informer
        return self._informer

    def _look_again(self, informer: Informer[T]) -> None:
        """An upgrade can move the kind to another version. Its items stay until that is listed."""
        if resource := self._find():
            informer.resource = resource
            return
        self._informer = None
        for key, old in informer.items().items():
            self._tell(key, old, None)
        raise _WithdrawnError

    def _tell(self, key: Key, old: T | None, new: T | None) -> None:
        for listener in self.listeners:
            listener(key, old, new)
        self._on_change()

    def _settle(self) -> None:
        self.settled.set()
        self._on_change()
