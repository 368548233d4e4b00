"""Runs the prober as a child process, so that a verbs library cannot crash or stall the agent."""

import contextlib
import json
import logging
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from dra_driver.fabric.api import BandwidthTest, PathTest
from dra_driver.fabric.probe.pinger import MESSAGE_BYTES, ProbeResult
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

_FRESH_SECONDS = 3.0
_STALLED = "its prober is stalled: look for a node that is short of CPU"
_EXIT_SECONDS = 2.0
_SILENT_BEATS, _FIRST_BEATS = 10, 30  # A frozen child is killed, since it could block an unload.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0
_ENVIRONMENT = {
    "RDMAV_ALLOW_DISASSOC_DESTROY": "1",  # Allows closing a device that has been removed.
    "MALLOC_ARENA_MAX": "1",
}


class NicConfig(NamedTuple):
    """NicConfig tells the child how to probe one NIC. `port` has the fields of `endpoint.Port`."""

    port: tuple[str, int, str, str, str, int, str, str, bool]
    peers: Mapping[str, str]
    tests: Mapping[str, PathTest]
    bandwidth: Mapping[str, BandwidthTest] = {}


class Totals(NamedTuple):
    """Totals counts one path's small and full probes, and sums their round trips."""

    answered: Sequence[int]
    lost: Sequence[int]
    seconds: float


_RESULTS, _TOTALS = TypeAdapter(dict[str, ProbeResult]), TypeAdapter(dict[str, dict[str, Totals]])


class Prober:
    """Prober starts the child once there is a NIC to probe. It sends `changed` for new results."""

    def __init__(self, root: Path, on_port_event: Callable[[str], None]) -> None:
        """`on_port_event` gets the kernel's name for a device whose port has changed."""
        self.changed = Signal()
        self.totals: Mapping[str, Mapping[str, Totals]] = {}
        self._root = root
        self._on_port_event = on_port_event
        self._needed = threading.Event()
        self._lock = threading.Condition()
        self._channel: socket.socket | None = None
        self._configs: Mapping[str, NicConfig] = {}
        self._sent: object = None
        self._serial = 0  # Counts the configs sent. The child repeats the last that it has read.
        self._open: set[str] = set()  # The endpoints that the child may have open.
        self._latest: tuple[float, Mapping[str, ProbeResult]] | None = None
        self._last_error = LastError(log, "the prober runs again")

    def configure(self, configs: Mapping[str, NicConfig]) -> None:
        """Never blocks. If the socket is full, the configs go after the child's next message."""
        with self._lock:
            self._configs = configs
            self._flush()
        if configs:
            self._needed.set()

    def wait_closed(self, names: Collection[str], seconds: float) -> bool:
        """Waits until the child has freed these endpoints, which `configure` has left out."""
        with self._lock:
            return self._lock.wait_for(lambda: self._open.isdisjoint(names), seconds)

    def result(self, name: str) -> ProbeResult:
        latest = self._latest
        if self._is_stalled():
            return ProbeResult(problem=_STALLED)
        problem = self._last_error.problem or "its prober is starting"
        return (latest and latest[1].get(name)) or ProbeResult(problem=problem)

    def run(self, stop: threading.Event) -> None:
        pause = _FIRST_RETRY_SECONDS
        self._needed.wait()
        while not stop.is_set():
            started = time.monotonic()
            status = self._run_child(stop)
            if stop.is_set():
                return
            hung = status is None
            ending = "hung, and was killed" if hung else f"ended with status {status}"
            self._last_error.set(f"the prober {ending}, and will be started again")
            self._latest, self.totals = None, {}
            self.changed.send()
            lasted = time.monotonic() - started > _LAST_RETRY_SECONDS
            # Finding a hang takes long enough that it cannot make a tight loop.
            pause = _FIRST_RETRY_SECONDS if lasted or hung else min(2 * pause, _LAST_RETRY_SECONDS)
            stop.wait(pause)

    def _is_stalled(self) -> bool:
        latest = self._latest
        return bool(latest and time.monotonic() - latest[0] > _FRESH_SECONDS)

    def _run_child(self, stop: threading.Event) -> int | None:
        """Returns the child's exit status, or None if it hung."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-m", "dra_driver.agent.fabric.probe_child", str(self._root)]
        environment = os.environ | _ENVIRONMENT
        with ours:
            with theirs:
                child = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)
            log.info("started the prober as process %d", child.pid)
            try:
                with self._lock:
                    self._channel, self._sent = ours, None
                    self._flush()
                hung = self._listen(ours, stop)
            finally:
                with self._lock:
                    self._channel = None
                child.kill()
        try:
            status = child.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:  # It is stuck in a driver, with its devices open.
            return None
        with self._lock:
            self._open.clear()
            self._lock.notify_all()
        return None if hung else status

    def _listen(self, channel: socket.socket, stop: threading.Event) -> bool:
        """Returns whether the child hung. It counts polls, so a stall of the agent is no hang."""
        patience, raw = _FIRST_BEATS, None
        poller = select.poll()
        poller.register(channel, select.POLLIN)
        while patience and not stop.is_set():
            if not poller.poll(1000):
                patience -= 1
                if self._is_stalled():
                    self.changed.send()
                continue
            try:
                message = json.loads(channel.recv(MESSAGE_BYTES))
            except (ValueError, ConnectionError):
                return False
            if "event" in message:
                self._on_port_event(message["event"])
                continue
            patience, before, raw = _SILENT_BEATS, raw, message["nics"]
            same = self._latest and raw == before and not self._is_stalled()
            self._latest = message["at"], _RESULTS.validate_python(raw)
            if "totals" in message:
                self.totals = _TOTALS.validate_python(message["totals"])
            with self._lock:
                if message["serial"] == self._serial:
                    self._open = set(raw)
                    self._lock.notify_all()
                self._flush()
            if not same:
                self._last_error.clear()
                self.changed.send()
        return not patience

    def _flush(self) -> None:
        if self._channel and self._configs != self._sent:
            nics = {name: config._asdict() for name, config in self._configs.items()}
            document = {"serial": self._serial + 1, "nics": nics}
            with contextlib.suppress(OSError):
                self._channel.send(json.dumps(document).encode(), socket.MSG_DONTWAIT)
                self._sent, self._serial = self._configs, self._serial + 1
                self._open.update(nics)
