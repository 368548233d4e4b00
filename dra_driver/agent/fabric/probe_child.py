"""The child process that sends and answers probes. `prober` runs it, and reads what it finds.

Standard input is a two-way socket with one JSON document in each message. The process exits when
the socket closes. Calls that can block in a NIC's driver, such as opening it, run in threads.
"""

import contextlib
import errno
import json
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dra_driver.agent.fabric.probe_session import Session
from dra_driver.fabric.api import POD, BandwidthTest, PathTest, without_pod
from dra_driver.fabric.probe.pinger import MESSAGE_BYTES, TICK_SECONDS, ProbeResult
from dra_driver.host.rdma import host_view
from dra_driver.host.rdma.endpoint import Endpoint, Port, identity
from dra_driver.host.rdma.verbs import NoProviderError

_STARTING = "its prober is starting"
_BEAT_TICKS, _TOTALS_TICKS, _ADDRESS_TICKS = 4, 20, 40
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 30.0


class _Nic:
    """_Nic takes one endpoint through its states: opening, probing, closing, waiting to retry."""

    def __init__(self, loop: "Loop", device: str) -> None:
        self.live: Session | None = None
        self._loop, self._device = loop, device
        self._problem = _STARTING
        self._config: dict[str, Any] = {}
        self._port: Port | None = None
        self._working = False
        self._opened: Endpoint | OSError | None = None
        self._due, self._pause = 0.0, _FIRST_RETRY_SECONDS
        self._tried: tuple[Port, int] | None = None  # The port last opened, and its identity then.
        self._had_conflict = False

    @property
    def finished(self) -> bool:
        return not (self._port or self.live or self._working or self._opened)

    def configure(self, config: dict[str, Any]) -> None:
        """An empty config closes the endpoint."""
        self._config, port = config, Port(*config["port"]) if config else None
        if self.live and port != self.live.endpoint.port:
            self._close()
        if port != self._port:
            self._port, self._problem = port, _STARTING
            self._due, self._pause = 0.0, _FIRST_RETRY_SECONDS
        if self.live:
            tests = {name: PathTest(*each) for name, each in config["tests"].items()}
            self.live.configure(config["peers"], tests)
            orders = {name: BandwidthTest(*each) for name, each in config["bandwidth"].items()}
            self._guard(lambda session: session.order(orders))
            self._guard(lambda session: session.pinger.start_tests())

    def advance(self) -> None:
        """Takes over what a thread has opened, and starts to open if that is due."""
        self._guard(Session.send_news)
        if self._working:
            return
        opened, self._opened = self._opened, None
        if isinstance(opened, Endpoint):
            self._begin(opened)
        elif opened and self._tried and self._tried[0] == self._port:
            self._fail(opened)
        if self._port and not (self.live or self._working) and self._is_due(self._port):
            self._tried = self._port, identity(self._port.uverbs)
            self._work(self._open, self._port)

    def tick(self, number: int) -> None:
        self._guard(Session.tick)
        if self.live and number % _ADDRESS_TICKS == 0:
            self._pause = _FIRST_RETRY_SECONDS
            self._guard(lambda session: session.endpoint.check_address())

    def result(self) -> ProbeResult:
        return self.live.result() if self.live else ProbeResult(problem=self._problem)

    def totals(self) -> dict[str, Any]:
        paths = self.live.pinger.paths.items() if self.live else ()
        return {peer: (path.answered, path.lost, path.seconds) for peer, path in paths}

    def _is_due(self, port: Port) -> bool:
        if self._due == math.inf:
            return self._tried != (port, identity(port.uverbs))
        return time.monotonic() >= self._due

    def _open(self, port: Port) -> None:
        try:
            self._opened = Endpoint(port, check_conflict=self._had_conflict)
        except OSError as error:
            self._opened = error

    def _begin(self, endpoint: Endpoint) -> None:
        self._had_conflict, self._due = False, 0.0
        self.live = Session(endpoint, lambda: self._loop.probe_bytes[self._device], self._loop.wake)
        self._loop.watch(endpoint.pair.descriptor, lambda: self._guard(self._receive))
        self._loop.watch(endpoint.pair.event_descriptor, lambda: self._guard(self._event))
        self.configure(self._config)

    def _guard(self, action: Callable[[Session], None]) -> None:
        if not (session := self.live):
            return
        before = session.endpoint.received_bytes
        try:
            action(session)
        except OSError as error:
            self._close()
            self._fail(error)
        self._loop.probe_bytes[self._device] += session.endpoint.received_bytes - before

    def _receive(self, session: Session) -> None:
        session.endpoint.pair.rearm()
        session.receive()

    def _event(self, session: Session) -> None:
        self._loop.send({"event": session.endpoint.port.device})
        session.endpoint.pair.take_event()
        session.endpoint.check_address()

    def _close(self) -> None:
        assert self.live
        session, self.live = self.live, None
        pair = session.endpoint.pair
        self._loop.unwatch(pair.descriptor, pair.event_descriptor)
        self._work(session.close)

    def _fail(self, error: OSError) -> None:
        self._problem = str(error.strerror)
        self._had_conflict |= error.errno == errno.EADDRINUSE
        # Each search for a missing provider makes libibverbs print warnings for every such NIC.
        lasting = isinstance(error, NoProviderError)
        self._due = math.inf if lasting else time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LAST_RETRY_SECONDS)

    def _work(self, action: Callable[..., None], *arguments: object) -> None:
        def work() -> None:
            try:
                action(*arguments)
            finally:
                self._working = False
                self._loop.wake()

        self._working = True
        threading.Thread(target=work).start()


class Loop:
    """Loop sleeps until a datagram, a message from the agent, a thread's end or a tick."""

    def __init__(self, agent: socket.socket) -> None:
        self.probe_bytes: Counter[str] = Counter()  # What each NIC's endpoints have received.
        self._agent = agent
        self._woken = os.eventfd(0)
        self._poller = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._nics: dict[str, _Nic] = {}
        self._last_sent: object = None
        self._serial = 0
        self.watch(agent.fileno(), self._read_configs)
        self.watch(self._woken, self._take_work)

    def wake(self) -> None:
        os.eventfd_write(self._woken, 1)

    def watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        self._handlers[descriptor] = handler
        self._poller.register(descriptor, select.EPOLLIN)

    def unwatch(self, *descriptors: int) -> None:
        for descriptor in descriptors:
            del self._handlers[descriptor]
            self._poller.unregister(descriptor)

    def send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(BlockingIOError):  # Peers get answers even if the agent is stuck.
            self._agent.send(json.dumps(message).encode(), socket.MSG_DONTWAIT)

    def run(self) -> None:
        ticks, due = 0, time.monotonic()
        while True:
            for descriptor, _ in self._poller.poll(max(0, due - time.monotonic())):
                if handler := self._handlers.get(descriptor):
                    handler()
            if (now := time.monotonic()) >= due:
                ticks, due = ticks + 1, now + TICK_SECONDS
                self._tick(ticks)

    def _read_configs(self) -> None:
        if not (message := self._agent.recv(MESSAGE_BYTES)):
            raise ConnectionResetError
        document = json.loads(message)
        self._serial, configs = document["serial"], document["nics"]
        for name in configs.keys() - self._nics.keys():
            self._nics[name] = _Nic(self, without_pod(name))
        for name, nic in self._nics.items():
            nic.configure(configs.get(name, {}))
        self._advance()
        self._report(time.monotonic())

    def _take_work(self) -> None:
        os.eventfd_read(self._woken)
        self._advance()
        self._report(time.monotonic())

    def _advance(self) -> None:
        for name, nic in list(self._nics.items()):
            nic.advance()
            if nic.finished:
                del self._nics[name]

    def _tick(self, number: int) -> None:
        started = time.monotonic()
        self._advance()
        for nic in self._nics.values():
            nic.tick(number)
        for _, host, pod in self._pairs():
            if pod.answered and host.pinger.silent:
                host.pinger.note_traffic(False)
        self._report(started, beat=number % _BEAT_TICKS == 0, totals=number % _TOTALS_TICKS == 0)

    def _pairs(self) -> Iterator[tuple[str, Session, Session]]:
        """Yields each NIC that is probed both from the host's address and from a pod's."""
        for name, nic in self._nics.items():
            if nic.live and (pod := self._nics.get(name + POD)) and pod.live:
                yield name, nic.live, pod.live

    def _report(self, at: float, *, beat: bool = False, totals: bool = False) -> None:
        nics = {name: nic.result() for name, nic in self._nics.items()}
        for name, _, _ in self._pairs():
            if nics[name].outage_id or nics[name].loss_id:  # One cause is one fault.
                nics[name + POD] = nics[name + POD]._replace(outage_id="", loss_id="")
        if (self._serial, nics) == self._last_sent and not beat:
            return
        message = {"at": at, "serial": self._serial, "nics": nics}
        if totals:
            message["totals"] = {name: nic.totals() for name, nic in self._nics.items()}
        self._last_sent = self._serial, nics
        self.send(message)


def main(root: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    agent = socket.socket(fileno=sys.stdin.fileno())
    try:
        with host_view.entered(root):
            Loop(agent).run()
    except ConnectionError:
        os._exit(0)  # The kernel frees the queue pairs, even if a thread is stuck in a driver.
    except OSError as error:
        sys.exit(f"the prober cannot run, as {error.strerror}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
