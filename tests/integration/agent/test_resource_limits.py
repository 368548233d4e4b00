"""The agent at its own limits of descriptors, threads and connections."""

import contextlib
import os
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from dra_driver.model import Ref
from tests.support.node import RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.waiting import becomes, eventually, stays

HEALTHY = [("True", "DeviceHealthy")]


def test_the_probe_port_answers_through_a_flood_and_keeps_few_threads(lone_node):
    agent = lone_node.start("--mode=device-plugin")
    host, _, port = agent.address.partition(":")
    before = len(os.listdir(f"/proc/{agent.pid}/fd"))  # noqa: PTH208
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            flood = stack.enter_context(socket.create_connection((host, int(port))))
            flood.sendall(b"GET /metrics HTTP/1.1\r\nA: b")
        assert agent.http("/healthz")[0] == 200
        assert len(os.listdir(f"/proc/{agent.pid}/fd")) < before + 70  # noqa: PTH208
        large = stack.enter_context(socket.create_connection((host, int(port))))
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                large.sendall(b"X-Pad: " + b"a" * 60_000 + b"\r\n")


def test_running_out_of_descriptors_withdraws_nothing_and_kills_no_loop(node):
    agent = node.start()
    node.prepare(claim := node.claim(RDMA0))
    becomes(lambda: node.ready(claim), HEALTHY)
    limits = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    agent.wait_for_log("monitor is held up")
    stays(lambda: (len(node.schedulable()), node.ready(claim)), (3, HEALTHY), 4)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, limits)
    agent.wait_ready()
    assert agent.http("/healthz")[0] == 200
    assert not node.cluster.events(node.name)
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(node.schedulable, {RDMA0, RDMA1})


def test_a_call_that_lacks_descriptors_names_that_and_logs_no_traceback(node):
    agent = node.start()
    node.prepare(claim := node.claim(RDMA0))
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    pod = node.running_pod(ROCE_RESOURCE)
    limits = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    # A write that fails has the next call read the ledger again, which fails elsewhere.
    refusals = [node.unprepare(claim).error for _ in range(2)]
    with pytest.raises(grpc.RpcError) as refusal:
        node.kubelet.allocate(ROCE_RESOURCE, [RDMA1], pod)
    refusals += [refusal.value.details(), node.prepare(claim).error]
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, limits)
    assert all("hit a resource limit (Too many open files)" in each for each in refusals), refusals
    assert "Traceback" not in agent.output()


def test_the_threads_of_a_burst_end(node):
    agent = node.start()

    def threads():
        return len(list(Path(f"/proc/{agent.pid}/task").iterdir()))

    idle, gate = threads(), threading.Event()
    node.proxy.fault = lambda request: "resourceclaims/" in request.path and gate.wait(5) and None
    with ThreadPoolExecutor(100) as pool:
        calls = [
            pool.submit(node.prepare, Ref(uid=f"u{n}", namespace="n", name="c")) for n in range(100)
        ]
        eventually(lambda: threads() > idle + 50)
        gate.set()
        assert all("does not exist" in call.result().error for call in calls)
    eventually(lambda: threads() < idle + 10)
