"""A queue of keys to reconcile, after client-go's."""

import heapq
import itertools
import logging
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from dra_driver.kube.client import ApiError
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
Lane = tuple[int, str]

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.2, 15.0
_RETRIES_PER_SECOND = 10  # over all keys, so that a long queue does not hammer a sick server
_STOP_CHECK_SECONDS = 5.0


class WorkQueue(Generic[K]):
    """WorkQueue holds a key at most once, however often it is added. One thread runs it."""

    def __init__(self, name: str, lane: Callable[[K], Lane] = lambda _: (0, "")) -> None:
        """`lane` gives a key's rank and tenant. Lower ranks go first, and tenants take turns."""
        self._lane = lane
        self.name = name
        self.retries = 0
        self._last_error = LastError(log, f"the {name} queue is moving again")
        self._changed = threading.Condition()
        self._ready: dict[K, Lane] = {}
        self._lanes: dict[int, OrderedDict[str, OrderedDict[K, None]]] = {}
        self._due: dict[K, float] = {}
        self._timers: list[tuple[float, int, K]] = []  # a heap; entries unlike `_due` are void
        self._order = itertools.count()
        self._delays: dict[K, float] = {}

    def __len__(self) -> int:
        """Returns how many keys are ready now."""
        return len(self._ready)

    def add(self, key: K, *, first: bool = False) -> None:
        with self._changed:
            keys = self._enqueue(key)
            if first:
                keys.move_to_end(key, last=False)
            self._changed.notify()

    def add_after(self, key: K, seconds: float) -> None:
        """The earliest wish wins, so a stream of calls cannot put a key off for ever."""
        due = time.monotonic() + seconds
        with self._changed:
            if key not in self._due or due < self._due[key]:
                self._due[key] = due
                heapq.heappush(self._timers, (due, next(self._order), key))
                self._changed.notify()

    def run(self, stop: threading.Event, reconcile: Callable[[K], None]) -> None:
        """A key whose `reconcile` raises ApiError comes back later, and later each time."""
        while (key := self._take(stop)) is not None:
            try:
                reconcile(key)
            except ApiError as error:
                self._last_error.set(str(error))
                self._retry(key)
                stop.wait(max(error.retry_after, 1 / _RETRIES_PER_SECOND))
            except BaseException:
                self._retry(key)  # The loop may be started again, and must not lose this key.
                raise
            else:
                if self._delays.pop(key, None) and not self._delays:
                    self._last_error.clear()

    def _enqueue(self, key: K) -> OrderedDict[K, None]:
        rank, tenant = lane = self._lane(key)
        if self._ready.get(key, lane) != lane:
            self._remove(key)
        self._ready[key] = lane
        keys = self._lanes.setdefault(rank, OrderedDict()).setdefault(tenant, OrderedDict())
        keys[key] = None
        return keys

    def _dequeue(self) -> K:
        tenants = self._lanes[min(self._lanes)]
        tenant, keys = next(iter(tenants.items()))
        tenants.move_to_end(tenant)
        self._remove(key := next(iter(keys)))
        return key

    def _remove(self, key: K) -> None:
        rank, tenant = self._ready.pop(key)
        tenants = self._lanes[rank]
        del tenants[tenant][key]
        if not tenants[tenant]:
            del tenants[tenant]
        if not tenants:
            del self._lanes[rank]

    def _retry(self, key: K) -> None:
        self.retries += 1
        delay = self._delays.get(key, _FIRST_RETRY_SECONDS)
        self._delays[key] = min(2 * delay, _LAST_RETRY_SECONDS)
        self.add_after(key, random.uniform(delay / 2, delay))

    def _take(self, stop: threading.Event) -> K | None:
        with self._changed:
            while not stop.is_set():
                now = time.monotonic()
                while self._timers and self._timers[0][0] <= now:
                    due, _, key = heapq.heappop(self._timers)
                    if self._due.get(key) == due:
                        del self._due[key]
                        self._enqueue(key)
                if self._ready:
                    return self._dequeue()
                wait = self._timers[0][0] - now if self._timers else _STOP_CHECK_SECONDS
                self._changed.wait(min(wait, _STOP_CHECK_SECONDS))
        return None
