"""Whether the container runtime is telling an agent about every container, through NRI."""

import fcntl
import logging
import math
import threading

from dra_driver.agent.state_files import NriRecord
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal
from dra_driver.runtime.state_file import StateFile

log = logging.getLogger(__name__)

GRACE_SECONDS = 10.0  # A runtime restarts within this time, so devices stay on offer meanwhile.
_CREATE_SECONDS = 5.0  # The kubelet creates a container straight after PreStartContainer.
_NOT_YET = "NRI is not connected yet, as the agent is starting"


class NriStatus:
    """NriStatus knows whether NRI is connected now, and whether it has been since the node booted.

    The connected agent holds a lock on `nri.lock`, so that a standby agent knows it too.
    """

    def __init__(self, record: StateFile[NriRecord], boot: str, clock: Clock) -> None:
        self.changed = Signal()
        self.tried = threading.Event()  # Set once the first attempt to connect has an outcome.
        self._record = record
        self._boot = boot
        self._clock = clock
        self._connected = threading.Event()
        self._mutex = threading.Lock()
        self._lock_file = record.path.with_name("nri.lock").open("a")
        self._last_error = LastError(log, initially=_NOT_YET)
        self._last_admitted = -math.inf
        self._grace_ends = clock.now() + GRACE_SECONDS

    @property
    def connected(self) -> bool:
        """Returns whether this agent has the connection."""
        return self._connected.is_set()

    @property
    def required(self) -> bool:
        """Once NRI has served this boot, no container with our devices may start without it."""
        return self._record.value == NriRecord(self._boot) or self._is_any_connected()

    @property
    def problem(self) -> str:
        """Returns "" while an agent on this node is connected, and otherwise the cause and cure."""
        if self._is_any_connected():
            return ""
        way_out = f". If NRI was turned off on purpose, delete {self._record.path}"
        return self._last_error.problem + way_out * self.required

    @property
    def lasting_problem(self) -> str:
        return self.problem if self._clock.now() >= self._grace_ends else ""

    def admit_container(self, seconds: float) -> str:
        """Waits that long for NRI if it is required. Returns why the container may not start."""
        if self.required and self.problem:
            self._clock.wait(self._connected, seconds)
        self._last_admitted = self._clock.now()
        return self.problem * self.required

    def drain(self) -> None:
        """Returns once the runtime has had time to ask about the last admitted container."""
        left = self._last_admitted + _CREATE_SECONDS - self._clock.now()
        self._clock.wait(threading.Event(), max(0, left))

    def set_connected(self) -> None:
        with self._mutex:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)
            self._connected.set()
        self._record.set(NriRecord(self._boot))
        self._last_error.clear()
        self.tried.set()
        self.changed.send()

    def set_disconnected(self, problem: str) -> None:
        if problem == self._last_error.problem:
            return
        if self.connected or not self.tried.is_set():
            # A runtime that has not answered since the boot is not restarting, so gets no grace.
            self._grace_ends = self._clock.now() + GRACE_SECONDS * self.required
        self._last_error.set(problem)
        self.release()
        self.tried.set()

    def release(self) -> None:
        """Stops counting as connected. An agent that is told to stop calls this at once."""
        with self._mutex:
            self._last_error.problem = self._last_error.problem or "the agent is stopping"
            self._connected.clear()
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)
        self.changed.send()

    def _is_any_connected(self) -> bool:
        with self._mutex:
            if self.connected:
                return True
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)
            return False
