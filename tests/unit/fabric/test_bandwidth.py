"""The scheduler against a model of a cluster, in which a test takes one second."""

import random
from collections import Counter

import pytest

from dra_driver.fabric import documents, findings, overview, picture
from dra_driver.fabric.api import (
    ENFORCE,
    HELD,
    UNREACHABLE,
    Bandwidth,
    BandwidthResult,
    Neighbour,
    Nic,
    ProbeFault,
    RdmaNodeStatus,
    node_of,
)
from dra_driver.fabric.bandwidth import messages, rates
from dra_driver.fabric.bandwidth.scheduler import Scheduler
from dra_driver.fabric.bandwidth.survey import Survey
from dra_driver.fabric.probe import limit
from dra_driver.fabric.probe.membership import Membership

GBPS, DAY = 10**9, 24 * 3600


class Cluster:
    def __init__(self, nodes=8, rails=2, per_leaf=8):
        self.now, self.nics, self.tests = 1_000_000, {}, []
        self.gbps, self.starved, self.noise = {}, set(), lambda: 1
        for node in range(nodes):
            for rail in range(rails):
                self.nics[f"n{node}/r{rail}"] = Nic(
                    rail=str(rail),
                    neighbour=Neighbour(f"leaf-{node // per_leaf}-{rail}") if per_leaf else None,
                    network=f"10.{rail}.0.0/16",
                    address=f"10.{rail}.{node // 250}.{node % 250 + 1},2,1,4096",
                    bandwidth=Bandwidth("cx7", "boot", self.now),
                )
        self.scheduler = Scheduler("term", self.nics, (), DAY)

    def change(self, name, **fields):
        nic = self.nics[name]
        self.nics[name] = nic._replace(bandwidth=nic.bandwidth._replace(**fields))

    def run(self, seconds, scheduler=None):
        scheduler, end = scheduler or self.scheduler, self.now + seconds
        while self.now < end:
            scheduler.step(self.now)
            runs = list(scheduler.runs.by_leaf.values())
            nodes = [node_of(name) for run in runs for name in run.orders]
            assert len(nodes) == len(set(nodes)) and len(runs) <= 16
            for run in runs:
                self._carry_out(run)
            self.now += 1 if runs or seconds < 3600 else 60

    def _carry_out(self, run):
        self.tests.append(pair := tuple(run.orders))
        starved = not self.starved.isdisjoint(map(node_of, pair))
        rate = min(self.gbps.get(name, 400) for name in pair) * GBPS * (0.3 if starved else 1)
        rate = round(rate * self.noise())
        for name, order in run.orders.items():
            assert not self.nics[name].bandwidth.busy
            result = BandwidthResult(run.test, order.peer, self.now, rate, rate, starved)
            self.change(name, results=rates.with_result(self.nics[name].bandwidth, result).results)

    def figure(self, name):
        return rates.best(self.nics[name].bandwidth).slower // GBPS


def test_each_nic_is_tested_once_within_its_leaf_and_again_after_a_day_or_a_link_change():
    cluster = Cluster(nodes=200, rails=4)
    cluster.run(600)
    assert Counter(name for pair in cluster.tests for name in pair).keys() == cluster.nics.keys()
    assert len(cluster.tests) < 0.65 * len(cluster.nics)
    assert all(cluster.nics[a].neighbour == cluster.nics[b].neighbour for a, b in cluster.tests)

    cluster.tests.clear()
    cluster.change("n5/r1", changed=cluster.now)
    cluster.run(600)
    assert [pair[0] for pair in cluster.tests] == ["n5/r1"]
    cluster.now += DAY
    cluster.run(600)
    assert {name for pair in cluster.tests[1:] for name in pair} == cluster.nics.keys()


def test_with_unknown_leaves_a_rail_has_one_test_at_a_time():
    cluster = Cluster(nodes=20, per_leaf=0)
    cluster.run(1)
    assert sorted(cluster.nics[one].rail for one, _ in cluster.tests) == ["0", "1"]


def test_with_unknown_leaves_nobody_is_blamed_while_a_job_may_fill_an_uplink():
    cluster = Cluster(per_leaf=0)
    cluster.gbps["n1/r0"] = 200
    cluster.change("n7/r0", busy=HELD)
    cluster.run(300)
    assert cluster.figure("n1/r0") == 200 and not cluster.scheduler.faults
    cluster.change("n7/r0", busy="")
    cluster.run(300)
    assert list(cluster.scheduler.faults) == ["n1/r0"]


@pytest.mark.parametrize("nodes", [4, 8, 32])
def test_a_slow_nic_is_blamed_alone_and_tried_again_until_it_is_mended(nodes):
    cluster = Cluster(nodes)
    cluster.gbps["n1/r0"] = 200
    cluster.run(300)
    [(name, fault)] = cluster.scheduler.faults.items()
    assert (name, fault.percent, fault.expected) == ("n1/r0", 50, 400 * GBPS)
    assert len(set(map(node_of, fault.witnesses)) - {"n1"}) == 3
    assert {n for n in cluster.nics if cluster.figure(n) != 400} == {"n1/r0"}

    cluster.tests.clear()
    cluster.run(2 * DAY)
    assert list(cluster.scheduler.faults) == ["n1/r0"]
    assert 40 < sum("n1/r0" in pair for pair in cluster.tests) < 60
    cluster.gbps["n1/r0"] = 300  # Above the line that blames, and below the one that lifts.
    cluster.run(3700)
    assert list(cluster.scheduler.faults) == ["n1/r0"]
    del cluster.gbps["n1/r0"]
    cluster.run(3700)
    assert not cluster.scheduler.faults


def test_nobody_is_blamed_without_three_idle_partners_that_are_fast_with_each_other():
    few, held, two, leaf = Cluster(3), Cluster(4), Cluster(4), Cluster(32)
    held.change("n2/r0", busy="a pod holds it")
    two.gbps["n2/r0"] = 100
    leaf.gbps = {f"n{node}/r0": 100 for node in range(8)}
    for cluster in (few, held, two, leaf):
        cluster.gbps["n1/r0"] = 100
        cluster.run(3000)
        assert cluster.figure("n1/r0") == 100 and not cluster.scheduler.faults
    leaf.run(2 * DAY)
    leaf.tests.clear()
    leaf.run(DAY)
    assert len(leaf.tests) < 2 * len(leaf.nics)


def test_a_starved_host_is_not_blamed_and_nics_are_compared_only_with_their_like():
    cluster = Cluster(16)
    cluster.starved.add("n1")
    cluster.gbps["n2/r0"] = cluster.gbps["n3/r0"] = 200
    for name in cluster.gbps:
        cluster.change(name, model="cx6")
    cluster.run(3000)
    assert cluster.figure("n1/r0") == 120 and cluster.figure("n2/r0") == 200
    assert not cluster.scheduler.faults


def test_a_test_in_five_that_reads_low_by_chance_blames_next_to_nobody():
    cluster, chance = Cluster(nodes=64), random.Random(1)
    cluster.noise = lambda: 0.5 if chance.random() < 0.2 else 1
    cluster.run(1000)
    assert not cluster.scheduler.faults


def test_a_finding_ends_when_no_test_can_follow_a_repair():
    fault = ProbeFault(expected=400 * GBPS)
    slow = Bandwidth(changed=900, results=(BandwidthResult("t", "n/r", 1000, GBPS, GBPS),))
    assert rates.still_slow(fault, slow, 1000 + DAY - 1)
    assert not rates.still_slow(fault, slow, 1000 + DAY + 1)
    assert rates.still_slow(fault, slow._replace(changed=2000), 2299)
    assert not rates.still_slow(fault, slow._replace(changed=2000), 2301)


def test_a_survey_tests_the_chosen_nics_now_and_the_controller_waits_for_it():
    cluster = Cluster(5)
    cluster.run(100)
    cluster.gbps["n1/r0"] = 100
    cluster.change("n1/r1", busy="a pod holds it")
    survey = Survey("check", cluster.nics, {"n1/r0", "n1/r1"}, 30)
    cluster.run(10, survey)
    assert not survey.runs.by_leaf and list(survey.faults) == ["n1/r0"]
    assert survey.outcome("n1/r0").rates == (100 * GBPS,) * 2
    assert survey.outcome("n1/r1").skipped == "a pod holds it"
    cluster.tests.clear()
    cluster.run(5)
    assert not cluster.tests
    cluster.run(60)
    assert list(cluster.scheduler.faults) == ["n1/r0"]


def test_a_survey_tells_a_sick_nic_from_a_held_one_and_a_starved_host_from_a_slow_nic():
    cluster = Cluster(6)
    cluster.run(100)
    cluster.change("n1/r0", busy="it has the condition SlowLink")
    cluster.starved.add("n2")
    survey = Survey("check", cluster.nics, {"n1/r0", "n2/r0"}, 30)
    cluster.run(10, survey)
    sick, starved = survey.outcome("n1/r0"), survey.outcome("n2/r0")
    assert (sick.skipped, sick.problem) == ("", "it has the condition SlowLink")
    assert starved.looks_slow and starved.starved and not starved.fault


def test_a_node_that_does_not_answer_frees_its_leaf():
    cluster = Cluster(2, rails=1)
    survey = Survey("check", cluster.nics, {"n0/r0"}, 30)
    for second in range(62):
        survey.step(cluster.now + second)
    assert not survey.runs.by_leaf and "did not answer" in survey.outcome("n0/r0").problem


def statuses_of(nics):
    found = {}
    for name, nic in nics.items():
        node, device = name.split("/")
        found.setdefault(node, RdmaNodeStatus(ENFORCE, {})).nics[device] = nic
    return found


def test_a_dead_nic_takes_a_slow_ones_place_in_the_one_limit():
    members = Membership(())
    for node, status in statuses_of(Cluster().nics).items():
        members.observe(node, status, True)
    dead, slow = {}, {"n1/r0": ProbeFault(reason="LowBandwidth")}
    assert limit.apply(members, 5, [dead, slow]) == {"n1"} and slow["n1/r0"].withhold
    dead["n2/r0"] = ProbeFault(reason=UNREACHABLE)
    assert limit.apply(members, 5, [dead, slow]) == {"n1", "n2"}
    assert dead["n2/r0"].withhold and not slow["n1/r0"].withhold


def test_fabric_and_its_picture_name_a_slow_nic_with_its_rate():
    cluster = Cluster(4)
    cluster.gbps["n1/r0"] = 130
    cluster.run(100)
    cluster.change("n1/r0", fault=cluster.scheduler.faults["n1/r0"]._replace(withhold=True))
    stored = {n: documents.write_status(each) for n, each in statuses_of(cluster.nics).items()}
    found = overview.build({n: documents.read_status(s) for n, s in stored.items()}, {}, {})
    [finding] = found.findings
    assert (finding.kind, finding.subject) == (findings.Kind.LOW_BANDWIDTH, "n1/r0")
    assert "it moves 32% of the 400 Gb/s that" in finding.message
    assert ">130 Gb/s</text>" in picture.svg(found)


def test_any_datagram_is_a_message_or_none():
    chance = random.Random(2)
    good = messages.Message("0123456789abcdef", 2, True, 5, messages.Offer(1, 2, 3, (4, 5, 6, 7)))
    data = good.encode()
    assert messages.parse(data) == good and len(data) <= 64
    for _ in range(2000):
        cut = chance.randrange(len(data) + 1)
        found = messages.parse(data[:cut] + chance.randbytes(chance.randrange(70)))
        assert found is None or 0 <= found.rate < 2**63
