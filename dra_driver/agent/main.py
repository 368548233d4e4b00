"""The node agent's life: the order in which it starts, and when it is ready.

`parts.py` builds it, and `loops.py` lists its threads. Locks are taken in this order, and a thread
that holds one never takes an earlier one:

1. `Sandboxes`' repair lock, which keeps repairs from overlapping.
2. `AutoNetwork`'s lock, which covers the choice of an interface.
3. `Attachments`' lock, which covers changes to the kernel.
4. The lock of a pool of VFs, which a grant of one of them takes.
5. The ledger's transaction, which also shuts out the other agent of a rolling update.
6. Any other lock. Each guards a few fields of one object, which takes no earlier lock under it.

No request to the API server is made under the third or the fifth.
"""

import contextlib
import logging
import secrets

import prometheus_client

from dra_driver import __version__
from dra_driver.agent import loops
from dra_driver.agent.fabric.metrics import FabricCollector
from dra_driver.agent.monitor import conditions_socket, shared_pools
from dra_driver.agent.parts import Options, Parts
from dra_driver.agent.publish import metrics
from dra_driver.agent.publish.link_metrics import LinkCollector
from dra_driver.model import Error
from dra_driver.runtime.http import ProbeServer
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.runner import Runner

log = logging.getLogger(__name__)

_WRITE_SECONDS = 10.0  # A write that has failed for this long makes the agent not ready.
_FIRST_NRI_SECONDS = 5.0


class Agent:
    """Agent is one `rdma-dra node` process. Nothing is served, watched or polled until `start`."""

    def __init__(self, options: Options, runner: Runner) -> None:
        self.parts = Parts(options, runner.clock)
        self._options = options
        self._runner = runner
        self._finding_holders = False

    def run(self) -> None:
        """Returns once the runner is told to stop. Slices and grants stay for the successor."""
        options = self._options
        log.info("rdma-dra %s on node %s, mode %s", __version__, options.node_name, options.mode)
        try:
            self.start()
            self._runner.stopping.wait()
            log.info("stopping")
        finally:
            self.stop()

    def start(self) -> None:
        """Serves no request until every holder is known and every CDI spec is right."""
        parts, runner = self.parts, self._runner
        parts.active.try_acquire()
        alone = parts.active.held
        if parts.dra and not alone:
            parts.dra.endpoint.name_sockets(secrets.token_hex(4))
        loops.start_watches(parts, runner)
        if parts.watches:
            parts.watches.wait_for_first_lists()
        parts.monitor.read_first()
        if self._options.http_address:
            self._serve_http(self._options.http_address)
        parts.events.announce_problems()
        parts.claim_gc.restrict_damaged()
        if alone:
            self._find_holders()
        if parts.dra:
            parts.dra.endpoint.reconcile(parts.dra.wanted)
        loops.start_monitoring(parts, runner)
        if alone:
            self._advertise()
        else:
            self._take_over()

    def stop(self) -> None:
        """Closes the device plugin last, since its resources are 0 until the successor starts."""
        parts = self.parts
        self._runner.stopping.set()
        if parts.dra:
            parts.dra.endpoint.close()
        if parts.active.held:
            parts.nri.release()
            parts.nri.drain()
            parts.allocator.specs.stopping = True
            if not parts.ledger.problem:  # A stalled disk must not hold up the exit.
                parts.allocator.sync_specs()  # It hides the specs, so that containers wait.
            with contextlib.suppress(OSError):
                (parts.kubelet.plugin_directory / conditions_socket.NAME).unlink()
        if parts.device_plugin:
            parts.device_plugin.close()

    def readiness(self) -> list[str]:
        """A standby agent is ready once it serves claims, or a rolling update would never go on."""
        problems, dra, plugin = self._runner.problems(), self.parts.dra, self.parts.device_plugin
        active = self.parts.active.held
        if dra and dra.wanted:
            problems.append(dra.endpoint.last_error.problem)
            if active and not dra.slices.published:
                problems.append(
                    dra.slices.last_error.problem or "no ResourceSlice is published yet"
                )
            elif active:
                problems += [each.lasting(_WRITE_SECONDS) for each in self._writers().values()]
        elif not plugin:
            problems.append("there is nothing to serve as claims: use --mode both")
        if plugin and active:
            problems += plugin.problems()
        return list(filter(None, problems))

    def _take_over(self) -> None:
        log.info("another agent is active here: serving claims beside it until it stops")
        if dra := self.parts.dra:
            self._runner.spawn("api-check", dra.slices.check_served, calls_api=True)

        def wait_and_take_over() -> None:
            self.parts.active.wait()
            log.info("the other agent stopped: taking over")
            self.parts.ledger.refresh()
            self._find_holders()
            self._advertise()

        self._runner.spawn("take-over", wait_and_take_over)

    def _find_holders(self) -> None:
        parts = self.parts
        if not self._finding_holders:  # A take-over that fails is tried again.
            self._finding_holders = True
            loops.start_finding_holders(parts, self._runner)
        with contextlib.suppress(Error):  # The ledger has logged why, and the loop tries again.
            parts.unit_gc.reconcile()
        parts.nri.tried.wait(_FIRST_NRI_SECONDS)
        parts.allocator.sync_specs()

    def _advertise(self) -> None:
        parts = self.parts
        # The first slice must show what `_find_holders` has learned. Claims are being served by
        # now, so a pass that fails must not end the agent.
        self._runner.retry("monitor", parts.monitor.reconcile)
        loops.start_advertising(parts, self._runner)
        self._runner.spawn("clean-up", self._clean_up)

    def _clean_up(self) -> None:
        parts = self.parts
        if parts.dra:
            parts.dra.endpoint.remove_dead_sockets()
        shared_pools.set_links_up(parts.monitor.snapshot, parts.host, self._options.host_root)

    def _writers(self) -> dict[str, LastError]:
        """Returns the writes that withdraw a dead link and that tell its holder."""
        if not (dra := self.parts.dra):
            return {}
        return {
            "resourceslices": dra.slices.last_error,
            "resourceclaims": dra.claim_status.last_error,
        }

    def _serve_http(self, address: tuple[str, int]) -> None:
        parts = self.parts
        server = ProbeServer(address, health=self._runner.hung, readiness=self.readiness)
        sources = parts.host, parts.monitor, parts.ledger, parts.config_file
        register = prometheus_client.REGISTRY.register
        register(metrics.NodeCollector(*sources, self.readiness, self._writers()))
        register(LinkCollector(parts.audit))
        if parts.fabric:
            register(FabricCollector(parts.fabric))
        self._runner.spawn("http", server.run)
