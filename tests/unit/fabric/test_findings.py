"""One cause is one fault, and what is not probed is not shown as sound."""

import random
import sys

import pytest

from dra_driver.cli import fabric
from dra_driver.fabric import findings, overview
from dra_driver.fabric.api import PACKET_LOSS, PathStats, ProbeFault, State, all_endpoints, all_nics
from dra_driver.fabric.probe import path_tests
from dra_driver.fabric.topology import blocks
from tests.support import fabrics

KINDS = {
    State.LOST: "SwitchFailed",
    State.LOSSY: "PacketLoss",
    State.PARTIAL: "PathFailed",
    State.SMALL: "MtuTooSmall",
}


def found(statuses, faults=None):
    return findings.find(statuses, faults or {}, blocks.lay_out(statuses, {}))


def crossing(statuses, leaf=None):
    """Chooses the paths between leaves, or only those that use the uplinks of `leaf`."""
    leaves = {name: nic.neighbour.name for name, nic in all_nics(statuses).items()}
    return lambda a, b: leaves[a] != leaves[b] and leaf in (None, leaves[a], leaves[b])


@pytest.fixture
def statuses():
    return fabrics.rails(8, 16, 2, probed=True)


@pytest.mark.parametrize("state", KINDS)
@pytest.mark.parametrize("leaves", [2, 3, 8])
@pytest.mark.parametrize("known", [True, False])
def test_bad_spines_are_one_fault(state, leaves, known):
    statuses = fabrics.rails(leaves, 32, 2, probed=True)
    fabrics.set_paths(statuses, state, crossing(statuses))
    [finding] = found(statuses if known else fabrics.without_leaves(statuses))
    assert finding.kind == KINDS[state] and "the spines" in finding.message


@pytest.mark.parametrize("state", KINDS)
def test_a_leafs_bad_uplinks_are_one_fault_also_where_leaves_are_unknown(statuses, state):
    fabrics.set_paths(statuses, state, crossing(statuses, "leaf-3-1"))
    [finding] = found(statuses)
    assert finding[:2] == (KINDS[state], "leaf-3-1") and "its uplinks" in finding.message
    assert len(found(fabrics.without_leaves(statuses))) == 1


@pytest.mark.parametrize("state", KINDS)
def test_a_leaf_that_is_bad_on_every_port_is_one_fault(statuses, state):
    names = set(fabrics.on_leaf(statuses, "leaf-3-1"))
    fabrics.set_paths(statuses, state, lambda *ends: names.intersection(ends))
    assert [each[:2] for each in found(statuses)] == [(KINDS[state], "leaf-3-1")]


@pytest.mark.parametrize("state", KINDS)
def test_a_bad_nic_is_one_fault(statuses, state):
    fabrics.set_paths(statuses, state, lambda *ends: "n5/nic1" in ends)
    assert [each.subject for each in found(statuses)] == ["n5/nic1"]


def test_a_bad_nic_is_still_named_beside_a_bad_spine_of_another_kind(statuses):
    fabrics.set_paths(statuses, State.SMALL, crossing(statuses))
    for name in fabrics.on_leaf(statuses, "leaf-1-0"):
        fabrics.cut_off(statuses, name)
    assert [each.kind for each in found(statuses)] == ["SwitchFailed", "MtuTooSmall"]


def test_an_outage_everywhere_is_one_fault(statuses):
    for name in all_nics(statuses):
        fabrics.cut_off(statuses, name)
    assert [each.kind for each in found(statuses)] == ["SwitchFailed"]


def test_a_dead_ecmp_member_is_named_by_its_leaf_and_a_flow_to_trace(statuses):
    dice, uplinks = random.Random(1), crossing(statuses, "leaf-3-1")
    fabrics.set_paths(statuses, State.PARTIAL, lambda *ends: uplinks(*ends) and dice.random() < 0.4)
    for number, (name, nic) in enumerate(all_nics(statuses).items()):
        flows = {peer: (2, 5) for peer, state in nic.paths.items() if state is State.PARTIAL}
        fabrics.change(statuses, name, address=f"10.0.0.{number},2,1,4096", lost_flows=flows)
    [finding] = found(statuses)
    assert finding.subject == "leaf-3-1" and "dead ECMP" in finding.message
    assert "flow labels 2, 5 (UDP source port 49154, 49157, between 10.0.0." in finding.message


def test_a_path_between_networks_is_a_fault_only_if_it_has_worked():
    statuses = fabrics.rails(1, 2, 1, probed=True)
    fabrics.change(statuses, "n0/nic0", network="10.0.0.0/24")
    fabrics.set_path(statuses, "n0/nic0", "n1/nic0", State.NEVER)
    assert not found(statuses)
    assert last_line(statuses).endswith(": no NIC is probed, so their health is unknown")
    fabrics.set_path(statuses, "n0/nic0", "n1/nic0", State.LOST)
    assert len(found(statuses)) == 1


def test_two_nics_with_one_address_are_named_and_a_nic_and_its_pod_are_not(statuses):
    fabrics.change(statuses, "n0/nic0", address="10.9.0.1,2,1,4096")
    fabrics.add_pod(statuses, "n0/nic0", "10.9.0.1")
    assert not found(statuses)
    fabrics.add_pod(statuses, "n7/nic0", "10.9.0.1")
    [finding] = found(statuses)
    assert finding.kind == "DuplicateAddress" and finding.nics == ("n0/nic0", "n7/nic0")


def test_a_confirmed_loss_gives_the_address_and_the_share_once_for_a_nic_and_its_pod(statuses):
    fabrics.add_pod(statuses, "n0/nic0", "10.9.0.1")
    fault = ProbeFault("e", ("a", "b"), True, PACKET_LOSS, "10.9.0.1", 48)
    [finding] = found(statuses, {"n0/nic0@pod": fault})
    assert finding[:3] == ("PacketLoss", "n0/nic0@pod", ("n0/nic0",))
    assert "48% of probes to this NIC at 10.9.0.1" in finding.message
    assert len(found(statuses, {"n0/nic0@pod": fault, "n0/nic0": fault})) == 1
    assert "arp_ignore" in findings.why_faulty(fault, None, arp_flux=True)


def test_a_tolerated_fault_is_not_over_the_limit(statuses):
    fabrics.change(statuses, "n0/nic0", tolerates=("Unreachable",))
    assert [each.kind for each in found(statuses, {"n0/nic0": ProbeFault("e")})] == ["Unreachable"]


def lines_run(nodes, spines):
    statuses, count = fabrics.rails(nodes // 20, 20, 2, probed=True), 0
    ends = {f"n{number}/nic{rail}" for number in range(0, nodes, 20) for rail in (0, 1)}
    chosen = crossing(statuses) if spines else lambda *pair: ends.intersection(pair)
    fabrics.set_paths(statuses, State.LOST if spines else State.SMALL, chosen)

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        assert found(statuses)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("spines", [False, True])
def test_the_work_grows_in_proportion_to_the_cluster(spines):
    assert lines_run(800, spines) < 4.5 * lines_run(200, spines)


def last_line(statuses):
    return fabric.text(overview.build(statuses, {}, {})).splitlines()[-1]


@pytest.mark.parametrize("paths", [{}, {"n1/nic0": State.IDLE}])
def test_a_nic_with_no_live_peer_is_not_probed(statuses, paths):
    assert last_line(statuses).endswith(": 0 faults")
    fabrics.change(statuses, "n0/nic0", paths=paths)
    text = fabric.text(overview.build(statuses, {}, {}))
    assert "Not probed: n0/nic0" in text and "15/16" in text
    assert text.endswith(": 0 faults, 1 NIC not probed")


def test_a_check_pairs_pods_addresses_only_with_each_other():
    statuses = fabrics.rails(1, 2, 1, probed=True)
    for number in (0, 1):
        fabrics.change(statuses, f"n{number}/nic0", network="10.9.0.0/16")
        fabrics.add_pod(statuses, f"n{number}/nic0", f"10.9.0.{number + 1}")
    tests = path_tests.plan(all_endpoints(statuses))["n0"]
    peers = {name: list(test.peers) for name, test in tests.items()}
    assert peers == {"nic0": ["n1/nic0"], "nic0@pod": ["n1/nic0@pod"]}


def test_a_check_names_the_common_end_of_lossy_paths():
    nics = all_nics(fabrics.rails(1, 3, 1, probed=True))
    clean, half = PathStats(10, 10, 10), PathStats(10, 5, 4)
    stats = {a: {b: half if "n1/nic0" in (a, b) else clean for b in nics if b != a} for a in nics}
    [cause] = path_tests.causes(path_tests.outcomes(stats), nics)
    assert cause.startswith("n1/nic0 (mlx5_0) loses packets")
