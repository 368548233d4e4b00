"""Who is blamed, on what evidence, and the seeded simulation of it all."""

import os

import pytest

from dra_driver.fabric.api import REPORT, PathStats, State, all_nics, node_of
from dra_driver.fabric.probe import failure_detector, peers
from dra_driver.fabric.probe.failure_detector import FailureDetector
from tests.simulation import runs
from tests.support import fabrics

SUSPECT = "n0/nic0"


class Court:
    def __init__(self, reports):
        self.reports, self.judge, self.now = reports, FailureDetector("t"), 0

    def step(self, seconds=0.1):
        for node, report in self.reports.items():
            self.judge.observe(node, report)
        self.now += seconds
        return self.judge.step(self.now)

    def inquiries(self):
        return {n: each for n in self.reports if (each := self.judge.orders(n).inquiries)}

    def answer(self, passes, silent=(), rename=str):
        self.step()
        for node, inquiries in self.inquiries().items():
            surveys = {
                rename(name): {
                    device: {
                        peer: PathStats(4, *[4 * passes({f"{node}/{device}", peer})] * 2)
                        for peer in survey.peers
                    }
                    for device, survey in devices.items()
                }
                for name, devices in inquiries.items()
            }
            if node not in silent:
                self.reports[node] = self.reports[node]._replace(surveys=surveys)
        self.step()
        return self.judge.verdicts


@pytest.fixture
def court():
    reports = fabrics.rails(1, 3, 2, probed=True)
    fabrics.cut_off(reports, SUSPECT)
    return Court(reports)


def only_the_suspect_fails(path):
    return SUSPECT not in path


def test_two_witnesses_that_reach_each_other_convict_and_the_verdict_ends_with_the_episode(court):
    [(name, verdict)] = court.answer(only_the_suspect_fails).items()
    assert (name, set(verdict.witnesses), verdict.withhold) == (
        SUSPECT,
        {"n1/nic0", "n2/nic0"},
        True,
    )
    assert not court.inquiries() and court.judge.idle and not court.step(1000)
    fabrics.change(court.reports, SUSPECT, episode="")
    assert court.step() == {"n0"} and not court.judge.verdicts


@pytest.mark.parametrize(
    "testimony",
    [
        {"passes": only_the_suspect_fails, "silent": ["n0"]},
        {"passes": only_the_suspect_fails, "silent": ["n1"]},
        {"passes": only_the_suspect_fails, "rename": "old-{}".format},
        {"passes": lambda path: False},
        {"passes": lambda path: path != {SUSPECT, "n1/nic0"}},
    ],
    ids=["suspect silent", "one witness", "stale", "witnesses apart", "one reaches it"],
)
def test_less_evidence_convicts_nobody(court, testimony):
    assert not court.answer(**testimony)
    court.step(60)
    assert not court.judge.verdicts


def test_a_nic_whose_own_prober_says_nothing_is_not_even_tried(court):
    fabrics.change(court.reports, SUSPECT, episode="")
    court.step()
    assert not court.inquiries()


def test_nics_that_it_is_not_known_to_belong_with_do_not_testify(court):
    fabrics.change(court.reports, SUSPECT, neighbour=None)
    for peer in ("n1/nic0", "n2/nic0"):
        fabrics.set_path(court.reports, SUSPECT, peer, State.NEVER)
    court.step()
    assert not court.inquiries()
    fabrics.change(
        court.reports, SUSPECT, neighbour=fabrics.nic(court.reports, "n1/nic0").neighbour
    )
    court.step(5)
    assert court.answer(only_the_suspect_fails)


def test_report_mode_blames_and_withholds_nothing(court):
    court.reports["n0"] = court.reports["n0"]._replace(mode=REPORT)
    assert not court.answer(only_the_suspect_fails)[SUSPECT].withhold


def test_the_limit_holds_through_a_failover_and_a_freed_place_is_used():
    court = Court(fabrics.rails(4, 10, 1, probed=True))
    dead = {"n0/nic0", "n11/nic0", "n22/nic0"}
    for name in dead:
        fabrics.cut_off(court.reports, name)
    found = dict(court.answer(dead.isdisjoint))
    withheld = [name for name in found if found[name].withhold]
    assert (found.keys(), len(withheld)) == (dead, 2)
    before, court.judge = court.judge, FailureDetector("next")
    for node in reversed(court.reports):
        court.judge.recall(node, before.orders(node))
    court.step()
    assert court.judge.verdicts == found
    fabrics.change(court.reports, withheld[0], episode="")
    court.step()
    assert [verdict.withhold for verdict in court.judge.verdicts.values()] == [True, True]


def test_each_nic_has_a_few_peers_of_its_rail_and_a_new_node_disturbs_few():
    nics = all_nics(fabrics.rails(10, 30, 2, probed=True))
    mesh = peers.mesh(nics)
    assert mesh.keys() == nics.keys() and {len(each) for each in mesh.values()} <= {2, 3, 4}
    assert all(nics[a].rail == nics[b].rail and a in mesh[b] for a in mesh for b in mesh[a])
    fewer = peers.mesh({name: nic for name, nic in nics.items() if node_of(name) != "n7"})
    assert len({node_of(name) for name in fewer if fewer[name] != mesh[name]}) <= 4


def test_routed_rails_are_probed_and_separate_subnets_are_not_mixed():
    reports = fabrics.rails(1, 6, 1, probed=True)
    for number, network in enumerate(
        ["10.0.0.0/24"] * 2 + ["10.1.0.0/24"] * 2 + ["1.0.0.0/31", "2.0.0.0/31"]
    ):
        fabrics.change(reports, f"n{number}/nic0", network=network)
    assert peers.mesh(all_nics(reports)) == {f"n{n}/nic0": {f"n{n ^ 1}/nic0"} for n in range(6)}


def test_soak_of_simulated_clusters_blames_no_good_nic_and_finds_the_dead():
    count = int(os.environ.get("RDMA_DRA_SOAK_RUNS", "0"))
    score = runs.score(range(count)) if count else runs.score(range(1, 21), most_nodes=100)
    print(score)
    assert (score.wrongly_blamed, score.over_limit, score.never_returned) == ([], [], [])
    assert score.found >= (0.99 if count else 0.9)


def test_the_simulation_catches_a_judge_that_needs_no_witnesses():
    class Hasty(FailureDetector):
        def _open(self, suspect, now):
            self.verdicts[suspect] = failure_detector.Unreachable(self._nics[suspect].episode, ())
            self._changed.add(node_of(suspect))

    assert runs.score(range(4, 30, 5), most_nodes=8, judge=Hasty).wrongly_blamed
