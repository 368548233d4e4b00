"""The whole agent in this process, on a stepped clock and against the real API server."""

import fcntl
import socket
from contextlib import contextmanager

from dra_driver.agent.main import Agent
from dra_driver.runtime.runner import Runner
from tests.support.agent import SteppedClock, SteppedRunner, options
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE, http_get, node_config
from tests.support.waiting import becomes, eventually


@contextmanager
def running(node, runner, **flags):
    flags |= {"node_name": node.name, "kubeconfig": str(node.kubeconfig)}
    agent = Agent(options(node.directory, config=node.config_file, **flags), runner)
    try:
        agent.start()
        yield agent
    finally:
        agent.stop()


def test_an_idle_hour_makes_no_api_write_and_touches_no_state_file(any_node):
    node, runner = any_node, SteppedRunner()
    ib = {"name": "ib", "match": {"linkLayer": "InfiniBand"}, "tolerate": ["SlowLink"]}
    node.configure(
        node_config(ib | {"minRateGbps": 999}, {"name": "roce", "resourceName": ROCE_RESOURCE})
    )

    def stepped(probe):
        return lambda: (runner.step(0.5), probe())[1]

    def written():
        paths = node.ledger.parent.rglob("*.json")
        return len(node.proxy.writes()), {path: path.stat().st_mtime_ns for path in paths}

    with running(node, runner):
        # Every writer has something to say first: a claim, a unit, a fault and a tolerated one.
        eventually(stepped(lambda: node.kubelet.drivers and node.healthy_units(ROCE_RESOURCE)))
        node.container(claim := node.claim(IB0))
        node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], pod := node.running_pod(ROCE_RESOURCE))
        node.host.nics["mlx5_2"].set_state("DOWN")
        becomes(stepped(lambda: node.ready(claim)), [("True", "SlowLink")])
        becomes(stepped(lambda: node.withheld()[RDMA0]["holders"][0]["pods"]), [str(pod)])
        becomes(stepped(lambda: node.withheld()[RDMA1]["reason"]), "LinkDown")
        becomes(stepped(lambda: len(node.cluster.events(node.name))), 2)
        eventually(stepped(lambda: node.proxy.writes(f"rdmanodes/{node.name}/status")))
        for _ in range(5):
            runner.step(1)
        before, ran = written(), set()
        for _ in range(1800):
            ran |= runner.step(2)
        assert written() == before
        assert ran == {task.reconciler.name for task in runner.stepped}
        assert ran >= {"slices", "claim-status", "rdma-node", "event-writer"}
        assert not [task.failure for task in runner.stepped if task.failure]


def test_a_hung_loop_fails_healthz_and_a_stalled_disk_withdraws_the_devices(node):
    """Holding the ledger's lock stands in for a write that the disk does not finish."""
    clock = SteppedClock()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()

    def healthz_after(seconds):
        clock.advance(seconds)
        return http_get(f"127.0.0.1:{address[1]}", "/healthz")

    with running(node, Runner(clock), http_address=address):
        becomes(node.schedulable, {IB0, RDMA0, RDMA1})
        assert healthz_after(0) == (200, "ok\n")
        with (node.ledger.parent / "serialize.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            eventually(lambda: "loop ledger has not finished a pass" in healthz_after(10)[1])
            assert healthz_after(0)[0] == 503
            becomes(node.schedulable, set())
            assert node.withheld()[IB0]["reason"] == "LedgerUnwritable"
        becomes(lambda: healthz_after(0), (200, "ok\n"))
        becomes(node.schedulable, {IB0, RDMA0, RDMA1})
