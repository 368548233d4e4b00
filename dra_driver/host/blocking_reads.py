"""Runs reads that may block in the kernel, so that one stuck device holds up no other."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from dra_driver.runtime import exhaustion

log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE_SECONDS = 0.1
_IDLE_SECONDS = 15.0  # a worker outlasts the gap between two rescans


class BlockingReads(Generic[T]):
    """BlockingReads runs jobs in turn on a worker, and leaves the worker behind when one blocks.

    A blocked read cannot be interrupted. So a key gets no new job until its last one returns,
    which limits the threads to one for each device.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._work_added = threading.Condition(self._lock)
        self._work_done = threading.Condition(self._lock)
        self._queue: deque[tuple[str, Callable[[], T]]] = deque()
        self._running: dict[str, float] = {}
        self._results: dict[str, T] = {}
        self._workers = 0
        self._trouble: Exception | None = None  # A job lacked descriptors or memory.

    def run(self, jobs: Mapping[str, Callable[[], T]], linger: float = 0) -> dict[str, T]:
        """Returns the results that are in, late ones from earlier calls included.

        A job that is slow gets up to `linger` more seconds after the others are done.
        """
        with self._lock:
            stuck = set(self._running)
            busy = stuck | self._results.keys()  # a new job would be late again, and go stale
            self._queue.extend(job for job in jobs.items() if job[0] not in busy)

            def finished() -> bool:
                return not self._queue and self._running.keys() <= stuck

            hands = 1
            while self._queue:
                while self._workers - len(self._running) < min(hands, len(self._queue)):
                    self._hire()
                self._work_added.notify(hands)
                hands *= 8  # a wedged PF takes all of its VFs with it
                while not self._work_done.wait_for(finished, _PATIENCE_SECONDS):
                    if min(map(self.blocked_for, self._running), default=0) >= _PATIENCE_SECONDS:
                        break
            self._work_done.wait_for(finished, linger)
            if trouble := self._trouble:
                self._trouble = None
                raise trouble
            results, self._results = self._results, {}
        return results

    @property
    def busy(self) -> bool:
        """Returns whether a job has been left behind, and still has not returned."""
        return bool(self._running)

    def uncollected(self) -> set[str]:
        """Returns the keys whose next result will be that of a job from an earlier call."""
        with self._lock:
            return self._running.keys() | self._results.keys()

    def blocked_for(self, key: str) -> float:
        started = self._running.get(key)
        return 0 if started is None else time.monotonic() - started

    def _hire(self) -> None:
        try:
            threading.Thread(target=self._work, name="sysfs", daemon=True).start()
        except RuntimeError:
            self._queue.clear()
            raise
        self._workers += 1

    def _work(self) -> None:
        with self._lock:
            while self._work_added.wait_for(lambda: self._queue, _IDLE_SECONDS):
                key, job = self._queue.popleft()
                self._running[key] = time.monotonic()
                self._lock.release()
                try:
                    result = {key: job()}
                except Exception as error:  # One odd device must not hide the others.
                    if exhaustion.is_ours(error):
                        self._trouble = error
                    else:
                        log.exception("cannot read %s", key)
                    result = {}
                finally:
                    self._lock.acquire()
                del self._running[key]
                self._results |= result
                if not self._queue:
                    self._work_done.notify()
            self._workers -= 1
