"""The loop that joins the node's cables, its RdmaNode, its prober and its inventory."""

import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from dra_driver.agent.fabric import ports
from dra_driver.agent.fabric.lldp_listener import LldpListener
from dra_driver.agent.fabric.neighbours import Neighbours
from dra_driver.agent.fabric.ports import Port
from dra_driver.agent.fabric.prober import Order, Prober, Sighting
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
        self.report = RdmaNodeStatus(mode)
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
        self._cables: Mapping[str, Port] = {}
        self._reasons: Mapping[str, str] = {}  # These say why a cable cannot be probed, if so.
        self._cables_for: object = None
        self._standings: dict[str, ReachabilityState] = {}
        self._networks: dict[str, str] = {}
        self._item: object = None
        self._orders = ProbeSpec()
        self._surveys: PathTests = {}
        self._earlier = RdmaNodeStatus()
        self._recalled = False
        self._wake = threading.Event()
        watch.listeners.append(self._wake.set)
        for part in (monitor, ledger, self.prober, self._neighbours):
            part.changed.connect(self._wake)

    def run(self, stop: threading.Event) -> None:
        if not self._recalled:  # A loop that is started again may know more than the file.
            self._facts.reload()
            self._neighbours.recall(self._facts.facts.neighbours, time.monotonic())
            self._recalled = True
        for _ in wakeups(self._wake, stop, every=_POLL_SECONDS, settle=_SETTLE_SECONDS):
            settled = self._watch.settled
            self._follow_object()
            self._follow_cables()
            self._direct_prober()
            self._conclude(time.monotonic(), settled)

    def _follow_object(self) -> None:
        if (item := self._watch.item) is self._item:
            return
        self._item, spec = item, item.get("spec", {}) if item else {}
        self._orders = documents.read_orders(spec)
        self._surveys = {**documents.read_surveys(spec.get("checks", {})), **self._orders.inquiries}
        self._earlier = documents.read_report(item.get("status", {}) if item else {})

    def _follow_cables(self) -> None:
        snapshot, reloading = self._monitor.snapshot, driver_gate.is_closed(self._node)
        away = ports.in_pods(self._ledger, exclusive=bool(rdma_netlink.exclusive(self._root)))
        situation = snapshot, away, reloading
        if situation == self._cables_for:
            return
        found = ports.of(snapshot, away, reloading=reloading)
        for name, cable in found.items():
            old, link = self._cables.get(name, cable).state.link, cable.state.link
            if (old.active and not link.active) or old.downs not in ((), link.downs):
                self._neighbours.link_dropped(name)
        self._reasons = {name: ports.why_unprobed(c, self._root) for name, c in found.items()}
        self._cables, self._cables_for = found, situation

    def _off(self) -> str:
        if self._mode == OFF:
            return "probes are off"
        return _NO_CRD if self._watch.settled and not self._watch.served else ""

    def _direct_prober(self) -> None:
        names = [] if self._off() else [name for name, why in self._reasons.items() if not why]
        self.prober.order({name: self._order(name, self._cables[name].state) for name in names})

    def _order(self, name: str, state: DeviceState) -> Order:
        device, classes = state.device, f"{self._root}/sys/class"
        assert device.uverbs
        port = (
            *(device.kernel_name, device.port, device.netdev),
            f"{classes}/infiniband/{device.kernel_name}/ports/{device.port}",
            f"{classes}/infiniband_verbs/{Path(device.uverbs.path).name}",
            (state.group and state.group.traffic_class) or 0,
        )
        surveys = {key: each[name] for key, each in self._surveys.items() if name in each}
        return Order(port, self._orders.peers.get(name, {}), surveys)

    def _conclude(self, now: float, settled: bool) -> None:
        nics: dict[str, Nic] = {}
        surveys: dict[str, dict[str, StatsByPeer]] = {}
        for name, cable in self._cables.items():
            why = self._off() or self._reasons[name]
            sighting = Sighting(problem=why) if why else self.prober.sighting(name)
            nics[name] = self._describe(name, cable, sighting, now, settled)
            for survey, tallies in sighting.results.items():
                surveys.setdefault(survey, {})[name] = tallies
        self._standings = {name: self._standings[name] for name in nics}
        deaf = [name for name, nic in nics.items() if nic.episode or not self._hears(name)]
        self._neighbours.expire(deaf, now)
        self._log_changes(nics)
        self.report = RdmaNodeStatus(self._mode, nics, surveys)
        if settled:
            self.publisher.publish(self.report)
        lonely = any(nic.address for nic in nics.values()) and not self._orders.peers
        self._facts.update(
            FabricCache(
                neighbours=self._neighbours.known,
                verdicts={n: each.verdict for n, each in self._standings.items() if each.verdict},
                off=self._off() or self.publisher.refusal or _NO_PEERS * lonely,
                unprobed={name: nic.unprobed for name, nic in nics.items() if nic.rail},
            )
        )

    def _describe(self, name: str, cable: Port, seen: Sighting, now: float, settled: bool) -> Nic:
        if name not in self._standings:
            self._standings[name] = ReachabilityState(now, self._facts.facts.verdicts.get(name))
        standing, earlier = self._standings[name], self._earlier.nics.get(name, Nic())
        standing.recall(earlier.paths)
        ordered = self._orders.verdicts.get(name) if settled else standing.verdict
        standing.update(seen.view, ordered, now)
        # A NIC keeps its place among its peers while it is not probed.
        network = self._networks[name] = seen.network or self._networks.get(name) or earlier.network
        heard = self._neighbours.known.get(name)
        return Nic(
            rdma_device=cable.device.kernel_name,
            rail=cable.rail,
            neighbour=heard.neighbour if heard else None,
            down=cable.down,
            network=network if self._mode != OFF else "",
            address=seen.view.address if seen.view else "",
            unprobed=seen.problem,
            paths=standing.paths(seen.view, self._orders.peers.get(name, ())),
            episode=seen.view.episode if seen.view else "",
            verdict=standing.verdict.episode if standing.verdict else "",
        )

    def _log_changes(self, nics: Mapping[str, Nic]) -> None:
        for name, nic in nics.items():
            old = self.report.nics.get(name, Nic())
            if nic.verdict != old.verdict:
                log.info("%s: %s", name, "found unreachable" if nic.verdict else "no longer blamed")
            if nic.unprobed != old.unprobed and not (self._off() or self._reasons[name]):
                news = f"not probed, as {nic.unprobed}" if nic.unprobed else "probed"
                log.info("%s: %s", name, news)

    def _hears(self, name: str) -> bool:
        return self._cables[name].state.link.active and not self._cables[name].busy

    def _ethernet(self) -> dict[str, Device]:
        devices = {name: cable.device for name, cable in self._cables.items()}
        return {
            name: device
            for name, device in devices.items()
            if device.attributes["linkLayer"] == "Ethernet" and not device.simulated
        }

    def _infiniband(self) -> dict[str, DeviceState]:
        """A VF may not send these queries. A port needs no subnet manager for them."""
        return {
            name: state
            for name, (state, _, busy) in self._cables.items()
            if state.device.attributes["transport"] == "ib"
            and state.link.state in _TRAINED
            and not (busy or state.device.virtual)
            and ports.are_real(self._root, state.device, [n.path for n in state.device.umad])
        }
