"""The loop that connects the node's ports, its RdmaNode, its prober and its monitor."""

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from dra_driver.agent.fabric import ports
from dra_driver.agent.fabric.lldp_listener import LldpListener
from dra_driver.agent.fabric.neighbours import Neighbours
from dra_driver.agent.fabric.ports import Port
from dra_driver.agent.fabric.prober import NicConfig, Prober
from dra_driver.agent.fabric.publisher import Publisher
from dra_driver.agent.fabric.switch_queries import SwitchQueries
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor import driver_gate
from dra_driver.agent.monitor.fabric_cache import FabricCache, FabricFacts
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.node_watch import NodeWatch
from dra_driver.agent.monitor.rdma_node_watch import RdmaNodeWatch
from dra_driver.fabric import documents
from dra_driver.fabric.api import OFF, Nic, PathTests, ProbeSpec, RdmaNodeStatus, StatsByPeer
from dra_driver.fabric.probe.pinger import ProbeResult
from dra_driver.fabric.probe.reachability import ReachabilityState
from dra_driver.host.net import rdma_netlink
from dra_driver.kube.client import Client
from dra_driver.model import Device, DeviceState, PortState
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)

_POLL_SECONDS, _SETTLE_SECONDS = 2.0, 0.05
_TRAINED = (PortState.INIT, PortState.ARMED, PortState.ACTIVE, PortState.ACTIVE_DEFER)
_NO_CRD = "the cluster has no RdmaNode CRD: upgrade the chart, or apply deploy/install.yaml"
_NO_PEERS = "no NIC has been given peers: check that the controller runs, and another node's agent"


class FabricReconciler:
    """FabricReconciler runs in the active agent. It never waits for the API server or prober."""

    def __init__(
        self,
        *,
        client: Client,
        root: Path,
        mode: str,
        node: NodeWatch,
        watch: RdmaNodeWatch,
        monitor: Monitor,
        ledger: Ledger,
        facts: FabricFacts,
    ) -> None:
        self.status = RdmaNodeStatus(mode)
        self.prober = Prober(root, monitor.poll_soon)
        self.publisher = Publisher(client, node, watch)
        self._neighbours = Neighbours()
        self.listener = LldpListener(root, self._ethernet, self._neighbours)
        self.queries = SwitchQueries(root, self._infiniband, self._neighbours)
        self._root = root
        self._mode = mode
        self._node = node
        self._watch = watch
        self._monitor = monitor
        self._ledger = ledger
        self._facts = facts
        self._ports: Mapping[str, Port] = {}
        self._reasons: Mapping[str, str] = {}  # Why each port cannot be probed, or "".
        self._ports_for: object = None
        self._reachability: dict[str, ReachabilityState] = {}
        self._networks: dict[str, str] = {}
        self._item: object = None
        self._spec = ProbeSpec()
        self._tests: PathTests = {}
        self._earlier = RdmaNodeStatus()
        self._recalled = False
        self._wake = threading.Event()
        watch.listeners.append(self._wake.set)
        for part in (monitor, ledger, self.prober, self._neighbours):
            part.changed.connect(self._wake)

    def run(self, stop: threading.Event) -> None:
        if not self._recalled:  # After a restart of this loop, memory may be newer than the file.
            self._facts.reload()
            self._neighbours.recall(self._facts.facts.neighbours, time.monotonic())
            self._recalled = True
        for _ in wakeups(self._wake, stop, every=_POLL_SECONDS, settle=_SETTLE_SECONDS):
            settled = self._watch.settled
            self._follow_object()
            self._follow_ports()
            self._configure_prober()
            self._conclude(time.monotonic(), settled)

    def _follow_object(self) -> None:
        if (item := self._watch.item) is self._item:
            return
        self._item, spec = item, item.get("spec", {}) if item else {}
        self._spec = documents.read_spec(spec)
        self._tests = {
            **documents.read_tests(spec.get("checks", {})),
            **self._spec.confirmation_tests,
        }
        self._earlier = documents.read_status(item.get("status", {}) if item else {})

    def _follow_ports(self) -> None:
        snapshot, reloading = self._monitor.snapshot, driver_gate.is_closed(self._node)
        away = ports.in_pods(self._ledger, exclusive=bool(rdma_netlink.exclusive(self._root)))
        situation = snapshot, away, reloading
        if situation == self._ports_for:
            return
        found = ports.of(snapshot, away, reloading=reloading)
        for name, port in found.items():
            old, link = self._ports.get(name, port).state.link, port.state.link
            if (old.active and not link.active) or old.downs not in ((), link.downs):
                self._neighbours.link_dropped(name)
        self._reasons = {name: ports.why_unprobed(c, self._root) for name, c in found.items()}
        self._ports, self._ports_for = found, situation

    def _off(self) -> str:
        if self._mode == OFF:
            return "probes are off"
        return _NO_CRD if self._watch.settled and not self._watch.served else ""

    def _configure_prober(self) -> None:
        names = [] if self._off() else [name for name, why in self._reasons.items() if not why]
        self.prober.configure({n: self._nic_config(n, self._ports[n].state) for n in names})

    def _nic_config(self, name: str, state: DeviceState) -> NicConfig:
        device, classes = state.device, f"{self._root}/sys/class"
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
        self.status = RdmaNodeStatus(self._mode, nics, test_results)
        if settled:
            self.publisher.publish(self.status)
        lonely = any(nic.address for nic in nics.values()) and not self._spec.peers
        found = {name: each.finding for name, each in self._reachability.items() if each.finding}
        self._facts.update(
            FabricCache(
                neighbours=self._neighbours.known,
                verdicts=found,
                off=self._off() or self.publisher.refusal or _NO_PEERS * lonely,
                unprobed={name: nic.unprobed for name, nic in nics.items() if nic.rail},
            )
        )

    def _describe(self, name: str, result: ProbeResult, now: float, settled: bool) -> Nic:
        if name not in self._reachability:
            self._reachability[name] = ReachabilityState(now, self._facts.facts.verdicts.get(name))
        reachability, earlier = self._reachability[name], self._earlier.nics.get(name, Nic())
        reachability.recall(earlier.paths)
        proposed = self._spec.unreachable.get(name) if settled else reachability.finding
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
            network=network if self._mode != OFF else "",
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
            and ports.are_real(self._root, state.device, [n.path for n in state.device.umad])
        }
