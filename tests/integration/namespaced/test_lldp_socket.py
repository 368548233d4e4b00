"""The LLDP socket, on real netdevs."""

import socket

import pytest

from dra_driver.demo.hosts import write
from dra_driver.fabric.topology import lldp
from dra_driver.host import lldp_socket
from dra_driver.host.net import netns


def frame(text, to=lldp.NEAREST_BRIDGE, kind=lldp.ETHER_TYPE):
    return (to + bytes.fromhex("020000000001") + kind.to_bytes(2) + text).ljust(60, b"\0")


def send(namespace, netdev, *frames):
    with netns.entered(namespace.path), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as out:
        for each in frames:
            out.sendto(each, (netdev, 0))


@pytest.mark.parametrize("consumed", [False, True])
def test_only_the_switchs_announcements_arrive(tmp_path, new_netns, consumed):
    host, switch = new_netns(), new_netns()
    host.ip(f"link add name up0 up type veth peer name port netns {switch.path}")
    switch.ip("link set dev port up")
    if consumed:
        # A bridge that forwards LLDP stands in for Open vSwitch: both take the frame from its port.
        host.ip("link add name br0 up type bridge group_fwd_mask 0x4000", "link set up0 master br0")
    link = host.link("up0")
    write(tmp_path / "sys/class/net/up0", {key: link[key] for key in ("ifindex", "address")})
    with netns.entered(host.path), lldp_socket.listen(tmp_path, "up0") as handle:
        handle.settimeout(10)
        send(host, "up0", frame(b"the host's own"))
        others = [frame(b"data", kind=0x0800), frame(b"a tenant's", to=b"\xff" * 6)]
        send(switch, "port", *others * 100, frame(b"the switch's"))
        assert handle.recv(100) == frame(b"the switch's")
