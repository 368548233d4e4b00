"""The node agent: its parts, the table of its loops, and the order in which they start.

Locks are taken in this order, and a thread that holds one never takes an earlier one:

1. `Sandboxes`' repair lock, which keeps repairs from overlapping.
2. `Attachments`' lock, which covers changes to the kernel.
3. The ledger's transaction, which also shuts out the other agent of a rolling update.
4. Any other lock. Each guards a few fields of one object, which takes no earlier lock under it.

No request to the API server is made under the second or the third.
"""

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple

import prometheus_client

from dra_driver import __version__
from dra_driver.agent.active_lock import ActiveLock
from dra_driver.agent.allocator import claim_gc
from dra_driver.agent.allocator.allocate import Units
from dra_driver.agent.allocator.cdi import Specs
from dra_driver.agent.allocator.unit_gc import UnitReleaser
from dra_driver.agent.fabric.metrics import FabricCollector
from dra_driver.agent.fabric.reconciler import FabricReconciler
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor import shared_pools
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.cordons import Cordons
from dra_driver.agent.monitor.driver_gate import DriverGate
from dra_driver.agent.monitor.fabric_cache import FabricFacts
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.node_labels import NodeLabels
from dra_driver.agent.monitor.node_watch import NodeWatch
from dra_driver.agent.monitor.pod_watch import PodWatch
from dra_driver.agent.monitor.rdma_node_watch import RdmaNodeWatch
from dra_driver.agent.monitor.taint_rules import TaintRules
from dra_driver.agent.monitor.verdicts import FaultSource
from dra_driver.agent.plugins.device_plugin.registration import DevicePlugin
from dra_driver.agent.plugins.device_plugin.service import Backend
from dra_driver.agent.plugins.dra.prepare import Claims
from dra_driver.agent.plugins.dra.service import Endpoint, Plugin
from dra_driver.agent.plugins.nri.networking import Networking
from dra_driver.agent.publish import metrics
from dra_driver.agent.publish.claim_status import ClaimStatus
from dra_driver.agent.publish.events import NodeEvents
from dra_driver.agent.publish.slice_publisher import SlicePublisher
from dra_driver.agent.publish.stale_resources import StaleResources
from dra_driver.fabric.api import ENFORCE, REPORT
from dra_driver.host import uevents
from dra_driver.host.discovery import Host
from dra_driver.host.net import link_events
from dra_driver.kube import credentials
from dra_driver.kube.client import Client
from dra_driver.kube.events import Recorder
from dra_driver.model import UsageError
from dra_driver.runtime.http import ProbeServer
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import Supervisor

log = logging.getLogger(__name__)

_WRITE_SECONDS = 10.0  # A write that has failed for this long makes the agent not ready.


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options holds the flags of `rdma-dra node`."""

    node_name: str
    mode: str  # both, dra or device-plugin
    host_root: Path
    config: Path | None
    kubeconfig: str | None
    kubelet_dir: Path
    cdi_dir: Path
    nri_socket: Path
    unlimited_memlock: bool
    http_address: tuple[str, int] | None
    use_cdi: bool  # for shared-plugin pools
    probes: str = REPORT


class Runs(Enum):
    """Runs says which agent has a loop while two overlap in a rolling update."""

    EARLY = "both agents, before they read the host"
    ALWAYS = "both agents"
    STANDBY = "the one that waits for the active lock"
    FIRST = "the active one, before it advertises anything"
    ACTIVE = "the active one"


class Loop(NamedTuple):
    """Loop is one thread of the agent. It has no `run` if this mode does without it."""

    name: str
    runs: Runs
    woken_by: str
    run: Callable[[Event], None] | None


@dataclass(frozen=True)
class _Dra:
    """These parts exist only where claims are served."""

    claims: Claims
    endpoint: Endpoint
    publisher: SlicePublisher
    recovery: claim_gc.Recovery
    status: ClaimStatus


class Agent:
    """Agent wires the parts together. Nothing is served, watched or polled until `run`."""

    def __init__(self, options: Options, supervisor: Supervisor) -> None:
        self._options = options
        self._supervisor = supervisor
        self._spawned: set[str] = set()
        name = options.node_name
        self._config_file = ConfigFile(options.config, allow_pools=options.mode != "dra")
        self._client = client = self._connect()
        self._host = Host(options.host_root)
        self._kubelet = kubelet = Kubelet(options.kubelet_dir)
        self._ledger = ledger = Ledger(kubelet.plugin_directory)
        self._active = ActiveLock(kubelet.plugin_directory)
        self._node = NodeWatch(client, name) if client else None
        self._config_file.follow(NodeLabels(self._node, kubelet.plugin_directory))
        self._rdma_node = RdmaNodeWatch(client, name) if client else None
        # A boot also empties the CDI directory, which is all there is to go by on a sample host.
        boot = self._host.boot_id() or ("" if options.cdi_dir.exists() else secrets.token_hex(8))
        self._facts = FabricFacts(kubelet.plugin_directory, boot, enforce=options.probes == ENFORCE)
        self._monitor = monitor = Monitor(
            self._host, self._config_file, ledger, self._fault_sources(), boot, self._facts.leaves
        )
        self._fabric = self._build_fabric()
        self._taint_rules = TaintRules(client, name, monitor.changed.send) if client else None
        self._specs = Specs(options.cdi_dir, monitor, ledger)
        self._pods = PodWatch(client, name)
        self._releaser = UnitReleaser(monitor, ledger, kubelet, self._pods)
        self._recorder = Recorder(client, "rdma-dra", name) if client else None
        self._events = NodeEvents(
            recorder=self._recorder,
            node_name=name,
            monitor=monitor,
            ledger=ledger,
            config_file=self._config_file,
        )
        self._networking = Networking(
            client=client,
            node_name=name,
            host_root=options.host_root,
            nri_socket=options.nri_socket,
            memlock=options.unlimited_memlock,
            monitor=monitor,
            ledger=ledger,
            kubelet=kubelet,
        )
        self._dra = self._build_dra(client) if client and options.mode != "device-plugin" else None
        self._device_plugin = self._build_device_plugin() if options.mode != "dra" else None

    def loops(self) -> list[Loop]:
        """Lists every long-lived thread of the agent, besides the HTTP and gRPC servers'."""
        dra, net, node, plugin = self._dra, self._networking, self._node, self._device_plugin
        uevent_loop = partial(uevents.follow, self._options.host_root, self._monitor.rescan_soon)
        link_loop = partial(_hear_links, self._options.host_root, self._monitor)
        dra_loop = dra and partial(dra.endpoint.run, wanted=self._serves_claims)
        cdi_loop = partial(self._specs.run, with_pools=self._options.use_cdi)
        leftovers = partial(claim_gc.release_leftovers, self._ledger, self._kubelet)
        fabric, rules, stale = self._fabric, self._taint_rules, None
        if self._client and node and self._options.mode == "dra":
            stale = StaleResources(self._client, node, self._monitor)
        early, always, standby, first, active = Runs
        rows = (
            ("node-watch", early, "the API server", node and node.run),
            ("rdma-node-watch", early, "the API server", self._rdma_node and self._rdma_node.run),
            ("inventory", always, "fabric, the four loops around it, or 1 s", self._monitor.run),
            ("uevents", always, "the kernel", uevent_loop),
            ("link-events", always, "the kernel", link_loop),
            ("ledger", always, "2 s", self._ledger.follow),
            ("dra", always, "2 s", dra_loop),
            ("api-check", standby, "nothing: it asks once", dra and dra.publisher.check_served),
            ("pod-watch", first, "the API server", self._pods.run),
            ("taint-rules", first, "the API server", plugin and rules and rules.run),
            ("nri", first, "the container runtime", net.connection.run),
            ("sandboxes", first, "2 s", net.sandboxes.run),
            ("addresses", first, "a release, or 2 s", net.ipam.run),
            ("host-addresses", active, "inventory, or 10 s", net.host_addresses.run),
            ("device-plugin", active, "0.75 s", plugin and plugin.run),
            ("unit-release", active, "inventory, ledger, or 1 s", self._releaser.run),
            ("slices", active, "inventory, ledger, slice-watch", dra and dra.publisher.publish),
            ("slice-watch", active, "the API server", dra and dra.publisher.watch),
            ("claim-status", active, "inventory, ledger", dra and dra.status.run),
            ("recovery", active, "5 s", dra.recovery.run if dra else leftovers),
            ("stale-resources", active, "inventory, node-watch", stale and stale.run),
            ("cdi", active, "inventory, or 10 s", cdi_loop),
            ("fabric", active, "the three below, or 2 s", fabric and fabric.run),
            ("prober", active, "its child process", fabric and fabric.prober.run),
            ("lldp", active, "a switch's frame", fabric and fabric.listener.run),
            ("switch-queries", active, "2 s", fabric and fabric.queries.run),
            ("rdma-node", active, "fabric, or 5 s", fabric and fabric.publisher.run),
            ("node-events", active, "inventory, ledger, or 5 s", self._events.run),
            ("event-writer", active, "node-events", self._recorder and self._recorder.run),
        )
        return [Loop(*row) for row in rows]

    def run(self) -> None:
        """Returns once the supervisor is told to stop. Slices and grants stay for the successor."""
        options = self._options
        log.info("rdma-dra %s on node %s, mode %s", __version__, options.node_name, options.mode)
        try:
            self._start()
            self._supervisor.stopping.wait()
            log.info("stopping")
        finally:
            self._supervisor.stopping.set()
            for part in (self._dra and self._dra.endpoint, self._device_plugin):
                if part:
                    part.close()

    def readiness(self) -> list[str]:
        """A standby agent is ready once it serves claims, or a rolling update would never go on."""
        problems = self._supervisor.stalls()
        if self._dra and self._serves_claims():
            publisher = self._dra.publisher
            problems.append(self._dra.endpoint.condition.problem)
            if self._active.held and not publisher.published:
                problems.append(publisher.condition.problem or "no ResourceSlice is published yet")
            elif self._active.held:
                problems += [each.lasting(_WRITE_SECONDS) for each in self._writers().values()]
        elif not self._device_plugin:
            problems.append("there is nothing to serve as claims: use --mode both")
        if self._device_plugin and self._active.held:
            problems += self._device_plugin.problems()
        return list(filter(None, problems))

    def _connect(self) -> Client | None:
        options, has_pools = self._options, bool(self._config_file.config.pools)
        try:
            return Client(credentials.load(options.kubeconfig))
        except credentials.NoCredentialsError as error:
            if options.mode == "device-plugin" or has_pools:
                log.info("running without an API server, so without claims or Events")
                return None
            raise UsageError(f"{error}; --mode device-plugin needs none") from error

    def _fault_sources(self) -> list[FaultSource]:
        if not (self._node and self._rdma_node):
            return []
        cordons = Cordons(self._rdma_node, self._kubelet.plugin_directory)
        sources: list[FaultSource] = [cordons, DriverGate(self._node)]
        # With no exchange, nothing would ever lift a verdict that an earlier agent had recorded.
        return sources if self._options.mode == "device-plugin" else [*sources, self._facts]

    def _build_fabric(self) -> FabricReconciler | None:
        options = self._options
        if not (self._client and self._node and self._rdma_node) or options.mode == "device-plugin":
            return None
        return FabricReconciler(
            client=self._client,
            root=options.host_root,
            mode=options.probes,
            node=self._node,
            watch=self._rdma_node,
            monitor=self._monitor,
            ledger=self._ledger,
            facts=self._facts,
        )

    def _build_dra(self, client: Client) -> _Dra:
        name, monitor, ledger = self._options.node_name, self._monitor, self._ledger
        claims = Claims(
            client=client,
            node_name=name,
            monitor=monitor,
            ledger=ledger,
            specs=self._specs,
            kubelet=self._kubelet,
            attachments=self._networking.attachments,
        )
        publisher = SlicePublisher(client, name, monitor, ledger)
        plugin = Plugin(name, claims, monitor, ledger)
        return _Dra(
            claims,
            Endpoint(self._kubelet, plugin, on_registered=publisher.look_again),
            publisher,
            claim_gc.Recovery(client, ledger, self._specs, claims),
            ClaimStatus(client, name, monitor, ledger),
        )

    def _build_device_plugin(self) -> DevicePlugin:
        refusals = [self._networking.attachments.refusal]
        refusals += [self._taint_rules.refusal] if self._taint_rules else []
        backend = Backend(
            monitor=self._monitor,
            ledger=self._ledger,
            units=Units(self._monitor, self._ledger, *refusals),
            pool_specs=self._specs if self._options.use_cdi else None,
        )
        return DevicePlugin(self._kubelet, backend)

    def _writers(self) -> dict[str, LastError]:
        """Returns how the writes stand on which a dead link's withdrawal and its news depend."""
        if not (dra := self._dra):
            return {}
        return {"resourceslices": dra.publisher.condition, "resourceclaims": dra.status.condition}

    def _serves_claims(self) -> bool:
        return bool(self._dra and self._dra.publisher.served and self._dra.publisher.has_work())

    def _start(self) -> None:
        """Serves no request until every holder is known and every CDI spec is right."""
        self._active.try_acquire()
        alone = self._active.held
        if self._dra and not alone:
            self._dra.endpoint.name_sockets(secrets.token_hex(4))
        self._spawn(Runs.EARLY)
        if self._node and self._rdma_node:
            self._node.wait_for_first()
            self._rdma_node.wait_for_first()
        self._monitor.read_first()
        if self._options.http_address:
            self._serve_http(self._options.http_address)
        self._events.announce_problems()
        claim_gc.narrow_doubts(self._ledger, self._specs, can_ask=self._dra is not None)
        if alone:
            self._find_holders()
        self._specs.sync(with_pools=self._options.use_cdi)
        if self._dra and self._serves_claims():
            self._dra.endpoint.serve()
        self._spawn(Runs.ALWAYS)
        self._supervisor.spawn("start", self._advertise if alone else self._take_over)

    def _take_over(self) -> None:
        log.info("another agent is active here: serving claims beside it until it stops")
        self._spawn(Runs.STANDBY)
        self._active.wait()
        log.info("the other agent stopped: taking over")
        self._ledger.refresh()
        self._find_holders()
        self._advertise()

    def _find_holders(self) -> None:
        self._spawn(Runs.FIRST)
        self._releaser.reconcile(first=True)
        self._networking.wait_for_runtime()

    def _advertise(self) -> None:
        self._spawn(Runs.ACTIVE)
        if self._dra:
            self._dra.endpoint.remove_dead_sockets()
        shared_pools.set_links_up(self._monitor.snapshot, self._host, self._options.host_root)

    def _spawn(self, runs: Runs) -> None:
        for loop in self.loops():
            if loop.runs is runs and loop.run and loop.name not in self._spawned:
                self._spawned.add(loop.name)
                log.debug("starting the loop %s, which is woken by %s", loop.name, loop.woken_by)
                self._supervisor.loop(loop.name, loop.run)

    def _serve_http(self, address: tuple[str, int]) -> None:
        server = ProbeServer(address, health=self._supervisor.deaths, readiness=self.readiness)
        collector = metrics.NodeCollector(
            host=self._host,
            monitor=self._monitor,
            ledger=self._ledger,
            config_file=self._config_file,
            readiness=self.readiness,
            writers=self._writers(),
        )
        prometheus_client.REGISTRY.register(collector)
        if self._fabric:
            prometheus_client.REGISTRY.register(FabricCollector(self._fabric))
        self._supervisor.spawn("http", server.run)


def _hear_links(host_root: Path, monitor: Monitor, _: Event) -> None:
    link_events.listen(host_root, monitor.poll_soon)
