"""One config for every rack: the real agent, with veths for NICs and a namespace for the router."""

import socket
import struct
from pathlib import Path

import pytest

from dra_driver.demo import hosts
from dra_driver.host.net import moved_links, netns
from dra_driver.host.net.pod_links import PodLink
from dra_driver.kube.client import IP_ADDRESSES, NODES
from dra_driver.model import Network
from tests.integration.namespaced.namespaces import delivers
from tests.integration.namespaced.test_pod_network import run_claimed
from tests.support import networking
from tests.support.networking import addresses, new_prefix, rdma_config, roce_network, sandbox
from tests.support.node import RDMA0, RDMA1, node_config
from tests.support.nri_runtime import PluginError
from tests.support.waiting import becomes, eventually


@pytest.fixture
def node(node, host_netns):
    hosts.link(node.host.root / "proc/1/ns/net", host_netns.path)
    return node


def write(namespace, setting, value):
    with netns.entered(namespace.path):
        Path(f"/proc/sys/net/{setting}").write_text(value)


@pytest.mark.parametrize("kind", ["macvlan", "move"])
def test_each_nic_gives_its_own_subnet_gateway_and_routes(
    node, host_netns, switch, new_netns, kind
):
    prefixes, pods = [new_prefix(), new_prefix()], [new_netns(), new_netns()]
    write(switch, "ipv4/ip_forward", "1")
    for n, prefix in enumerate(prefixes):
        switch.ip(f"address add {prefix}.254/24 dev fabric")
        host_netns.ip(
            f"address add {prefix}.1/24 dev rdma{n}",
            f"route add 10.80.0.0/16 via {prefix}.254 dev rdma{n} table 10{n}",
        )
    before = host_netns.state("rdma0")
    node.configure(roce_network(type=kind, subnet="host", rangeStart=253, rangeEnd=254))
    runtime = networking.start(node)
    boxes = [
        run_claimed(node, runtime, *each)[1] for each in zip(pods, (RDMA0, RDMA1), strict=True)
    ]

    [source], [destination] = pods[0].addresses("rdma0"), pods[1].addresses("rdma1")
    assert [source, destination] == [f"{prefix}.253/24" for prefix in prefixes]
    assert delivers(pods[0], source, pods[1], destination)
    for box in boxes:
        runtime.stop_pod(box)
    assert host_netns.state("rdma0") == before


def test_a_nic_with_no_address_on_the_host_says_so(node):
    node.configure(roce_network(subnet="host", rangeStart=1, rangeEnd=9))
    runtime = networking.start(node)
    assert "has no address on the host" in node.prepare(node.claim(RDMA0)).error
    runtime.close()


def test_no_node_assigns_an_address_that_any_node_has(node, make_node, host_netns, new_netns):
    prefix, other, other_netns = new_prefix(), make_node(node.cluster), new_netns()
    hosts.link(other.host.root / "proc/1/ns/net", other_netns.path)
    host_netns.ip(f"address add {prefix}.1/24 dev rdma0")
    other_netns.ip(f"address add {prefix}.2/32 dev lo", f"address add {prefix}.9/32 dev lo")
    config = roce_network(subnet=f"{prefix}.0/24", rangeEnd=f"{prefix}.3")
    for each in (node, other):
        each.configure(config)
    runtimes = [networking.start(each) for each in (node, other)]
    becomes(lambda: addresses(other), {f"{prefix}.2"})
    (owner,) = node.client.get(IP_ADDRESSES, f"{prefix}.2")["metadata"]["ownerReferences"]
    assert owner["uid"] == other.uid

    run_claimed(node, runtimes[0], pod := new_netns(), RDMA0)
    assert pod.addresses("rdma0") == [f"{prefix}.3/24"]
    assert "no free address" in node.prepare(node.claim(RDMA1)).error
    other_netns.ip(f"address replace {prefix}.3/32 dev lo", f"address del {prefix}.2/32 dev lo")
    other.agent.wait_for_log(f"this node has the address {prefix}.3, and so has {node.namespace}/")
    becomes(lambda: addresses(other), set())


def test_a_group_follows_the_nodes_labels_and_remembers_them(node):
    def groups():
        attributes = (device["attributes"] for device in node.devices().values())
        return {each["group"]["string"] for each in attributes}

    node.configure(node_config({"name": "rack", "nodeSelector": {"rack": "a"}}, {"name": "rest"}))
    node.start()
    becomes(groups, {"rest"})
    node.client.merge(NODES, {"metadata": {"name": node.name, "labels": {"rack": "a"}}})
    becomes(groups, {"rack"})
    node.agent.kill()
    node.proxy.fault = lambda request: "drop" if "/nodes" in request.path else None
    node.start(ready=False)
    node.agent.wait_for_log("group rack")
    assert "group rest" not in node.agent.output()


def test_a_container_gets_its_variables_and_traffic_class_and_no_cgroup_limit(node, new_netns):
    prefix, config = new_prefix(), roce_network(subnet=f"{new_prefix()}.0/24")
    config["groups"][0] |= {"trafficClass": 106, "limits": {"objects": 64}}
    config["groups"][0]["network"] |= {"subnet": f"{prefix}.0/24", "rangeEnd": f"{prefix}.2"}
    node.configure(config)
    runtime = networking.start(node)

    def create(device, **options):
        pod = node.running_pod()
        nodes = node.container(node.claim(device, pods=[pod], **options))[0]
        runtime.run_pod(box := sandbox(pod, (inside := new_netns()).path))
        return inside, lambda: runtime.create_container(box, nodes)

    inside, start = create(RDMA0)
    with pytest.raises(PluginError, match="mount -t configfs"):
        start()
    configfs = node.host.root / "sys/kernel/config/rdma_cm"
    hosts.write(configfs, {f"mlx5_{n}/ports/1/default_roce_tos": "0" for n in (1, 2)})
    found, own = start(), inside.addresses("rdma0")[0].replace("/24", "/32")
    assert (found["NCCL_IB_ADDR_RANGE"], found["NCCL_IB_TC"]) == (own, "106")
    assert "rdma.max" not in found
    assert (configfs / "mlx5_1/ports/1/default_roce_tos").read_text() == "106"
    declined = create(RDMA1, config=rdma_config(libraryEnv=False))[1]()
    assert set(declined) == {"RLIMIT_MEMLOCK"}


@pytest.mark.parametrize(("peer", "own"), [("10.1.0.1", "10.1.0.2"), ("fd01::1", "fd01::2")])
def test_a_new_interface_announces_itself(node, switch, new_netns, peer, own):
    pod, length = new_netns(), 64 if ":" in own else 24
    switch.ip(
        f"address add {peer}/{length} dev fabric",
        f"neighbor add {own} dev fabric lladdr 02:00:00:00:00:01 nud stale",
    )
    write(switch, "ipv4/neigh/fabric/locktime", "0")
    link = PodLink(node.host.root, pod.path, "tag")
    link.add("macvlan", "rdma0")
    made = link.configure("net1", Network(type="macvlan"), [f"{own}/{length}"], [])
    becomes(lambda: switch.show(f"neighbor show {own}")[0]["lladdr"], made.mac)


def advertise(switch):
    """Sends a router advertisement, with a default route and the prefix fd07::/64."""
    prefix = struct.pack("!BBBBIII", 3, 4, 64, 0xC0, 9000, 9000, 0)
    body = struct.pack("!BBHBBHII", 134, 0, 0, 64, 0, 1800, 0, 0) + prefix
    with netns.entered(switch.path), socket.socket(socket.AF_INET6, socket.SOCK_RAW, 58) as raw:
        raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
        everyone = "ff02::1", 0, 0, socket.if_nametoindex("fabric")
        raw.sendto(body + socket.inet_pton(socket.AF_INET6, "fd07::"), everyone)


def test_a_rails_router_never_takes_the_pods_default_route(node, host_netns, switch, new_netns):
    def hears(namespace, name):
        advertise(switch)
        return any(each.startswith("fd07:") for each in namespace.addresses(name))

    eventually(lambda: not switch.show("-6 address show dev fabric tentative"))
    eventually(lambda: hears(host_netns, "rdma1"))
    host_netns.ip("link add name eth0 up type veth peer name far", "route add default dev eth0")
    router = moved_links.save(node.host.root, "rdma1").router
    config = roce_network(subnet=f"{new_prefix()}.0/24")
    config["groups"].insert(
        0, {"name": "a", "match": {"ifName": "rdma1"}, "network": {"type": "move"}}
    )
    node.configure(config)
    runtime = networking.start(node)
    run_claimed(node, runtime, pod := new_netns(), RDMA0, RDMA1)
    eventually(lambda: hears(pod, "rdma0") and hears(pod, "rdma1"))
    assert pod.show("-6 route show default") == []
    source = pod.addresses("rdma1")[0].partition("/")[0]
    assert pod.show(f"route get fd99::1 from {source}")[0]["gateway"] == router
