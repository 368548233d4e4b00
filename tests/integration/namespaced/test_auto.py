"""The default config: the real agent gives a pod the netdev, and the host gets it back exactly."""

import socket

import pytest

from dra_driver.agent.ledger import format as grant_format
from dra_driver.demo import hosts
from dra_driver.host.net import netns
from dra_driver.kube.client import EVENTS, NODES
from tests.integration.namespaced.namespaces import delivers
from tests.integration.namespaced.test_pod_network import allocate, run_claimed
from tests.integration.namespaced.test_routed import advertise
from tests.support import networking
from tests.support.networking import addresses, new_prefix, rdma_config, roce_network, sandbox
from tests.support.node import IB0, RDMA0, RDMA1
from tests.support.waiting import becomes, eventually

MAC = "02:00:00:00:00:77"
RICH = (
    "link set dev rdma0 mtu 1400 alias rail",
    "address add 10.1.0.5/24 brd + dev rdma0",
    "address add 10.1.0.6/24 dev rdma0 label rdma0:b",
    "address add 10.1.0.7/24 dev rdma1",
    "address add 10.6.0.1 peer 10.6.0.2/32 dev rdma0",
    "address add fd07::5/64 dev rdma0 valid_lft 900 preferred_lft 800 metric 50",
    "address add 10.8.0.5/24 dev rdma0 noprefixroute",
    "address add 10.9.0.5/24 dev rdma0",
    "route del 10.9.0.0/24",
    "address add 169.254.3.4/16 dev rdma0 scope link",
    "address add fd01::5/64 dev rdma0",
    "address add fd01::6/64 dev rdma0 nodad",
    "address add fd11::5/64 dev rdma1 nodad",
    "address add 10.255.0.1/32 dev lo",
    "route add 10.20.0.0/16 via 10.1.0.1 dev rdma0 metric 7 src 10.1.0.6 mtu 1300 proto static",
    "route add 10.21.0.0/16 via 10.6.0.2 src 10.255.0.1",
    "route add 10.22.0.0/16 via 10.5.0.1 dev rdma0 onlink",
    "route add 10.23.0.0/16 nexthop via 10.1.0.1 dev rdma0 weight 3 "
    "nexthop via 10.1.0.2 dev rdma1 weight 2",
    "route add 10.24.0.0/16 via inet6 fd01::1 dev rdma0",
    "route add default via 10.1.0.9 dev rdma0 table 300",
    "rule add from 10.1.0.6 lookup 300 priority 100",
    "route add fd20::/64 via fd01::1 src fd01::6 pref high expires 900",
    "route add fd21::/64 nexthop via fd01::1 dev rdma0 nexthop via fd11::1 dev rdma1 weight 2",
    f"neighbor add 10.6.0.2 lladdr {MAC} dev rdma0",
    f"neighbor add fd01::1 lladdr {MAC} dev rdma0 router",
    "neighbor add proxy 10.1.0.77 dev rdma0",
)


@pytest.fixture
def node(node, host_netns):
    hosts.link(node.host.root / "proc/1/ns/net", host_netns.path)
    return node


def settled(host):
    """Returns the host's state once each link-local address has passed duplicate detection."""
    eventually(lambda: len(host.show("-6 address show scope link -tentative")) >= 2)
    eventually(lambda: len(host.show("-6 route show table local type local root fe80::/64")) >= 2)
    eventually(lambda: "tentative" not in str(host.show("-6 address")))
    return host.whole_state()


def configure_richly(host):
    host.ip(*RICH)
    host.sysctl("ipv4/conf/rdma0/arp_accept", "1")
    host.sysctl("ipv4/neigh/rdma0/gc_stale_time", "77")
    host.sysctl("ipv6/conf/rdma0/accept_ra", "0")
    return settled(host)


def assert_restored(host, before):
    after = settled(host)
    for key in before:
        assert after[key] == before[key]


def told(node):
    events = node.client.list(EVENTS, node.namespace)
    return [each["message"] for each in events if each["reason"] == "RdmaNoInterface"]


def hop(pod, to):
    [route] = pod.show(f"route get {to}")
    return route["dev"], route.get("gateway") or route.get("via", {}).get("host")


def test_pods_of_both_apis_get_a_plain_rail_and_reach_each_other(node, host_netns, new_netns):
    host_netns.ip("address add 10.1.0.5/24 dev rdma0", "address add 10.1.0.6/24 dev rdma1")
    before, runtime = settled(host_netns), networking.start(node)
    one, two = new_netns(), new_netns()
    claim, box = run_claimed(node, runtime, one, RDMA0)
    runtime.run_pod(unit_box := sandbox(allocate(node, RDMA1), two.path))

    assert (host_netns.names(), one.names(), two.names()) == (set(), {"rdma0"}, {"rdma1"})
    assert delivers(one, "10.1.0.5", two, "10.1.0.6")
    data = {"interfaceName": "rdma0", "ips": ["10.1.0.5/24"]}
    data["hardwareAddress"] = one.link("rdma0")["address"]
    becomes(lambda: [each.get("networkData") for each in node.device_status(claim)], [data])
    for path in node.ledger.glob("*.json"):  # 0.1.0 must be able to undo this.
        [granted] = grant_format.decode(path.read_bytes()).holdings
        assert (granted.network.type, len(granted.attachment.saved.addresses)) == ("move", 1)
    runtime.stop_pod(box)
    runtime.stop_pod(unit_box)
    assert_restored(host_netns, before)
    assert not told(node)


@pytest.mark.parametrize(
    ("ending", "lease"), [("stop", False), ("killed", False), ("damaged", False), ("stop", True)]
)
def test_everything_goes_along_and_comes_back(node, host_netns, new_netns, ending, lease):
    if lease:  # `auto` would leave this netdev on the host.
        node.configure(roce_network(type="move"))
        host_netns.ip("address add 10.7.0.5/24 dev rdma0 valid_lft 900 preferred_lft 800 metric 50")
    before, runtime, pod = configure_richly(host_netns), networking.start(node), new_netns()
    _, box = run_claimed(node, runtime, pod, RDMA0)

    assert hop(pod, "10.20.0.1") == hop(pod, "10.23.0.1") == ("rdma0", "10.1.0.1")
    assert hop(pod, "10.21.0.1") == ("rdma0", "10.6.0.2")
    assert hop(pod, "10.22.0.1") == ("rdma0", "10.5.0.1")
    assert (
        hop(pod, "10.24.0.1") == hop(pod, "fd20::1") == hop(pod, "fd21::1") == ("rdma0", "fd01::1")
    )
    assert hop(pod, "10.20.0.1 from 10.1.0.6") == ("rdma0", "10.1.0.9")
    assert hop(pod, "169.254.9.9") == ("rdma0", None)
    assert [each["lladdr"] for each in pod.show("neighbor show nud permanent")] == [MAC, MAC]
    assert "dynamic" not in str(pod.show("address"))
    assert pod.sysctl("ipv4/conf/rdma0/arp_accept") == "1"
    assert hop(host_netns, "10.23.0.1") == ("rdma1", "10.1.0.2")

    if ending == "stop":
        runtime.stop_pod(box)
    else:
        node.agent.kill()
        runtime.close()
        if ending == "damaged":
            next(node.ledger.glob("*.json")).write_text("{")
        # A veth would die with the namespace. This is what the kernel does with hardware.
        pod.ip(f"link set dev rdma0 netns {host_netns.path} name dev7")
        pod.destroy()
        node.start(ready=False)
        node.agent.wait_for_log("back from pod")
    assert_restored(host_netns, before)
    assert "cannot restore" not in node.agent.output()
    expiring = "10.7.0.0/24" if lease else "fd07::/64"
    [leased] = host_netns.show(f"address show dev rdma0 to {expiring}")
    assert 700 < next(filter(None, leased["addr_info"]))["valid_life_time"] <= 900
    becomes(lambda: list((node.ledger.parent / "copies").iterdir()), [])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_multipath_route_is_whole_whichever_rail_returns_first(
    node, host_netns, new_netns, order
):
    before, runtime = configure_richly(host_netns), networking.start(node)
    pods = [new_netns(), new_netns()]
    boxes = [run_claimed(node, runtime, pods[n], (RDMA0, RDMA1)[n])[1] for n in (0, 1)]
    assert hop(pods[1], "10.23.0.1") == ("rdma1", "10.1.0.2")
    assert hop(pods[1], "fd21::1") == ("rdma1", "fd11::1")
    for n in order:
        runtime.stop_pod(boxes[n])
    assert_restored(host_netns, before)


def test_a_wide_route_does_not_take_the_pods_cluster_traffic(node, host_netns, switch, new_netns):
    host_netns.ip(
        "address add 10.1.0.5/24 dev rdma0",
        "route add 10.0.0.0/8 via 10.1.0.1 table 7",
        "rule add to 10.0.0.0/8 lookup 7",
    )
    (pod := new_netns()).add_nic("eth0", switch)
    pod.ip("address add 10.244.0.2/24 dev eth0", "route add default via 10.244.0.1")
    run_claimed(node, networking.start(node), pod, RDMA0)
    assert hop(pod, "10.96.0.10") == ("eth0", "10.244.0.1")
    assert hop(pod, "10.2.0.5 from 10.1.0.5") == ("rdma0", "10.1.0.1")


def test_a_macvlan_gets_its_nics_share_of_a_multipath_route(node, host_netns, new_netns):
    host_netns.ip(
        "address add fd31::5/64 dev rdma0 nodad",
        "address add 169.254.1.5/16 dev rdma1",
        "route add fd39::/64 nexthop via fd31::1 dev rdma0 nexthop via fe80::1 dev rdma1",
    )
    node.configure(roce_network(subnet="host", rangeStart=200, rangeEnd=200))
    run_claimed(node, networking.start(node), pod := new_netns(), RDMA0, RDMA1)
    assert hop(pod, "fd39::1") == ("rdma0", "fd31::1")
    assert pod.addresses("rdma1") == ["169.254.0.200/16"]


def test_variables_follow_an_address_that_a_router_gave(node, host_netns, switch, new_netns):
    eventually(lambda: not switch.show("-6 address show dev fabric tentative"))
    eventually(lambda: advertise(switch) or host_netns.addresses("rdma0"))
    host_netns.ip("link add name eth0 up type veth peer name far", "route add default dev eth0")
    [address], runtime = host_netns.addresses("rdma0"), networking.start(node)
    pod = node.running_pod()
    nodes = node.container(node.claim(RDMA0, pods=[pod]))[0]
    runtime.run_pod(box := sandbox(pod, new_netns().path))
    found = runtime.create_container(box, nodes)
    assert found["NCCL_IB_ADDR_RANGE"] == address.replace("/64", "/128")
    runtime.stop_pod(box)
    [back] = filter(None, host_netns.show("-6 address show dev rdma0 scope global")[0]["addr_info"])
    assert back["dynamic"]
    eventually(lambda: advertise(switch) or host_netns.show("-6 route show default dev rdma0"))


def test_a_netdev_that_the_host_uses_stays_and_the_pod_is_told(node, host_netns, new_netns):
    host_netns.ip("address add 10.1.0.5/24 dev rdma0", "address add 10.1.0.6/24 dev rdma1")
    status = {"addresses": [{"type": "InternalIP", "address": "10.1.0.6"}]}
    node.client.merge(NODES, {"metadata": {"name": node.name}, "status": status}, "status")
    before, runtime, pod = settled(host_netns), networking.start(node), new_netns()
    with netns.entered(host_netns.path):
        listener = socket.create_server(("10.1.0.5", 2049))
    with listener:
        config = rdma_config(interfaceName="net1")
        claim, box = run_claimed(node, runtime, pod, RDMA0, RDMA1, config=config)
    becomes(lambda: len(told(node)), 2)
    for cause in ("listener on 10.1.0.5 port 2049", "the node's address 10.1.0.6"):
        [message] = [each for each in told(node) if cause in each]
        assert "rangeStart" in message
        assert "`interfaceName: net1` has no effect" in message

    # The choice stands for as long as the sandbox does.
    node.agent.kill()
    networking.start(node, runtime=runtime)
    runtime.create_container(box, node.container(claim)[0])
    assert not pod.names()
    assert_restored(host_netns, before)


def test_a_range_serves_only_a_netdev_that_must_stay(node, host_netns, new_netns):
    prefix, pod = new_prefix(), new_netns()
    host_netns.ip(*(f"address add {prefix}.{n + 1}/24 dev rdma{n}" for n in (0, 1)))
    host_netns.ip("route add default dev rdma0")
    node.configure(roce_network(type="auto", subnet="host", rangeStart=9, rangeEnd=9))
    runtime = networking.start(node)
    _, box = run_claimed(node, runtime, pod, RDMA0, RDMA1)
    assert (pod.addresses("rdma0"), pod.addresses("rdma1")) == (
        [f"{prefix}.9/24"],
        [f"{prefix}.2/24"],
    )
    assert host_netns.names() == {"rdma0"}
    runtime.stop_pod(box)
    becomes(lambda: addresses(node), set())


def test_a_pod_starts_although_its_interface_cannot_be_made(node, host_netns, switch, new_netns):
    host_netns.add_nic("ib0", switch)  # No kernel makes an IPoIB child of a veth.
    run_claimed(node, networking.start(node), pod := new_netns(), IB0)
    [message] = eventually(lambda: told(node))
    assert "cannot add a ipoib to ib0" in message
    assert not pod.names()


@pytest.mark.parametrize("kind", ["hostNetwork", "Multus", "has one", "shared", "none"])
def test_pods_that_need_nothing_more_get_nothing(node, host_netns, new_netns, kind):
    if kind == "none":
        node.configure(roce_network(type="none"))
    runtime, inside = networking.start(node), new_netns()
    pods = [node.running_pod() for _ in range(2 if kind == "shared" else 1)]
    nodes = node.container(node.claim(RDMA0, pods=pods))[0]
    box = sandbox(pods[0], "" if kind == "hostNetwork" else inside.path)
    if kind == "Multus":
        box.annotations["k8s.v1.cni.cncf.io/networks"] = "rail"
    if kind == "has one":
        host_netns.ip(f"link add name net1 link rdma0 netns {inside.path} type macvlan")
    runtime.run_pod(box)
    assert "RLIMIT_MEMLOCK" in runtime.create_container(box, nodes)
    assert (host_netns.names(), inside.names() - {"net1"}) == ({"rdma0", "rdma1"}, set())
    if kind == "shared":
        assert "ResourceClaimTemplate" in eventually(lambda: told(node))[0]
    else:
        assert "no interface" not in node.agent.output()


def test_a_claims_later_pod_starts_and_leaves_the_first_its_netdev(node, new_netns):
    runtime, first, second = networking.start(node), new_netns(), new_netns()
    claim, _ = run_claimed(node, runtime, first, RDMA0)
    later = node.running_pod()
    node.kubelet.listed_claims += [(later, "main", claim)]
    runtime.run_pod(box := sandbox(later, second.path))
    runtime.create_container(box, node.container(claim)[0])
    assert (first.names(), second.names()) == ({"rdma0"}, set())
    assert not node.prepare(claim).error
