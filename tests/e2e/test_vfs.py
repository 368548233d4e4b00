"""Real SR-IOV, on QEMU's igb. The lab's Soft-RoCE gives each function an RDMA device."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.e2e import driver, traffic
from tests.e2e.driver import plugin, pod, with_claim, with_resource
from tests.e2e.fabric import said, withheld
from tests.e2e.lab import topology
from tests.support.chart import NAMESPACE

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800, func_only=True)]

VARIANT = topology.SRIOV
NETDEV = "spare0"
PF = f"/sys/class/net/{NETDEV}/device"
RECORDS = "cat /var/lib/kubelet/plugins/rdma.dra.internal/vfs.json"


def config(count):
    network = {"type": "auto", "subnet": "10.78.2.0/24", "rangeStart": "10.78.2.128"}
    group = {"name": "rails", "match": {"ifName": [NETDEV]}, "resourceName": driver.ROCE}
    return {"groups": [group | {"vfs": {"count": count}, "network": network}]}


def ask_for(lab, count):
    """Edits the config, which restarts no agent."""
    document = {"apiVersion": "rdma.dra.internal/v1alpha1", "kind": "NodeConfig", **config(count)}
    patch = json.dumps({"data": {"config.yaml": json.dumps(document)}})
    lab.in_namespace(NAMESPACE).kubectl("patch", "configmap", "rdma-dra", "--patch", patch)


def macs(node):
    """Returns the MAC that the PF has for each VF, and that of each VF's netdev."""
    [link] = json.loads(node.run(f"ip -json link show {NETDEV}"))
    own = node.run(f"cat {PF}/virtfn*/net/*/address").split()
    return [each["address"] for each in link["vfinfo_list"]], own


def wait_pool(lab, count):
    def complete():
        for node in lab.nodes:
            devices = driver.devices(lab, node).values()
            assert [each["attributes"]["isVF"]["bool"] for each in devices] == [True] * count
            given, own = macs(node)
            assert given == own and len(set(own)) == count
            assert not any(each["used"] for each in json.loads(node.run(RECORDS))["pools"].values())
        return not withheld(lab)

    lab.wait_for(complete, f"pools of {count} VFs")


def interface(lab, name):
    links = json.loads(lab.exec(name, "ip -json link"))
    return next(each for each in links if each["ifname"] not in ("lo", "eth0"))


def delete(lab, *pods):
    lab.kubectl("delete", "pod", *pods, "--now")


@pytest.fixture(scope="module")
def lab(own_lab):
    driver.install(own_lab, config=config(2))
    wait_pool(own_lab, 2)
    return own_lab


def test_pods_on_vfs_exchange_traffic_and_a_resize_waits_for_them(lab):
    one, two = lab.nodes
    before = macs(one)[0]
    lab.apply([*with_claim(pod("a", one)), *with_resource(pod("b", one))])
    lab.apply(with_claim(pod("far", two)))
    lab.wait_ready("a", "b", "far")
    assert {interface(lab, name)["address"] for name in "ab"} == set(before)
    target = traffic.address(lab, "far", interface(lab, "far")["ifname"])
    for name in "ab":
        traffic.run(lab, "rping", "far", name, target)

    ask_for(lab, 3)
    waiting = "its pool of 3 VFs waits for"
    lab.wait_for(lambda: waiting in said(plugin, lab, "--node", one.name, "-o", "wide"), waiting)
    print(said(plugin, lab, "-o", "wide"))
    traffic.run(lab, "rping", "far", "a", target)
    delete(lab, "a", "b", "far")
    wait_pool(lab, 3)
    assert macs(one)[0][:2] == before


def test_a_vf_goes_to_its_next_holder_clean(lab):
    node, manifest = lab.nodes[0], pod("holder", lab.nodes[0])
    manifest["spec"]["containers"][0] |= {
        "resources": {"limits": {driver.ROCE: 3}},
        "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
    }
    lab.wait_for(lambda: driver.allocatable(lab, node) == "3", "the kubelet to see the pool")
    for _ in range(2):
        lab.apply([manifest])
        lab.wait_ready("holder")
        found = interface(lab, "holder")
        assert (found["txqlen"], "PROMISC" in found["flags"]) == (1000, False)
        lab.exec("holder", f"ip link set {found['ifname']} txqueuelen 7 promisc on")
        delete(lab, "holder")
    wait_pool(lab, 3)


@pytest.mark.parametrize("host_network", [False, True], ids=["moved", "on the host"])
def test_a_vf_of_a_force_deleted_pod_goes_to_the_next_clean(lab, host_network):
    node = lab.nodes[0]
    wait_pool(lab, 3)
    own = macs(node)[0]

    def start(name):
        manifest = pod(name, node)
        manifest["spec"] |= {"hostNetwork": host_network, "terminationGracePeriodSeconds": 60}
        manifest["spec"]["containers"][0] |= {
            "command": ["sleep", "infinity"],  # As process 1, it ignores SIGTERM.
            "resources": {"limits": {driver.ROCE: 3}},
            "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
        }
        lab.apply([manifest])
        return name

    def links(name):
        lab.wait_ready(name)
        found = json.loads(lab.exec(name, "ip -json link"))
        return {each["ifname"]: each["txqlen"] for each in found if each["address"] in own}

    for name in links(start("first")):
        lab.exec("first", f"ip link set {name} txqueuelen 7")
    lab.kubectl("delete", "pod", "first", "--force", "--grace-period=0")
    assert list(links(start("next")).values()) == [1000] * 3
    delete(lab, "next")
    wait_pool(lab, 3)


def test_a_pfs_link_going_down_withholds_its_vfs(lab):
    node = lab.nodes[0]
    node.run(f"ip link set {NETDEV} down")
    expected = {f"{node.name}/{name}" for name in driver.devices(lab, node)}
    lab.wait_for(lambda: len(expected & withheld(lab).keys()) == 3, "the VFs to be withheld")
    print(said(plugin, lab, "--unhealthy"))
    node.run(f"ip link set {NETDEV} up")
    wait_pool(lab, 3)


def test_a_kill_at_each_step_ends_in_the_right_pool(lab):
    node = lab.nodes[0]
    shutil.copy(Path(__file__).with_name("programs") / "kill_at.py", VARIANT.share)
    for turn, step in enumerate(("removed", "made", "unbound", "bound", "up")):
        count, agent = 1 + turn % 2, driver.agent(lab, node)
        node.run("rm -f /run/kill_at.ready")
        pid = node.run("pgrep -f 'rdma-dra [n]ode'").strip()
        with ThreadPoolExecutor() as pool:
            killed = pool.submit(node.run, f"python3 /lab/kill_at.py {PF} {pid} {step} {count}")
            lab.wait_for(lambda: node.run("ls /run/kill_at.ready"), "the watcher")
            ask_for(lab, count)
            killed.result()
        # A new pod starts at once, where a restart of the container would back off.
        lab.in_namespace(NAMESPACE).kubectl("delete", "pod", agent, "--now")
        driver.wait_rolled_out(lab)
        wait_pool(lab, count)
