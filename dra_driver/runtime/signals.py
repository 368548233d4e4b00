"""How one part of a process wakes another."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
