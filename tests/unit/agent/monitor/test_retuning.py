"""Retuning a netdev is no flap. A dictionary stands in for the driver's `ethtool` statistics."""

from collections import Counter

import pytest

from dra_driver.demo.hosts import write
from dra_driver.host.net import ethtool
from tests.support.hosts import ETHERNET, add_rails, reasons


class Port:
    def __init__(self, tree):
        (tree.sys / "kernel").mkdir(exist_ok=True)  # This marks a real host.
        self.nic = tree.add_nic("rail0", "0000:20:00.0", netdev="rdma0", **ETHERNET)
        self.netdev, self.carrier, self.reads = tree.sys / "class/net/rdma0", 0, 0
        self.counters, self.swapping = Counter(link_down_events_phy=7), False
        self.lose_carrier()

    def lose_carrier(self):
        self.carrier += 1
        write(self.netdev, {"carrier_down_count": self.carrier})

    def statistics(self, root, netdev):
        self.reads += 1
        if self.swapping:  # The driver answers once it has swapped its queues.
            self.nic.set_state("ACTIVE")
        return self.counters


@pytest.fixture
def port(tree, monkeypatch):
    port = Port(tree)
    monkeypatch.setattr(ethtool, "statistics", port.statistics)
    return port


@pytest.mark.parametrize("caught_midway", [False, True])
def test_retuning_is_no_drop(rig, port, caught_midway):
    rig.start()
    rig.after(1)
    port.swapping = caught_midway
    for pause in (1, 1, 1, 700, 700, 700):
        port.lose_carrier()
        port.nic.set_state("DOWN" if caught_midway else "ACTIVE")
        assert not reasons(rig.after(pause))


def test_drops_of_the_physical_link_are_flaps(rig, port):
    rig.start()
    rig.after(1)
    for expected in ("Recovering", "Recovering", "Flapping"):
        port.lose_carrier()
        port.counters["link_down_events_phy"] += 1
        assert reasons(rig.after(1)) == {"rail0": expected}


@pytest.mark.parametrize(("has_counter", "expected"), [(True, {"rail0": "Flapping"}), (False, {})])
def test_the_carrier_alone_withholds_no_nic_for_hours(rig, port, has_counter, expected):
    if not has_counter:
        port.counters.clear()
    rig.start()
    rig.after(1)
    for _ in range(3):
        port.lose_carrier()
        port.counters.update(port.counters.keys() & {"link_down_events_phy"})
        assert reasons(rig.after(700))
        states = rig.after(1, 40, 1)
    assert reasons(states) == expected


def test_the_firmware_is_asked_only_after_a_loss_of_carrier(rig, port):
    rig.start()
    rig.after(*[11] * 12)
    assert port.reads == 1
    port.lose_carrier()
    rig.after(*[11] * 12)
    assert port.reads == 2


def test_a_link_that_retrains_now_and_then_stays_on_offer(rig, tree):
    (nic,) = add_rails(tree, 1)
    rig.start()
    rig.after(11)
    nic.set_counter("link_error_recovery", 20)
    assert not reasons(rig.after(11, 11))
