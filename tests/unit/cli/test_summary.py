"""`status --summary` on a large cluster."""

import pytest

from dra_driver.agent.publish.slices import Features
from dra_driver.cli import summary
from dra_driver.controller import overview
from dra_driver.controller.cache import claims, nodes
from dra_driver.controller.explain.view import View
from dra_driver.model import DRIVER, Condition, Reason
from tests.support import scenarios


def test_a_thousand_nodes_take_a_row_for_each_state_with_the_trouble_first():
    faults = {"gpu-500": Reason.LINK_DOWN, "gpu-7": Reason.CORDONED}
    names, published = [f"gpu-{n}" for n in range(1000)], []
    for name in names:
        fault = Condition(faults[name], "why") if name in faults else None
        offers = [scenarios.offer(0, fault=fault), scenarios.offer(1)]
        published += map(nodes.read_slice, scenarios.nic_slices(name, offers, Features()))
    known = dict.fromkeys(names, nodes.Node(True, {}, frozenset()))
    view = View(classes={}, nodes=known, slices=published, others=[], claims=[], taint_rules=[])
    lines = summary.table(overview.describe(view, {})).splitlines()
    assert [" ".join(line.split()) for line in lines[1:]] == [
        "1 2 ib 1 LinkDown 1 0 gpu-500",
        "1 2 ib 1 Cordoned 1 0 gpu-7",
        "998 2 ib healthy 1996 0 gpu-0, gpu-1, gpu-10 and 995 more",
    ]


@pytest.mark.parametrize(("share", "held", "free"), [({"shareID": "a"}, 1, "1"), ({}, 4, "0")])
def test_a_claim_from_before_its_nic_was_shared_leaves_no_share_free(share, held, free):
    offers, features = [scenarios.offer(0, shares=4)], Features(consumable_capacity=True)
    result = {"request": "nic", "driver": DRIVER, "pool": "n1", "device": "nic0", **share}
    claim = {
        "metadata": {"namespace": "default", "name": "claim", "uid": "1"},
        "status": {"allocation": {"devices": {"results": [result]}}},
    }
    view = View(
        classes={},
        nodes={"n1": nodes.Node(True, {}, frozenset())},
        slices=[*map(nodes.read_slice, scenarios.nic_slices("n1", offers, features))],
        others=[],
        claims=[claims.read_claim(claim)],
        taint_rules=[],
    )
    described = overview.describe(view, {})
    assert overview.held(described[0]["devices"][0]) == held
    assert summary.table(described).split()[-3:] == [free, "1", "n1"]
