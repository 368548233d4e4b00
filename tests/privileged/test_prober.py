"""The prober's real child process, on a stand-in for libibverbs, with no agent or controller."""

import errno
import logging
import os
import signal
import threading
from types import SimpleNamespace

import pytest

from dra_driver.agent.fabric.prober import NicConfig, Prober
from dra_driver.demo.hosts import write
from dra_driver.fabric.api import State
from tests.support.waiting import becomes, eventually, stays
from tests.support.wire import Wire, prober_pid

NAMES = ("a", "a@pod", "b", "c")


class Rig:
    """Rig gives each name a stand-in device of its own, so that each can fail alone."""

    def __init__(self, root, wire):
        self.root, self.wire, self.host = root, wire, SimpleNamespace(root=root)
        self.prober = Prober(root, lambda device: None)
        self.received = 0
        for name in NAMES:
            files = {"link_layer": "InfiniBand", "pkeys/0": "0xffff", "rate": "100 Gb/sec"}
            write(root / name, files | {"uverbs/ibdev": name})

    def configure(self, peers):
        def config(name):
            directory = f"{self.root}/{name}"
            port = name, 1, "", directory, f"{directory}/uverbs", 0, "", "", False
            return NicConfig(port, {peer: self.result(peer).address for peer in peers[name]}, {})

        self.prober.configure({name: config(name) for name in peers})

    def connect(self, peers):
        self.configure(dict.fromkeys(peers, ()))
        eventually(lambda: all(self.result(name).address for name in peers))
        self.configure(peers)

    def result(self, name):
        return self.prober.result(name)

    def receive(self, name, size):
        self.received += size
        write(self.root / name, {"counters/next": str(self.received // 4)})
        (self.root / name / "counters/next").rename(self.root / name / "counters/port_rcv_data")


@pytest.fixture
def rig(tmp_path, monkeypatch):
    with Wire() as wire:
        made, stop = Rig(tmp_path, wire), threading.Event()
        monkeypatch.setenv("DEVICES", ",".join(f"{n}={wire.lid(made.host, n)}" for n in NAMES))
        monkeypatch.setenv("WIRE", str(wire.directory))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(wire.directory))
        thread = threading.Thread(target=made.prober.run, args=(stop,), daemon=True)
        thread.start()
        yield made
        stop.set()
        thread.join(10)


def test_a_port_that_needs_a_grh_reaches_others_and_is_reached(rig):
    rig.wire.require_grh(rig.host, "a")
    rig.connect({"a": "b", "b": "ac", "c": ""})
    becomes(lambda: rig.result("a").states, {"b": State.OK})
    becomes(lambda: rig.result("b").states, {"a": State.OK, "c": State.OK})


def test_a_nic_that_cannot_send_is_not_probed_even_after_it_loses_its_peers(rig):
    rig.wire.refuse_routes(rig.host, "a", errno.ENETUNREACH)
    rig.wire.refuse_routes(rig.host, "c", errno.ETIMEDOUT)
    rig.connect({"a": "b", "b": "", "c": "b"})
    eventually(lambda: rig.result("c").outage_id)
    assert "Network is unreachable" in rig.result("a").problem
    rig.configure({"a": "", "b": ""})
    stays(lambda: rig.result("a").address, "", seconds=1)
    rig.wire.refuse_routes(rig.host, "a", 0)
    eventually(lambda: rig.result("a").address)


def test_received_traffic_ends_an_outage_and_a_black_hole_does_not(rig):
    rig.receive("a", 10**9)
    rig.wire.set_mtu(rig.host, "a", 0)
    rig.connect({"a": "bc", "b": "", "c": ""})
    outage = eventually(lambda: rig.result("a").outage_id)
    stays(lambda: rig.result("a").outage_id, outage, seconds=2)
    becomes(lambda: rig.receive("a", 10**6) or rig.result("a").outage_id, "")


def test_answers_to_the_pod_speak_for_the_nic_and_a_dead_nic_is_one_outage(rig):
    for name in ("a", "a@pod"):
        rig.wire.set_mtu(rig.host, name, 0)
    rig.connect({"a": "b", "a@pod": "b", "b": ""})
    becomes(lambda: rig.result("a@pod").states, {"b": State.LOST})
    eventually(lambda: rig.result("a").outage_id)
    stays(lambda: rig.result("a@pod").outage_id, "", seconds=1)
    rig.wire.set_mtu(rig.host, "a@pod", 4096)
    becomes(lambda: rig.result("a").outage_id, "")


def test_wait_closed_returns_only_once_the_queue_pair_is_gone(rig, caplog):
    caplog.set_level(logging.INFO)
    assert rig.prober.wait_closed(["a"], 0)
    rig.connect({"a": "b", "b": "a"})
    os.kill(prober_pid(caplog.text), signal.SIGSTOP)
    rig.configure({"b": ""})
    assert not rig.prober.wait_closed(["a"], 0.3)
    assert rig.prober.wait_closed(["c"], 0)
    os.kill(prober_pid(caplog.text), signal.SIGCONT)
    assert rig.prober.wait_closed(["a"], 30)
    assert [rig.wire.is_open(rig.host, name) for name in "ab"] == [False, True]


def test_a_missing_provider_is_tried_again_only_for_a_new_device(rig, monkeypatch):
    monkeypatch.setenv("DEVICES", "")
    rig.configure({"a": ""})
    eventually(lambda: "add the vendor's provider" in rig.result("a").problem)
    write(rig.root / "a", {"pkeys/0": "0x7fff"})  # Another try would fail for this reason instead.
    stays(lambda: "provider" in rig.result("a").problem, True, seconds=2)
    (rig.root / "a/uverbs").rename(rig.root / "a/old")
    (rig.root / "a/uverbs").mkdir()
    eventually(lambda: "partition" in rig.result("a").problem)
