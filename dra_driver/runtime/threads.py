"""Background threads, and the means to wake and stop them."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dra_driver.runtime import exhaustion

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_STALL_SECONDS = 3.0


class Supervisor:
    """Supervisor runs a process's loops, and remembers any that died so that /healthz can fail."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._deaths: list[str] = []
        self._stalled: dict[str, tuple[str, float]] = {}

    def spawn(self, name: str, target: Callable[[], object]) -> threading.Thread:
        """Calls `target` again if it runs out of descriptors, memory or threads."""

        def run() -> None:
            try:
                self._outlast(name, target)
            except Exception as error:
                log.exception("thread %s died", name)
                self._deaths.append(f"thread {name} died: {error!r}")

        # A thread that is blocked in the kernel or on a watch must not delay the exit.
        thread = threading.Thread(target=run, name=name, daemon=True)
        self._outlast(name, thread.start)
        return thread

    def stalls(self) -> list[str]:
        """Returns a line for each loop that has lately lacked the means to do its work."""
        return [text for text, at in self._stalled.copy().values() if _is_recent(at)]

    def _outlast(self, name: str, action: Callable[[], object]) -> None:
        while True:
            try:
                action()
                return
            except Exception as error:
                if not exhaustion.is_ours(error):
                    raise
                text = f"{name} is held up by {error!r}: raise this process's limits"
                if name not in self._stalled or not _is_recent(self._stalled[name][1]):
                    log.warning("%s", text)
                self._stalled[name] = text, time.monotonic()
            if self.stopping.wait(_RETRY_SECONDS):
                return

    def loop(self, name: str, run: Callable[[threading.Event], object]) -> None:
        """Spawns a loop that runs until the event that it is given is set."""
        self.spawn(name, lambda: run(self.stopping))

    def stop_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            # From a thread, since the handler may interrupt code that holds the event's lock.
            signal.signal(number, lambda *_: threading.Thread(target=self.stopping.set).start())

    def deaths(self) -> list[str]:
        return list(self._deaths)


def _is_recent(at: float) -> bool:
    return time.monotonic() - at < _STALL_SECONDS


class Signal:
    """Signal says that something changed, but not what. Each listener then looks for itself."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: tuple[threading.Event, ...] = ()
        self._postponing: set[int] = set()

    def connect(self, wake: threading.Event) -> None:
        with self._lock:
            self._listeners += (wake,)

    @contextmanager
    def connected(self, wake: threading.Event) -> Iterator[None]:
        self.connect(wake)
        try:
            yield
        finally:
            with self._lock:
                self._listeners = tuple(other for other in self._listeners if other is not wake)

    @contextmanager
    def postponed(self, later: Callable[[Callable[[], None]], bool]) -> Iterator[None]:
        """Folds this thread's sends into one, which `later` makes unless it returns False."""
        self._postponing.add(threading.get_ident())
        try:
            yield
        finally:
            self._postponing.discard(threading.get_ident())
            if not later(self.send):
                self.send()

    def send(self) -> None:
        if threading.get_ident() in self._postponing:
            return
        for wake in self._listeners:
            if not wake.is_set():
                wake.set()


def wakeups(
    wake: threading.Event, stop: threading.Event, *, every: float, settle: float = 0
) -> Iterator[None]:
    """Yields at once, then after each `wake` and at least `every` seconds, until `stop`.

    Waiting `settle` seconds after a wake folds a burst into one pass, and keeps that pass from
    competing for the interpreter with the call that caused it.
    """
    while True:
        wake.clear()
        if stop.is_set():
            return
        yield
        if wake.wait(every) and settle:
            stop.wait(settle)
