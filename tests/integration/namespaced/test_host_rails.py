"""What is read of the host's own netdevs: their statistics, and who answers ARP."""

import socket
import subprocess
from pathlib import Path

import pytest

from dra_driver.doctor import probe_setup
from dra_driver.host.net import ethtool
from dra_driver.host.net.arp_flux import arp_flux
from dra_driver.model import Device, DeviceState

ROOT = Path("/")


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def ignore_arp(netdev, value):
    Path(f"/proc/sys/net/ipv4/conf/{netdev}/arp_ignore").write_text(str(value))


@pytest.fixture
def rails():
    ip("link add flux0 type veth peer name flux1")
    for netdev in ("all", "flux0", "flux1"):
        ignore_arp(netdev, 0)
    yield [
        Device(name=name, attributes={"ifName": name, "rdmaDevice": name, "transport": "roce"})
        for name in ("flux0", "flux1")
    ]
    ignore_arp("all", 0)
    ip("link del flux0")


def test_statistics_come_with_their_names(rails):
    counters = ethtool.statistics(ROOT, "flux0")
    assert counters["peer_ifindex"] == socket.if_nametoindex("flux1")
    assert counters["rx_queue_0_drops"] == 0
    with pytest.raises(OSError, match="not supported"):
        ethtool.statistics(ROOT, "lo")


def test_rails_on_one_subnet_answer_for_each_other_until_told_not_to(rails):
    ip("address add 10.91.0.1/24 dev flux0")
    ip("address add 10.92.0.1/24 dev flux1")
    assert not arp_flux(ROOT, rails)
    ip("address add 10.91.0.2/24 dev flux1")
    assert arp_flux(ROOT, rails) == {"flux0", "flux1"}
    ignore_arp("flux0", 1)
    (found,) = probe_setup.arp(ROOT, [DeviceState(device=each) for each in rails])
    assert found.subjects == ("flux0",)
    assert "arp_ignore=1" in found.cure
    ignore_arp("all", 1)
    assert not arp_flux(ROOT, rails)
