"""Whole fabrics in the simulation: some chosen troubles, and the seeded runs."""

import os
import random

import pytest

from dra_driver.fabric.api import PACKET_LOSS, UNREACHABLE, ProbeFault, State
from dra_driver.fabric.probe import witnesses
from dra_driver.fabric.probe.failure_detector import FailureDetector
from tests.simulation import faults, runs
from tests.simulation.world import Design, World

SOAK_RUNS = int(os.environ.get("RDMA_DRA_SOAK_RUNS", "0"))


def world_of(nodes, seed=0, **design):
    return World(random.Random(seed), Design(nodes, **{"leaves_known": False, **design}))


def card(world, number, rail=0):
    return world.named[f"node-{number}/nic{rail}"]


def peers_of(world, own):
    return [world.named[name] for name in own.host.spec.peers[own.device]]


def blamed(world):
    return {each for each in world.named.values() if each.blamed}


def blamed_in_a_split(nodes, per_leaf, sides, seed):
    world = world_of(nodes, seed, per_leaf=per_leaf)
    faults.split(world, {each: sides(each.leaf[1]) for each in world.named.values()})
    world.run(12)
    return blamed(world)


SPLITS = {
    "4 of 9": (9, 4, lambda leaf: leaf == 0),
    "halves": (128, 8, lambda leaf: leaf % 2),
    "a quarter": (128, 8, lambda leaf: leaf % 4 == 0),
    "one leaf": (128, 8, lambda leaf: leaf == 3),
    "every spine": (128, 8, lambda leaf: leaf),
}


@pytest.mark.parametrize("how", SPLITS)
def test_a_split_blames_nobody_where_leaves_are_unknown(how):
    assert not [each for seed in range(2) for each in blamed_in_a_split(*SPLITS[how], seed)]


def test_a_split_would_blame_good_nics_if_the_other_components_were_not_tried(monkeypatch):
    monkeypatch.setattr(witnesses.Suspect, "untried", lambda *_, **__: [])
    assert blamed_in_a_split(*SPLITS["one leaf"], 0)


def test_a_powered_off_node_gives_up_its_place_in_the_limit():
    world = world_of(6)
    first, second = card(world, 0), card(world, 3)
    faults.set_loss(first, 1, 1)
    world.run(6)
    faults.set_loss(second, 1, 1)
    world.run(12)
    assert world.withheld == {first} and second.finding
    faults.power_off(world, first.host, 0, noticed_after=1)
    world.run(15)
    assert second in world.withheld


def test_every_free_nic_of_a_full_cluster_has_live_peers():
    world = world_of(1000, unprobed=0.9)
    free = [each for each in world.named.values() if each.open]
    assert min(sum(peer.open for peer in peers_of(world, each)) for each in free) >= 2
    faults.set_loss(free[0], 1, 1)
    world.run(6)
    assert world.withheld == {free[0]}


@pytest.mark.parametrize("noticed_after", [1, 1000], ids=["powered off", "agents dead"])
@pytest.mark.parametrize("nodes", [6, 12])
def test_a_mended_nic_returns_although_its_peers_are_gone(nodes, noticed_after):
    world = world_of(nodes)
    gone = peers_of(world, card(world, 5))
    faults.set_loss(dead := card(world, 5), 1, 1)
    world.run(6)
    assert world.withheld == {dead}
    for peer in gone:
        faults.power_off(world, peer.host, 0, noticed_after)
    world.run(8)
    faults.set_loss(dead, 0, 0)
    world.run(30)
    assert not world.withheld and blamed(world) == {dead}


@pytest.mark.parametrize(
    ("network", "rails", "found"),
    [("flat", 1, True), ("links", 2, True), ("infiniband", 2, True), ("infiniband", 1, False)],
)
def test_a_nic_that_never_worked_is_found_unless_it_may_be_in_another_fabric(network, rails, found):
    world = world_of(8, network=network, rails=rails)
    dead = card(world, 2)
    dead.host.nics["nic0"] = dead.host.nics["nic0"]._replace(paths={})
    faults.set_loss(dead, 1, 1)
    world.run(8)
    assert set(dead.host.nics["nic0"].paths.values()) == {State.NEVER}
    assert world.withheld == ({dead} if found else set())


def test_a_nic_that_is_alone_in_its_subnet_by_design_is_not_blamed():
    world = world_of(8, rails=2, leaves_known=True)
    alone = card(world, 2)
    alone.host.nics["nic0"] = alone.host.nics["nic0"]._replace(paths={}, network="10.79.0.0/24")
    faults.set_loss(alone, 1, 1)
    world.run(10)
    assert alone.host.nics["nic0"].outage_id and not blamed(world)


def test_with_a_subnet_for_each_rack_every_rack_has_paths_to_others():
    world = world_of(32, network="racks")
    cards = world.named.values()
    for near in (True, False):
        paths = ((each, peer) for each in cards for peer in peers_of(world, each))
        assert len({one.leaf for one, other in paths if (one.leaf == other.leaf) == near}) == 4


@pytest.mark.parametrize("loss", [0.1, 0.4, 0.7, 1])
def test_trouble_everywhere_blames_nobody_and_costs_few_writes_and_no_work(loss):
    world = world_of(6, rails=4)
    for each in world.named.values():
        faults.set_loss(each, loss, 0)
    world.run(60)
    before, steps = {host: host.writes for host in world.hosts.values()}, world.steps
    world.run(160)
    writes = [host.writes - count for host, count in before.items()]
    assert not blamed(world) and max(writes) < 100 / 5
    assert world.steps - steps <= 2 * sum(writes)


def test_a_dead_spine_is_seen_by_flow_label_and_blames_nobody():
    world = world_of(24)
    faults.kill_spine(world, list(world.named.values()))
    world.run(45)
    nics = [host.nics["nic0"] for host in world.hosts.values()]
    assert not blamed(world) and sum(bool(nic.lost_flows) for nic in nics) > 12


@pytest.mark.timeout(300 + 5 * SOAK_RUNS)
def test_soak_of_simulated_clusters_blames_no_good_nic_and_finds_the_bad():
    score = runs.score(range(SOAK_RUNS)) if SOAK_RUNS else runs.score(range(1, 21), most_nodes=60)
    print(score)
    assert (score.wrongly_blamed, score.over_limit, score.never_returned) == ([], [], [])
    assert score.found(UNREACHABLE) >= (0.99 if SOAK_RUNS else 0.9)
    assert score.found(PACKET_LOSS) >= (0.95 if SOAK_RUNS else 0.8)


def test_the_simulation_catches_a_detector_that_needs_no_witnesses():
    class Hasty(FailureDetector):
        def _start_test(self, name, suspicion, now):
            self._set_fault(name, ProbeFault(suspicion.episode, (), reason=suspicion.reason))

    assert runs.score(range(5, 30, 10), most_nodes=100, detector=Hasty).wrongly_blamed
