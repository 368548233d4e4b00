"""Builds the agent's parts and connects them. Building starts no thread and serves nothing."""

import logging
import secrets
from dataclasses import dataclass
from pathlib import Path

from dra_driver.agent.active_lock import ActiveLock
from dra_driver.agent.allocator.allocator import Allocator
from dra_driver.agent.allocator.cdi import Specs
from dra_driver.agent.allocator.claim_gc import ClaimCollector
from dra_driver.agent.allocator.metadata import MetadataFiles
from dra_driver.agent.allocator.reservations import Reservations
from dra_driver.agent.allocator.unit_gc import UnitCollector
from dra_driver.agent.fabric.reconciler import FabricReconciler
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.store import LedgerStore
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.config_map import ConfigMapWatch
from dra_driver.agent.monitor.dscp_maps import DscpMaps
from dra_driver.agent.monitor.link_audit import LinkAudit
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.sources import Sources
from dra_driver.agent.network.attachments import Attachments
from dra_driver.agent.network.auto import AutoNetwork
from dra_driver.agent.network.host_addresses import HostAddresses
from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.agent.network.ipam import Ipam
from dra_driver.agent.network.sandboxes import Sandboxes
from dra_driver.agent.nri_status import NriStatus
from dra_driver.agent.plugins.device_plugin.handover import Handover
from dra_driver.agent.plugins.device_plugin.registration import DevicePlugin
from dra_driver.agent.plugins.device_plugin.service import Backend
from dra_driver.agent.plugins.dra import service as dra_service
from dra_driver.agent.plugins.dra.prepare import Claims
from dra_driver.agent.plugins.dra.registration import Endpoint
from dra_driver.agent.plugins.nri import plugin as nri_plugin
from dra_driver.agent.plugins.nri.connection import Connection
from dra_driver.agent.plugins.nri.containers import Containers
from dra_driver.agent.plugins.nri.traffic_classes import TrafficClasses
from dra_driver.agent.plugins.nri.tuning import Tuning
from dra_driver.agent.publish.claim_status import ClaimStatus
from dra_driver.agent.publish.events import NodeEvents
from dra_driver.agent.publish.report import Reporter
from dra_driver.agent.publish.slice_publisher import SlicePublisher
from dra_driver.agent.state_files import StateFiles
from dra_driver.agent.vfs.pools import Pools
from dra_driver.agent.vfs.records import Records
from dra_driver.agent.watches import Watches
from dra_driver.fabric.api import ENFORCE, OFF
from dra_driver.host.discovery import Host
from dra_driver.kube import credentials
from dra_driver.kube.client import Client
from dra_driver.kube.events import Recorder
from dra_driver.model import UsageError
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)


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
    probes: str = ENFORCE
    switch_queries: bool = True
    config_map: str | None = None  # NAMESPACE/NAME


@dataclass(frozen=True)
class Dra:
    """Dra has the parts that exist only where claims are served."""

    claims: Claims
    endpoint: Endpoint
    registered: Signal  # Sent each time that a kubelet has registered the plugin.
    slices: SlicePublisher
    claim_status: ClaimStatus

    @property
    def wanted(self) -> bool:
        return self.slices.served and self.slices.has_work()


class Parts:
    """Parts has every part of one agent. A part that the mode does without is None."""

    def __init__(self, options: Options, clock: Clock) -> None:
        self.options, self.clock = options, clock
        self.config_file = ConfigFile(options.config, allow_pools=options.mode != "dra")
        self.client = connect(options, has_pools=bool(self.config_file.config.pools))
        self.watches = Watches(self.client, options.node_name) if self.client else None
        if self.client and options.config and options.config_map:
            key = options.config.name
            self.config_file.watch = ConfigMapWatch(self.client, options.config_map, key)
        self.host, self.kubelet = Host(options.host_root), Kubelet(options.kubelet_dir)
        self.interfaces = Interfaces(options.host_root)
        self.ledger = LedgerStore(self.kubelet.plugin_directory, clock)
        self.files = StateFiles(self.kubelet.plugin_directory)
        self.active = ActiveLock(self.kubelet.plugin_directory)
        # The device-plugin mode has no RBAC for claims or slices.
        dra_client = None if options.mode == "device-plugin" else self.client
        name, client = options.node_name, self.client
        self.recorder = Recorder(client, "rdma-dra", name) if client else None
        self._build_core(dra_client)
        self._build_network()
        self.dra = self._build_dra(dra_client) if dra_client else None
        self.device_plugin = self._build_device_plugin() if options.mode != "dra" else None
        self.fabric = self._build_fabric(self.client, self.watches)
        self.events = NodeEvents(
            self.recorder, name, self.monitor, self.ledger, self.config_file, self.nri, clock.wall()
        )
        if self.fabric:
            self.attachments.pause_probes = self.fabric.paused

    def _build_core(self, dra_client: Client | None) -> None:
        options, ledger, clock = self.options, self.ledger, self.clock
        # A boot also empties the CDI directory, which is all there is to go by on a sample host.
        boot = self.host.boot_id() or ("" if options.cdi_dir.exists() else secrets.token_hex(8))
        self.nri = NriStatus(self.files.nri, boot, clock)
        self.traffic_classes = TrafficClasses(options.host_root, ledger, self.files.rdma_cm, boot)
        maps = DscpMaps(self.files.dscp, boot)
        self.audit = LinkAudit(options.host_root, ledger, maps, self.files.links, clock)
        self.sources = Sources(
            config_file=self.config_file,
            files=self.files,
            ledger=ledger,
            audit=self.audit,
            nri=self.nri,
            watches=self.watches,
            is_netns_exclusive=lambda: self.interfaces.exclusive,
            # With no fabric loop, nothing would ever clear a finding that an earlier agent saved.
            probes=options.probes if self.client else OFF,
            boot=boot,
        )
        self.monitor = Monitor(self.host, self.sources, clock)
        metadata = MetadataFiles(self.kubelet.plugin_directory / "metadata", options.node_name)
        specs = Specs(
            options.cdi_dir,
            metadata,
            self.nri,
            with_pools=options.use_cdi,
            with_units=options.mode != "dra",
        )
        client, watches = (dra_client, self.watches) if options.mode == "both" else (None, None)
        self.reservations = Reservations(client, watches, self.monitor, ledger, self.kubelet, clock)
        records = Records(self.files, boot)
        self.vfs = Pools(self.host, self.monitor, ledger, ledger.refresh, records, clock)
        self.allocator = Allocator(
            options.node_name,
            ledger,
            self.monitor,
            self.sources,
            specs,
            self.reservations,
            self.vfs,
            clock,
        )
        self.claim_gc = ClaimCollector(
            dra_client, options.node_name, self.allocator, ledger, specs, self.kubelet, clock
        )
        pods = self.watches.pods if self.watches else lambda: None
        self.unit_gc = UnitCollector(
            self.allocator, self.monitor, ledger, self.kubelet, pods, clock
        )

    def _build_network(self) -> None:
        options, monitor, ledger, kubelet = self.options, self.monitor, self.ledger, self.kubelet
        client, name, interfaces = self.client, options.node_name, self.interfaces
        self.ipam = Ipam(client, name, ledger, kubelet, self.clock, interfaces.host_addresses)
        self.host_addresses = HostAddresses(client, name, monitor, ledger, interfaces, self.clock)
        self.attachments = Attachments(
            monitor, ledger, self.allocator, self.ipam, interfaces, self.clock
        )
        node_addresses = self.watches.node_addresses if self.watches else frozenset
        auto = AutoNetwork(self.attachments, self.recorder, node_addresses)
        self.sandboxes = Sandboxes(
            monitor, ledger, kubelet, self.attachments, auto, self.ipam, interfaces
        )
        memlock = options.unlimited_memlock
        containers = Containers(monitor, ledger, self.allocator, kubelet, memlock=memlock)
        tuning = Tuning(options.host_root, monitor, ledger, self.traffic_classes, self.recorder)
        plugin = nri_plugin.Plugin(self.sandboxes, containers, tuning)
        self.nri_connection = Connection(options.nri_socket, plugin, self.nri)

    def _build_dra(self, client: Client) -> Dra:
        name, monitor, ledger = self.options.node_name, self.monitor, self.ledger
        claims = Claims(client, ledger, self.allocator, self.claim_gc, self.attachments, self.clock)
        plugin, registered = dra_service.Plugin(name, claims, monitor, ledger), Signal()
        return Dra(
            claims,
            Endpoint(self.kubelet, plugin, registered, self.clock),
            registered,
            SlicePublisher(client, name, monitor, ledger, registered),
            ClaimStatus(client, name, monitor, ledger, self.clock),
        )

    def _build_fabric(
        self, client: Client | None, watches: Watches | None
    ) -> FabricReconciler | None:
        if not (client and watches):
            return None
        root, mode = self.options.host_root, self.options.probes
        reporter = Reporter(
            self.config_file,
            self.ledger,
            watches,
            lambda: bool(self.dra and self.dra.slices.served),
        )
        return FabricReconciler(
            client, root, mode, watches, self.sources, self.monitor, self.clock, reporter.report
        )

    def _build_device_plugin(self) -> DevicePlugin:
        ledger, clock = self.ledger, self.clock
        handover = Handover(ledger, self.kubelet, self.watches, self.attachments, self.vfs, clock)
        backend = Backend(
            self.monitor, ledger, self.allocator, handover, self.nri, clock, self.options.use_cdi
        )
        return DevicePlugin(self.kubelet, backend)


def connect(options: Options, *, has_pools: bool) -> Client | None:
    try:
        return Client(credentials.load(options.kubeconfig))
    except credentials.NoCredentialsError as error:
        if options.mode == "device-plugin" or has_pools:
            log.info("running without an API server, so without claims or Events")
            return None
        raise UsageError(f"{error}; --mode device-plugin needs none") from error
