"""Bandwidth tests by real agents, probers and controller, on a stand-in for libibverbs."""

import json
import time

import pytest

from dra_driver.demo.hosts import write
from dra_driver.kube.client import RDMA_NODES
from tests.support.hosts import add_rails
from tests.support.node import IB_RESOURCE
from tests.support.waiting import becomes, eventually
from tests.support.wire import Wire, reported, start_probing

RAIL0 = "pci-0000-20-00-0"
METRIC = "rdma_dra_device_bandwidth_bits_per_second"


@pytest.fixture
def wire():
    with Wire() as made:
        yield made


def results(node):
    return reported(node)[RAIL0]["bandwidth"].get("results", [])


def check(plugin, *nodes, exits=0):
    names = [node.name for node in nodes]
    found = json.loads(plugin.report("check", "--bandwidth", *names, "-o", "json", exits=exits))
    return {each["name"].partition("/")[0]: each for each in found["nics"]}


def test_a_slow_nic_is_found_by_default_and_returns(wire, make_node, cluster, controller, plugin):
    nodes = [make_node(cluster, populate=lambda host: add_rails(host, 1)) for _ in range(4)]
    slow = nodes[1]
    for node in nodes:
        wire.set_rate(node.host, "rail0", 4 if node is slow else 12)
    start_probing(wire, nodes)

    def reasons():
        return [[each["reason"] for each in node.withheld().values()] for node in nodes]

    becomes(reasons, [[], ["LowBandwidth"], [], []], timeout=240)
    becomes(lambda: slow.healthy_units(IB_RESOURCE), set())
    assert slow.agent.metric(METRIC, device=RAIL0, direction="send") == pytest.approx(4e9, rel=0.2)
    assert f"LowBandwidth: {slow.name}/{RAIL0}" in plugin.report("fabric", exits=1)

    slow.agent.kill()
    slow.start(env=wire.plug(slow.host))
    assert RAIL0 not in slow.schedulable()
    wire.set_rate(slow.host, "rail0", 12)
    becomes(reasons, [[]] * 4, timeout=240)


def test_check_needs_no_controller_and_leaves_busy_nics_alone(wire, make_node, cluster, plugin):
    one, other = nodes = [
        make_node(cluster, populate=lambda host: add_rails(host, 1)) for _ in range(2)
    ]
    for node in nodes:
        wire.set_rate(node.host, "rail0", 10)
        node.start(env=wire.plug(node.host))
    eventually(lambda: all("bandwidth" in str(reported(n)) for n in nodes), "the probers")
    found = check(plugin, *nodes)
    assert [found[node.name]["result"] for node in nodes] == ["ok", "ok"]
    assert found[one.name]["sent"] == pytest.approx(10e9, rel=0.2)
    assert not one.client.get(RDMA_NODES, one.name)["spec"].get("bandwidthChecks")
    assert not wire.is_connected(one.host, "rail0")

    counters = other.host.nics["rail0"].directory / "ports/1/counters"
    with plugin.start("check", "--bandwidth", one.name) as command:
        words = 0
        while command.poll() is None:
            write(counters, {"port_xmit_data": (words := words + 10**6)})
            time.sleep(0.01)
        assert command.wait() == 1
    assert results(other)[0]["problem"] == "it carries other traffic"

    other.container(other.claim(RAIL0))
    eventually(lambda: reported(other)[RAIL0]["bandwidth"].get("busy"), "the hold to show")
    found = check(plugin, *nodes, exits=1)
    assert "a pod holds it" in found[other.name]["message"]
    assert "no other node has an idle NIC" in found[one.name]["message"]


def test_a_pod_that_arrives_in_a_test_ends_it_at_both_ends(wire, make_node, cluster, plugin):
    one, other = nodes = [
        make_node(cluster, populate=lambda host: add_rails(host, 1)) for _ in range(2)
    ]
    for node in nodes:
        wire.set_rate(node.host, "rail0", 0)  # No write ever ends, so the test takes its longest.
        node.start(env=wire.plug(node.host))
    eventually(lambda: all("bandwidth" in str(reported(n)) for n in nodes), "the probers")
    claim = one.claim(RAIL0)
    with plugin.start("check", "--bandwidth", one.name):
        eventually(lambda: wire.is_connected(other.host, "rail0"), "the test to begin")
        one.container(claim)
        becomes(lambda: [wire.is_connected(node.host, "rail0") for node in nodes], [False] * 2)
    assert [each["problem"] for each in results(one)] == ["a pod holds it"]
