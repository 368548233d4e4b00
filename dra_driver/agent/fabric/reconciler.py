"""The loop that connects the node's ports, its RdmaNode, its prober and its monitor."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from dra_driver.agent.fabric import ports
from dra_driver.agent.fabric.lldp_listener import LldpListener
from dra_driver.agent.fabric.neighbours import Neighbours
from dra_driver.agent.fabric.ports import Port
from dra_driver.agent.fabric.prober import NicConfig, Prober
from dra_driver.agent.fabric.rdma_node import Publisher
from dra_driver.agent.fabric.switch_queries import SwitchQueries
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.monitor.sources import Sources
from dra_driver.agent.state_files import FabricCache
from dra_driver.agent.watches import Watches
from dra_driver.fabric import documents
from dra_driver.fabric.api import OFF, Nic, PathTests, ProbeSpec, RdmaNodeStatus, StatsByPeer
from dra_driver.fabric.probe.pinger import ProbeResult
from dra_driver.fabric.probe.reachability import ReachabilityState
from dra_driver.kube.client import Client, Object
from dra_driver.model import Device, DeviceState, PortState
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

_TRAINED = (PortState.INIT, PortState.ARMED, PortState.ACTIVE, PortState.ACTIVE_DEFER)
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
        self.prober = Prober(self.root, self.monitor.scanner.poll_soon)
        self.publisher = Publisher(self.client, self.watches, self.clock)
        self._neighbours = Neighbours()
        self.listener = LldpListener(self.root, self._ethernet, self._neighbours, self.clock)
        self.queries = SwitchQueries(self.root, self._infiniband, self._neighbours, self.clock)
        self.triggers = self.watches.changed, self.prober.changed, self._neighbours.changed
        self._recalled = False
        self._ports: Mapping[str, Port] = {}
        self._reasons: Mapping[str, str] = {}  # Why each port cannot be probed, or "".
        self._ports_for: object = None
        self._reachability: dict[str, ReachabilityState] = {}
        self._networks: dict[str, str] = {}
        self._item: object = None
        self._spec = ProbeSpec()
        self._tests: PathTests = {}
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
        self._configure_prober()
        self._conclude(self.clock.now(), settled)

    def _follow_object(self) -> None:
        if (item := self.watches.rdma_node) is self._item:
            return
        self._item, spec = item, item.get("spec", {}) if item else {}
        self._spec = documents.read_spec(spec)
        self._tests = {
            **documents.read_tests(spec.get("checks", {})),
            **self._spec.confirmation_tests,
        }
        self._earlier = documents.read_status(item.get("status", {}) if item else {})

    def _follow_ports(self) -> None:
        snapshot = self.monitor.snapshot
        ledger, agent = self.sources.ledger, snapshot.node.agent
        away = ports.in_pods(ledger, exclusive=agent.exclusive_netns, nri=not agent.nri_problem)
        situation = snapshot, away
        if situation == self._ports_for:
            return
        found = ports.of(snapshot, away)
        for name, port in found.items():
            old, link = self._ports.get(name, port).state.link, port.state.link
            if (old.active and not link.active) or old.downs not in ((), link.downs):
                self._neighbours.link_dropped(name)
        self._reasons = {name: ports.why_unprobed(c, self.root) for name, c in found.items()}
        self._ports, self._ports_for = found, situation

    def _off(self) -> str:
        if self.mode == OFF:
            return "probes are off"
        watch = self.watches.rdma_nodes
        return _NO_CRD if watch.settled.is_set() and not watch.served else ""

    def _configure_prober(self) -> None:
        names = [] if self._off() else [name for name, why in self._reasons.items() if not why]
        self.prober.configure({n: self._nic_config(n, self._ports[n].state) for n in names})

    def _nic_config(self, name: str, state: DeviceState) -> NicConfig:
        device, classes = state.device, f"{self.root}/sys/class"
        assert device.uverbs
        location = (
            *(device.kernel_name, device.port, device.netdev),
            f"{classes}/infiniband/{device.kernel_name}/ports/{device.port}",
            f"{classes}/infiniband_verbs/{Path(device.uverbs.path).name}",
            (state.group and state.group.traffic_class) or 0,
        )
        tests = {key: each[name] for key, each in self._tests.items() if name in each}
        return NicConfig(location, self._spec.peers.get(name, {}), tests)

    def _conclude(self, now: float, settled: bool) -> None:
        nics: dict[str, Nic] = {}
        test_results: dict[str, dict[str, StatsByPeer]] = {}
        for name in self._ports:
            why = self._off() or self._reasons[name]
            result = ProbeResult(problem=why) if why else self.prober.result(name)
            nics[name] = self._describe(name, result, now, settled)
            for test, stats_by_peer in result.test_results.items():
                test_results.setdefault(test, {})[name] = stats_by_peer
        self._reachability = {name: self._reachability[name] for name in nics}
        paused = [n for n, nic in nics.items() if nic.outage_id or not self._can_receive(n)]
        self._neighbours.expire(paused, now)
        self._log_changes(nics)
        self.status = RdmaNodeStatus(self.mode, nics, test_results)
        if settled:
            self.publisher.publish(self.status, self.report(self.monitor.snapshot))
        lonely = any(nic.address for nic in nics.values()) and not self._spec.peers
        found = {name: each.finding for name, each in self._reachability.items() if each.finding}
        self.sources.files.fabric.set(
            FabricCache(
                boot=self.sources.boot,
                neighbours=self._neighbours.known,
                faults=found,
                off=self._off() or self.publisher.refusal or _NO_PEERS * lonely,
                unprobed={name: nic.unprobed for name, nic in nics.items() if nic.rail},
            )
        )

    def _describe(self, name: str, result: ProbeResult, now: float, settled: bool) -> Nic:
        if name not in self._reachability:
            saved = self.sources.files.fabric_cache(self.sources.boot).faults.get(name)
            self._reachability[name] = ReachabilityState(now, saved)
        reachability, earlier = self._reachability[name], self._earlier.nics.get(name, Nic())
        reachability.recall(earlier.paths)
        proposed = self._spec.faults.get(name) if settled else reachability.finding
        reachability.update(result, proposed, now)
        # A NIC keeps its place among its peers while it is not probed.
        network = result.network or self._networks.get(name) or earlier.network
        self._networks[name] = network
        port, entry = self._ports[name], self._neighbours.known.get(name)
        return Nic(
            rdma_device=port.device.kernel_name,
            rail=port.rail,
            neighbour=entry.neighbour if entry else None,
            down=port.down,
            network=network if self.mode != OFF else "",
            address=result.address,
            unprobed=result.problem,
            paths=reachability.paths(result, self._spec.peers.get(name, ())),
            outage_id=result.outage_id,
            confirmed_outage_id=reachability.finding.outage_id if reachability.finding else "",
        )

    def _log_changes(self, nics: Mapping[str, Nic]) -> None:
        for name, nic in nics.items():
            old = self.status.nics.get(name, Nic())
            if nic.confirmed_outage_id != old.confirmed_outage_id:
                news = "found unreachable" if nic.confirmed_outage_id else "no longer blamed"
                log.info("%s: %s", name, news)
            if nic.unprobed != old.unprobed and not (self._off() or self._reasons[name]):
                news = f"not probed, as {nic.unprobed}" if nic.unprobed else "probed"
                log.info("%s: %s", name, news)

    def _can_receive(self, name: str) -> bool:
        return self._ports[name].state.link.active and not self._ports[name].busy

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
            for name, (state, _, busy) in self._ports.items()
            if state.device.attributes["transport"] == "ib"
            and state.link.state in _TRAINED
            and not (busy or state.device.virtual)
            and ports.are_real(self.root, state.device, [n.path for n in state.device.umad])
        }
