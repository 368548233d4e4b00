"""Real probes between three nodes, with bridges for switches and lldpd for their voice."""

import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from dra_driver.demo.process import Process
from dra_driver.fabric.topology.blocks import BLOCK_LABEL, FABRIC_LABEL
from tests.e2e import driver
from tests.e2e.driver import ROCE, plugin, pod, with_claim
from tests.e2e.lab.cluster import CommandError
from tests.e2e.test_health import events
from tests.support import packages

RAILS = ("rdma0", "rdma1")
AGENT, PROBER = "rdma-dra [n]ode", "[p]robe_child"


@pytest.fixture(scope="module", autouse=True)
def switches(fabric_cluster):
    packages.need("lldpd")
    lab = fabric_cluster
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        directory.chmod(0o755)  # lldpd reads its config as a user of its own.
        for rail in RAILS:
            files, taps = directory / rail, ",".join(f"{rail}-{n.number}" for n in lab.nodes)
            config = files.with_suffix(".conf")
            config.write_text(
                f"configure system hostname leaf-{rail}\nconfigure lldp tx-interval 5\n"
                "configure lldp tx-hold 100\n"
            )
            flags = ["-d", "-I", taps, "-C", taps, "-O", config, "-u", files]
            stack.enter_context(
                Process(lab.command("lldpd", *flags), lab.directory / f"lldpd-{rail}.log")
            )
        config = {"groups": [{"name": "roce", "resourceName": ROCE, "shares": 2}]}
        driver.install(lab, config=config, probes={"mode": "enforce"})
        yield


@pytest.fixture
def lab(fabric_lab):
    wait_sound(fabric_lab)
    return fabric_lab


def nics(lab):
    items = lab.get("rdmanodes")["items"]
    return {
        f"{item['metadata']['name']}/{name}": nic
        for item in items
        for name, nic in item["status"]["nics"].items()
    }


def wait_sound(lab):
    def sound():
        paths = [state for nic in nics(lab).values() for state in nic["paths"].values()]
        assert paths == ["ok"] * 12 and not withheld(lab), nics(lab)
        return True

    lab.wait_for(sound, "every NIC to reach its two peers")


def withheld(lab):
    return {
        f"{node.name}/{name}": device["taints"][0]["value"]
        for node in lab.nodes
        for name, device in driver.devices(lab, node).items()
        if device.get("taints")
    }


def faults(lab):
    found = json.loads(plugin(lab, "fabric", "-o", "json"))["findings"]
    return {(each["kind"], each["subject"]) for each in found}


def test_lldpd_gives_each_nic_its_leaf_and_each_node_its_block(lab):
    def leaves():
        devices = (each for node in lab.nodes for each in driver.devices(lab, node).items())
        return [(name, each["attributes"]["leafSwitch"]["string"]) for name, each in devices]

    def labels():
        found = (item["metadata"]["labels"] for item in lab.get("nodes")["items"])
        return {(each[FABRIC_LABEL], each[BLOCK_LABEL]) for each in found}

    assert lab.wait_for(leaves) == [(rail, f"leaf-{rail}") for rail in RAILS] * 3
    lab.wait_for(lambda: len(labels()) == 1, "one fabric and one block")
    print(plugin(lab, "fabric", "-o", "wide"))
    assert not [node for node in lab.nodes if "the prober ended" in driver.agent_log(lab, node)]
    assert "6 paths checked: 0 failed" in lab.wait_for(lambda: plugin(lab, "check"))


def test_a_black_hole_is_withheld_a_small_mtu_is_named_and_both_pass(lab):
    node = lab.node(2)
    lab.apply(with_claim(pod("holder", node), "rdma0"))
    lab.wait_ready("holder")
    lab.run("ip", "link", "set", "rdma0-2", "nomaster")
    started = time.monotonic()
    lab.run("ip", "link", "set", "rdma1-3", "mtu", "600")
    try:
        assert lab.wait_for(lambda: withheld(lab)) == {"node2/rdma0": "Unreachable"}
        print(f"withheld after {time.monotonic() - started:.1f} s")
        assert "PORT_ACTIVE" in lab.exec("holder", "ibv_devinfo")
        expected = {("Unreachable", "node2/rdma0"), ("MtuTooSmall", "node3/rdma1")}
        lab.wait_for(lambda: faults(lab) == expected, "both faults in `fabric`")
        with pytest.raises(CommandError) as failure:
            plugin(lab, "check", "--timeout=120")
        print(said := failure.value.output)
        assert "node2/rdma0 (rxe0) reaches none of its peers" in said
        assert "raise the MTU of leaf-rdma1 port rdma1-3" in said
        lab.wait_for(lambda: "leaf-rdma0 port rdma0-2" in events(lab, "holder"), "its Event")
        lab.wait_for(lambda: driver.allocatable(lab, node) == "2", "only the other NIC's units")
        lab.apply(with_claim(pod("next", node)))
        lab.wait_ready("next")
        assert driver.verbs_devices(lab, "next") == ["rxe1"]
        assert withheld(lab) == {"node2/rdma0": "Unreachable"}
    finally:
        lab.run("ip", "link", "set", "rdma0-2", "master", "rdma0")
        lab.run("ip", "link", "set", "rdma1-3", "mtu", "1500")
    wait_sound(lab)
    lab.kubectl("delete", "pods", "--all")
    lab.wait_for(lambda: driver.allocatable(lab, node) == "4", "its units to return")


@pytest.mark.parametrize(
    ("signal", "victim"), [("KILL", AGENT), ("STOP", PROBER)], ids=["agent", "prober"]
)
def test_a_dead_agent_or_a_frozen_prober_withholds_nothing(lab, signal, victim):
    node, before = lab.node(1), nics(lab)
    node.run(f"kill -{signal} $(pgrep -f '{victim}')")
    missed, deadline = False, time.monotonic() + 240
    while (now := nics(lab))["node1/rdma0"].get("address") in (
        None,
        before["node1/rdma0"]["address"],
    ):
        assert not withheld(lab) and not [nic for nic in now.values() if "verdict" in nic]
        assert time.monotonic() < deadline, "its prober never came back"
        missed |= now["node2/rdma0"]["paths"].get("node1/rdma0") != "ok"
        time.sleep(1)
    assert missed, "its peers never noticed, so this has shown nothing"
    wait_sound(lab)
    assert nics(lab)["node1/rdma0"]["neighbour"] == before["node1/rdma0"]["neighbour"]
