"""kill -9 at random moments, under concurrent prepare and unprepare.

RDMA_DRA_SOAK_KILLS sets the length, and RDMA_DRA_SOAK_SEED the choices. `make soak` runs 200.
"""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from dra_driver.agent.ledger import format as grant_format
from dra_driver.model import DRIVER, Error
from tests.support.node import IB0, RDMA0, RDMA1
from tests.support.waiting import eventually

KILLS = int(os.environ.get("RDMA_DRA_SOAK_KILLS", 10))
SEED = int(os.environ.get("RDMA_DRA_SOAK_SEED", 1))
SHAPES = [(IB0,), (IB0,), (RDMA0,), (RDMA0, RDMA1), (RDMA1,), (IB0, RDMA1)]


def churn(node, claim, held, dice, stop):
    """Keeps `held[claim]` at what the agent last acknowledged, or None during a call."""
    calls = 0
    while not stop.is_set():
        before, held[claim] = held[claim], None
        try:
            if dice.random() < 0.5:
                error = node.prepare(claim).error
                assert not error or ("is held by" in error and not before), error
                held[claim] = not error
            else:
                assert not node.unprepare(claim).error
                held[claim] = False
        except (grpc.RpcError, Error):
            break
        calls += 1
        time.sleep(dice.random() * 0.03)  # or no claim would ever be at rest when the kill comes
    return calls


def check(node, held):
    grants = [grant_format.decode(path.read_bytes()) for path in node.ledger.glob("*.json")]
    recorded = {grant.claim for grant in grants}
    for claim, acknowledged in held.items():
        assert acknowledged in (None, claim in recorded), f"{claim} was lost or came back"
    devices = [granted.device.name for grant in grants for granted in grant.holdings]
    assert len(devices) == len(set(devices)), "a device was granted twice"
    assert node.grants() == {f"{grant.id}.json" for grant in grants}
    specs = set(node.specs())
    assert specs == {f"{DRIVER}-{grant.id}.json" for grant in grants}
    return {claim: claim in recorded for claim in held}


@pytest.mark.timeout(300 + 10 * KILLS)
def test_no_acknowledged_grant_is_lost_or_doubled_and_no_file_is_left(node):
    dice = random.Random(SEED)
    held = {node.claim(*shape): False for shape in SHAPES}
    calls = 0
    for round_number in range(1, KILLS + 2):
        node.start("--mode=both", ready=False)
        eventually(lambda n=round_number: node.kubelet.registrations.count(DRIVER) >= n)
        held = check(node, held)
        if round_number > KILLS:
            break
        stop = threading.Event()
        with ThreadPoolExecutor(len(held)) as pool:
            workers = [
                pool.submit(churn, node, c, held, random.Random(dice.random()), stop) for c in held
            ]
            time.sleep(0.05 + dice.random() * 0.4)
            node.agent.kill()
            stop.set()
            calls += sum(worker.result() for worker in workers)

    for claim in held:
        node.unprepare(claim)
    check(node, dict.fromkeys(held, False))
    assert calls > KILLS
    print(f"{KILLS} kills, {calls} acknowledged calls")
