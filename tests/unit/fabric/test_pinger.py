"""One NIC's prober, and the node's acceptance of an Unreachable finding."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.fabric.api import PACKET_LOSS, PathStats, PathTest, ProbeFault, State
from dra_driver.fabric.probe import packets
from dra_driver.fabric.probe.packets import Address, Packet
from dra_driver.fabric.probe.pinger import TICK_SECONDS, Pinger, ProbeResult, Sent
from dra_driver.fabric.probe.reachability import LAPSE_SECONDS, ReachabilityState

OWN, PEER = Address("1", 2, 0xA, 4096), Address("2", 3, 0xB, 1024)
STRANGER = Address("9", 8, 0, 0)


class Bench:
    """A pinger whose peers echo each probe of up to `mtu` bytes that `passes`, after `delay`."""

    def __init__(self, peers=1):
        self.now, self.mtu, self.delay, self.outcome = 0, 4096, 0, Sent.YES
        self.sent, self.coming, self.passes = [], [], lambda to, label: True
        self.pinger = Pinger(OWN, self.send, lambda: self.now)
        others = {f"p{n}": str(PEER._replace(host=str(10 + n))) for n in range(1, peers)}
        self.pinger.configure({"peer": str(PEER), **others}, {})

    def send(self, to, header, size, label):
        self.sent.append((to, packet := packets.parse(header), size))
        echoed = self.outcome is Sent.YES and not packet.answer and size <= self.mtu
        if echoed and self.passes(to, label):
            answer = Packet(True, to.key, packet.sequence, label).encode()
            self.coming.append((self.now + self.delay, to, answer, size))
        return self.outcome

    def run(self, seconds):
        for _ in range(int(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self.pinger.tick()
            for _, *arrival in (each for each in self.coming if each[0] <= self.now):
                self.pinger.receive(*arrival)
            self.coming = [each for each in self.coming if each[0] > self.now]
        return self.pinger.result()

    def lose(self, share):
        dice = random.Random(1)
        self.passes = lambda to, label: dice.random() >= share

    def watch(self, seconds):
        return [self.run(TICK_SECONDS) for _ in range(int(seconds / TICK_SECONDS))]


@pytest.fixture
def bench():
    return Bench()


def test_a_good_path_gets_one_probe_a_second_in_turns_of_size(bench):
    assert bench.run(10) == ProbeResult(str(OWN), {"peer": State.OK}, "", True)
    assert [packet.flow_label for _, packet, _ in bench.sent] == [1, 2, 3, 4, 5, 6, 7, 1, 2, 3]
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
    assert first and not bench.run(0.75).outage_id
    assert bench.run(4).outage_id not in ("", first)


def test_a_flood_is_no_evidence_and_gets_few_answers(bench):
    bench.mtu = 0
    for _ in range(40):
        bench.sent.clear()
        for number in range(1000):
            bench.pinger.receive(STRANGER, Packet(False, 1, number).encode(), 32)
        assert not bench.run(TICK_SECONDS).outage_id and len(bench.sent) < 300


@pytest.mark.parametrize("outcome", [Sent.WAIT, Sent.REFUSED])
def test_a_probe_that_could_not_be_sent_is_not_lost(bench, outcome):
    bench.outcome = outcome
    assert bench.run(20) == ProbeResult(str(OWN), {})


@given(st.booleans(), st.integers(0, 5000), st.integers(0, 2**64 - 1))
def test_it_answers_with_no_more_bytes_than_it_got_and_never_answers_an_answer(
    answer, size, number
):
    bench = Bench()
    bench.pinger.receive(STRANGER, Packet(answer, 7, number, 3).encode(), size)
    due = not answer and packets.HEADER_BYTES <= size <= OWN.mtu
    assert bench.sent == [(Address("9", 8, 7, size), Packet(True, OWN.key, number, 3), size)] * due


@pytest.mark.parametrize(("key", "size"), [(0xC, 32), (PEER.key, 31)])
def test_an_answer_from_another_prober_or_of_another_size_does_not_count(bench, key, size):
    bench.mtu = 0
    bench.run(TICK_SECONDS)
    bench.pinger.receive(PEER, Packet(True, key, bench.sent[0][1].sequence).encode(), size)
    assert not bench.pinger.result().states


def test_a_path_test_is_answered_only_by_the_prober_that_it_names(bench):
    bench.mtu = 600
    ours, stale = (PathTest(str(OWN._replace(key=key)), {"x": str(PEER)}, 4) for key in (0xA, 1))
    bench.pinger.configure({}, {"ours": ours, "stale": stale})
    bench.run(3)
    assert bench.pinger.test_results == {"ours": {"x": PathStats(4, 4, 0)}}


def test_a_new_test_starts_before_the_next_tick_within_that_ticks_room(bench):
    bench.run(1)
    bench.sent.clear()
    peers = {f"x{n}": str(PEER._replace(host=str(20 + n))) for n in range(8)}
    bench.pinger.configure({}, {name: PathTest(str(OWN), peers, 4) for name in "ab"})
    bench.pinger.start_tests()
    bench.pinger.start_tests()
    assert len(bench.sent) == 32 and not bench.pinger.test_results


def test_a_test_ends_although_its_peer_is_refused(bench):
    bench.outcome = Sent.REFUSED
    bench.pinger.configure({}, {"t": PathTest(str(OWN), {"x": str(PEER)}, 4)})
    assert bench.run(1).test_results == {"t": {"x": PathStats(0, 0, 0)}}


def test_an_answer_in_a_test_ends_an_outage(bench):
    bench.passes = lambda to, label: to.host == "7"
    assert bench.run(5).outage_id
    test = PathTest(str(OWN), {"x": str(PEER._replace(host="7"))}, 4)
    bench.pinger.configure({"peer": str(PEER)}, {"t": test})
    result = bench.run(0.5)
    assert result.reached and not result.outage_id


@pytest.mark.parametrize("share", [0.2, 0.5, 0.75, 0.9])
def test_steady_loss_is_one_episode_that_does_not_flap_and_ends_when_mended(share):
    bench = Bench(4)
    bench.run(5)
    bench.lose(share)
    settled = bench.run(50)
    assert settled.loss_id and set(settled.states.values()) == {State.LOSSY}
    assert sum(each != settled for each in bench.watch(120)) <= 40 * (share > 0.8)
    bench.lose(0)
    mended = bench.run(45)
    assert mended.clean and not mended.loss_id


def test_a_rare_loss_a_short_gap_and_one_lossy_peer_are_not_the_nics_loss():
    bench = Bench(4)
    bench.lose(0.01)
    assert {state for each in bench.watch(300) for state in each.states.values()} == {State.OK}
    for gap in (0.5, 1, 20):
        bench.lose(1)
        bench.run(gap)
        bench.lose(0)
        assert not [each for each in bench.watch(30) if State.LOSSY in each.states.values()]
    dice = random.Random(2)
    bench.passes = lambda to, label: to != PEER or dice.random() < 0.5
    results = bench.watch(60)
    assert results[-1].states["peer"] is State.LOSSY and not any(r.loss_id for r in results)


def test_late_is_not_lost():
    bench = Bench(4)
    results = []
    for bench.delay in (step / 4 for step in range(80)):  # A queue grows to 20 s.
        results += bench.watch(1)
    results += bench.watch(60)
    assert not [each for each in results if each.outage_id or each.loss_id]


def test_other_traffic_outweighs_silence_and_heavy_traffic_explains_loss():
    bench = Bench(4)
    bench.lose(1)
    assert bench.run(3).outage_id and bench.pinger.silent
    bench.pinger.note_traffic(False)
    assert all(each.reached and not each.outage_id for each in bench.watch(9))
    assert bench.run(3).outage_id
    bench.lose(0.3)
    assert bench.run(60).loss_id and bench.pinger.losing
    bench.pinger.note_traffic(False)
    assert bench.run(1).loss_id
    bench.pinger.note_traffic(True)
    assert not bench.run(1).loss_id


@pytest.mark.parametrize("dead", [(3,), (1, 2, 6)])
def test_flow_labels_that_never_pass_are_named_and_are_not_the_nics_loss(dead):
    bench = Bench(4)
    bench.run(5)
    bench.passes = lambda to, label: label not in dead
    results = bench.watch(45)
    assert not [each for each in results if each.outage_id or each.loss_id]
    assert set(results[-1].lost_flows.values()) == {dead}
    assert set(results[-1].states.values()) == {State.PARTIAL}
    assert all(each.states == results[-1].states for each in bench.watch(60))
    bench.lose(0)
    assert set(bench.run(20).states.values()) == {State.OK} and not bench.pinger.result().lost_flows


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
    paths = reachability.paths(
        ProbeResult("", {"a": State.LOST, "b": State.LOST}), dict.fromkeys("abcd", "")
    )
    assert paths == {"a": State.LOST, "b": State.NEVER, "c": State.IDLE}


def test_packet_loss_stands_while_peers_answer_and_ends_with_a_clean_path():
    reachability, fault = ReachabilityState(0), FINDING._replace(reason=PACKET_LOSS)
    reachability.update(ProbeResult("address", reached=True, loss_id="e1"), fault, 1)
    reachability.update(ProbeResult("restarted", reached=True), fault, 30)
    assert reachability.finding == fault
    reachability.update(ProbeResult("restarted", reached=True, clean=True), fault, 31)
    assert not reachability.finding


@pytest.mark.parametrize(("own", "peer"), [("5,1", "2,1"), ("1,1", "5,1")])
def test_a_path_between_other_addresses_has_never_worked(own, peer):
    reachability = ReachabilityState(0)
    reachability.paths(ProbeResult("1,1", {"a": State.OK}), {"a": "2,1"})
    lost = {"a": State.LOST}
    assert reachability.paths(ProbeResult("1,2", lost), {"a": "2,2"}) == lost
    assert reachability.paths(ProbeResult(own, lost), {"a": peer}) == {"a": State.NEVER}
