"""Questions for an address's other owner, and a namespace's own sysfs, on veths."""

from pathlib import Path

import pytest

from dra_driver.host.net import netns, netns_sysfs
from dra_driver.host.net.address_conflicts import other_owner
from tests.support.waiting import becomes


@pytest.mark.parametrize("address", ["10.7.0.1/24", "fd00:7::1/64 nodad"])
def test_only_another_machine_is_a_conflict(host_netns, switch, new_netns, address):
    def owner():
        with netns.entered(host_netns.path):
            return other_owner("rdma0", address.partition("/")[0], 0.3)

    other = new_netns()
    other.add_nic("eth0", switch)
    host_netns.ip(f"address add {address} dev rdma0")
    assert owner() == ""  # The host's rdma1 is on the same link, and answers ARP for it.
    other.ip(f"address add {address} dev eth0")
    becomes(owner, other.link("eth0")["address"])


def test_a_mounted_sysfs_shows_a_namespace_and_lets_it_end(switch, new_netns):
    pod = new_netns()
    pod.add_nic("net1", switch)
    with netns_sysfs.mounted(pod.path) as root:
        assert Path(root, "class/net/net1/mtu").read_text() == "1500\n"
        pod.destroy()
        becomes(switch.names, {"fabric"})
