"""Both APIs advertise a device only while their call would grant it."""

import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import networking
from tests.support.networking import roce_network
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.waiting import becomes, eventually


def test_a_device_that_a_damaged_grant_may_hold_leaves_the_slice(node):
    node.start()
    node.prepare(claim := node.claim(RDMA0))
    node.agent.kill()
    (node.ledger / f"claim-{claim.uid}.json").write_text("{")
    node.proxy.fault = lambda request: 500 if "/resourceclaims?" in request.path else None
    node.start()
    becomes(node.schedulable, {IB0, RDMA1})
    assert node.withheld()[RDMA0]["reason"] == "LedgerDamaged"
    node.proxy.fault = lambda request: None
    becomes(node.schedulable, {IB0, RDMA0, RDMA1})


def test_devices_that_need_nri_are_in_the_slice_only_while_it_is_connected(node):
    node.configure(roce_network())
    node.start()
    becomes(node.schedulable, {IB0})
    assert node.withheld()[RDMA0]["reason"] == "NriUnavailable"
    node.agent.kill()
    networking.start(node)
    becomes(node.schedulable, {IB0, RDMA0, RDMA1})


def test_links_are_monitored_while_the_disk_stalls(node):
    """Holding the ledger's lock stands in for a write that the disk does not finish."""
    node.start()
    with (node.ledger.parent / "serialize.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for nic, name in (("mlx5_0", IB0), ("mlx5_1", RDMA0)):
            node.host.nics[nic].set_state("DOWN")
            becomes(lambda name=name: node.withheld().get(name, {}).get("reason"), "LinkDown")


def test_a_slow_claim_does_not_hide_the_grant_before_it_in_its_batch(node):
    node.start()
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})
    first, slow, resume = node.claim(RDMA0), node.claim(IB0), threading.Event()
    node.proxy.fault = lambda request: request.path.endswith(slow.name) and resume.wait(60) and None
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(node.kubelet.prepare, first, slow)
        eventually(lambda: node.healthy_units(ROCE_RESOURCE) == {RDMA1})
        resume.set()
        # Had the grant shown only at the end of the batch, the slow claim would have timed out.
        assert not batch.result().claims[slow.uid].error
