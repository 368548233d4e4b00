"""A rail whose RDMA MTU is below that of the node's other rails."""

import pytest

from tests.support.hosts import ETHERNET, add_rails, add_vf


def reasons(states):
    """Includes the conditions that withhold nothing."""
    return {name: each.conditions[0].reason for name, each in states.items() if each.conditions}


def set_mtus(tree, **mtus):
    for netdev, mtu in mtus.items():
        (tree.root / "sys/class/net" / netdev / "mtu").write_text(f"{mtu}\n")


@pytest.mark.parametrize(
    ("mtus", "small"),
    [
        ((1500, 9000, 9000, 9000), {"rail0"}),
        ((1500, 9000), {"rail0"}),
        ((4191, 4192, 4192), {"rail0"}),
        ((1500, 1500, 9000, 9000), {"rail0", "rail1"}),
        ((1500, 1500, 1500, 9000), set()),
        ((9000, 9216, 9216, 4200), set()),
        ((1500,), set()),
    ],
)
def test_a_rail_is_compared_with_the_others_by_the_packets_that_fit(rig, tree, mtus, small):
    add_rails(tree, len(mtus), **ETHERNET)
    set_mtus(tree, **{f"rail{n}": mtu for n, mtu in enumerate(mtus)})
    assert reasons(rig.start()) == dict.fromkeys(small, "MtuMismatch")


def test_it_names_the_cure_withholds_nothing_and_ends_with_the_cause(rig, tree):
    add_rails(tree, 3, **ETHERNET)
    set_mtus(tree, rail0=1500, rail1=9000, rail2=9000)
    (found,) = (conditions := rig.start()["rail0"].conditions)
    assert "is 1024" in found.message and "MTU of rail0 to 4192 or more" in found.message
    assert not (conditions.blocking or conditions.affecting_pods)
    set_mtus(tree, rail0=9000)
    assert not reasons(rig.after(1, 61))


def test_an_mtu_that_pods_do_not_get_is_no_fault(rig, tree):
    first, *_ = add_rails(tree, 3, **ETHERNET)
    set_mtus(tree, rail0=1500, rail1=9000, rail2=9000)
    assert not reasons(rig.start({"name": "all", "network": {"type": "auto", "mtu": 9000}}))
    add_vf(tree, "vf0", "0000:20:00.2", first, **ETHERNET)
    set_mtus(tree, rail0=9000, vf0=1500)
    assert not reasons(rig.start({"name": "all"}))


def test_ipoib_mtus_do_not_limit_rdma(rig, tree):
    add_rails(tree, 3)
    set_mtus(tree, rail0=2044, rail1=65520, rail2=65520)
    assert not reasons(rig.start())
