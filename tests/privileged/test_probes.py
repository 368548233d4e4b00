"""Real agents, probers and controller, on a stand-in for libibverbs."""

import os
import signal
import time

import pytest

from dra_driver.demo import objects
from dra_driver.kube.client import RDMA_NODES
from dra_driver.model import Ref
from tests.support.controller import wait_told
from tests.support.hosts import add_rails
from tests.support.monitoring import PROBES, Prometheus, panel_queries
from tests.support.node import IB_RESOURCE
from tests.support.waiting import becomes, eventually, stays
from tests.support.wire import Wire, prober_pid, reported, start_probing

RAIL0, RAIL1 = "pci-0000-20-00-0", "pci-0000-21-00-0"


@pytest.fixture
def wire():
    with Wire() as made:
        yield made


@pytest.fixture
def nodes(make_node, cluster, controller):
    return [make_node(cluster, populate=lambda host: add_rails(host, 2)) for _ in range(4)]


def withheld(nodes, reason="Unreachable"):
    return {
        (n, name)
        for n, node in enumerate(nodes)
        for name, entry in node.withheld().items()
        if entry.get("reason") == reason and not entry.get("reportOnly")
    }


def as_subject(node):
    return Ref(uid=node.name, name=node.name)


def test_a_black_hole_leaves_both_apis_within_the_limit_and_returns(wire, nodes, cluster, plugin):
    start_probing(wire, nodes)
    first, second = nodes[:2]
    pod = first.submit(objects.devices("rdma-compute"))
    claim = first.scheduled(pod)
    first.container(claim)

    wire.set_mtu(first.host, "rail0", 0)
    becomes(lambda: withheld(nodes), {(0, RAIL0)})
    assert "reach each other but not this NIC" in wait_told(cluster, pod, "RdmaDeviceFailed")
    assert first.ready(claim) == [("False", "Unreachable")]
    assert "Unreachable" in plugin("--unhealthy")

    # Of 8 NICs, probes may withhold one.
    wire.set_mtu(second.host, "rail1", 0)
    assert "limit of 1 NIC" in wait_told(cluster, as_subject(second), "RdmaProbeLimit", "Node")
    assert withheld(nodes) == {(0, RAIL0)}
    assert second.healthy_units(IB_RESOURCE) == {RAIL0, RAIL1}
    wire.set_mtu(first.host, "rail0", 4096)
    becomes(lambda: withheld(nodes), {(1, RAIL1)})
    becomes(lambda: second.healthy_units(IB_RESOURCE), {RAIL0})
    wait_told(cluster, pod, "RdmaDeviceRecovered")

    # The finding outlasts a restart, and its end needs neither the API server nor the controller.
    second.agent.kill()
    second.start("--probes=enforce", env=wire.plug(second.host))
    stays(lambda: RAIL1 in second.schedulable(), False, seconds=8)
    second.proxy.fault = lambda request: 503
    wire.set_mtu(second.host, "rail1", 4096)
    becomes(lambda: second.healthy_units(IB_RESOURCE), {RAIL0, RAIL1})


def test_a_lossy_nic_is_withheld_and_returns_on_a_fabric_that_needs_a_grh(wire, nodes, plugin):
    first = nodes[0]
    for node in nodes[:2]:
        wire.plug(node.host)
        wire.require_grh(node.host, "rail0")
    start_probing(wire, nodes)
    first.container(claim := first.claim(RAIL0))

    wire.set_loss(first.host, "rail0", 30)
    becomes(lambda: withheld(nodes, "PacketLoss"), {(0, RAIL0)}, timeout=90)
    becomes(lambda: first.ready(claim), [("False", "PacketLoss")])
    assert "PacketLoss" in plugin("--unhealthy")
    assert first.agent.metric("rdma_dra_device_healthy", device=RAIL0) == 0
    assert first.agent.metric("rdma_dra_probe_unreachable", device=RAIL0) == 0
    wire.set_loss(first.host, "rail0", 0)
    becomes(lambda: RAIL0 in first.schedulable(), True, timeout=120)


@pytest.mark.full
def test_a_mended_nic_returns_although_its_witnesses_are_gone(wire, make_node, cluster, controller):
    nodes = [make_node(cluster, populate=lambda host: add_rails(host, 1)) for _ in range(6)]
    start_probing(wire, nodes)
    first = nodes[0]
    wire.set_mtu(first.host, "rail0", 0)
    becomes(lambda: withheld(nodes), {(0, RAIL0)})
    spec = first.client.find(RDMA_NODES, first.name)["spec"]["probes"]
    known = {*spec["verdicts"][RAIL0]["witnesses"], *spec["peers"][RAIL0]}
    gone = [node for node in nodes if f"{node.name}/{RAIL0}" in known][:4]
    for node in gone:
        node.agent.kill()
    wire.set_mtu(first.host, "rail0", 4096)
    becomes(lambda: RAIL0 in first.schedulable(), True, timeout=90)


@pytest.mark.full
def test_a_fabric_that_loses_packets_everywhere_blames_nobody_and_writes_little(wire, nodes):
    start_probing(wire, nodes)
    for node in nodes:
        for name in ("rail0", "rail1"):
            wire.set_loss(node.host, name, 25)

    def blamed():
        return [nic for node in nodes for nic in reported(node).values() if "verdict" in nic]

    def writes():
        return sum(len(node.proxy.writes("rdmanodes")) for node in nodes)

    eventually(lambda: "lossy" in reported(nodes[0])[RAIL0]["paths"].values(), timeout=90)
    stays(blamed, [], seconds=20)
    before, seconds = writes(), 40
    stays(blamed, [], seconds=seconds)
    print(f"{writes() - before} writes")
    assert writes() - before < len(nodes) * seconds / 5


def test_report_mode_tells_and_withholds_nothing_and_each_panel_has_data(
    wire, nodes, cluster, controller, plugin, tmp_path
):
    start_probing(wire, nodes, "report")
    assert "12 paths checked: 0 failed" in plugin("check")
    node = nodes[0]
    wire.set_mtu(node.host, "rail0", 0)
    wire.set_mtu(nodes[1].host, "rail1", 600)
    wait_told(cluster, as_subject(node), "RdmaUnreachable", "Node")
    wait_told(cluster, as_subject(nodes[1]), "RdmaMtuTooSmall", "Node")
    assert controller.metric("rdma_dra_controller_fabric_faults") == 2
    assert node.agent.metric("rdma_dra_probe_unreachable", device=RAIL0) == 1
    assert not withheld(nodes)
    assert "Unreachable, on offer" in plugin("--unhealthy")
    assert node.agent.metric("rdma_dra_device_healthy", device=RAIL0) == 0
    node.container(claim := node.claim(RAIL0))
    becomes(lambda: node.ready(claim), [("False", "Unreachable")])
    plugin("check", exits=1)

    queries = [query for query in panel_queries(node.name).values() if PROBES in query]
    with Prometheus(tmp_path, node.name, [node.agent]) as prometheus:
        node.host.add_nic("unplugged", "0000:30:00.0")
        becomes(lambda: [query for query in queries if not prometheus.values(query)], [])
    assert len(queries) == 3


@pytest.mark.full
def test_a_steady_cluster_writes_nothing_and_dead_probers_blame_nobody(wire, nodes, controller):
    start_probing(wire, nodes)

    def writes():
        own = (node.proxy.writes("rdmanodes") for node in nodes)
        return len(controller.writes()) + sum(map(len, own))

    def is_quiet():
        before = writes()
        time.sleep(36)  # The RdmaNode's writer looks again after 30 s, on a 5 s period.
        return writes() == before

    eventually(is_quiet, "a spell with no writes", timeout=120)

    # All that the last node then knows is that nobody answers it.
    nodes[0].agent.kill()
    for node in nodes[1:3]:
        os.kill(prober_pid(node.agent.output()), signal.SIGSTOP)
    eventually(lambda: "episode" in reported(nodes[3])[RAIL0])

    def unreachable():
        items = nodes[3].client.list(RDMA_NODES)
        return [each for item in items if (each := item["spec"]["probes"].get("verdicts"))]

    stays(unreachable, [], seconds=15)
    assert "the prober hung, and was killed" in nodes[1].agent.output()


def test_the_prober_lets_go_of_a_nic_that_is_cordoned_or_removed(wire, nodes, plugin):
    start_probing(wire, nodes[:3])
    node = nodes[0]
    assert wire.is_open(node.host, "rail0")
    plugin("cordon", node.name, "rail0")
    node.host.nics["rail1"].remove()
    becomes(lambda: [wire.is_open(node.host, name) for name in ("rail0", "rail1")], [False] * 2)
    eventually(lambda: "it is cordoned" in plugin("fabric"))
