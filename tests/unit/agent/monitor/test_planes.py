"""A four-plane RoCE NIC, of whose 12 ports 8 are off by design."""

import pytest

from tests.support.hosts import ETHERNET, reasons

PLANES = (3, 6, 9, 12)


@pytest.mark.parametrize("numbers", [(0, 0, 0, 0), (0, 1, 2, 3), (2, 5, 8, 11)])
@pytest.mark.parametrize("shared_drops", [0, 2])
def test_only_a_port_that_was_in_use_is_a_loss(rig, tree, numbers, shared_drops):
    nic = tree.add_nic("rail0", "0000:20:00.0", ports=12, state="DOWN", **ETHERNET)
    for port in range(1, 13):
        nic.set_counter("link_downed", shared_drops, port)
    for port, number in zip(PLANES, numbers, strict=True):
        nic.set_state("ACTIVE", port)
        tree.add_netdev(f"p{port}", nic.parent, dev_port=number, carrier_up_count=1, operstate="up")
    assert not reasons(rig.start())
    nic.set_state("DOWN", 6)
    assert "has lost port 6:" in rig.after(1)["rail0"].conditions.blocking.message
