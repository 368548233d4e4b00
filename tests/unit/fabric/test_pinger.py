"""One NIC's prober, and the node's acceptance of an Unreachable finding."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.fabric.api import PathStats, PathTest, ProbeFault, State
from dra_driver.fabric.probe import packets
from dra_driver.fabric.probe.packets import Address, Packet
from dra_driver.fabric.probe.pinger import TICK_SECONDS, Pinger, ProbeResult
from dra_driver.fabric.probe.reachability import LAPSE_SECONDS, ReachabilityState

OWN, PEER = Address("1", 2, 0xA, 4096), Address("2", 3, 0xB, 1024)


class Bench:
    """A pinger whose one peer echoes every probe of up to `mtu` bytes."""

    def __init__(self):
        self.now, self.mtu, self.sent, self.routed = 0, 4096, [], True
        self.pinger = Pinger(OWN, self.send, lambda: self.now)
        self.pinger.configure({"peer": str(PEER)}, {})

    def send(self, to, header, size):
        self.sent.append((to, packet := packets.parse(header), size))
        if self.routed and not packet.answer and size <= self.mtu:
            self.pinger.receive(
                to.host, to.queue, Packet(True, to.key, packet.sequence).encode(), size
            )
        return self.routed

    def run(self, seconds):
        for _ in range(int(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self.pinger.tick()
        return self.pinger.result()


@pytest.fixture
def bench():
    return Bench()


def test_a_good_path_gets_one_probe_a_second_in_turns_of_size(bench):
    assert bench.run(10) == ProbeResult(str(OWN), {"peer": State.OK}, "", True)
    assert [size for *_, size in bench.sent] == [32, 1024] * 5


@pytest.mark.parametrize(("mtu", "state"), [(0, State.LOST), (600, State.SMALL)])
def test_a_fault_is_named_stays_named_at_a_low_rate_and_passes(bench, mtu, state):
    bench.run(3)
    bench.mtu = mtu
    result = bench.run(8)
    assert (result.states, bool(result.outage_id)) == ({"peer": state}, state is State.LOST)
    bench.sent.clear()
    assert all(bench.run(TICK_SECONDS) == result for _ in range(80))
    assert len(bench.sent) == 20
    bench.mtu = 4096
    assert bench.run(5) == ProbeResult(str(OWN), {"peer": State.OK}, "", True)


def test_a_stall_ends_the_outage_and_the_next_needs_new_evidence(bench):
    bench.mtu = 0
    first = bench.run(5).outage_id
    bench.now += 2
    assert first and not bench.run(1).outage_id
    assert bench.run(4).outage_id not in ("", first)


def test_a_flood_is_no_evidence_and_gets_few_answers(bench):
    bench.mtu = 0
    for _ in range(40):
        bench.sent.clear()
        for number in range(1000):
            bench.pinger.receive("9", 9, Packet(False, 1, number).encode(), 32)
        assert not bench.run(TICK_SECONDS).outage_id and len(bench.sent) < 300


def test_a_probe_that_could_not_be_tried_is_not_lost(bench):
    bench.routed = False
    assert bench.run(20) == ProbeResult(str(OWN), {})


@given(st.booleans(), st.integers(0, 5000), st.integers(0, 2**64 - 1))
def test_it_answers_with_no_more_bytes_than_it_got_and_never_answers_an_answer(
    answer, size, number
):
    bench = Bench()
    bench.pinger.receive("9", 8, Packet(answer, 7, number).encode(), size)
    due = not answer and packets.HEADER_BYTES <= size <= OWN.mtu
    assert bench.sent == [(Address("9", 8, 7, size), Packet(True, OWN.key, number), size)] * due


@pytest.mark.parametrize(("key", "size"), [(0xC, 32), (PEER.key, 31)])
def test_an_answer_from_another_prober_or_of_another_size_does_not_count(bench, key, size):
    bench.mtu = 0
    bench.run(TICK_SECONDS)
    bench.pinger.receive("2", 3, Packet(True, key, bench.sent[0][1].sequence).encode(), size)
    assert not bench.pinger.result().states


def test_a_path_test_is_answered_only_by_the_prober_that_it_names(bench):
    bench.mtu = 600
    ours, stale = (PathTest(str(OWN._replace(key=key)), {"x": str(PEER)}, 4) for key in (0xA, 1))
    bench.pinger.configure({}, {"ours": ours, "stale": stale})
    bench.run(3)
    assert bench.pinger.test_results == {"ours": {"x": PathStats(4, 4, 0)}}


FINDING = ProbeFault("e1", ("a/0", "b/0"), True)
CUT_OFF = ProbeResult("address", {}, "e1")


@pytest.mark.parametrize(
    "result", [ProbeResult(), ProbeResult("address", {}), ProbeResult("address", {}, "e2")]
)
def test_a_finding_on_an_outage_that_is_over_is_never_accepted(result):
    reachability = ReachabilityState(0)
    reachability.update(result, FINDING, 1)
    assert not reachability.finding


@pytest.mark.parametrize(
    ("result", "proposed", "now", "stands"),
    [
        (CUT_OFF, FINDING, 1000, True),
        (ProbeResult(), FINDING, 5, True),
        (ProbeResult("restarted", {}, "e2"), FINDING, 1000, True),
        (ProbeResult("address", {}, "", True), FINDING, 5, False),
        (ProbeResult(), FINDING, 2 + LAPSE_SECONDS, False),
        (CUT_OFF, None, 5, False),
    ],
    ids=["still cut off", "restarting", "restarted", "repaired", "not probed", "withdrawn"],
)
def test_an_accepted_finding_lasts_only_while_local_probes_agree(result, proposed, now, stands):
    reachability = ReachabilityState(0)
    reachability.update(CUT_OFF, FINDING, 1)
    reachability.update(result, proposed, now)
    assert reachability.finding == (FINDING if stands else None)


def test_a_lost_path_is_told_from_one_that_never_worked_even_after_a_restart():
    reachability = ReachabilityState(0)
    reachability.recall({"a": State.OK, "b": State.NEVER, "c": State.LOST})
    paths = reachability.paths(ProbeResult("", {"a": State.LOST, "b": State.LOST}), "abcd")
    assert paths == {"a": State.LOST, "b": State.NEVER, "c": State.IDLE}
