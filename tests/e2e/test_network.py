"""A group's network, memlock and NCCL_IB_HCA, through the real containerd's NRI."""

import ipaddress
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.kube import reservations
from tests.e2e import driver
from tests.e2e.driver import ROCE, pod, with_claim, with_resource
from tests.support.chart import NAMESPACE

MACVLAN = {"type": "macvlan", "subnet": "10.78.0.0/24", "rangeStart": "10.78.0.100"}
IPVLAN = {"type": "ipvlan", "subnet": "fd78:1::/64"}
GROUPS = [
    {"name": "rail0", "match": {"ifName": "rdma0"}, "resourceName": ROCE, "network": MACVLAN},
    {"name": "rail1", "match": {"ifName": "rdma1"}, "network": IPVLAN},
]
GIDS = "cat /sys/class/infiniband/{}/ports/1/gids/? 2>/dev/null || :"
NON_ROOT = {"securityContext": {"runAsUser": 1000, "runAsNonRoot": True}}


@pytest.fixture(autouse=True)
def chart(cluster):
    driver.install(cluster, config={"groups": GROUPS})


def with_two_claims(manifest, node):
    template, manifest = with_claim(manifest, "rdma0")
    second, _ = with_claim(pod("second", node), "rdma1")
    manifest["spec"]["resourceClaims"] += [
        {"name": "second", "resourceClaimTemplateName": "second"}
    ]
    manifest["spec"]["containers"][0]["resources"]["claims"] += [{"name": "second"}]
    return [template, second, manifest]


def gid(address):
    return ipaddress.ip_address(address if ":" in address else f"::ffff:{address}")


def gids(text):
    return set(map(ipaddress.ip_address, text.split()))


def inspect(lab, name, netdev, device):
    """Checks that the pod's address is a GID of the device, and returns that and its MAC."""
    [link] = json.loads(lab.exec(name, f"ip -json address show dev {netdev}"))
    [address] = [each["local"] for each in link["addr_info"] if each.get("scope") == "global"]
    assert gid(address) in gids(lab.exec(name, GIDS.format(device)))
    return address, link["address"]


def environment(lab, name):
    return lab.exec(name, 'id -u; ulimit -l; echo "${NCCL_IB_HCA-unset}"').split()


def reach(lab, client, server, address):
    """Returns the source address that the server saw."""
    listen = "timeout 90 busybox nc -l -p 4000 -e sh -c 'ss -Htn sport = 4000'"
    with ThreadPoolExecutor() as pool:
        pool.submit(lab.exec, server, listen)
        seen = lab.wait_for(lambda: lab.exec(client, f"sleep 3 | busybox nc {address} 4000"))
    return seen.split()[-1].rpartition(":")[0].strip("[]").removeprefix("::ffff:")


def reserved(lab):
    items = lab.get("ipaddresses", "-l", reservations.OURS)["items"]
    return {item["metadata"]["name"] for item in items}


def test_pods_of_both_apis_are_ready_for_nccl_and_leave_nothing_behind(lab):
    one, two = lab.nodes
    lab.wait_for(lambda: driver.allocatable(lab, two) == "1", f"{ROCE}: 1")
    lab.apply(
        [
            *with_two_claims(pod("claims", one, **NON_ROOT), one),
            *with_resource(pod("legacy", two, **NON_ROOT)),
            *with_claim(pod("ipvlan", two, **NON_ROOT), "rdma1"),
            pod("plain", one, **NON_ROOT),
        ]
    )
    lab.wait_ready("claims", "legacy", "ipvlan", "plain")

    assert environment(lab, "claims") == ["1000", "unlimited", "=rxe0:1:0,rxe1:1:1"]
    assert environment(lab, "legacy") == ["1000", "unlimited", "=rxe0:1"]
    _, limit, hcas = environment(lab, "plain")
    assert limit.isdecimal() and hcas == "unset"

    (first, mac), (second, _) = (
        inspect(lab, name, "rdma0", "rxe0") for name in ("claims", "legacy")
    )
    (third, _), (fourth, _) = (inspect(lab, name, "rdma1", "rxe1") for name in ("claims", "ipvlan"))
    assert sorted(reserved(lab)) == sorted([first, second, third, fourth])
    assert reach(lab, "claims", "legacy", second) == first
    assert reach(lab, "ipvlan", "claims", third) == fourth

    def network_data():
        claims = lab.get("resourceclaims")["items"]
        return [device["networkData"] for claim in claims for device in claim["status"]["devices"]]

    shown = {"interfaceName": "rdma0", "hardwareAddress": mac, "ips": [f"{first}/24"]}
    lab.wait_for(lambda: shown in network_data(), "networkData")

    # A restarted containerd 1.7 tells no plugin when a pod that it inherited stops.
    connections = driver.agent_log(lab, one).count("connected to NRI")
    one.restart_containerd()
    lab.wait_for(lambda: driver.agent_log(lab, one).count("connected to NRI") > connections)
    assert inspect(lab, "claims", "rdma0", "rxe0") == (first, mac)

    lab.kubectl("delete", "pods", "--all")
    lab.wait_for(lambda: not reserved(lab), "the addresses to be released")
    for node in lab.nodes:
        links = node.run("for n in /proc/1/ns/net /run/netns/*; do nsenter -n$n ip -d link; done")
        assert "macvlan" not in links and "ipvlan" not in links
        left = gids(node.run(GIDS.format("*")))
        assert left and left.isdisjoint(map(gid, (first, second, third, fourth)))


MOVE = """
import pathlib
from dra_driver.host.net import moved_links, pod_links
from dra_driver.model import *
host = pathlib.Path("/host")
try:
    moved_links.save(host, "bond9")
except Error as error:
    print(error)
saved = moved_links.save(host, "spare0")
link = pod_links.PodLink(host, "/var/run/netns/trial", "tag")
link.move_in("spare0")
link.configure("eth0", Network(type="move", mtu=1200), ["10.9.0.9/24"], [])
print(saved)
"""
RESTORE = """
import pathlib
from dra_driver.host.net import moved_links
from dra_driver.model import *
raise SystemExit(not moved_links.restore(pathlib.Path("/host"), {saved}, "tag"))
"""


def test_hardware_that_the_kernel_returns_from_a_dead_namespace_is_restored(lab):
    """This NIC is virtio, with no RDMA device and no pod."""
    node, system = lab.node(2), lab.in_namespace(NAMESPACE)
    agent = driver.agent(lab, node)
    node.run(
        "ip netns add trial; ip link add bond9 type bond; "
        "ip route add 10.99.0.0/16 via 10.78.2.254 dev spare0"
    )
    state = "ip -4 -brief address show dev spare0; ip route show dev spare0; ip link show spare0"
    before = node.run(state)
    refusal, saved = system.exec(agent, ["python3", "-c", MOVE]).splitlines()
    assert "bond9 is a bond" in refusal
    assert "10.9.0.9/24" in node.run("ip -n trial address show dev eth0")

    node.run("ip link del bond9; ip netns del trial")
    lab.wait_for(lambda: "alias tag" in node.run("ip link"), "the kernel to return it")
    system.exec(agent, ["python3", "-c", RESTORE.format(saved=saved)])
    lab.wait_for(lambda: node.run(state) == before, f"spare0 to be as before:\n{before}", 60)
    node.run("ip route del 10.99.0.0/16")
