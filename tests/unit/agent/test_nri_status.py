"""A restart of the container runtime withdraws nothing and refuses no pod."""

import pytest

from dra_driver.agent import nri_status
from dra_driver.agent.parts import Parts
from tests.support.agent import options
from tests.support.hosts import ETHERNET, add_rails, reasons


@pytest.fixture
def agent(rig, tree):
    add_rails(tree, 1, **ETHERNET)
    rig.start()
    rig.parts.nri.set_connected()
    rig.after(60)
    return rig.parts


def test_devices_are_withdrawn_only_after_the_grace_period(rig, agent):
    agent.nri.set_disconnected("the runtime closed the connection")
    assert not reasons(rig.after(nri_status.GRACE_SECONDS - 1))
    assert agent.allocator.allocate_units("nvidia.com/rdma0", ["pci-0000-20-00-0"])
    assert reasons(rig.after(1)) == {"rail0": "NriUnavailable"}
    agent.nri.set_connected()
    assert not reasons(rig.after(0))


def test_a_container_waits_for_a_runtime_that_is_restarting(rig, agent):
    agent.nri.set_disconnected("the runtime closed the connection")
    rig.clock.wait = lambda *_: agent.nri.set_connected()
    assert not agent.nri.admit_container(15)


def test_a_standby_agent_knows_whether_the_active_one_is_connected(rig, agent):
    standby = Parts(options(rig.directory), rig.clock).nri
    assert (standby.required, standby.problem) == (True, "")
    agent.nri.release()
    assert standby.problem
