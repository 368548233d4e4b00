"""Bandwidth tests between four nodes. Soft-RoCE is slow, so only the ratios mean anything."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e import driver, fabric
from tests.e2e.driver import plugin, pod, with_claim
from tests.e2e.fabric import nics, said, wait_withheld, withheld
from tests.e2e.lab import topology
from tests.support.chart import NAMESPACE

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800, func_only=True)]

VARIANT = topology.BANDWIDTH
RAIL, KILOBITS = "rdma0", 4500


def shape(node, kilobits=KILOBITS):
    node.run(f"tc qdisc replace dev {RAIL} root tbf rate {kilobits}kbit burst 16kb limit 2mb")


def results(lab, node):
    return nics(lab)[f"{node.name}/{RAIL}"].get("bandwidth", {}).get("results", [])


def check(lab, *nodes):
    output = said(plugin, lab, "check", "--bandwidth", *(n.name for n in nodes), "-o", "json")
    return json.JSONDecoder().raw_decode(output)[0]["nics"]


def measure(lab, node):
    """Four emulated nodes on a small machine can stall a prober, which then tests nothing."""

    def measured():
        [found] = check(lab, node)
        assert found["sent"], found
        return found

    return lab.wait_for(measured)


@pytest.fixture(scope="module")
def lab(own_lab):
    """One rail is enough, and halves the emulated CPUs' work. All else is the chart's default."""
    for node in own_lab.nodes:
        node.run("[ ! -e /sys/class/infiniband/rxe1 ] || rdma link delete rxe1")
        shape(node)
    with fabric.switches(own_lab):
        driver.install(own_lab)
        for node in own_lab.nodes:
            own_lab.wait_for(lambda n=node: results(own_lab, n)[0]["sent"], "a test after the boot")
        yield own_lab


def test_a_nic_at_a_third_of_its_peers_rate_is_withheld_and_returns(lab):
    slow = lab.nodes[1]
    shape(slow, KILOBITS // 3)
    print(found := measure(lab, slow))
    assert f"{slow.name}/{RAIL} (rxe0) is slow" in found["message"]
    wait_withheld(lab, slow, RAIL, "LowBandwidth")
    print(output := said(plugin, lab, "fabric", "-o", "wide"))
    assert f"LowBandwidth: {slow.name}/{RAIL}" in output
    assert "LowBandwidth" in said(plugin, lab, "--unhealthy")
    doctor = said(lab.in_namespace(NAMESPACE).exec, driver.agent(lab, slow), ["rdma-dra", "doctor"])
    assert "move between each other" in doctor

    shape(slow)
    began = time.monotonic()
    lab.wait_for(lambda: not withheld(lab), "the NIC to return by itself")
    print(f"back after {time.monotonic() - began:.0f} s")


def test_a_link_of_100_kilobits_is_measured_and_its_kernel_survives(lab):
    """A full load would stay queued for 20 s there, and Soft-RoCE would then crash the kernel."""
    slow = lab.nodes[1]
    # Probes alone would fill such a link, so only RC packets are slowed, by their opcode.
    slow.run(
        f"tc qdisc replace dev {RAIL} root handle 1: prio bands 2 priomap {'0 ' * 16}\n"
        f"tc qdisc add dev {RAIL} parent 1:2 tbf rate 100kbit burst 16kb limit 2mb\n"
        f"tc filter add dev {RAIL} parent 1: protocol ip u32 match ip dport 4791 0xffff "
        "match u8 0 0xe0 at 28 flowid 1:2"
    )
    try:
        print(found := measure(lab, slow))
        assert found["result"] != "ok" and found["sent"] < 200_000
        time.sleep(30)
        assert "rxe" not in slow.run("dmesg --level=warn,err | grep -v taint || :")
    finally:
        slow.run(f"tc qdisc del dev {RAIL} root")
        shape(slow)
    lab.wait_for(lambda: check(lab, slow)[0]["result"] == "ok", "a good result again")
    lab.wait_for(lambda: not withheld(lab), "the NIC to be on offer")


def seconds_to_start(lab, manifest):
    began = time.monotonic()
    lab.apply([manifest])
    lab.wait_ready("late")
    return time.monotonic() - began


def test_a_pod_that_arrives_in_a_test_stops_it(lab):
    node = lab.nodes[0]
    template, manifest = with_claim(pod("late", node), RAIL)
    lab.apply([template])
    for _ in range(2):  # Emulation makes a node's first pod slow.
        print(f"with no test, the pod was ready after {seconds_to_start(lab, manifest):.1f} s")
        lab.kubectl("delete", "pod", "late", "--now")
        lab.wait_for(lambda: check(lab, node)[0]["result"] == "ok", "the NIC to be free")
    for each in lab.nodes:
        shape(each, 600)  # At this rate a test takes its longest.
    try:
        with ThreadPoolExecutor() as pool:
            checking = pool.submit(check, lab, node)
            node.run("until rdma resource show qp | grep -q ' RC '; do sleep 0.1; done")
            print(f"in a test, the pod was ready after {seconds_to_start(lab, manifest):.1f} s")
            checking.result()
    finally:
        for each in lab.nodes:
            shape(each)
    assert results(lab, node)[0].get("problem") == "a pod holds it"
    lab.wait_for(lambda: " RC " not in node.run("rdma resource show qp"), "its queue pairs to go")
    lab.kubectl("delete", "pod", "late", "--now")
    lab.wait_for(lambda: check(lab, node)[0]["result"] == "ok", "the NIC to be tested again")


def test_twenty_rounds_under_cpu_load_withhold_nothing(lab):
    loaded = lab.nodes[2]
    loop = "setsid sh -c 'while :; do :; done' >/dev/null 2>&1 & echo $!"
    processes = " ".join(loaded.run(loop).strip() for _ in range(2))
    try:
        measured = 0
        for _ in range(60):  # A host that is too short of CPU ends its test with no result.
            lab.wait_for(lambda: nics(lab)[f"{loaded.name}/{RAIL}"]["address"], "its prober")
            [found] = check(lab, loaded)
            print(found["result"], found["sent"], found["received"], found["message"])
            assert found["result"] != "slow" and not withheld(lab), found
            if (measured := measured + bool(found["sent"])) == 20:
                break
        assert measured == 20
        time.sleep(60)  # The controller follows up any slow result once the checks have ended.
        assert not withheld(lab)
    finally:
        loaded.run(f"kill {processes}")
