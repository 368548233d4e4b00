"""A default resource name never mixes rails with front-end ports."""

from collections import Counter

import pytest

from dra_driver.demo import samples
from tests.support.hosts import look
from tests.support.node import three_nics


def resources(tree, *groups):
    offered = (state for state in look(tree, *groups).values() if state.offered)
    return Counter(state.group.resource_name for state in offered if state.group.resource_name)


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("dgx-h100-roce", {"nvidia.com/rdma0": 8}),
        ("dgx-h100", {"nvidia.com/ib0": 8, "nvidia.com/rdma0": 2}),
        (None, {"nvidia.com/ib0": 1, "nvidia.com/rdma0": 2}),
    ],
)
def test_the_default_config(tree, sample, expected):
    samples.build(sample, tree.root) if sample else three_nics(tree)
    assert resources(tree) == expected
    assert all(state.for_claims for state in look(tree).values())


def test_a_group_that_picks_its_own_devices_keeps_them(tree):
    samples.build("dgx-h100-roce", tree.root)
    group = {"name": "all", "match": {"role": ["compute", "frontend"]}}
    assert resources(tree, group | {"resourceName": "nvidia.com/rdma0"}) == {"nvidia.com/rdma0": 12}
