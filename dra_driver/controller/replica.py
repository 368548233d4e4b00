"""A controller process: it serves its probes, stands for election, and leads when it wins."""

import logging
import secrets
import socket
import threading

import prometheus_client

from dra_driver import __version__
from dra_driver.config import loader
from dra_driver.controller import metrics
from dra_driver.controller.events import COMPONENT
from dra_driver.controller.leader import Leader, Options
from dra_driver.kube import credentials
from dra_driver.kube.client import Client
from dra_driver.kube.leases import Elector
from dra_driver.runtime import heap
from dra_driver.runtime.http import ProbeServer
from dra_driver.runtime.runner import Runner

log = logging.getLogger(__name__)

_RELEASE_SECONDS = 3.0


class Replica:
    """Replica is one controller process. It does no work but its probes unless it leads."""

    def __init__(self, options: Options, runner: Runner) -> None:
        loader.load(options.config)  # so that a wrong --config stops the start
        self._options = options
        self._runner = runner
        self._client = Client(credentials.load(options.kubeconfig))
        self._term: Leader | None = None
        self._elector = Elector(
            self._client,
            namespace=options.namespace or self._client.namespace,
            name=COMPONENT,
            identity=f"{socket.gethostname()}_{secrets.token_hex(4)}",
            seconds=options.lease_seconds,
        )

    def run(self) -> None:
        """Returns once the runner is told to stop."""
        runner, stop = self._runner, self._runner.stopping
        log.info("rdma-dra %s controller", __version__)
        if address := self._options.http_address:
            server = ProbeServer(address, health=runner.hung, readiness=self.readiness)
            prometheus_client.REGISTRY.register(metrics.ControllerCollector(self.term))
            runner.spawn("http", server.run)
        election = runner.spawn("election", self._stand)
        stop.wait()
        log.info("stopping")
        election.join(_RELEASE_SECONDS)

    def term(self) -> Leader | None:
        """Returns the leader's parts while this replica leads, and otherwise None."""
        term = self._term
        return term if term and not term.ended.is_set() else None

    def readiness(self) -> list[str]:
        """A standby is ready, or a rolling update would never go on."""
        if term := self.term():
            return term.problems()
        return list(filter(None, [self._elector.last_error.problem]))

    def _stand(self) -> None:
        if self._options.leader_elect:
            self._elector.run(self._runner.stopping, self._lead)
        else:
            self._lead(self._runner.stopping)

    def _lead(self, ended: threading.Event) -> None:
        def serve() -> None:
            heap.release()  # An earlier term's objects refer to each other.
            with heap.growing():
                term.start()
            ended.wait()
            if self._term is term:
                self._term = None  # A standby has no use for that memory.
            heap.release()

        term = self._term = Leader(self._client, self._options, self._runner, ended)
        self._runner.spawn("term", serve)
