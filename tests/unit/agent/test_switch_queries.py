"""When switches are asked, and through which device. A function stands in for the child process."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from dra_driver.agent.fabric import switch_queries
from dra_driver.agent.fabric.neighbours import Neighbours
from dra_driver.fabric.api import Neighbour
from dra_driver.model import Device, DeviceState, Link


class Port:
    def __init__(self):
        device = Device(name="nic", attributes={"rdmaDevice": "mlx5_0"})
        self.state = DeviceState(device=device, link=Link(downs=(0,)))
        self.answers, self.asked, self.now = {"nic": None}, [], 0
        self.queries = switch_queries.SwitchQueries(
            Path("/"),
            lambda: {"nic": self.state},
            Neighbours(),
            SimpleNamespace(now=lambda: self.now),
        )

    def ask(self, root, questions):
        self.asked.append(questions["nic"][:2])
        return self.answers

    def queries_in(self, hours):
        self.asked.clear()
        for _ in range(hours * 720):
            self.queries.reconcile()
            self.now += 5
        return self.asked


@pytest.fixture
def port(monkeypatch):
    port = Port()
    monkeypatch.setattr(switch_queries, "ask", port.ask)
    return port


def test_a_switch_that_refuses_is_left_alone_until_the_link_changes(port):
    assert len(port.queries_in(hours=24)) == 4
    port.state = replace(port.state, link=Link(downs=(1,)))
    port.answers = {"nic": Neighbour("0x1")}
    assert len(port.queries_in(hours=2)) == 8


def test_a_query_that_was_never_sent_is_no_refusal(port):
    port.answers = {}
    port.queries_in(hours=2)
    assert len(port.queries_in(hours=2)) == 8


def test_a_multi_plane_port_asks_through_its_sub_device(port):
    port.queries_in(hours=1)
    port.state = replace(port.state, device=replace(port.state.device, planes="smi0"))
    assert set(port.queries_in(hours=1)) == {("smi0", 1)}
