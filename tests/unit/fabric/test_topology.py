"""Blocks, fabrics, wrong cables, and what is reported of them."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.fabric import findings
from dra_driver.fabric.api import Neighbour, PathStats, ProbeFault, State, all_nics
from dra_driver.fabric.findings import Kind
from dra_driver.fabric.probe import path_tests
from dra_driver.fabric.topology import blocks
from tests.support import fabrics


def found(statuses, unreachable=None):
    return findings.find(statuses, unreachable or {}, blocks.lay_out(statuses, {}))


def groups(labels, key):
    values = {getattr(each, key) for each in labels.values()}
    return sorted(sorted(n for n in labels if getattr(labels[n], key) == value) for value in values)


def test_nodes_that_share_their_leaves_are_a_block_and_a_spine_joins_blocks():
    statuses = fabrics.rails(2, 2, 4)
    labels = blocks.lay_out(statuses, {}).labels
    assert groups(labels, "block") == [["n0", "n1"], ["n2", "n3"]]
    assert groups(labels, "fabric") == [["n0", "n1", "n2", "n3"]]
    assert not found(statuses)
    for name, nic in all_nics(statuses).items():
        fabrics.change(statuses, name, neighbour=nic.neighbour._replace(uplinks=()))
    assert groups(blocks.lay_out(statuses, {}).labels, "fabric") == [["n0", "n1"], ["n2", "n3"]]
    fabrics.set_path(statuses, "n0/nic0", "n3/nic0", State.LOST)
    assert len(groups(blocks.lay_out(statuses, {}).labels, "fabric")) == 1


@pytest.mark.parametrize(
    ("one", "other", "rails"),
    [
        ("n1/nic0", "n1/nic1", 2),
        ("n1/nic0", "n1/nic7", 8),
        ("n0/nic2", "n4/nic2", 4),
        ("n0/nic0", "n2/nic1", 4),
    ],
)
def test_two_swapped_cables_are_named_with_where_each_is_and_belongs(one, other, rails):
    statuses = fabrics.rails(2, 3, rails)
    right = {name: fabrics.nic(statuses, name).neighbour for name in (one, other)}
    fabrics.swap(statuses, one, other)
    messages = {each.subject: each.message for each in found(statuses)}
    assert messages.keys() == right.keys()
    assert f"cabled to {right[other]}," in messages[one]
    assert all(messages[name].endswith(f"move the cable to {right[name]}") for name in right)


def test_no_cable_is_blamed_without_a_clear_majority():
    pair = fabrics.rails(1, 2, 4)
    fabrics.swap(pair, "n0/nic0", "n0/nic1")
    designed = fabrics.rails(1, 12, 4)
    for number in range(4):
        fabrics.change(designed, f"n{number}/nic3", neighbour=Neighbour("second-leaf"))
    assert not found(pair) and not found(designed)


@pytest.mark.parametrize("per_block", [2, 3, 5])
@pytest.mark.parametrize("rails", [2, 4, 8])
def test_labels_stay_through_a_wrong_or_swapped_cable_and_any_silence(rails, per_block):
    dice = random.Random(rails * per_block)
    for _ in range(150):
        statuses = fabrics.rails(3, per_block, rails)
        before, names = blocks.lay_out(statuses, {}).labels, sorted(all_nics(statuses))
        one, other = dice.sample(names, 2)
        if rails > 2 and dice.random() < 0.5:  # With 2 rails, a swap can look like a move.
            fabrics.swap(statuses, one, other)
        else:
            fabrics.change(statuses, one, neighbour=fabrics.nic(statuses, other).neighbour)
        for name in dice.sample(names, dice.randrange(len(names) // 2)):
            fabrics.change(statuses, name, neighbour=None)
        assert blocks.lay_out(statuses, before).labels == before


def test_two_labels_on_the_same_leaves_become_one_and_one_on_two_sets_becomes_two():
    statuses = fabrics.rails(2, 3, 4)
    right = blocks.lay_out(statuses, {}).labels
    stray = {**right, "n0": right["n0"]._replace(block="earlier")}
    assert blocks.lay_out(statuses, stray).labels == right
    merged = dict.fromkeys(right, right["n0"])
    assert blocks.lay_out(statuses, merged).labels == right


def test_a_node_that_is_moved_joins_its_new_block_and_a_new_leaf_renames_none():
    statuses = fabrics.rails(2, 3, 4)
    before = blocks.lay_out(statuses, {}).labels
    statuses["n0"] = statuses["n5"]
    for name in fabrics.on_leaf(statuses, "leaf-1-0"):
        fabrics.change(statuses, name, neighbour=Neighbour("replacement", "other"))
    assert blocks.lay_out(statuses, before).labels == {**before, "n0": before["n5"]}


@given(st.text(max_size=64))
def test_a_label_is_valid_whatever_the_switch_is_called(name):
    statuses = fabrics.rails(1, 1, 1)
    fabrics.change(statuses, "n0/nic0", neighbour=Neighbour("id", name))
    for value in blocks.lay_out(statuses, {}).labels["n0"]:
        assert re.fullmatch("[a-z0-9][a-z0-9-]{0,61}[a-z0-9]", value)


@pytest.fixture
def statuses():
    return fabrics.rails(4, 4, 2, probed=True)


@pytest.mark.parametrize("how", ["black hole", "links down", "uplinks down"])
def test_a_switch_whose_nics_all_fail_is_named_once_in_their_place(statuses, how):
    names = fabrics.on_leaf(statuses, "leaf-1-0")
    for name in names:
        if how == "black hole":
            fabrics.cut_off(statuses, name)
        elif how == "links down":
            fabrics.change(statuses, name, down=True, address="")
        else:
            for peer in fabrics.nic(statuses, name).paths.keys() - set(names):
                fabrics.set_path(statuses, name, peer, State.LOST)
    unreachable = {name: ProbeFault("e1", (), True) for name in names if how == "black hole"}
    assert [each[:2] for each in found(statuses, unreachable)] == [(Kind.SWITCH_FAILED, "leaf-1-0")]


def test_a_small_mtu_is_laid_to_the_port_that_all_its_paths_share(statuses):
    for peer in fabrics.nic(statuses, "n5/nic1").paths:
        fabrics.set_path(statuses, "n5/nic1", peer, State.SMALL)
    [finding] = found(statuses)
    assert finding[:2] == (Kind.MTU_TOO_SMALL, "n5/nic1")
    assert finding.message.endswith("raise the MTU of leaf-1-1 port 2")


def test_a_path_is_reported_when_both_ends_say_so_and_a_dead_agent_is_only_silent(statuses):
    peers = sorted(fabrics.nic(statuses, "n0/nic0").paths)
    for peer in peers:
        fabrics.set_path(statuses, peer, "n0/nic0", State.LOST, both=False)
    assert not found(statuses) and findings.is_silent("n0/nic0", all_nics(statuses))
    fabrics.set_path(statuses, "n0/nic0", peers[0], State.LOST)
    assert [each[:2] for each in found(statuses)] == [(Kind.PATH_FAILED, f"n0/nic0 {peers[0]}")]


def test_hitting_the_limit_is_said(statuses):
    unreachable = {
        "n0/nic0": ProbeFault("e", ("a", "b"), True),
        "n9/nic1": ProbeFault("e", ("a", "b")),
    }
    *listed, limit = found(statuses, unreachable)
    assert [each.subject for each in listed] == list(unreachable)
    assert (limit.kind, limit.nics) == (Kind.PROBE_LIMIT, ("n9/nic1",))


@pytest.mark.parametrize(("nodes", "peers"), [(2, 1), (9, 8), (10, 8), (11, 8), (200, 8)])
def test_a_check_costs_each_nic_a_few_peers(nodes, peers):
    plan = path_tests.plan(all_nics(fabrics.rails(1, nodes, 2, probed=True)))
    sizes = [len(test.peers) for devices in plan.values() for test in devices.values()]
    assert sizes == [peers] * 2 * nodes


@pytest.mark.parametrize(
    ("there", "back", "problem"),
    [
        ((10, 9), (9, 10), ""),
        ((4, 4), (10, 10), ""),
        ((8, 9), (9, 7), "7 of 40 probes were lost"),
        ((10, 0), (10, 0), "no probe of full size came back"),
        ((0, 0), (0, 0), "no probe came back"),
    ],
)
def test_a_checked_path_fails_on_what_both_its_ends_saw(there, back, problem):
    stats = {
        "a/0": {"b/0": PathStats(10, *there), "c/0": PathStats(10, 0, 0)},
        "b/0": {"a/0": PathStats(10, *back)},
    }
    assert [each.problem for each in path_tests.outcomes(stats)] == [problem]


def two_fabrics():
    one, other = (
        fabrics.rails(1, 4, 2, probed=True),
        fabrics.rails(1, 3, 2, probed=True, prefix="m"),
    )
    for name, nic in all_nics(other).items():
        end = Neighbour(f"other-{nic.rail}", f"other-{nic.rail}", nic.neighbour.port)
        fabrics.change(other, name, neighbour=end)
    return one | other


def test_a_node_that_is_moved_to_another_fabric_does_not_merge_the_two():
    statuses = two_fabrics()
    before = blocks.lay_out(statuses, {}).labels
    fabrics.set_paths(statuses, State.LOST, lambda *ends: any(n.startswith("n0/") for n in ends))
    for device in ("nic0", "nic1"):
        end = fabrics.nic(statuses, f"m0/{device}").neighbour._replace(port="9")
        fabrics.change(statuses, f"n0/{device}", neighbour=end)
    layout = blocks.lay_out(statuses, before)
    assert layout.labels == {**before, "n0": before["m0"]}
    assert not findings.find(statuses, {}, layout)


def test_one_nodes_word_merges_no_fabrics_and_merged_labels_part_again():
    statuses = two_fabrics()
    right = blocks.lay_out(statuses, {}).labels
    fabrics.set_path(statuses, "n0/nic0", "m0/nic0", State.OK, both=False)
    assert blocks.lay_out(statuses, right).labels == right
    merged = {node: each._replace(fabric=right["n0"].fabric) for node, each in right.items()}
    assert blocks.lay_out(statuses, merged).labels == right


def test_an_outage_keeps_the_labels_where_only_probes_join_the_nodes(statuses):
    statuses = fabrics.without_leaves(statuses)
    before = blocks.lay_out(statuses, {}).labels
    fabrics.set_paths(statuses, State.LOST, lambda one, other: (one < "n3") != (other < "n3"))
    assert blocks.lay_out(statuses, before).labels == before
