"""Runs reads that may block in the kernel, so that one stuck device holds up no other."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE_SECONDS = 0.1


class Prober(Generic[T]):
    """Runs jobs one after another on a worker, and leaves the worker behind when a job blocks.

    A blocked read cannot be interrupted. So a key gets no new job until its last one returns,
    which caps the threads at one a device.
    """

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._queue: deque[tuple[str, Callable[[], T]]] = deque()
        self._running: dict[str, float] = {}
        self._results: dict[str, T] = {}

    def run(self, jobs: Mapping[str, Callable[[], T]], linger: float = 0) -> dict[str, T]:
        """The results that are in, late ones from earlier calls included.

        A job that is slow gets up to `linger` more seconds after the others are done.
        """
        with self._lock:
            self._queue.extend(job for job in jobs.items() if job[0] not in self._running)
            stuck_before = set(self._running)
            while self._queue:
                threading.Thread(target=self._work, name="sysfs", daemon=True).start()
                self._wait_while_progressing(stuck_before)
            self._lock.wait_for(lambda: self._running.keys() <= stuck_before, linger)
            results, self._results = self._results, {}
        return {key: result for key, result in results.items() if key in jobs}

    def blocked_for(self, key: str) -> float:
        started = self._running.get(key)
        return 0 if started is None else time.monotonic() - started

    def _wait_while_progressing(self, stuck_before: set[str]) -> None:
        def finished() -> bool:
            return not self._queue and self._running.keys() <= stuck_before

        while not self._lock.wait_for(finished, _PATIENCE_SECONDS):
            newest = max(self._running.values(), default=time.monotonic())
            if time.monotonic() - newest >= _PATIENCE_SECONDS:
                return

    def _work(self) -> None:
        with self._lock:
            while self._queue:
                key, job = self._queue.popleft()
                self._running[key] = time.monotonic()
                self._lock.release()
                try:
                    result = [job()]
                except Exception:  # one odd device must not hide the others
                    log.exception("cannot read %s", key)
                    result = []
                finally:
                    self._lock.acquire()
                del self._running[key]
                self._results.update((key, value) for value in result)
            self._lock.notify_all()
