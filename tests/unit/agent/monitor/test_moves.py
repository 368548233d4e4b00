"""What the monitor makes of a netdev's move."""

from dataclasses import replace

from dra_driver.agent.allocator import grants
from dra_driver.agent.monitor.moves import TRAINING_SECONDS
from dra_driver.model import Grant, Ref
from tests.support.hosts import ETHERNET, add_rails, reasons


def test_moves_in_and_out_are_no_fault_and_a_later_drop_is(rig, tree):
    (nic,) = add_rails(tree, 1, **ETHERNET)
    device = rig.start()["rail0"].device
    for drops in range(1, 5):
        with rig.parts.monitor.moves.moving(device):
            nic.set_state("DOWN")
            nic.set_counter("link_downed", drops)
            assert not reasons(rig.after(0.1))
        assert not reasons(rig.after(1, 1, 1))
        nic.set_state("ACTIVE")
        for _ in range(3):
            assert not reasons(rig.after(1))
    nic.set_state("DOWN")
    assert reasons(rig.after(1)) == {"rail0": "LinkDown"}


def test_a_link_that_stays_down_after_a_move_has_failed(rig, tree):
    (nic,) = add_rails(tree, 1, **ETHERNET)
    device = rig.start()["rail0"].device
    with rig.parts.monitor.moves.moving(device):
        nic.set_state("DOWN")
    assert reasons(rig.after(1, TRAINING_SECONDS)) == {"rail0": "LinkDown"}
    with rig.parts.monitor.moves.moving(device):
        assert reasons(rig.after(1)) == {"rail0": "LinkDown"}


def test_a_software_device_keeps_its_name_while_a_pod_has_renamed_its_netdev(rig, tree):
    nic = tree.add_nic("rxe0", None, netdev="rdma0", link_layer="Ethernet")
    granted = grants.granted_device(rig.start()["rxe0"], "rdma0")
    moved = replace(granted, netdev_moved=True)
    rig.parts.ledger.put(Grant(claim=Ref(uid="1"), holdings=(moved,)))
    (nic.directory / "parent").write_text("rail\n")
    for _ in range(2):
        assert not reasons(rig.after(1, 11))
        (state,) = rig.parts.monitor.snapshot.states.values()
        assert (state.device.name, state.device.netdev) == ("rdma0", "rdma0")
        rig.start()
