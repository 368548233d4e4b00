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
from dra_driver.agent.fabric.switch_queries import SwitchQueries
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.monitor.sources import Sources
from dra_driver.agent.state_files import FabricCache, SmallMtu
from dra_driver.agent.watches import Watches
from dra_driver.fabric import documents
from dra_driver.fabric.api import (
    OFF,
    BandwidthTest,
    Nic,
    PathTests,
    ProbeSpec,
    RdmaNodeStatus,
    State,
    StatsByPeer,
    without_pod,
)
from dra_driver.fabric.probe import packets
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
_NO_CRD = "the cluster has no RdmaNode CRD: upgrade the chart, or apply deploy/install.yaml"
_NO_PEERS = (
    "no NIC has been given peers: check that the controller runs, and another node's agent. "
    "The mode device-plugin has no controller, so use `kubectl rdma check` there"
)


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
        self.cache = FabricCache()
        self.prober = Prober(self.root, self.monitor.scanner.poll_soon)
        self.publisher = Publisher(self.client, self.watches, self.clock)
        self._neighbours = Neighbours()
        self.listener = LldpListener(self.root, self._ethernet, self._neighbours, self.clock)
        self.queries = SwitchQueries(self.root, self._infiniband, self._neighbours, self.clock)
        self._bandwidth = BandwidthTests(
            self.sources.ledger, self.watches, self.sources.boot, self.clock
        )
        self._resumed = Signal()
        own = self.prober.changed, self._neighbours.changed, self._resumed
        self.triggers = self.watches.changed, self.watches.pods_changed, *own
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
        self._small_mtus: dict[str, SmallMtu] = {}
        self._arp_flux: set[str] | None = None  # None when it is time to look again.
        self._item: object = None
        self._spec = ProbeSpec()
        self._tests: PathTests = {}
        self._bandwidth_tests: Mapping[str, BandwidthTest] = {}
        self._earlier = RdmaNodeStatus()

    def reconcile(self) -> None:
        if not self._recalled:
            self.sources.files.fabric.load()  # The previous agent may only just have stopped.
            saved = self.sources.files.fabric_cache(self.sources.boot)
            self._neighbours.recall(saved.neighbours, self.clock.now())
            self._recalled = True
        settled = self.watches.rdma_nodes.settled.is_set()
        self._follow_object()
        self._follow_ports()
        audit = self.sources.audit
        audit.switch_pfc, audit.usual_qos = self._neighbours.pfc, self._spec.usual_qos
        self._configure_prober()
        self._conclude(self.clock.now(), settled)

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
        found = ports.of(snapshot)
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
            self._endpoints = found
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
            self._small_mtus.pop(name, None)
        deaf = [n for n in self._ports if nics[n].outage_id or not self._can_receive(n)]
        self._neighbours.expire(deaf, now)
        self._log_changes(nics)
        own = {name: nics[name] for name in self._ports}
        of_pods = {name: nic for name, nic in nics.items() if name not in own}
        self.status = RdmaNodeStatus(self.mode, own, test_results, of_pods)
        if settled:
            self.publisher.publish(self.status, self.report(self.monitor.snapshot))
        self._save(nics, settled)

    def _save(self, nics: Mapping[str, Nic], settled: bool) -> None:
        """Leaves in a state file what the monitor, doctor and the next agent need."""
        for name in self._ports:
            self._compare_mtu(name, nics[name].address)
        lonely = any(nic.address for nic in nics.values()) and not self._spec.peers
        found = {name: each.finding for name, each in self._reachability.items() if each.finding}
        slow = {name: fault for name, nic in nics.items() if (fault := nic.bandwidth_fault)}
        saved = self.sources.files.fabric_cache(self.sources.boot)
        self.cache = FabricCache(
            boot=self.sources.boot,
            neighbours=self._neighbours.known,
            faults=found,
            bandwidth_faults=slow if settled else saved.bandwidth_faults,
            off=self._off() or self.publisher.refusal or _NO_PEERS * lonely,
            unprobed={n: self._why_unprobed(n, nic) for n, nic in nics.items() if nic.rail},
            arp_flux=tuple(name for name in found if nics[name].arp_flux),
            small_mtus=self._small_mtus.copy(),
        )
        self.sources.files.fabric.set(self.cache)

    def _why_unprobed(self, name: str, nic: Nic) -> str:
        """A prober that is open, and has sent nothing, has shown nothing about its NIC."""
        if nic.unprobed or any(state is not State.IDLE for state in nic.paths.values()):
            return nic.unprobed
        if self._spec.peers.get(name):
            return "no probe could be sent to any of its peers: see `kubectl rdma fabric -o wide`"
        return "it has no peer: it needs a probed NIC of another node, on its network"

    def _compare_mtu(self, name: str, address: str) -> None:
        """Keeps the last comparison while a prober restarts."""
        peers = filter(None, map(packets.address, self._spec.peers.get(name, {}).values()))
        own, mtus = packets.address(address), sorted(peer.mtu for peer in peers)
        most = mtus[(len(mtus) - 1) // 2] if mtus else 0  # Over half of them have at least this.
        if own and own.mtu < most:
            self._small_mtus[name] = SmallMtu(own.mtu, most)
        elif own or self._off():
            self._small_mtus.pop(name, None)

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
            saved = self.sources.files.fabric_cache(self.sources.boot).faults.get(name)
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
            for name, (state, _, busy, _) in self._ports.items()
            if state.device.attributes["transport"] == "ib"
            and state.link.state in _TRAINED
            and not (busy or state.device.virtual or self._is_in_pod(name))
            and ports.are_real(self.root, state.device, [n.path for n in state.device.umad])
        }
