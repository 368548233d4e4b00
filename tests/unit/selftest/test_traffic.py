"""`rdma-dra peer` over the stand-in for libibverbs. It acknowledges writes but moves no data."""

import os
import sys

import pytest

from dra_driver.demo.hosts import HostTree
from dra_driver.demo.process import Process
from dra_driver.selftest import messages, traffic
from dra_driver.selftest.messages import Order, Peer, Stage, State
from tests.support.wire import Wire


@pytest.fixture
def peer(tmp_path):
    """Gives a function that has `rdma-dra peer` run a stage, and returns its NICs afterwards."""
    host, file = HostTree(tmp_path / "host"), tmp_path / "order"
    host.add_nic("mlx5_0", "0000:1a:00.0", netdev="ib0")
    file.touch()
    command = [sys.executable, "-m", "dra_driver", "peer", f"--order={file}"]
    granted = {"RDMA_DEVICE_A": "mlx5_0:1"}
    with Wire() as wire:
        env = os.environ | wire.plug(host) | granted
        with Process([*command, f"--host-root={host.root}"], tmp_path / "log", env=env) as process:

            def state():
                return messages.last(State, process.log.read_text())

            def run(stage, **peers):
                file.write_text(messages.encode(Order(stage, True, peers)))
                process.wait_until(lambda: state() and state().stage == stage)
                return state().nics

            yield run


def test_writes_that_are_acknowledged_and_do_not_arrive_fail(peer):
    nic = peer(Stage.OPEN)["mlx5_0"]
    assert (nic.facts["driver"], nic.facts["linkLayer"]) == ("mlx5_core", "InfiniBand")
    other = Peer(nic.address, nic.offer)
    for stage in (Stage.CONNECT, Stage.WRITE):
        assert not peer(stage, mlx5_0=other)["mlx5_0"].problem
    nic = peer(Stage.COMPARE, mlx5_0=other)["mlx5_0"]
    assert "did not arrive" in nic.problem and "IOMMU" in nic.cure


def test_a_nic_that_does_not_open_gets_doctors_cause_and_cure(tmp_path):
    host, told = HostTree(tmp_path), []
    host.add_nic("mlx5_0", "0000:1a:00.0", netdev="ib0")
    with pytest.raises(SystemExit):
        traffic.serve(host.root, {"RDMA_DEVICE_A": "mlx5_9:1"}, sys.exit, told.append)
    nic = told[0].nics["mlx5_9"]
    assert nic.problem.startswith("it does not open: it was granted, but no node here")
    assert nic.cure.startswith("delete the pod")
