"""The kernel's own announcement of a lost carrier, on a veth."""

import threading

from dra_driver.demo import hosts
from dra_driver.host.net import link_events
from tests.support.waiting import eventually


def test_a_carrier_that_drops_in_the_hosts_namespace_is_heard_by_name(tmp_path, host_netns):
    hosts.link(tmp_path / "proc/1/ns/net", host_netns.path)
    host_netns.ip("link add name rail up type veth peer name far")
    heard = []
    threading.Thread(target=link_events.listen, args=(tmp_path, heard.append), daemon=True).start()

    def flap():
        host_netns.ip("link set far up", "link set far down")
        return "rail" in heard

    eventually(flap)
