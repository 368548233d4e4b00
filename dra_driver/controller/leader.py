"""One term as leader. It starts from nothing, so a standby watches nothing and holds nothing."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from dra_driver.controller.agent_config import AgentConfig
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.events import EventWriter
from dra_driver.controller.evictor import Evictor
from dra_driver.controller.explain.pending import Pending
from dra_driver.controller.reconcilers import invalid_configs
from dra_driver.controller.reconcilers.addresses import Sweeper
from dra_driver.controller.reconcilers.eviction import StuckPods
from dra_driver.controller.reconcilers.fabric_map import FabricMap
from dra_driver.controller.reconcilers.failed_devices import FailedDevices
from dra_driver.controller.reconcilers.outages import Outages
from dra_driver.controller.reconcilers.probe_specs import ProbeSpecs
from dra_driver.controller.reconcilers.recovery.failed_pods import FailedPods
from dra_driver.controller.reconcilers.recovery.owners import OwnerEvents
from dra_driver.controller.reconcilers.recovery.share import Share
from dra_driver.controller.reconcilers.rejected_pods import RejectedPods
from dra_driver.controller.reconcilers.split_jobs import SplitJobs
from dra_driver.controller.reconcilers.uninstall_guard import UninstallGuard
from dra_driver.kube.client import Client, retry_forever
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.runner import Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options holds the flags of `rdma-dra controller`."""

    kubeconfig: str | None
    config: Path | None
    http_address: tuple[str, int] | None
    leader_elect: bool
    namespace: str | None
    lease_seconds: int
    grace_seconds: float
    pending_seconds: float
    quarantine_seconds: float
    max_withheld_percent: int
    bandwidth_interval_hours: int
    evict_stuck_pods: bool
    stuck_seconds: float
    evict_annotated_pods: bool
    max_evicted_percent: int


class _Reconciler(Protocol):
    @property
    def queue(self) -> WorkQueue[Any]: ...

    def run(self, stop: threading.Event) -> None: ...


class Leader:
    """Leader runs the cache and the reconcilers for one term, and stops them when it ends."""

    def __init__(
        self, client: Client, options: Options, runner: Runner, ended: threading.Event
    ) -> None:
        self.ended = ended
        self.cache = Cache(client)
        self.events = EventWriter(client)
        self._runner = runner
        self._starting = LastError(log, initially="the first lists have not come yet")
        self._synced = False
        invalid_configs.report(self.cache, self.events)
        self.fabric = FabricMap(client, self.cache, self.events, options.pending_seconds)
        self._probes = ProbeSpecs(
            client, self.cache, options.max_withheld_percent, options.bandwidth_interval_hours
        )
        config = AgentConfig(options.config)
        self._reconcilers: list[_Reconciler] = [
            Outages(client, self.cache, options.grace_seconds),
            FailedDevices(client, self.cache, self.events),
            Pending(self.cache, self.events, options.pending_seconds, config),
            RejectedPods(self.cache, self.events, config, options.pending_seconds),
            SplitJobs(client, self.cache, self.events, options.pending_seconds),
            self.fabric,
            self._probes,
            self.events,
        ]
        clock = Clock()
        evictor = Evictor(client, self.events, clock)
        if options.evict_stuck_pods:
            stuck = StuckPods(client, self.cache, evictor, options.stuck_seconds, clock)
            self._reconcilers.append(stuck)
        owners = OwnerEvents(self.events)
        share = Share(options.max_evicted_percent, self.cache.node_count, clock)
        allowed = evictor if options.evict_annotated_pods else None
        failed = FailedPods(client, self.cache, self.events, owners, allowed, share, clock)
        self._reconcilers += [owners, failed]
        self._sweeper = Sweeper(client, self.cache, options.quarantine_seconds)
        self._guard = UninstallGuard(client, self.cache, options.namespace or client.namespace)
        self.queues: list[WorkQueue[Any]] = [each.queue for each in self._reconcilers]

    def start(self) -> None:
        started = time.monotonic()
        retry_forever(self.events.recall, self.ended, self._starting)
        # One after another, because a page of raw objects is larger than all of the digests.
        for kind in self.cache.kinds:
            self._loop(kind.name, kind.run)
            if not self._wait_for(kind.synced):
                return
        self._loop("devicetaintrules", self.cache.taint_rules.run)
        for reconciler in self._reconcilers:
            self._loop(reconciler.queue.name, reconciler.run)
        self._loop("addresses", self._sweeper.run)
        self._loop("uninstall-guard", self._guard.run)
        # The fabric comes last, since no news of a failed device should wait for it.
        self._loop("rdmanodes", self.cache.rdma_nodes.run)
        if not self._wait_for(self.cache.rdma_nodes.settled):
            return
        self._loop("failure-detector", self._probes.detect)
        self._loop("map", self.fabric.draw)
        self._loop("failed-pods", self.cache.rejected.run)
        if not self._wait_for(self.cache.rejected.synced):
            return
        self._synced = True
        log.info("synced in %.1f s", time.monotonic() - started)

    def problems(self) -> list[str]:
        errors = [self._starting, *(kind.last_error for kind in self.cache.kinds)]
        problems = [last_error.problem for last_error in errors if last_error.problem]
        current = self._synced and self.cache.current
        return problems or ([] if current else ["the copy of the cluster is not current yet"])

    def _wait_for(self, listed: threading.Event) -> bool:
        """Returns False if the term ends first."""
        while not listed.wait(1):
            if self.ended.is_set():
                return False
        return True

    def _loop(self, name: str, run: Callable[[threading.Event], None]) -> None:
        self._runner.spawn(name, lambda: run(self.ended))
