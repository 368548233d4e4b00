"""The time, behind one object that a test can replace."""

import threading
import time


class Clock:
    """Clock is the system's time. Tests pass a subclass that moves only when it is stepped."""

    def now(self) -> float:
        """Returns monotonic seconds, for intervals within this process."""
        return time.monotonic()

    def wall(self) -> float:
        """Returns the Unix time, for what is stored and must outlast a restart."""
        return time.time()

    def wait(self, event: threading.Event, seconds: float) -> None:
        event.wait(seconds)
