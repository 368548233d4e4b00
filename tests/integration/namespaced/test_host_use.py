"""What keeps a netdev on the host under `type: auto`."""

import socket
import subprocess

import pytest

from dra_driver.host.net import host_use, netns
from dra_driver.model import Device

RAIL = Device(name="rail", attributes={"ifName": "rdma0", "rdmaDevice": "absent0"})


@pytest.fixture
def reason(tmp_path, host_netns):
    (tmp_path / "proc/1/ns").mkdir(parents=True)
    (tmp_path / "proc/1/ns/net").symlink_to(host_netns.path)
    host_netns.ip("address add 10.1.0.5/24 dev rdma0", "address add fd01::5/64 dev rdma0 nodad")
    assert not host_use.why_in_use(tmp_path, RAIL, ["192.0.2.1"])
    return lambda: host_use.why_in_use(tmp_path, RAIL, ["192.0.2.1"])


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["address add 192.0.2.1/32 dev rdma0"], "node's address"),
        (["route add default dev rdma0 table 9", "rule add lookup 9"], "default route"),
        (["link add name top link rdma0 type macvlan"], "top on top"),
        (["route add 10.9.0.0/16 dev rdma1 src 10.1.0.5"], "route to 10.9.0.0/16"),
        (["nexthop add id 1 via 10.1.0.1 dev rdma0"], "nexthop object"),
        (["address add 10.7.0.5/24 dev rdma0 valid_lft 900 preferred_lft 900"], "DHCP lease"),
        (["address add fd07::5/128 dev rdma0 valid_lft 900 preferred_lft 900"], "DHCP lease"),
    ],
)
def test_the_hosts_config_uses_it(reason, host_netns, commands, expected):
    host_netns.ip(*commands)
    assert expected in reason()


def test_a_macvlan_in_any_namespace_uses_it_and_one_on_another_nic_does_not(
    reason, host_netns, new_netns
):
    pod = new_netns()
    host_netns.ip(f"link add name other link rdma1 netns {pod.path} type macvlan")
    assert not reason()
    host_netns.ip(f"link add name net1 link rdma0 netns {pod.path} type macvlan")
    assert "net1 on top of it, in another" in reason()


def test_a_qdisc_that_someone_added_keeps_it(reason, host_netns):
    with netns.entered(host_netns.path):
        subprocess.run(["tc", "qdisc", "add", "dev", "rdma0", "root", "pfifo"], check=True)
    assert "pfifo qdisc" in reason()


@pytest.mark.parametrize("address", ["10.1.0.5", "fd01::5"])
def test_only_sockets_that_depend_on_its_address_use_it(reason, host_netns, address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with netns.entered(host_netns.path):
        server, client = socket.create_server(("", 0), family=family), socket.socket(family)
    with server, client, host_netns.udp(address):
        assert not reason()
        client.connect((address, server.getsockname()[1]))
        assert f"connection from {address}" in reason()
