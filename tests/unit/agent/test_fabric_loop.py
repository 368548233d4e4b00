"""The agent's fabric loop, with a stand-in for the prober's process."""

from dataclasses import replace

import pytest

from dra_driver.agent.allocator import grants
from dra_driver.agent.fabric import ports
from dra_driver.agent.fabric.metrics import FabricCollector
from dra_driver.agent.monitor.sources import UPGRADE_LABEL
from dra_driver.agent.watches import Node, Watches
from dra_driver.demo.hosts import write
from dra_driver.doctor import fabric as doctor
from dra_driver.fabric.api import PACKET_LOSS, Neighbour, ProbeFault, ProbeSpec, State
from dra_driver.fabric.documents import write_spec, write_status
from dra_driver.fabric.probe.pinger import ProbeResult
from dra_driver.fabric.topology.lldp import Announcement
from dra_driver.host.link_quality import Quality
from dra_driver.host.net.dcb import Settings
from dra_driver.model import Attachment, Grant, Ref, Sandbox
from tests.support.hosts import ETHERNET, add_card, add_rails, add_vf
from tests.unit.agent.monitor.test_mtu import reasons

NIC, NAMESPACE = "pci-0000-20-00-0", "/proc/self/ns/net"
ADDRESS = "10.0.0.1,17,1,1024"


class StandInProber:
    def __init__(self):
        self.configs, self.results, self.awaited, self.totals = {}, {}, [], {}

    def configure(self, configs):
        self.configs = configs

    def result(self, name):
        return self.results.get(name, ProbeResult(ADDRESS))

    def wait_closed(self, names, seconds):
        assert not self.configs.keys() & names
        self.awaited.append(set(names))
        return True


class Loop:
    def __init__(self, rig):
        self.rig, self.prober, self.item, self.labels = rig, StandInProber(), {}, {}
        rig.patch(ports, "are_real", lambda *_: True)
        rig.patch(Watches, "rdma_node", property(lambda _: self.item))
        rig.patch(Watches, "node", property(lambda _: Node(self.labels, frozenset())))
        write(rig.tree.root, {"proc/sys/kernel/random/boot_id": "the-only-boot"})
        (rig.tree.root / "proc/self").symlink_to("/proc/self")

    def start(self, *groups):
        self.rig.start(*groups, probes="enforce")
        self.fabric = self.rig.parts.fabric
        self.fabric.prober = self.prober
        watch = self.fabric.watches.rdma_nodes
        watch.settled.set()
        self.rig.patch(type(watch), "served", True)
        self.step()

    def step(self, **spec):
        if spec:
            self.item = {"spec": {"probes": write_spec(ProbeSpec(**spec))}}
        self.rig.after(1)
        self.fabric.reconcile()
        return self.rig.after(0)

    def hold(self, number, kernel_name="rail0", ready=True, **fields):
        state, pod = self.rig.after(0)[kernel_name], Ref(uid=str(number))
        inside = Attachment(
            sandbox=Sandbox(id=pod.uid, pod=pod, netns=NAMESPACE),
            ready=ready,
            interface="net1",
            addresses=(f"10.0.1.{number}/24",),
        )
        granted = grants.granted_device(state, state.device.name)
        granted = replace(granted, attachment=inside, **fields)
        self.rig.parts.ledger.put(Grant(claim=pod, holdings=(granted,), granted_at=number))
        self.step()
        return granted

    def sources(self):
        """Returns the device, the netdev, whether it is in a pod, and the address of each."""
        found = {name: each.port for name, each in self.prober.configs.items()}
        return {name: (p[0], p[2], bool(p[6]), p[7]) for name, p in found.items()}

    def metric(self, name):
        samples = (s for family in FabricCollector(self.fabric).collect() for s in family.samples)
        return [sample.value for sample in samples if sample.name == f"rdma_dra_probe_{name}"]

    def doctor(self):
        return [each.status for each in doctor.probes(self.rig.parts.host, self.rig.parts.files)]


@pytest.fixture
def nic(tree):
    return add_rails(tree, 1, **ETHERNET)[0]


@pytest.fixture
def loop(rig, nic):
    made = Loop(rig)
    made.start()
    return made


ON_HOST = {NIC: ("rail0", "rail0", False, "")}


def test_a_moved_nic_is_closed_for_the_move_and_then_probed_from_its_pod(loop):
    assert loop.sources() == ON_HOST
    loop.hold(1, ready=False, netdev_moved=True)
    assert not loop.sources()
    granted = loop.hold(1, netdev_moved=True)
    assert loop.sources() == {NIC: ("rail0", "net1", True, "10.0.1.1/24")}
    with loop.fabric.paused(granted):
        assert loop.prober.awaited == [{NIC}]
        loop.step()
        assert not loop.sources()
    loop.step()
    assert loop.sources().keys() == {NIC} and not loop.fabric.status.pod_nics


def test_the_oldest_holders_address_is_probed_too_and_only_its_removal_closes_it(loop):
    younger, older = loop.hold(2), loop.hold(1)
    assert loop.sources() == ON_HOST | {f"{NIC}@pod": ("rail0", "net1", True, "10.0.1.1/24")}
    assert loop.fabric.status.pod_nics.keys() == {f"{NIC}@pod"}
    with loop.fabric.paused(younger):
        assert len(loop.sources()) == 2 and not loop.prober.awaited
    with loop.fabric.paused(older):
        assert loop.sources() == ON_HOST


def test_a_moved_vf_is_its_functions_pod_address(loop, tree, nic):
    add_vf(tree, "vf0", "0000:20:00.2", nic, **ETHERNET)
    loop.start()
    loop.hold(1, "vf0", netdev_moved=True)
    assert loop.sources() == ON_HOST | {f"{NIC}@pod": ("vf0", "net1", True, "10.0.1.1/24")}


@pytest.mark.parametrize("name", [NIC, f"{NIC}@pod"])
@pytest.mark.parametrize("reason", ["Unreachable", PACKET_LOSS])
def test_a_fault_at_either_address_is_the_devices_condition(loop, name, reason):
    loop.hold(1)
    episode = {"loss_id" if reason == PACKET_LOSS else "outage_id": "e"}
    loop.prober.results[name] = ProbeResult(ADDRESS, {"b/x": State.LOST}, **episode)
    fault = ProbeFault("e", ("b/x", "c/x"), withhold=True, reason=reason)
    states = loop.step(peers={name: {"b/x": ADDRESS}}, faults={name: fault})
    assert states["rail0"].conditions.blocking.reason == reason
    assert loop.metric("unreachable") == [reason == "Unreachable"]
    assert "problem" in loop.doctor() and "ok" not in loop.doctor()


def test_a_nic_is_shown_as_probed_only_once_a_probe_has_gone_to_a_peer(loop):
    for peers in ({"other": {"b/x": ADDRESS}}, {NIC: {"b/x": ADDRESS}}):
        loop.step(peers=peers)
        assert (loop.metric("active"), loop.doctor()) == ([0], ["unknown"])
    loop.prober.results[NIC] = ProbeResult(ADDRESS, {"b/x": State.OK})
    loop.step()
    assert (loop.metric("active"), loop.doctor()) == ([1], ["ok"])


@pytest.mark.parametrize(
    ("mtus", "small"), [((4096, 4096, 1024), True), ((4096, 1024), False), ((512, 512), False)]
)
def test_an_mtu_below_that_of_most_peers_is_reported(loop, mtus, small):
    peers = {f"n{n}/x": f"10.0.0.{n + 2},17,1,{mtu}" for n, mtu in enumerate(mtus)}
    assert reasons(loop.step(peers={NIC: peers})) == ({"rail0": "MtuMismatch"} if small else {})


def test_paths_that_worked_from_another_switch_are_forgotten(loop):
    def cable(switch, state):
        loop.fabric._neighbours.answer(NIC, Neighbour(switch), loop.rig.clock.now())
        loop.prober.results[NIC] = ProbeResult(ADDRESS, {"b/x": state})
        spec = {"probes": write_spec(ProbeSpec({NIC: {"b/x": ADDRESS}}))}
        loop.item = {"spec": spec, "status": write_status(loop.fabric.status)}
        loop.step()
        loop.step()
        return loop.fabric.status.nics[NIC].paths["b/x"]

    assert cable("one", State.OK) == State.OK
    assert cable("one", State.LOST) == State.LOST
    assert cable("two", State.LOST) == State.NEVER


def test_the_status_says_what_the_group_tolerates(loop):
    loop.start({"name": "all", "tolerate": ["PacketLoss", "SlowLink"]})
    assert loop.fabric.status.nics[NIC].tolerates == ("PacketLoss",)


def test_the_prober_lets_go_before_the_network_operator_stops_its_driver_pod(loop):
    for state, probed in (
        ("wait-for-jobs-required", True),
        ("drain-required", False),
        ("pod-restart-required", False),
        ("upgrade-done", True),
    ):
        loop.labels = {UPGRADE_LABEL: state}
        assert not reasons(loop.step())
        assert bool(loop.sources()) == probed


def test_the_settings_are_published_and_what_the_switch_and_controller_say_reaches_the_audit(loop):
    audit, neighbours = loop.rig.parts.audit, loop.fabric.listener.neighbours
    audit.readings = {NIC: Quality(settings=Settings(0))}
    neighbours.announce(NIC, Announcement(Neighbour("leaf"), 120, 8), loop.rig.parts.clock.now())
    neighbours.announce(NIC, Announcement(Neighbour("other"), 120, 1), loop.rig.parts.clock.now())
    loop.step(usual_qos={NIC: "PFC on priority 3"})
    assert write_status(loop.fabric.status)["nics"][NIC]["qos"] == "no PFC"
    assert (audit.switch_pfc, audit.usual_qos) == ({NIC: 8}, {NIC: "PFC on priority 3"})
    neighbours.link_dropped(NIC)
    loop.step(usual_qos={})
    assert not (audit.switch_pfc or audit.usual_qos)


def test_no_port_of_a_card_is_idle_for_a_bandwidth_test_while_a_pod_holds_one(rig, tree):
    for bus in ("30", "31"):
        add_card(tree, f"card{bus}_", bus)
    (loop := Loop(rig)).start()
    loop.hold(1, "card30_0")
    busy = [nic.bandwidth.busy for nic in loop.fabric.status.nics.values()]
    assert busy == ["a pod holds it", "a pod holds another port of its card", "", ""]
