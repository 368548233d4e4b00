"""Who is blamed, on what evidence."""

import random

import pytest

from dra_driver.fabric.api import POD, REPORT, Nic, PathStats, State, all_nics, node_of
from dra_driver.fabric.probe import peers
from dra_driver.fabric.probe.failure_detector import FailureDetector
from tests.support import fabrics

SUSPECT = "n0/nic0"


class Cluster:
    def __init__(self, statuses):
        self.statuses, self.detector, self.now = statuses, FailureDetector("t"), 0

    def step(self, seconds=0.1):
        for node, status in self.statuses.items():
            self.detector.observe(node, status)
        self.now += seconds
        return self.detector.step(self.now)

    def confirmation_tests(self):
        return {
            n: each for n in self.statuses if (each := self.detector.spec(n).confirmation_tests)
        }

    def answer(self, passes, silent=(), rename=str):
        self.step()
        for node, confirmation_tests in self.confirmation_tests().items():
            tests = {
                rename(name): {
                    device: {
                        peer: PathStats(4, *[4 * passes({f"{node}/{device}", peer})] * 2)
                        for peer in test.peers
                    }
                    for device, test in devices.items()
                }
                for name, devices in confirmation_tests.items()
            }
            if node not in silent:
                self.statuses[node] = self.statuses[node]._replace(test_results=tests)
        self.step(1.5)
        return self.detector.faults


@pytest.fixture
def cluster():
    statuses = fabrics.rails(1, 3, 2, probed=True)
    fabrics.cut_off(statuses, SUSPECT)
    return Cluster(statuses)


def only_the_suspect_fails(path):
    return SUSPECT not in path


def test_two_witnesses_that_reach_each_other_confirm_an_outage_and_the_finding_ends_with_it(
    cluster,
):
    [(name, finding)] = cluster.answer(only_the_suspect_fails).items()
    assert (name, set(finding.witnesses), finding.withhold) == (
        SUSPECT,
        {"n1/nic0", "n2/nic0"},
        True,
    )
    assert (
        not cluster.confirmation_tests() and cluster.detector.due > 1000 and not cluster.step(1000)
    )
    fabrics.change(cluster.statuses, SUSPECT, outage_id="")
    assert "n0" in cluster.step() and not cluster.detector.faults


@pytest.mark.parametrize(
    "results",
    [
        {"passes": only_the_suspect_fails, "silent": ["n0"]},
        {"passes": only_the_suspect_fails, "silent": ["n1"]},
        {"passes": only_the_suspect_fails, "rename": "old-{}".format},
        {"passes": lambda path: False},
        {"passes": lambda path: path != {SUSPECT, "n1/nic0"}},
    ],
    ids=["suspect silent", "one witness", "stale", "witnesses apart", "one reaches it"],
)
def test_less_evidence_confirms_nothing(cluster, results):
    assert not cluster.answer(**results)
    cluster.step(60)
    assert not cluster.detector.faults


def test_a_nic_whose_own_prober_says_nothing_is_not_even_tried(cluster):
    fabrics.change(cluster.statuses, SUSPECT, outage_id="")
    cluster.step()
    assert not cluster.confirmation_tests()


def test_nics_that_it_is_not_known_to_belong_with_are_not_witnesses(cluster):
    fabrics.change(cluster.statuses, SUSPECT, neighbour=None)
    fabrics.change(cluster.statuses, "n0/nic1", paths={})
    for peer in ("n1/nic0", "n2/nic0"):
        fabrics.set_path(cluster.statuses, SUSPECT, peer, State.NEVER)
    cluster.step()
    assert not cluster.confirmation_tests()
    fabrics.change(
        cluster.statuses, SUSPECT, neighbour=fabrics.nic(cluster.statuses, "n1/nic0").neighbour
    )
    cluster.step(5)
    assert cluster.answer(only_the_suspect_fails)


def test_report_mode_blames_and_withholds_nothing(cluster):
    cluster.statuses["n0"] = cluster.statuses["n0"]._replace(mode=REPORT)
    assert not cluster.answer(only_the_suspect_fails)[SUSPECT].withhold


def test_the_limit_holds_through_a_failover_and_a_freed_place_is_used():
    cluster = Cluster(fabrics.rails(4, 10, 1, probed=True))
    dead = {"n0/nic0", "n11/nic0", "n22/nic0"}
    for name in dead:
        fabrics.cut_off(cluster.statuses, name)
    found = dict(cluster.answer(dead.isdisjoint))
    withheld = [name for name in found if found[name].withhold]
    assert (found.keys(), len(withheld)) == (dead, 2)
    before, cluster.detector = cluster.detector, FailureDetector("next")
    for node in reversed(cluster.statuses):
        cluster.detector.recall(node, before.spec(node))
    cluster.step()
    assert cluster.detector.faults == found
    fabrics.change(cluster.statuses, withheld[0], outage_id="")
    cluster.step()
    assert [finding.withhold for finding in cluster.detector.faults.values()] == [True, True]


def test_each_nic_has_a_few_peers_of_its_rail_and_a_new_node_disturbs_few():
    nics = all_nics(fabrics.rails(10, 30, 2, probed=True))
    mesh = fabrics.mesh(nics)
    assert mesh.keys() == nics.keys() and {len(each) for each in mesh.values()} <= {2, 3, 4}
    assert all(nics[a].rail == nics[b].rail and a in mesh[b] for a in mesh for b in mesh[a])
    fewer = fabrics.mesh({name: nic for name, nic in nics.items() if node_of(name) != "n7"})
    assert len({node_of(name) for name in fewer if fewer[name] != mesh[name]}) <= 4


@pytest.mark.parametrize("count", [6, 100])
def test_a_changed_mesh_names_every_nic_whose_peers_have_changed(count):
    nics, dice, mesh = (
        all_nics(fabrics.rails(1, count, 1, probed=True)),
        random.Random(1),
        peers.Mesh(),
    )
    nics |= {name + POD: nic for name, nic in list(nics.items())[:5]}
    before = {name: set() for name in nics}
    for _ in range(300):
        for name in dice.sample(sorted(nics), dice.randint(1, 1 + count // 20)):
            mesh.put(name, nics[name] if dice.random() < 0.9 else Nic(), dice.random() < 0.3)
        after = {name: mesh.peers(name) for name in nics}
        assert {n for n in nics if before[n] != after[n]} <= set(mesh.take_disturbed())
        before = after


def test_a_nic_whose_group_tolerates_the_fault_takes_no_place_in_the_limit(cluster):
    fabrics.change(cluster.statuses, SUSPECT, tolerates=("Unreachable",))
    assert not cluster.answer(only_the_suspect_fails)[SUSPECT].withhold


def test_a_lone_pods_address_has_peers_and_is_never_tested_against_its_own_nic(cluster):
    status = cluster.statuses["n0"]
    own = status.nics["nic0"]._replace(address="99,2,1,4096", outage_id="", paths={})
    cluster.statuses["n0"] = status._replace(pod_nics={f"nic0{POD}": own})
    cluster.step()
    spec = cluster.detector.spec("n0")
    assert spec.peers[f"nic0{POD}"].keys() == spec.peers["nic0"].keys() == {"n1/nic0", "n2/nic0"}
    assert SUSPECT in cluster.answer(lambda path: SUSPECT not in path or SUSPECT + POD in path)
