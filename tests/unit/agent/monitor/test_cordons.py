"""What ends a cordon, and what only hides it."""

from unittest.mock import Mock

import pytest

from dra_driver.agent.monitor.cordons import CordonKeeper
from dra_driver.agent.state_files import StateFiles
from dra_driver.agent.watches import Watches


def rdma_node(generation, *, uid="a", cordoned=False, uncordoned=""):
    notes = {"uncordoned.rdma.dra.internal/nic": uncordoned}
    cordons = {"nic": {"by": "ann", "at": "2026-05-02T00:00:00Z"}} if cordoned else {}
    metadata = {"uid": uid, "generation": generation, "annotations": notes}
    return {"metadata": metadata, "spec": {"cordons": cordons}}


@pytest.mark.parametrize(
    ("later", "holds"),
    [
        pytest.param(rdma_node(6), False, id="edited by hand"),
        pytest.param(rdma_node(9, uncordoned="2026-05-02T00:00:00Z"), False, id="uncordoned"),
        pytest.param(None, True, id="deleted"),
        pytest.param(rdma_node(6, uid="b"), True, id="made again"),
        pytest.param(rdma_node(4), True, id="restored"),
        pytest.param(rdma_node(9), True, id="restored and written since"),
        pytest.param(rdma_node(4, uncordoned="2026-05-01T00:00:00Z"), True, id="an old uncordon"),
    ],
)
def test_only_an_uncordon_ends_a_cordon(tmp_path, later, holds):
    watches = Watches(Mock(), "n1")
    digest = watches.rdma_nodes._digest
    watches.rdma_nodes, watches.warn = Mock(**{"get.return_value": None}), Mock()
    keeper = CordonKeeper(StateFiles(tmp_path).cordons, watches)
    for item in (rdma_node(5, cordoned=True), later, later):
        watches.rdma_nodes.get.return_value = item and digest(item)
        in_force = keeper.in_force()
    assert ("nic" in in_force, watches.warn.call_count) == (holds, holds)
