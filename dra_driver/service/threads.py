"""Background threads, and the means to wake and stop them."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Supervisor:
    """Supervisor runs a process's loops, and remembers any that died so that /healthz can fail."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._deaths: list[str] = []

    def spawn(self, name: str, target: Callable[[], object]) -> threading.Thread:
        def run() -> None:
            try:
                target()
            except Exception as error:
                log.exception("thread %s died", name)
                self._deaths.append(f"thread {name} died: {error!r}")

        # Daemons, because a thread blocked in the kernel or on a watch must not delay the exit.
        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread

    def loop(self, name: str, run: Callable[[threading.Event], object]) -> None:
        """Spawns a loop that runs until the event that it is given is set."""
        self.spawn(name, lambda: run(self.stopping))

    def stop_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            # From a thread, since the handler may interrupt code that holds the event's lock.
            signal.signal(number, lambda *_: threading.Thread(target=self.stopping.set).start())

    def deaths(self) -> list[str]:
        return list(self._deaths)


class Signal:
    """Signal says that something changed, but not what. Each listener then looks for itself."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: tuple[threading.Event, ...] = ()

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

    def send(self) -> None:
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
