"""What a diagnosis concludes from each kind of evidence, and what it refuses to conclude."""

import pytest

from dra_driver.cli import diagnose as command
from dra_driver.diagnosis import paths
from dra_driver.diagnosis.evidence import Evidence, Failure, Held, Rank, Verdict
from dra_driver.diagnosis.verdict import diagnose
from dra_driver.fabric.api import PathStats, ProbeFault, State, all_nics, nic_id
from dra_driver.fabric.inspections import HeldNic, QpState, QueuePair
from dra_driver.fabric.probe import path_tests
from tests.support import fabrics

GOOD, LOST, LOSSY = PathStats(10, 10, 10), PathStats(10), PathStats(10, 7, 7)
DOWN = Failure("LinkDown", "link down: check the cable", "2026-01-02T03:04:05Z")


class Job:
    """Rank rN holds nic0 of node nN, and has an idle connection to its neighbour."""

    def __init__(self, size=2):
        self.statuses = fabrics.rails(1, max(size, 6), 2, probed=True)
        self.faults, self.silent, self.result = {}, set(), lambda ends: GOOD
        self.ranks = []
        for n in range(size):
            pair = QueuePair(100 + n, 100 + (n ^ 1), QpState.RTS)
            use = HeldNic(network="ib:a", queue_pairs=(pair,), attributed=True, memory_regions=True)
            held = Held(f"n{n}", "nic0", "nic0", "mlx5_0", use=use)
            self.ranks.append(Rank(f"r{n}", f"n{n}", devices=(held,)))

    def rank(self, n, **fields):
        self.ranks[n] = self.ranks[n]._replace(**fields)

    def held(self, n, **fields):
        self.rank(n, devices=(self.ranks[n].devices[0]._replace(**fields),))

    def use(self, n, **fields):
        self.held(n, use=self.ranks[n].uses[0]._replace(**fields))

    def pair(self, n, **fields):
        self.use(n, queue_pairs=(self.ranks[n].uses[0].queue_pairs[0]._replace(**fields),))

    def evidence(self):
        evidence = Evidence(self.ranks, all_nics(self.statuses), self.faults)
        stats = {
            (own := nic_id(node, device)): {peer: self.result({own, peer}) for peer in test.peers}
            for node, tests in paths.plan(evidence).items()
            for device, test in tests.items()
            if node not in self.silent
        }
        return evidence._replace(outcomes=path_tests.outcomes(stats))

    def says(self, verdict, *words):
        found = diagnose(self.evidence())
        assert found.verdict is verdict, found.sentence
        for each in words:
            assert each in found.sentence
        return found


def test_a_sound_job_is_cleared_and_told_whether_it_moves():
    job = Job()
    job.says(Verdict.ELSEWHERE, "no connection has failed", "no traffic is moving")
    job.pair(0, sent=True)
    job.says(Verdict.ELSEWHERE, "traffic is moving on 1 of 2 ranks")


def test_a_dead_link_needs_no_queue_pair_and_no_answer():
    job = Job()
    job.held(1, failure=DOWN, use=None)
    job.silent = {"n0", "n1"}
    words = "r1 holds n1/nic0 (mlx5_0) on leaf-0-0 port 2", DOWN.since, "check the cable"
    job.says(Verdict.NETWORK, *words)


def test_a_fault_of_a_nic_that_no_rank_holds_is_not_the_jobs():
    job = Job()
    fabrics.change(job.statuses, "n1/nic1", down=True)
    job.says(Verdict.ELSEWHERE)
    job.rank(1, phase="Failed", ended="Failed", devices=())
    job.says(Verdict.UNKNOWN, "r1 has failed, and may have held n1/nic1")


def test_a_confirmed_fault_counts_unless_it_is_tolerated():
    job = Job()
    job.faults["n0/nic0"] = ProbeFault("e1", ("n4/nic0", "n5/nic0"))
    job.says(Verdict.NETWORK, "r0 holds", "Unreachable")
    fabrics.change(job.statuses, "n0/nic0", tolerates=("Unreachable",))
    job.result = lambda ends: LOST
    job.says(Verdict.UNKNOWN, "tolerates")


def test_a_switch_is_named_before_its_nics():
    job = Job(4)
    for n in range(4):
        job.held(n, failure=DOWN)
    job.says(Verdict.NETWORK, "all 4 of the job's NICs on the switch leaf-0-0")


def test_a_black_hole_is_put_down_to_one_end_only_with_proof():
    job = Job()
    job.result = lambda ends: LOST
    assert job.says(Verdict.NETWORK, "no proof of which").findings[0].pods == ("r0", "r1")
    fabrics.cut_off(job.statuses, "n1/nic0")
    assert job.says(Verdict.NETWORK, "leaf-0-0 port 2").findings[0].pods == ("r1",)


def test_a_larger_job_finds_the_common_end_itself():
    job = Job(6)
    job.result = lambda ends: LOST if "n3/nic0" in ends else GOOD
    job.says(Verdict.NETWORK, "n3/nic0 (mlx5_0) reaches none of its peers", "affects r3")


def test_lost_probes_blame_nothing_while_the_jobs_packets_arrive():
    job = Job()
    job.result = lambda ends: LOST
    job.pair(0, sent=True)  # A sender also sends into a black hole.
    job.says(Verdict.NETWORK)
    job.pair(1, received=True)
    job.says(Verdict.UNKNOWN, "the job's packets arrive")


def test_one_lossy_test_needs_the_regular_probes_to_agree():
    job = Job()
    job.result = lambda ends: LOSSY
    job.says(Verdict.UNKNOWN, "run this again")
    fabrics.set_path(job.statuses, "n0/nic0", "n1/nic0", State.LOSSY)
    job.says(Verdict.NETWORK, "steady share")


def test_a_path_whose_two_ends_lose_probes_in_different_ways_is_lossy():
    job = Job()
    fabrics.set_path(job.statuses, "n0/nic0", "n1/nic0", State.LOSSY)
    job.statuses["n0"].nics["nic0"].paths["n1/nic0"] = State.PARTIAL
    job.says(Verdict.NETWORK, "steady share")


def test_two_rails_keep_ranks_apart_only_if_no_probe_crosses():
    job = Job()
    job.held(1, device="nic1", function="nic1")
    job.says(Verdict.ELSEWHERE)
    job.result = lambda ends: LOST
    job.says(Verdict.SEPARATED, "own rails, 0 and 1")


def test_two_partitions_keep_ranks_apart_although_their_ports_reach_each_other():
    job = Job()
    job.use(1, network="ib:b")
    assert job.says(Verdict.SEPARATED, "r0 on ib:a; r1 on ib:b").verdict.blames_network


def test_no_rdma_is_said_only_of_a_rank_with_no_registered_memory():
    job = Job()
    job.use(1, queue_pairs=())
    job.says(Verdict.UNKNOWN, "r1", "DEVX")
    job.use(1, memory_regions=False, opened=True)
    job.says(Verdict.NO_RDMA, "r1 holds a NIC and does no RDMA")
    job.use(1, problem="the kernel did not answer")
    job.says(Verdict.UNKNOWN, "the kernel did not answer")


def test_a_rank_that_waits_for_another_has_not_fallen_back_to_tcp():
    job = Job()
    job.use(0, queue_pairs=(), memory_regions=False)
    job.rank(1, phase="Pending")
    job.held(1, use=None)
    job.says(Verdict.ELSEWHERE, "a rank has not started: r1")


def test_a_failed_queue_pair_alone_blames_nothing():
    job = Job()
    job.pair(0, state=QpState.ERR)
    job.says(Verdict.UNKNOWN, "of r0", "probably to r1")
    job.use(1, stopped=True)
    job.says(Verdict.ELSEWHERE, "stopped, as by SIGSTOP or a debugger, in r1", "have failed")


def test_numbers_that_repeat_name_no_peer():
    job = Job(4)
    job.pair(2, number=100, peer=101)
    job.pair(3, number=101, peer=100)
    job.pair(0, state=QpState.ERR)
    assert "probably" not in job.says(Verdict.UNKNOWN, "of r0").sentence


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda job: job.rank(1, unseen="its node did not answer"), "did not answer"),
        (lambda job: job.silent.add("n1"), "was not probed"),
        (lambda job: job.use(1, attributed=False), "cannot tell which pod"),
        (lambda job: job.held(1, use=None), "has not said"),
        (lambda job: job.held(1, failure=Failure("NodeGone", "it is silent")), "NodeGone"),
        (lambda job: fabrics.change(job.statuses, "n1/nic0", address=""), "was not probed"),
        (lambda job: [job.rank(n, devices=()) for n in (0, 1)], "none of these pods"),
    ],
)
def test_what_was_not_seen_is_never_cleared(spoil, words):
    job = Job()
    spoil(job)
    job.says(Verdict.UNKNOWN, words)


def test_the_table_of_a_large_job_has_the_ranks_that_matter():
    job = Job(40)
    job.held(33, failure=DOWN)
    evidence = job.evidence()
    _, table = command.text(evidence, diagnose(evidence)).split("\n\n")
    assert [line.split()[0] for line in table.splitlines()] == ["POD", "r33", "and"]
    assert "39 more ranks" in table
