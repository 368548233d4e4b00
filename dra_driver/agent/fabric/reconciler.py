"""The loop that connects the node's ports, its RdmaNode, its prober and its monitor."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dra_driver.agent.fabric import endpoints, ports
from dra_driver.agent.fabric.bandwidth_tests import BandwidthTests
from dra_driver.agent.fabric.endpoints import MOVING, Endpoint
from dra_driver.agent.fabric.lldp_listener import LldpListener
from dra_driver.agent.fabric.neighbours import Neighbours
from dra_driver.agent.fabric.ports import Port
from dra_driver.agent.fabric.prober import NicConfig, Prober
from dra_driver.agent.fabric.rdma_node import Publisher
from dra_driver.agent.fabric.saved_results import SavedResults
from dra_driver.agent.fabric.switch_queries import SwitchQueries
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.monitor.sources import Sources
from dra_driver.agent.watches import Watches
from dra_driver.fabric import documents
from dra_driver.fabric.api import (
    OFF,
    BandwidthTest,
    Nic,
    PathTests,
    ProbeSpec,
    RdmaNodeStatus,
    StatsByPeer,
    without_pod,
)
from dra_driver.fabric.probe.pinger import ProbeResult
from dra_driver.fabric.probe.reachability import ReachabilityState
from dra_driver.host.net.arp_flux import arp_flux
from dra_driver.kube.client import Client, Object
from dra_driver.model import Device, DeviceState, GrantedDevice, PortState
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

_TRAINED = (PortState.INIT, PortState.ARMED, PortState.ACTIVE, PortState.ACTIVE_DEFER)
# The runtime gives an NRI plugin 2 s for a whole sandbox. So a stalled prober is awaited for one
# NIC of a pod, and not again for each of the others.
_CLOSE_SECONDS, _IMPATIENT_SECONDS = 1.0, 5.0
_TROUBLED_SECONDS = 2.0
_NO_CRD = "the cluster has no RdmaNode CRD: upgrade the chart, or apply deploy/install.yaml"


@dataclass
class FabricReconciler:
    """FabricReconciler runs in the active agent. It never waits for the API server or prober."""

    client: Client
    root: Path
    mode: str
    watches: Watches
    sources: Sources
    monitor: Monitor
    clock: Clock
    report: Callable[[Snapshot], Object]  # The rest of the status, which shares our writes.

    def __post_init__(self) -> None:
        self.status = RdmaNodeStatus(self.mode)
        self.saved = SavedResults(self.sources.files, self.sources.boot)
        self.prober = Prober(self.root, self.monitor.scanner.poll_soon)
        self.publisher = Publisher(self.client, self.watches, self.clock)
        self._neighbours = Neighbours()
        self.listener = LldpListener(self.root, self._ethernet, self._neighbours, self.clock)
        self.queries = SwitchQueries(self.root, self._infiniband, self._neighbours, self.clock)
        self._bandwidth = BandwidthTests(
            self.sources.ledger, self.watches, self.sources.boot, self.clock
        )
        self._resumed = Signal()
        self.endpoints_changed = Signal()
        own = self._neighbours.changed, self._resumed
        self.triggers = self.watches.pods_changed, self.sources.config_file.changed, *own
        self.urgent_triggers = self.watches.changed, self.prober.changed
        self._recalled = False
        self._ports: Mapping[str, Port] = {}
        self._lock = threading.Lock()  # It guards the next three, and the prober's configuration.
        self._endpoints: Mapping[str, Endpoint] = {}
        self._configs: Mapping[str, NicConfig] = {}
        self._pauses: list[GrantedDevice] = []
        self._impatient_until = 0.0
        self._ports_for = Snapshot()
        self._reachability: dict[str, ReachabilityState] = {}
        self._networks: dict[str, str] = {}
        self._switches: dict[str, str] = {}  # The ID of each endpoint's last known switch.
        self._arp_flux: set[str] | None = None  # None when it is time to look again.
        self._item: object = None
        self._spec = ProbeSpec()
        self._tests: PathTests = {}
        self._bandwidth_tests: Mapping[str, BandwidthTest] = {}
        self._earlier = RdmaNodeStatus()

    def reconcile(self) -> float | None:
        if not self._recalled:
            saved = self.saved.load()  # The previous agent may only just have stopped.
            self._neighbours.recall(saved.neighbours, self.clock.now())
            self._recalled = True
        settled = self.watches.rdma_nodes.settled.is_set()
        self._follow_object()
        self._follow_ports()
        audit = self.sources.audit
        audit.switch_pfc, audit.usual_qos = self._neighbours.pfc, self._spec.usual_qos
        self._configure_prober()
        self._conclude(self.clock.now(), settled)
        return None if settled and self._is_calm() else _TROUBLED_SECONDS

    @contextlib.contextmanager
    def paused(self, granted: GrantedDevice) -> Iterator[None]:
        """Closes the endpoints that this attachment's move or removal affects, until it is done.

        An open address handle keeps its GID's slot, so the address would return at another index.
        """
        with self._lock:
            self._pauses.append(granted)
            names = {n for n, each in self._endpoints.items() if each.is_affected_by(granted)}
            self._configs = {n: each for n, each in self._configs.items() if n not in names}
            self.prober.configure(self._configs)
        try:
            seconds = _CLOSE_SECONDS * (self.clock.now() >= self._impatient_until)
            if names and not self.prober.wait_closed(names, seconds):
                self._impatient_until = self.clock.now() + _IMPATIENT_SECONDS
                log.warning("%s: going on, though its prober is still closing", granted.device.name)
            yield
        finally:
            with self._lock:
                self._pauses.remove(granted)
            self._resumed.send()

    def _is_calm(self) -> bool:
        """Returns whether nothing is under way that can end without sending a trigger."""
        moving = any(each.unprobed == MOVING for each in self._endpoints.values())
        faulty = any(
            nic.down or nic.episodes or nic.bandwidth_fault
            for nic in self.status.endpoints.values()
        )
        unheard = self.publisher.refusal or not self.watches.rdma_nodes.served
        return not (moving or faulty or unheard or self._bandwidth_tests)

    def _follow_object(self) -> None:
        if (item := self.watches.rdma_node) is self._item:
            return
        self._item, spec = item, item.get("spec", {}) if item else {}
        self._spec = documents.read_spec(spec)
        self._tests = {
            **documents.read_tests(spec.get("checks", {})),
            **self._spec.confirmation_tests,
        }
        checks = documents.read_bandwidth_tests(spec.get("bandwidthChecks", {}))
        self._bandwidth_tests = {**checks, **self._spec.bandwidth_tests}
        self._earlier = documents.read_status(item.get("status", {}) if item else {})

    def _follow_ports(self) -> None:
        if (snapshot := self.monitor.snapshot) is self._ports_for:
            return
        found = ports.of(snapshot, self.root)
        for name, port in found.items():
            old, link = self._ports.get(name, port).state.link, port.state.link
            if (old.active and not link.active) or old.downs not in ((), link.downs):
                self._neighbours.link_dropped(name)
        if found != self._ports:
            self._arp_flux = None
        self._ports, self._ports_for = found, snapshot

    def _off(self) -> str:
        if self.mode == OFF:
            return "probes are off"
        watch = self.watches.rdma_nodes
        return _NO_CRD if watch.settled.is_set() and not watch.served else ""

    def _configure_prober(self) -> None:
        # The ledger is read under the lock, so that no endpoint opens on what a pause has changed.
        with self._lock:
            ledger, training = self.sources.ledger, self.monitor.moves.training()
            found = endpoints.of(self._ports, self._ports_for, ledger, self.root, training)
            for name, each in found.items():
                paused = any(map(each.is_affected_by, self._pauses))
                found[name] = each._replace(
                    unprobed=self._off() or each.unprobed or MOVING * paused
                )
            before, self._endpoints = self._endpoints, found
            if found != before:
                self.endpoints_changed.send()
            self._bandwidth.follow(self._bandwidth_tests, found, self._ports_for)
            self._configs = {n: self._nic_config(n) for n in found if not found[n].unprobed}
            self.prober.configure(self._configs)

    def _nic_config(self, name: str) -> NicConfig:
        tests = {key: each[name] for key, each in self._tests.items() if name in each}
        location = self._endpoints[name].location(self.root)
        return NicConfig(
            location, self._spec.peers.get(name, {}), tests, self._bandwidth.running(name)
        )

    def _conclude(self, now: float, settled: bool) -> None:
        results = {
            name: ProbeResult(problem=each.unprobed) if each.unprobed else self.prober.result(name)
            for name, each in self._endpoints.items()
        }
        self._look_for_arp_flux(results)
        nics = {name: self._describe(name, each, now, settled) for name, each in results.items()}
        test_results: dict[str, dict[str, StatsByPeer]] = {}
        for name, result in results.items():
            for test, stats_by_peer in result.test_results.items():
                test_results.setdefault(test, {})[name] = stats_by_peer
        for name in self._reachability.keys() - nics.keys():
            del self._reachability[name], self._networks[name], self._switches[name]
        deaf = [n for n in self._ports if nics[n].outage_id or not self._can_receive(n)]
        self._neighbours.expire(deaf, now)
        self._log_changes(nics)
        own = {name: nics[name] for name in self._ports}
        of_pods = {name: nic for name, nic in nics.items() if name not in own}
        self.status = RdmaNodeStatus(self.mode, own, test_results, of_pods)
        if settled:
            self.publisher.publish(self.status, self.report(self.monitor.snapshot))
        faults = {name: each.finding for name, each in self._reachability.items() if each.finding}
        off = self._off() or self.publisher.refusal
        self.saved.compare_mtus(own, self._spec, off=bool(self._off()))
        self.saved.save(nics, self._spec, self._neighbours.known, faults, off=off, settled=settled)

    def _look_for_arp_flux(self, results: Mapping[str, ProbeResult]) -> None:
        known = {nic.outage_id for nic in self.status.endpoints.values()} | {""}
        if self._arp_flux is None or any(each.outage_id not in known for each in results.values()):
            devices = [port.device for port in self._ports.values()]
            self._arp_flux = set() if self.mode == OFF else arp_flux(self.root, devices)

    def _describe(self, name: str, result: ProbeResult, now: float, settled: bool) -> Nic:
        endpoint, earlier = self._endpoints[name], self._earlier.endpoints.get(name, Nic())
        entry = self._neighbours.known.get(without_pod(name))
        reachability = self._reachability_of(name, earlier, entry.id if entry else "", now)
        proposed = self._spec.faults.get(name) if settled else reachability.finding
        reachability.update(result, proposed, now)
        # A NIC keeps its place among its peers while it is not probed.
        network = result.network or self._networks.get(name) or earlier.network
        self._networks[name] = network
        bandwidth = None
        if settled and self.mode != OFF:  # The stored status has the earlier agent's results.
            fault = self._spec.bandwidth_faults.get(name)
            bandwidth = self._bandwidth.describe(name, endpoint, result, earlier, fault)
        return Nic(
            rdma_device=endpoint.device.kernel_name,
            rail=endpoint.port.rail,
            neighbour=entry.neighbour if entry else None,
            down=endpoint.port.down,
            network=network if self.mode != OFF else "",
            address=result.address,
            unprobed=result.problem,
            paths=reachability.paths(result, self._spec.peers.get(name, {})),
            outage_id=result.outage_id,
            confirmed_outage_id=reachability.finding.outage_id if reachability.finding else "",
            loss_id=result.loss_id,
            lost_flows=result.lost_flows,
            tolerates=endpoint.port.tolerates,
            arp_flux=not endpoint.granted and name in (self._arp_flux or ()),
            bandwidth=bandwidth,
            qos=self.sources.audit.summary(name),
        )

    def _reachability_of(
        self, name: str, earlier: Nic, switch: str, now: float
    ) -> ReachabilityState:
        """The paths that worked from another switch say nothing about those from this one."""
        stored = earlier.neighbour.id if earlier.neighbour else ""
        if name not in self._reachability:
            saved = self.saved.stored.faults.get(name)
            self._reachability[name] = ReachabilityState(now, saved)
        reachability, last = self._reachability[name], self._switches.get(name) or stored
        if switch and last and switch != last:
            reachability.forget_paths()
        self._switches[name] = switch or last
        if stored in ("", self._switches[name]):
            reachability.recall(earlier.paths)
        return reachability

    def _log_changes(self, nics: Mapping[str, Nic]) -> None:
        before = self.status.endpoints
        for name, nic in nics.items():
            old, finding = before.get(name, Nic()), self._reachability[name].finding
            if nic.confirmed_outage_id != old.confirmed_outage_id:
                news = f"witnesses confirm {finding.reason}" if finding else "no longer blamed"
                log.info("%s: %s", name, news)
            if nic.unprobed != old.unprobed and not self._endpoints[name].unprobed:
                news = f"not probed, as {nic.unprobed}" if nic.unprobed else "probed"
                log.info("%s: %s", name, news)

    def _can_receive(self, name: str) -> bool:
        port = self._ports[name]
        return port.state.link.active and not (port.busy or self._is_in_pod(name))

    def _is_in_pod(self, name: str) -> bool:
        endpoint = self._endpoints.get(name)
        return bool(endpoint and endpoint.granted)

    def _ethernet(self) -> dict[str, Device]:
        devices = {name: port.device for name, port in self._ports.items()}
        return {
            name: device
            for name, device in devices.items()
            if device.attributes["linkLayer"] == "Ethernet" and not device.simulated
        }

    def _infiniband(self) -> dict[str, DeviceState]:
        """Returns the ports that can query their switch: no VFs. No subnet manager is needed."""
        return {
            name: state
            for name, (state, _, busy, *_) in self._ports.items()
            if state.device.attributes["transport"] == "ib"
            and state.link.state in _TRAINED
            and not (busy or state.device.virtual or self._is_in_pod(name))
            and ports.are_real(self.root, state.device, [n.path for n in state.device.umad])
        }
