"""A pool of threads that gives them back after a burst, which the standard library's never does."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 10.0


class Workers(Executor):
    """Workers runs calls on at most `limit` threads. Each ends when it has been idle a while."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._added = threading.Condition()
        self._calls: deque[tuple[Future[Any], Callable[[], object]]] = deque()
        self._threads = self._idle = 0

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Never raises. If no thread can be started, the call waits for one that is running."""
        future: Future[T] = Future()
        with self._added:
            self._calls.append((future, partial(fn, *args, **kwargs)))
            self._added.notify()
        self.start_thread()
        return future

    def start_thread(self) -> None:
        """Starts one if a call needs it. A caller that does not submit again calls this instead."""
        with self._added, contextlib.suppress(RuntimeError):
            if len(self._calls) > self._idle and self._threads < self._limit:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while call := self._take():
            future, work = call
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    def _take(self) -> tuple[Future[Any], Callable[[], object]] | None:
        with self._added:
            self._idle += 1
            self._added.wait_for(lambda: self._calls, _IDLE_SECONDS)
            self._idle -= 1
            if self._calls:
                return self._calls.popleft()
            self._threads -= 1
            return None
