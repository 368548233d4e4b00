"""The child process that sends and answers probes. `prober` runs it, and reads what it finds.

Standard input is a two-way socket with one JSON document in each message. The process exits when
the socket closes. Calls that can block in a NIC's driver, such as opening it, run in threads.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dra_driver.fabric.api import PathTest
from dra_driver.fabric.probe.pinger import MESSAGE_BYTES, TICK_SECONDS, Pinger, ProbeResult
from dra_driver.host.rdma import host_view
from dra_driver.host.rdma.endpoint import Endpoint, Port

_STARTING = "its prober is starting"
_BEAT_TICKS, _TOTALS_TICKS, _ADDRESS_TICKS = 4, 20, 40
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 30.0


class _Nic:
    """_Nic takes one NIC through its states: opening, probing, closing, and waiting to retry."""

    def __init__(self, loop: "Loop") -> None:
        self.problem = _STARTING
        self.config: dict[str, Any] | None = None
        self.live: tuple[Endpoint, Pinger] | None = None
        self._loop = loop
        self._worker: threading.Thread | None = None
        self._opened: Endpoint | None = None
        self._due, self._pause = 0.0, _FIRST_RETRY_SECONDS
        self._outage_id = ""

    @property
    def finished(self) -> bool:
        return not (self.config or self.live or self._worker)

    def configure(self, config: dict[str, Any] | None) -> None:
        self.config = config
        if not self.live:
            return
        endpoint, pinger = self.live
        if not config or Port(*config["port"]) != endpoint.port:
            self._close(_STARTING)
        else:
            tests = {name: PathTest(*each) for name, each in config["tests"].items()}
            pinger.configure(config["peers"], tests)

    def tick(self, number: int) -> None:
        if self._worker and not self._worker.is_alive():
            self._worker = None
            self._begin()
        if self.live:
            self._guard(self._probe, number % _ADDRESS_TICKS == 0)
        elif self.config and not self._worker and time.monotonic() >= self._due:
            self._work(self._open, Port(*self.config["port"]))

    def result(self) -> ProbeResult:
        if not self.live:
            return ProbeResult(problem=self.problem)
        endpoint, pinger = self.live
        return pinger.result()._replace(network=endpoint.source.network)

    def totals(self) -> dict[str, Any]:
        paths = self.live[1].paths.items() if self.live else ()
        return {peer: (path.answered, path.lost, path.seconds) for peer, path in paths}

    def _open(self, port: Port) -> None:
        try:
            self._opened = Endpoint(port)
        except OSError as error:
            self._fail(str(error.strerror))

    def _begin(self) -> None:
        if not (endpoint := self._opened):
            return
        self._opened = None
        self.live = endpoint, Pinger(endpoint.address, endpoint.send, time.monotonic)
        self._loop.watch(endpoint.pair.descriptor, lambda: self._guard(self._receive, True))
        self._loop.watch(endpoint.pair.event_descriptor, lambda: self._guard(self._event, True))
        self.configure(self.config)

    def _guard(self, action: Callable[[Endpoint, Pinger, bool], None], flag: bool) -> None:
        try:
            if self.live:
                action(*self.live, flag)
        except OSError as error:
            self._close(str(error.strerror))

    def _receive(self, endpoint: Endpoint, pinger: Pinger, woken: bool) -> None:
        if woken:
            endpoint.pair.rearm()
        for arrival in endpoint.receive():
            pinger.receive(*arrival)

    def _event(self, endpoint: Endpoint, *_: object) -> None:
        self._loop.send({"event": endpoint.port.device})
        endpoint.pair.take_event()
        endpoint.check_address()

    def _probe(self, endpoint: Endpoint, pinger: Pinger, check_address: bool) -> None:
        endpoint.check_present()
        endpoint.tidy()
        self._receive(endpoint, pinger, False)
        if endpoint.overflowed:
            endpoint.overflowed = False
            pinger.discard_evidence()
        pinger.tick()
        before, self._outage_id = self._outage_id, pinger.outage_id
        # A changed address also stops all answers, and must not count as an outage.
        if check_address or self._outage_id != before:
            endpoint.check_address()
            self._pause = _FIRST_RETRY_SECONDS

    def _close(self, problem: str) -> None:
        assert self.live
        (endpoint, _), self.live = self.live, None
        self._loop.unwatch(endpoint.pair.descriptor, endpoint.pair.event_descriptor)
        self._fail(problem)
        self._work(endpoint.close)

    def _fail(self, problem: str) -> None:
        self.problem, self._due = problem, time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LAST_RETRY_SECONDS)

    def _work(self, action: Callable[..., None], *arguments: object) -> None:
        self._worker = threading.Thread(target=action, args=arguments)
        self._worker.start()


class Loop:
    """Loop sleeps until a datagram, a message from the agent or the next tick."""

    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._poller = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._nics: dict[str, _Nic] = {}
        self._last_sent: object = None
        self._serial = 0
        self.watch(agent.fileno(), self._read_configs)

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
            self._nics[name] = _Nic(self)
        for name, nic in self._nics.items():
            nic.configure(configs.get(name))

    def _tick(self, number: int) -> None:
        started = time.monotonic()
        for name, nic in list(self._nics.items()):
            nic.tick(number)
            if nic.finished:
                del self._nics[name]
        nics = {name: nic.result() for name, nic in self._nics.items()}
        if nics == self._last_sent and number % _BEAT_TICKS:
            return
        message = {"at": started, "serial": self._serial, "nics": nics}
        if number % _TOTALS_TICKS == 0:
            message["totals"] = {name: nic.totals() for name, nic in self._nics.items()}
        self._last_sent = nics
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
