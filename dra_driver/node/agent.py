"""The node agent: builds the parts, starts them in a safe order, and stops them."""

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import prometheus_client

from dra_driver import __version__
from dra_driver.host import uevents
from dra_driver.host.discovery import Host
from dra_driver.kube import credentials
from dra_driver.kube.client import Client
from dra_driver.kube.events import Recorder
from dra_driver.model import UsageError
from dra_driver.node import metrics
from dra_driver.node.active_lock import Turn
from dra_driver.node.cdi import Specs
from dra_driver.node.device_plugin.allocate import Units
from dra_driver.node.device_plugin.pod_watch import Pods
from dra_driver.node.device_plugin.registration import DevicePlugin
from dra_driver.node.device_plugin.release import Holders
from dra_driver.node.device_plugin.service import Backend
from dra_driver.node.dra import recovery, stale_resources
from dra_driver.node.dra import service as dra
from dra_driver.node.dra.claim_status import ClaimStatus
from dra_driver.node.dra.prepare import Claims
from dra_driver.node.dra.slice_publisher import SlicePublisher
from dra_driver.node.inventory import shared_pools
from dra_driver.node.inventory.config_file import ConfigFile
from dra_driver.node.inventory.events import Announcer
from dra_driver.node.inventory.tracker import POLL_SECONDS, Inventory
from dra_driver.node.kubelet import Kubelet
from dra_driver.node.ledger.store import Ledger
from dra_driver.node.nri.networking import Networking
from dra_driver.service.probes import ProbeServer
from dra_driver.service.threads import Supervisor

log = logging.getLogger(__name__)

_LEDGER_SECONDS = 2.0  # for what sends no signal: the disk, and the other agent of a rolling update


@dataclass(frozen=True, kw_only=True)
class Options:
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


@dataclass(frozen=True)
class _Dra:
    """The parts that exist only where claims are served."""

    endpoint: dra.Endpoint
    publisher: SlicePublisher
    recovery: recovery.Recovery
    status: ClaimStatus


class Agent:
    def __init__(self, options: Options, supervisor: Supervisor) -> None:
        self._options = options
        self._supervisor = supervisor
        self._config_file = ConfigFile(options.config, allow_pools=options.mode != "dra")
        self._client = self._connect()
        self._host = Host(options.host_root)
        self._kubelet = Kubelet(options.kubelet_dir)
        self._ledger = Ledger(self._kubelet.plugin_directory)
        self._turn = Turn(self._kubelet.plugin_directory)
        self._inventory = Inventory(self._host, self._config_file, self._ledger)
        self._specs = Specs(options.cdi_dir, self._inventory, self._ledger)
        self._pods = Pods(self._client, options.node_name, supervisor)
        self._holders = Holders(self._inventory, self._ledger, self._kubelet, self._pods)
        self._recorder = (
            Recorder(self._client, "rdma-dra", options.node_name) if self._client else None
        )
        self._announcer = Announcer(
            recorder=self._recorder,
            node_name=options.node_name,
            inventory=self._inventory,
            ledger=self._ledger,
            config_file=self._config_file,
        )
        self._networking = Networking(
            client=self._client,
            node_name=options.node_name,
            host_root=options.host_root,
            nri_socket=options.nri_socket,
            memlock=options.unlimited_memlock,
            inventory=self._inventory,
            ledger=self._ledger,
            kubelet=self._kubelet,
        )
        serves_claims = options.mode != "device-plugin"
        self._dra = self._build_dra(self._client) if self._client and serves_claims else None
        self._device_plugin = self._build_device_plugin() if options.mode != "dra" else None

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
        """An agent that waits for its turn is ready, or a rolling update would never go on."""
        problems = []
        if self._dra and self._serves_claims():
            publisher = self._dra.publisher
            problems.append(self._dra.endpoint.condition.problem)
            if self._turn.ours and not publisher.published:
                problems.append(publisher.condition.problem or "no ResourceSlice is published yet")
        elif not self._device_plugin:
            problems.append("there is nothing to serve as claims: use --mode both")
        if self._device_plugin and self._turn.ours:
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

    def _build_dra(self, client: Client) -> _Dra:
        name, inventory, ledger = self._options.node_name, self._inventory, self._ledger
        claims = Claims(
            client=client,
            node_name=name,
            inventory=inventory,
            ledger=ledger,
            specs=self._specs,
            kubelet=self._kubelet,
            attachments=self._networking.attachments,
        )
        instance = "" if self._turn.ours else secrets.token_hex(4)
        return _Dra(
            dra.Endpoint(self._kubelet, dra.Plugin(name, claims, inventory, ledger), instance),
            SlicePublisher(client, name, inventory, ledger),
            recovery.Recovery(client, ledger, self._specs, claims),
            ClaimStatus(client, name, inventory, ledger),
        )

    def _build_device_plugin(self) -> DevicePlugin:
        backend = Backend(
            inventory=self._inventory,
            ledger=self._ledger,
            units=Units(self._inventory, self._ledger, self._networking.attachments.refusal),
            pool_specs=self._specs if self._options.use_cdi else None,
        )
        return DevicePlugin(self._kubelet, backend)

    def _serves_claims(self) -> bool:
        """A shared-plugin config offers nothing to claims, but earlier ones need unpreparing."""
        if not self._dra or not self._dra.publisher.served:
            return False
        only_pools = bool(self._inventory.snapshot.config.pools)
        return not only_pools or any(grant.claim for grant in self._ledger.grants())

    def _start(self) -> None:
        options = self._options
        if options.http_address:
            self._serve_http(options.http_address)
        # No request is served until every holder is known and every CDI spec is right.
        self._announcer.announce_problems()
        recovery.narrow_doubts(self._ledger, self._specs, can_ask=self._dra is not None)
        if self._turn.ours:
            self._holders.reconcile(first=True)
            self._networking.start(self._loop)
        self._specs.sync(with_pools=options.use_cdi)
        if parts := self._dra:
            if self._serves_claims():
                parts.endpoint.serve()
            self._loop("dra", lambda stop: parts.endpoint.run(stop, self._serves_claims))
        self._supervisor.spawn("turn", self._take_turn)
        self._loop("inventory", self._inventory.run)
        self._loop("ledger", self._follow_ledger)
        self._loop(
            "uevents", lambda _: uevents.listen(options.host_root, self._inventory.rescan_soon)
        )

    def _take_turn(self) -> None:
        options, supervisor = self._options, self._supervisor
        if not self._turn.ours:
            log.info("another agent is active here: serving claims beside it until it stops")
            if self._dra:
                self._loop("api-check", self._dra.publisher.check_served)
            self._turn.wait()
            log.info("the other agent stopped: taking over")
            self._ledger.refresh()
            self._networking.start(self._loop)
            self._holders.reconcile(first=True)
        if self._device_plugin:
            self._loop("device-plugin", self._device_plugin.run)
        if parts := self._dra:
            self._loop("slices", lambda stop: self._publish_slices(parts.publisher, stop))
            self._loop("recovery", parts.recovery.run)
            self._loop("claim-status", parts.status.run)
            parts.endpoint.remove_dead_sockets()
        else:
            books = self._ledger, self._kubelet
            self._loop("recovery", lambda stop: recovery.release_leftovers(*books, stop))
        if (client := self._client) and options.mode == "dra":
            arguments = client, options.node_name, self._inventory, supervisor
            self._loop("node-status", lambda _: stale_resources.remove_stale_resources(*arguments))
        if self._recorder:
            self._loop("events", self._recorder.run)
        self._loop("holders", self._holders.run)
        self._loop("announcer", self._announcer.run)
        self._loop("cdi", lambda stop: self._specs.run(stop, with_pools=options.use_cdi))
        shared_pools.set_links_up(self._inventory.snapshot, self._host, options.host_root)

    def _publish_slices(self, publisher: SlicePublisher, stop: Event) -> None:
        while self._inventory.snapshot.config.pools and not self._serves_claims():
            if stop.wait(POLL_SECONDS):
                return
        publisher.run(self._supervisor)

    def _follow_ledger(self, stop: Event) -> None:
        while not stop.wait(_LEDGER_SECONDS):
            self._ledger.refresh()

    def _serve_http(self, address: tuple[str, int]) -> None:
        server = ProbeServer(address, health=self._supervisor.deaths, readiness=self.readiness)
        collector = metrics.NodeCollector(
            host=self._host,
            inventory=self._inventory,
            ledger=self._ledger,
            config_file=self._config_file,
            readiness=self.readiness,
        )
        prometheus_client.REGISTRY.register(collector)
        self._supervisor.spawn("http", server.run)

    def _loop(self, name: str, run: Callable[[Event], None]) -> None:
        self._supervisor.spawn(name, lambda: run(self._supervisor.stopping))
