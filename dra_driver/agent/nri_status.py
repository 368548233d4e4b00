"""Whether the container runtime is telling the agent about every pod, through NRI."""

import logging
import threading

from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

# A runtime restarts within this time, and the kubelet waits longer than this for a prepare.
GRACE_SECONDS = 10.0
_NOT_YET = "NRI is not connected yet, as the agent is starting"


class NriStatus:
    """NriStatus rides out a restart of the runtime.

    For a grace period after the connection breaks, devices stay on offer and a call that needs NRI
    waits for it. So a restart costs no write to the API server, and refuses no pod.
    """

    def __init__(self, clock: Clock) -> None:
        self.changed = Signal()
        self.tried = threading.Event()  # Set once the first attempt to connect has an outcome.
        self._clock = clock
        self._connected = threading.Event()
        self._last_error = LastError(log, initially=_NOT_YET)
        self._grace_ends = clock.now() + GRACE_SECONDS

    @property
    def problem(self) -> str:
        """Returns "" while NRI is connected, and otherwise the cause and the cure."""
        return self._last_error.problem

    @property
    def lasting_problem(self) -> str:
        return self.problem if self._clock.now() >= self._grace_ends else ""

    def wait(self) -> None:
        """Returns once NRI is connected or the grace period has ended."""
        self._clock.wait(self._connected, max(0, self._grace_ends - self._clock.now()))

    def set_connected(self) -> None:
        self._last_error.clear()
        self._connected.set()
        self.tried.set()
        self.changed.send()

    def set_disconnected(self, problem: str) -> None:
        if problem == self.problem:
            return
        if self._connected.is_set():
            self._grace_ends = self._clock.now() + GRACE_SECONDS
        elif not self.tried.is_set():  # A runtime that never answered is not restarting.
            self._grace_ends = self._clock.now()
        self._connected.clear()
        self._last_error.set(problem)
        self.tried.set()
        self.changed.send()
