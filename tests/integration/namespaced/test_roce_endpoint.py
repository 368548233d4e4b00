"""A RoCE endpoint in a pod's real namespace. A mock stands in for the queue pair."""

import errno
import time
from ipaddress import IPv6Address
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dra_driver.agent.fabric.probe_session import Session
from dra_driver.demo.hosts import write
from dra_driver.fabric.probe.packets import FLOW_LABELS, Address
from dra_driver.fabric.probe.pinger import Sent
from dra_driver.host.rdma import endpoint, routes
from dra_driver.host.rdma.endpoint import Endpoint, Port
from dra_driver.host.rdma.verbs import Arrival, PortAttributes
from tests.support.waiting import becomes, eventually

PEER = Address("10.7.0.9", 9, 9, 1024)


@pytest.fixture
def pair(monkeypatch):
    """A handle's value is its flow label."""
    made = Mock(number=5)
    made.port.return_value = PortAttributes(0, 1024, False)
    made.unsent.return_value, made.arrivals.return_value = 0, []
    made.resolve.side_effect = lambda route: route.flow_label
    monkeypatch.setattr(endpoint, "QueuePair", lambda *_: made)
    return made


@pytest.fixture
def pod(new_netns, switch):
    made = new_netns()
    made.add_nic("net1", switch)
    made.ip("address add 10.7.0.2/24 dev net1")
    return made


@pytest.fixture
def port(tmp_path, pod, pair):
    files = {"link_layer": "Ethernet"}
    for slot, ip in enumerate(["10.7.0.1", "10.7.0.2"]):  # The host has a net1 too.
        files[f"gids/{slot}"] = IPv6Address(f"::ffff:{ip}").exploded
        files |= {f"gid_attrs/types/{slot}": "RoCE v2", f"gid_attrs/ndevs/{slot}": "net1"}
    write(tmp_path / "port", files)
    return Port("rxe0", 1, "net1", f"{tmp_path}/port", str(tmp_path), netns=pod.path)


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(monotonic=lambda: now.seconds, seconds=100)
    monkeypatch.setattr(routes, "time", now)
    return now


def send(opened, label=1):
    opened.routes.tidy()
    return opened.send(PEER, b"", 32, label)


@pytest.mark.parametrize("ip", ["", "10.7.0.2/24"])
def test_it_probes_from_the_pods_address_and_lets_the_namespace_end(port, pod, switch, ip):
    opened = Endpoint(port._replace(ip=ip))
    assert opened.source == (1, "10.7.0.0/24", "10.7.0.2", "net1")
    becomes(lambda: send(opened), Sent.YES)
    pod.destroy()
    becomes(switch.names, {"fabric"})


def test_each_label_keeps_its_own_handle_across_a_refresh(port, pair, clock):
    opened = Endpoint(port)
    becomes(lambda: send(opened), Sent.YES)
    clock.seconds += 6
    becomes(lambda: send(opened) and pair.release.call_count, len(FLOW_LABELS))
    for label in (0, *FLOW_LABELS):
        send(opened, label)
        assert pair.send.call_args.args[0] == (label or 1)
    opened.close()
    assert pair.release.call_count == pair.resolve.call_count == 2 * len(FLOW_LABELS)


def test_a_datagram_from_a_silent_neighbour_ends_the_wait(port, pair, clock):
    opened, working = Endpoint(port), pair.resolve.side_effect
    pair.resolve.side_effect = OSError(errno.ETIMEDOUT, "timed out")
    becomes(lambda: send(opened), Sent.NO_NEIGHBOUR)
    pair.resolve.side_effect = working
    assert (send(opened), pair.resolve.call_count) == (Sent.NO_NEIGHBOUR, 1)
    pair.arrivals.return_value = [Arrival(0, 9, bytes(32) + bytes([10, 7, 0, 9]), 32, True)]
    assert [sender.host for sender, _, _ in opened.receive()] == [PEER.host]
    becomes(lambda: send(opened), Sent.YES)


def test_silence_finds_a_duplicate_address_which_is_checked_again(port, switch, new_netns):
    other = new_netns()
    other.add_nic("eth0", switch)
    other.ip("address add 10.7.0.2/24 dev eth0")
    message = f"{other.link('eth0')['address']} also has its address 10.7.0.2"
    session = Session(Endpoint(port), lambda: 0, lambda: None)
    session.configure({"peer": str(PEER)}, {})
    with pytest.raises(OSError, match=message):
        eventually(lambda: session.tick() or time.sleep(0.1))
    with pytest.raises(OSError, match=message):
        Endpoint(port, check_conflict=True)
    other.ip("address flush dev eth0")
    assert Endpoint(port, check_conflict=True).address.host == "10.7.0.2"
