import subprocess

import pytest

from dra_driver.host.net import host_links, links, moved_links, netns
from dra_driver.host.net.pod_links import PodLink
from dra_driver.model import Error, HostRoute, Network
from tests.integration.namespaced.namespaces import delivers

MACVLAN = Network(type="macvlan")
MOVE = Network(type="move")


@pytest.fixture
def root(tmp_path, host_netns):
    (tmp_path / "proc/1/ns").mkdir(parents=True)
    (tmp_path / "proc/1/ns/net").symlink_to(host_netns.path)
    return tmp_path


@pytest.fixture
def pod(new_netns):
    return new_netns()


def macvlan(root, pod, parent, address, network=MACVLAN, routes=(), tag=""):
    link = PodLink(root, pod.path, tag or f"tag-{parent}")
    link.add("macvlan", parent)
    link.configure(parent, network, [address], routes)
    return link


def configure_richly(host):
    host.ip(
        "link set dev rdma0 mtu 1400 alias storage",
        "address add 10.1.0.5/24 dev rdma0",
        "address add 10.1.0.6/24 dev rdma0",
        "address add fd01::5/64 dev rdma0 nodad",
        "route add 10.2.0.0/16 via 10.1.0.1 dev rdma0 metric 7 src 10.1.0.6",
        "route add 10.3.0.0/16 dev rdma0",
        "route add 10.4.0.0/16 via 10.5.0.1 dev rdma0 onlink",
        "route add default via 10.1.0.1 table 300",
        "route add fd02::/64 via fd01::1",
    )


def test_set_up_acts_on_the_host(root, host_netns):
    host_netns.ip("link set dev rdma0 down")
    links.set_up(root, "rdma0")
    assert "UP" in host_netns.link("rdma0")["flags"]


def test_a_namespace_that_is_gone_is_not_found(root, pod):
    assert netns.find(root, pod.path) == pod.path
    subprocess.run(["umount", "--", pod.path], check=True)
    assert netns.find(root, pod.path) is None
    (root / pod.path).unlink()


@pytest.mark.parametrize(
    "addresses", [("10.1.0.7/24", "10.1.0.8/24"), ("fd01::7/64", "fd01::8/64")]
)
def test_macvlans_on_two_nics_reach_each_other(root, host_netns, pod, new_netns, addresses):
    other = new_netns()
    link = macvlan(root, pod, "rdma0", addresses[0], Network(type="macvlan", mtu=1300))
    macvlan(root, other, "rdma1", addresses[1])

    assert pod.addresses("rdma0") == [addresses[0]]
    assert pod.link("rdma0")["mtu"] == 1300
    assert pod.link("rdma0")["linkinfo"]["info_data"]["mode"] == "bridge"
    assert delivers(pod, addresses[0], other, addresses[1])
    assert host_netns.names() == {"rdma0", "rdma1"}
    link.delete()
    link.delete()
    assert not pod.names()


@pytest.mark.parametrize(("prefix", "length"), [("10.1.0.", 24), ("fd01::", 64)])
def test_two_nics_on_one_subnet_each_send_their_own_traffic(root, pod, prefix, length):
    network = Network(type="macvlan", gateway=f"{prefix}1")
    for n in (0, 1):
        macvlan(root, pod, f"rdma{n}", f"{prefix}1{n}/{length}", network)
    far = "10.9.9.9" if length == 24 else "fd09::9"
    for n in (0, 1):
        assert pod.show(f"route get {prefix}99 from {prefix}1{n}")[0]["dev"] == f"rdma{n}"
        [route] = pod.show(f"route get {far} from {prefix}1{n}")
        assert (route["dev"], route["gateway"]) == (f"rdma{n}", f"{prefix}1")


def test_each_nic_answers_arp_for_its_own_address_only(root, pod, new_netns, switch):
    peer = new_netns()
    peer.add_nic("eth0", switch)
    peer.ip("address add 10.1.0.99/24 dev eth0")
    for n in (0, 1):
        macvlan(root, pod, f"rdma{n}", f"10.1.0.1{n}/24")
    for n in (0, 1):
        assert delivers(peer, "10.1.0.99", pod, f"10.1.0.1{n}")
        assert peer.show(f"neigh show 10.1.0.1{n}")[0]["lladdr"] == pod.link(f"rdma{n}")["address"]


def test_routes_never_displace_the_pods_default_route(root, pod, switch):
    pod.add_nic("eth0", switch)
    pod.ip("address add 10.244.0.2/24 dev eth0", "route add default via 10.244.0.1")
    routes = [HostRoute(destination=to, gateway="10.1.0.1") for to in ("10.2.0.0/16", "0.0.0.0/0")]
    macvlan(root, pod, "rdma0", "10.1.0.7/24", routes=routes)
    assert pod.show("route get 10.2.0.1")[0]["dev"] == "rdma0"
    assert pod.show("route get 10.9.0.1")[0]["dev"] == "eth0"


def test_configuring_again_changes_nothing(root, pod):
    routes = [HostRoute(destination="10.2.0.0/16", gateway="10.1.0.1")]
    link = macvlan(root, pod, "rdma0", "10.1.0.7/24", routes=routes)
    before = pod.state("rdma0"), pod.show("rule")
    link.configure("rdma0", MACVLAN, ["10.1.0.7/24"], routes)
    assert (pod.state("rdma0"), pod.show("rule")) == before


def test_an_interface_without_ipv6_has_no_address_at_all(root, pod):
    link = PodLink(root, pod.path, "tag")
    link.add("macvlan", "rdma0")
    link.configure("ib0", MACVLAN, [], [], ipv6=False)
    assert "UP" in pod.link("ib0")["flags"]
    assert pod.sysctl("ipv6/conf/ib0/disable_ipv6") == "1"
    assert pod.show("address show dev ib0")[0]["addr_info"] == []


def test_a_name_that_is_taken_gets_a_number(root, pod):
    for n in range(3):
        macvlan(root, pod, "rdma0", f"10.1.0.1{n}/24", tag=f"share{n}")
    assert pod.names() == {"rdma0", "rdma0-1", "rdma0-2"}


def test_too_large_an_mtu_names_the_cure(root, pod):
    with pytest.raises(Error, match=r"MTU 9000.*has 1500.*network\.mtu"):
        macvlan(root, pod, "rdma0", "10.1.0.7/24", Network(type="macvlan", mtu=9000))


@pytest.mark.parametrize("up", [True, False])
def test_a_moved_netdev_returns_as_it_was(root, host_netns, pod, up):
    configure_richly(host_netns)
    if not up:
        host_netns.ip("link set dev rdma0 down")
    before = host_netns.state("rdma0")
    saved = moved_links.save(root, "rdma0")
    link = PodLink(root, pod.path, "tag")
    link.move_in("rdma0")
    link.configure("net1", Network(type="move", mtu=9000), ["10.7.0.7/24"], [])
    assert (host_netns.names(), pod.names()) == ({"rdma1"}, {"net1"})
    assert not moved_links.restore(root, saved, "tag")

    pod.ip("link set dev net1 address 02:00:00:00:00:99")
    link.move_out(saved)
    for _ in range(2):
        assert moved_links.restore(root, saved, "tag")
        assert host_netns.state("rdma0") == before


@pytest.mark.parametrize("meddling", ["alias mine", "address 02:00:00:00:00:99"])
def test_a_netdev_that_the_kernel_returned_is_recognised(root, host_netns, pod, meddling):
    configure_richly(host_netns)
    before, saved = host_netns.state("rdma0"), moved_links.save(root, "rdma0")
    link = PodLink(root, pod.path, "tag")
    link.move_in("rdma0")
    link.configure("net1", MOVE, saved.addresses, saved.routes, saved)
    # A veth would die with the namespace. This is what the kernel does with hardware.
    pod.ip(f"link set dev net1 {meddling}", f"link set dev net1 netns {host_netns.path} name dev7")
    assert moved_links.restore(root, saved, "tag")
    assert host_netns.state("rdma0") == before


def test_a_name_that_the_host_reused_is_never_taken_from_it(root, host_netns, pod, switch):
    saved, link = moved_links.save(root, "rdma0"), PodLink(root, pod.path, "tag")
    link.move_in("rdma0")
    host_netns.add_nic("rdma0", switch)
    link.move_out(saved)
    with pytest.raises(Error, match="back as tag, but rdma0 is taken"):
        moved_links.restore(root, saved, "tag")
    host_netns.ip("link del dev rdma0")
    assert moved_links.restore(root, saved, "tag")
    assert host_netns.link("rdma0")["address"] == saved.mac


@pytest.mark.parametrize(
    ("commands", "reason"),
    [
        (["route add default dev rdma0"], "default route"),
        (["route add ::/0 dev rdma0"], "default route"),
        (["route add default nexthop dev rdma1 nexthop dev rdma0"], "default route"),
        (
            ["link add name top link rdma0 up type macvlan", "route add default dev top"],
            "default route",
        ),
        (["link add name br0 type bridge", "link set dev rdma0 master br0"], "member of br0"),
    ],
)
def test_a_netdev_that_the_host_needs_is_refused(root, host_netns, commands, reason):
    host_netns.ip(*commands)
    with pytest.raises(Error, match=reason):
        moved_links.save(root, "rdma0")


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize(
    ("address", "gateway", "halves"),
    [
        ("10.1.0.7/24", "10.1.0.1", {"0.0.0.0/1", "128.0.0.0/1"}),
        ("fd01::7/64", "fe80::1", {"::/1", "8000::/1"}),
    ],
)
def test_a_gateway_has_routes_with_a_destination_in_its_own_table_only(
    root, host_netns, pod, moved, address, gateway, halves
):
    """UCX 1.19 finds a peer unreachable if only a default route leads to it."""
    link, network, saved = PodLink(root, pod.path, "tag"), MOVE, None
    if moved:
        host_netns.ip(
            f"address add {address} dev rdma0",
            f"route add default via {gateway} dev rdma0 table 300",
        )
        saved = moved_links.save(root, "rdma0")
        link.move_in("rdma0")
    else:
        network = Network(type="macvlan", gateway=gateway)
        link.add("macvlan", "rdma0")
    for _ in range(2):
        link.configure("rdma0", network, [address], [], saved)
    listed = pod.show(f"-{6 if ':' in address else 4} route show table all")
    found = [(r["dst"], r["gateway"], r.get("table")) for r in listed if r["dst"] in halves]
    table = str(1000 + pod.link("rdma0")["ifindex"])
    assert sorted(found) == sorted((half, gateway, table) for half in halves)


def test_a_netdev_that_the_kernel_made_in_the_pod_is_brought_back(root, host_netns, pod):
    """A veth stands in for the IPoIB netdev, and one with a tag for a pod's child of it."""
    host_netns.ip("address add 10.1.0.5/24 dev rdma0")
    saved, tag = host_links.describe(root, "rdma0"), "rdma0123456789a"
    pod.ip(f"link add name {tag} address {saved.mac} type veth peer name eth0")
    host_netns.ip(f"link set dev rdma0 netns {pod.path} name ib7")
    for _ in range(2):
        moved_links.bring_back(root, pod.path, saved, tag)
        assert moved_links.restore(root, saved, tag)
        assert (host_netns.addresses("rdma0"), pod.names()) == (["10.1.0.5/24"], {tag, "eth0"})
