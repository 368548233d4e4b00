"""One open endpoint in the prober's process: its pinger, its bandwidth test, and its checks."""

import contextlib
import errno
import math
import threading
import time
from collections.abc import Callable, Mapping

from dra_driver.agent.fabric.bandwidth_exchange import Exchange
from dra_driver.fabric.api import BandwidthTest, PathTest
from dra_driver.fabric.bandwidth import messages
from dra_driver.fabric.probe import packets
from dra_driver.fabric.probe.pinger import Pinger, ProbeResult
from dra_driver.host.rdma.endpoint import Endpoint
from dra_driver.host.rdma.traffic import Sampler, Traffic

_CONFLICT_SECONDS = 10.0
_REFUSED_SECONDS = 300.0


class Session:
    """Session raises OSError once its endpoint has to be closed."""

    def __init__(
        self, endpoint: Endpoint, probe_bytes: Callable[[], int], wake: Callable[[], None]
    ) -> None:
        """`probe_bytes` totals what all endpoints on this NIC have received.

        Another thread calls `wake` to have the prober's own thread call `send_news`.
        """
        self._wake = wake
        self._exchanges: dict[str, Exchange] = {}
        self._sent: dict[str, messages.Message] = {}
        self.endpoint = endpoint
        self.pinger = Pinger(endpoint.address, endpoint.send, time.monotonic)
        self.answered = False  # An answer has come since the tick before the last.
        self._answers = 0
        self._sampler = Sampler(
            endpoint.directory, endpoint.port.netdev, endpoint.namespace, probe_bytes
        )
        self._asker: threading.Thread | None = None
        self._conflict, self._conflict_due = "", -math.inf
        self._held_until = math.inf

    def configure(self, peers: Mapping[str, str], tests: Mapping[str, PathTest]) -> None:
        # A NIC that can send to no peer is not probed, and so loses its peers. It keeps trying
        # them for a while, or else it would look sound again at once.
        if peers or not self._refused:
            self._held_until = math.inf
            self.pinger.configure(peers, tests)
        else:
            self._held_until = min(self._held_until, time.monotonic() + _REFUSED_SECONDS)

    def order(self, tests: Mapping[str, BandwidthTest]) -> None:
        """Stops every other bandwidth test. One that has ended still answers its partner."""
        for name, exchange in list(self._exchanges.items()):
            if name not in tests:
                exchange.stop()
                if exchange.result and tests:
                    del self._exchanges[name], self._sent[name]
        for name, test in tests.items():
            if name not in self._exchanges and (peer := packets.address(test.peer_address)):
                self._exchanges[name] = Exchange(test, peer, self.endpoint, self._wake)
                self._tell(name)

    def send_news(self) -> None:
        for name, exchange in self._exchanges.items():
            if exchange.message != self._sent[name]:
                self._tell(name)

    def close(self) -> None:
        """It can block, so another thread calls it, once the prober's own has let go."""
        for exchange in self._exchanges.values():
            exchange.stop()
            exchange.join()
            with contextlib.suppress(OSError):  # The partner should stop sending too.
                self._send(exchange)
        self.endpoint.close()

    def result(self) -> ProbeResult:
        if self._refused:
            return ProbeResult(problem=f"it can send to no peer: {self.endpoint.routes.refusal}")
        ended = {name: each.result for name, each in self._exchanges.items() if each.result}
        return self.pinger.result()._replace(network=self.endpoint.source.network, bandwidth=ended)

    def receive(self) -> None:
        for sender, start, size in self.endpoint.receive():
            if not (message := messages.parse(start[:size])):
                self.pinger.receive(sender, start, size)
                continue
            for name, exchange in self._exchanges.items():
                if exchange.hear(sender, message) and exchange.result:
                    self._tell(name)

    def tick(self) -> None:
        endpoint, pinger = self.endpoint, self.pinger
        endpoint.check_present()
        endpoint.routes.tidy()
        self.receive()
        if endpoint.overflowed:
            endpoint.overflowed = False
            pinger.discard_evidence()
        if time.monotonic() > self._held_until:
            self._held_until = math.inf
            pinger.configure({}, {})
        for name in [name for name, each in self._exchanges.items() if not each.result]:
            self._tell(name)
        self._weigh_traffic()
        self._look_for_conflict()
        before = pinger.outage_id
        pinger.tick()
        if pinger.outage_id != before:  # A changed address also stops all answers.
            endpoint.check_address()
        answers = sum(sum(path.answered) for path in pinger.paths.values())
        self.answered, self._answers = answers > self._answers, answers

    @property
    def _refused(self) -> bool:
        paths = self.pinger.paths.values()
        return bool(paths) and all(path.refused for path in paths)

    def _tell(self, name: str) -> None:
        self._sent[name] = self._send(self._exchanges[name])

    def _send(self, exchange: Exchange) -> messages.Message:
        message = exchange.message
        data = message.encode()
        self.endpoint.send(exchange.peer, data, len(data), 0)
        return message

    def _weigh_traffic(self) -> None:
        pinger = self.pinger
        if not (pinger.silent or pinger.losing):
            self._sampler.rest()
            return
        traffic = self._sampler.poll(len(pinger.paths) * pinger.address.mtu)
        if traffic is Traffic.HEAVY or (traffic is Traffic.SOME and pinger.silent):
            pinger.note_traffic(traffic is Traffic.HEAVY)

    def _look_for_conflict(self) -> None:
        if self._conflict:
            raise OSError(errno.EADDRINUSE, self._conflict)
        now, asking = time.monotonic(), self._asker and self._asker.is_alive()
        if (
            self.endpoint.source.ip
            and self.pinger.silent
            and now >= self._conflict_due
            and not asking
        ):
            self._conflict_due = now + _CONFLICT_SECONDS
            self._asker = threading.Thread(target=self._ask)
            self._asker.start()

    def _ask(self) -> None:
        self._conflict = self.endpoint.conflict()
