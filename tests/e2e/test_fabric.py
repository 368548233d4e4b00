"""Real probes between three nodes, with bridges for switches and lldpd for their voice."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from dra_driver.fabric.api import POD
from dra_driver.fabric.topology.blocks import BLOCK_LABEL, FABRIC_LABEL
from tests.e2e import driver, traffic
from tests.e2e.driver import plugin, pod, with_claim
from tests.e2e.fabric import (
    BESIDE,
    RAILS,
    black_hole,
    nics,
    said,
    wait_sound,
    wait_withheld,
    withheld,
)
from tests.e2e.lab.cluster import CommandError
from tests.e2e.test_health import events
from tests.support.chart import NAMESPACE

AGENT, PROBER = "rdma-dra [n]ode", "[p]robe_child"
CALM_SECONDS = 30  # Several times what it takes to withhold a black hole.


@pytest.fixture
def lab(fabric_lab):
    """The chart with no values but the image."""
    driver.install(fabric_lab)
    wait_sound(fabric_lab)
    return fabric_lab


@pytest.fixture
def shared_lab(fabric_lab):
    """Each NIC has two shares, and each holder gets a macvlan with an address from .128 up."""
    groups = [
        {
            "name": rail,
            "match": {"ifName": rail},
            "resourceName": f"nvidia.com/{rail}",
            "shares": 2,
            "network": {
                "type": "macvlan",
                "subnet": f"10.78.{n}.0/24",
                "rangeStart": f"10.78.{n}.128",
            },
        }
        for n, rail in enumerate(RAILS)
    ]
    driver.install(fabric_lab, config={"groups": groups})
    wait_sound(fabric_lab)
    return fabric_lab


def faults(lab):
    found = json.loads(plugin(lab, "fabric", "-o", "json"))["findings"]
    return {(each["kind"], each["subject"]) for each in found}


def hold(lab, **pods):
    """Starts each pod on a node's NIC, and waits until that NIC is probed from inside it."""
    lab.apply([o for name, (node, rail) in pods.items() for o in with_claim(pod(name, node), rail)])
    lab.wait_ready(*pods)
    own = {traffic.address(lab, name, rail) for name, (_, rail) in pods.items()}

    def probed():
        return own <= {nic.get("address", "").partition(",")[0] for nic in nics(lab).values()}

    lab.wait_for(probed, "the pods' addresses to be probed")
    wait_sound(lab)


@contextmanager
def half_lost(lab, node, rail):
    node.run(BESIDE.format(rail, f"tc qdisc add dev {rail} root netem loss 50%"))
    try:
        yield "PacketLoss"
    finally:
        node.run(BESIDE.format(rail, f"tc qdisc del dev {rail} root"))


@contextmanager
def filtered(node, rail, match):
    """Drops the matching packets as they reach the NIC, before any macvlan has them."""
    node.run(f"tc qdisc add dev {rail} ingress")
    try:
        node.run(f"tc filter add dev {rail} ingress protocol ip u32 {match} action drop")
        yield
    finally:
        node.run(f"tc qdisc del dev {rail} ingress")


def assert_all_agree(lab, node, rail, reason, holder=None):
    """`status`, `explain`, `doctor`, `fabric`, the metrics and the claim all give this reason."""
    system, agent = lab.in_namespace(NAMESPACE), driver.agent(lab, node)
    with ThreadPoolExecutor() as pool:
        doctor = pool.submit(said, system.exec, agent, ["rdma-dra", "doctor", "-o", "json"])
        status = said(plugin, lab, "--unhealthy", "--node", node.name)
        assert re.search(f"{rail}.*{reason}", status), status
        subjects = {(reason, f"{node.name}/{rail}{suffix}") for suffix in ("", POD)}
        lab.wait_for(lambda: subjects & faults(lab), "it in `fabric`")
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{agent}:8080/proxy/metrics"
        metrics = lab.kubectl("get", "--raw", path)
        for line in (
            f'device_healthy{{device="{rail}"}} 0.0',
            f'device_fault{{device="{rail}",reason="{reason}"}} 1.0',
            f'probe_unreachable{{device="{rail}"}} {float(reason == "Unreachable")}',
        ):
            assert f"rdma_dra_{line}" in metrics
        if holder:
            lab.wait_for(lambda: claim_reason(lab, holder) == reason, "the claim's condition")
            explained = said(plugin, lab, "explain", f"{lab.namespace}/{holder}")
            assert reason in explained, explained
        found = json.JSONDecoder().raw_decode(doctor.result())[0]["findings"]
    problems = json.dumps([each for each in found if each["status"] == "problem"])
    words = "but not this NIC" if reason == "Unreachable" else "% of probes to this NIC"
    assert rail in problems and words in problems, found


def claim_reason(lab, holder):
    [made] = lab.get("pod", holder)["status"]["resourceClaimStatuses"]
    [device] = lab.get("resourceclaim", made["resourceClaimName"])["status"]["devices"]
    return next(each["reason"] for each in device["conditions"] if each["type"] == "Ready")


def assert_no_blame(lab):
    deadline = time.monotonic() + CALM_SECONDS
    while time.monotonic() < deadline:
        found = nics(lab)
        assert not withheld(lab) and not [nic for nic in found.values() if "verdict" in nic], found
        time.sleep(1)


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


@pytest.mark.parametrize(
    "hole_is_held", [True, pytest.param(False, marks=pytest.mark.full)], ids=["hole", "loss"]
)
def test_by_default_a_black_hole_and_a_lossy_nic_are_withheld_held_or_free(lab, hole_is_held):
    held, free = (lab.node(2), "rdma0"), (lab.node(3), "rdma1")
    gids = "cat /sys/class/infiniband/rxe0/ports/1/gids/[0-3] 2>/dev/null || :"
    before = held[0].run(gids)
    hold(lab, holder=held)
    assert "rdma0" not in held[0].run("ls /sys/class/net")
    holed, lossy = (held, free) if hole_is_held else (free, held)
    with ExitStack() as stack:
        # Probes may withhold one of six NICs, so the second fault waits for the first to end.
        with black_hole(lab, *holed) as reason:
            wait_withheld(lab, *holed, reason)
            later = stack.enter_context(half_lost(lab, *lossy))
            assert_all_agree(lab, *holed, reason, "holder" if hole_is_held else None)
        wait_withheld(lab, *lossy, later)
        assert_all_agree(lab, *lossy, later, None if hole_is_held else "holder")
    wait_sound(lab)
    lab.kubectl("delete", "pod", "holder")
    lab.wait_for(lambda: held[0].run(gids) == before, "the host's GIDs at their old indexes")


def test_a_dead_flow_label_is_named_and_withholds_nothing(lab):
    def named():
        found = json.loads(plugin(lab, "fabric", "-o", "json"))["findings"]
        return [each for each in found if "flow label" in each["message"]]

    with filtered(lab.node(3), "rdma0", "match ip src 10.78.0.1 match ip sport 49155 0xffff"):
        [finding] = lab.wait_for(named, "`fabric` to name the flow label")
        print(finding)
        assert re.search(r"flow labels? 3\b", finding["message"])
        assert "node1/rdma0" in str(finding) and "node3/rdma0" in str(finding)
        assert not withheld(lab)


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


@pytest.mark.full
def test_a_holders_address_is_probed_and_outweighs_the_hosts(shared_lab):
    lab, (one, two, three) = shared_lab, shared_lab.nodes
    hold(lab, holder=(two, "rdma0"), other=(three, "rdma1"))
    with ExitStack() as stack:
        stack.enter_context(filtered(two, "rdma0", "match ip dst 10.78.0.2"))
        # Another machine, here the switch, takes node3's address, and the peers believe it.
        lab.run("ip", "address", "add", "10.78.1.3/32", "dev", "rdma1")
        stack.callback(lab.run, "ip", "address", "del", "10.78.1.3/32", "dev", "rdma1")
        mac = json.loads(lab.run("ip", "-json", "link", "show", "rdma1"))[0]["address"]
        for node in (one, two):
            node.run(f"ip neighbour replace 10.78.1.3 lladdr {mac} dev rdma1 nud permanent")
            stack.callback(node.run, "ip neighbour del 10.78.1.3 dev rdma1")

        def noticed():
            found = nics(lab)
            own = (found[name] for name in ("node2/rdma0", "node3/rdma1"))
            return not any("ok" in nic.get("paths", {}).values() for nic in own)

        lab.wait_for(noticed, "both of the hosts' addresses to fall silent")
        assert_no_blame(lab)
        print(said(plugin, lab, "fabric", "-o", "wide"))
    wait_sound(lab)

    with filtered(two, "rdma0", "match ip dst 10.78.0.128/25"):
        wait_withheld(lab, two, "rdma0", "Unreachable")
        assert_all_agree(lab, two, "rdma0", "Unreachable", "holder")
        assert traffic.address(lab, "holder") in events(lab, "holder")
    wait_sound(lab)


@pytest.mark.full
def test_a_slow_port_that_its_holder_fills_is_not_withheld(shared_lab):
    lab, (one, two, _) = shared_lab, shared_lab.nodes
    hold(lab, sender=(one, "rdma0"), holder=(two, "rdma0"))

    def write(name, *target):
        own = "{:02x}{:02x}:{:02x}{:02x}".format(*map(int, traffic.address(lab, name).split(".")))
        slots = lab.exec(name, f"cd /sys/class/infiniband/rxe0/ports/1/gids; grep -ls {own} ? || :")
        # The retransmission timeout is longer than the queue, so the holder loses nothing.
        flags = f"-x {slots.split()[0]} -q 4 -u 23 -s 65536 -n 100000"
        return said(lab.exec, name, " ".join(["timeout 75 ib_write_bw", flags, *target]))

    def queue():
        return json.loads(lab.run("tc", "-s", "-json", "qdisc", "show", "dev", "rdma0-2"))[0]

    slow = ("tbf", "rate", "512kbit", "burst", "16k", "limit", "8mb")
    lab.run("tc", "qdisc", "add", "dev", "rdma0-2", "root", *slow)
    try:
        with ThreadPoolExecutor() as pool:
            pool.submit(write, "holder")
            lab.wait_for(lambda: lab.exec("holder", "ss -Hltn sport = 18515"), "it to listen")
            pool.submit(write, "sender", lab.get("pod", "holder")["status"]["podIP"])
            lab.wait_for(lambda: queue()["backlog"] > 6 * 64_000, "a queue of over 6 s", timeout=45)
            assert_no_blame(lab)
            print(full := queue())
            assert full["backlog"] > 64_000 and not full["drops"]
    finally:
        lab.run("tc", "qdisc", "del", "dev", "rdma0-2", "root")
    wait_sound(lab)


@pytest.mark.full
def test_a_black_hole_is_withheld_a_small_mtu_is_named_and_both_pass(shared_lab):
    lab, node = shared_lab, shared_lab.node(2)
    hold(lab, holder=(node, "rdma0"))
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
        print(output := failure.value.output)
        assert "node2/rdma0 (rxe0) reaches none of its peers" in output
        assert "raise the MTU of leaf-rdma1 port rdma1-3" in output
        lab.wait_for(lambda: "leaf-rdma0 port rdma0-2" in events(lab, "holder"), "its Event")
        lab.wait_for(lambda: driver.allocatable(lab, node) == "0", "its units to go")
        lab.apply(with_claim(pod("next", node)))
        lab.wait_ready("next")
        assert driver.verbs_devices(lab, "next") == ["rxe1"]
        assert withheld(lab) == {"node2/rdma0": "Unreachable"}
    finally:
        lab.run("ip", "link", "set", "rdma0-2", "master", "rdma0")
        lab.run("ip", "link", "set", "rdma1-3", "mtu", "1500")
    wait_sound(lab)
    lab.kubectl("delete", "pods", "--all")
    lab.wait_for(lambda: driver.allocatable(lab, node) == "2", "its units to return")
