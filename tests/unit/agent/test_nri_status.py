"""A restart of the container runtime withdraws nothing and refuses no pod."""

import pytest

from dra_driver.agent import nri_status
from dra_driver.model import Error
from tests.support.hosts import ETHERNET, add_rails, reasons

RESOURCE, NIC = "example.com/nic", "pci-0000-20-00-0"


@pytest.fixture
def agent(rig, tree):
    add_rails(tree, 1, **ETHERNET)
    rig.start({"name": "all", "resourceName": RESOURCE, "trafficClass": 106})
    rig.parts.nri.set_connected()
    rig.after(60)
    rig.parts.nri.set_disconnected("the runtime closed the connection")
    return rig.parts


def test_devices_are_withdrawn_only_after_the_grace_period(rig, agent):
    assert not reasons(rig.after(nri_status.GRACE_SECONDS - 1))
    assert reasons(rig.after(1)) == {"rail0": "NriUnavailable"}
    agent.nri.set_connected()
    assert not reasons(rig.after(0))


def test_a_call_waits_for_a_runtime_that_is_restarting(rig, agent):
    rig.clock.wait = lambda *_: agent.nri.set_connected()
    assert agent.allocator.allocate_units(RESOURCE, [NIC])


def test_a_call_is_refused_if_the_runtime_does_not_return(agent):
    with pytest.raises(Error, match="needs NRI for its group's `trafficClass`"):
        agent.allocator.allocate_units(RESOURCE, [NIC])
