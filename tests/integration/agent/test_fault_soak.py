"""Every kind of fault, at random. RDMA_DRA_SOAK_FAULTS sets how many; `make soak` has 10,000."""

import contextlib
import os
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.demo.hosts import write
from dra_driver.kube import cordons
from dra_driver.model import DRIVER, device_of
from tests.soak import load
from tests.soak.checker import Checker
from tests.soak.faults import FAULTS
from tests.support import networking, nri_runtime
from tests.support.node import node_config
from tests.support.waiting import becomes, eventually

COUNT = int(os.environ.get("RDMA_DRA_SOAK_FAULTS", 150))
SEED = int(os.environ.get("RDMA_DRA_SOAK_SEED", 1))
# This is a dead loop or a call that met an exception, with the lines of its traceback.
SURPRISE = re.compile(r" ERROR +(?:threads|dra\.service|_server):.*(?:\n(?!\d{4}-).*)*")


def populate(host):
    write(host.root, {"proc/sys/kernel/random/boot_id": "first"})
    for n, name in enumerate(["steady0", "steady1", "shared", "shaky0", "shaky1", "cordoned"]):
        host.add_nic(name, f"0000:2{n}:00.0", netdev=name, link_layer="Ethernet")


class Soak:
    STEADY = tuple(f"pci-0000-2{n}-00-0" for n in range(3))
    SHAKY = tuple(f"pci-0000-2{n}-00-0" for n in (3, 4))
    CORDONED = "pci-0000-25-00-0"
    NO_ANSWER = load.NO_ANSWER

    def __init__(self, node):
        self.node, self.dice, self.stop = node, random.Random(SEED), threading.Event()
        limits = dict.fromkeys((*self.STEADY, *self.SHAKY, self.CORDONED), 1) | {self.STEADY[2]: 3}
        self.checker = Checker(node.ledger, limits)
        self.kubelet_files, self._shaky = threading.Lock(), threading.Lock()
        self._given = {name: threading.Semaphore(0) for name in FAULTS}
        self._taken = threading.Semaphore(0)
        self.backups = {}
        # The range is small, so that an address that is not guarded is soon given twice.
        network = {"type": "macvlan", "subnet": f"{networking.new_prefix()}.0/27"}
        terms = {"resourceName": load.RESOURCE, "network": network}
        shared = {"name": "shared", "match": {"ifName": "shared"}, "shares": 3, **terms}
        self.config = node_config(shared, {"name": "alone", **terms})
        node.configure(self.config)
        self.runtime = nri_runtime.Runtime(node.directory / "nri.sock")
        cordons.add(node.client, node.name, self.CORDONED, "for the whole soak")
        self.start_agent()
        eventually((node.ledger.parent / "cordons.json").exists)
        eventually(lambda: (units := self.offered()) and self.CORDONED not in units)
        self.checker.cordoned.add(self.CORDONED)

    def offered(self):
        return self.node.healthy_units(load.RESOURCE) or ()

    def start_agent(self):
        """Returns once the new agent serves claims. One that has to wait gets NRI later."""
        kubelet, overlaps = self.node.kubelet, any(a.poll() is None for a in self.node.agents)
        registrations = kubelet.registrations.count(DRIVER)
        self.node.start(ready=False)
        if not overlaps:
            self.runtime.accept()
        eventually(lambda: kubelet.registrations.count(DRIVER) > registrations)

    def starting(self, *units):
        return self._shaky if device_of(units[0]) in self.SHAKY else contextlib.nullcontext()

    def give(self, name):
        """Has one of the load's threads make the fault."""
        self._given[name].release()
        taken = self._taken.acquire(timeout=120)
        assert taken, f"nothing made {name}; the agent's exit code is {self.node.agent.poll()}"

    def take(self, name):
        taken = self._given[name].acquire(blocking=False)
        if taken:
            self._taken.release()
        return taken


@pytest.mark.timeout(600 + COUNT // 2)
def test_no_grant_is_lost_doubled_or_left_and_no_address_leaks(make_node, cluster):
    soak = Soak(node := make_node(cluster, populate=populate))
    alone = [*soak.STEADY[:2], *soak.SHAKY]
    shares = [f"{soak.STEADY[2]}-s{n}" for n in range(3)]
    work = [(load.claims, unit) for unit in (*alone, *alone[:2], *shares)]
    work += [(load.units, unit) for unit in (alone[1], alone[3], *shares[1:])]
    work += [(load.cordoned, soak.CORDONED)]
    kinds = list(FAULTS)
    plan = kinds + soak.dice.choices(kinds, [w for _, w in FAULTS.values()], k=COUNT - len(kinds))
    soak.dice.shuffle(plan)
    seconds = Counter()
    with ThreadPoolExecutor(len(work)) as pool:
        jobs = [
            pool.submit(run, soak, unit, random.Random(soak.dice.random())) for run, unit in work
        ]
        try:
            for kind in plan:
                started = time.monotonic()
                FAULTS[kind][0](soak)
                seconds[kind] += time.monotonic() - started
                soak.checker.check(soak.offered())
                assert node.agent.poll() is None, kind
        finally:
            soak.stop.set()
        for job in jobs:
            job.result()

    assert node.agent.http("/healthz")[0] == 200
    surprises = [text for agent in node.agents for text in SURPRISE.findall(agent.output())]
    assert not surprises, "\n".join(surprises[:5])
    for unit in alone:  # A rival finds a grant whose unprepare was lost, sooner than the sweep.
        node.prepare(claim := node.claim(unit))
        load.unprepare(node, claim)
    becomes(node.grants, set(), timeout=180)
    becomes(lambda: networking.addresses(node), set(), timeout=180)
    assert not node.specs()
    assert soak.checker.acknowledged > COUNT / 10
    assert soak.checker.addresses > COUNT / 50
    print(f"{soak.checker.acknowledged} grants acknowledged through {dict(Counter(plan))}")
    print("Seconds for each kind:", {kind: round(n, 2) for kind, n in seconds.most_common()})
