"""The agent's answers to `diagnose`. Stand-ins play RDMA netlink, /proc and the API server."""

import errno
import json
import threading
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest

from dra_driver.agent.fabric.inspection import readings
from dra_driver.agent.fabric.inspection.holdings import Holding
from dra_driver.agent.fabric.inspection.inspector import Inspector
from dra_driver.agent.watches import Pod
from dra_driver.demo.hosts import write
from dra_driver.fabric import documents
from dra_driver.fabric.inspections import MAX_QUEUE_PAIRS, InspectionRequest, QpState, QueuePair
from dra_driver.fabric.probe.pinger import ProbeResult
from dra_driver.host import processes
from dra_driver.host.net import netlink, netns
from dra_driver.host.rdma.verbs import REGION_BYTES
from dra_driver.model import Network, Ref
from tests.support.hosts import ETHERNET, add_rails
from tests.unit.agent.test_fabric_loop import ADDRESS, NIC, Loop

RC, UD, RTS, ERR = 2, 4, 3, 6
SCHEMA = json.loads((Path(__file__).parents[3] / "api/rdma-node.schema.json").read_text())
NETLINK_RDMA, PROBER = 20, 7


class StandInKernel:
    """Answers as nldev does, with the numbers of rdma/rdma_netlink.h."""

    def __init__(self):
        self.queue_pairs, self.regions, self.dumps = [], [], 0
        self.before_dump, self.region_bytes = lambda: None, 4096

    def add(self, number, kind=RC, state=RTS, step=0, owner=None):
        self.queue_pairs.append((number, kind, state, step, owner))

    def ask(self, family, kind, flags, body):
        if family != NETLINK_RDMA:
            return []
        command = kind & 0x3FF
        if command == 1:
            return [netlink.pack({1: netlink.u32(n), 2: b"rail%d\0" % n}) for n in range(2)]
        if command == 13:
            return [self._table(40, {45: self.region_bytes}, owner) for owner in self.regions]
        self.before_dump()
        self.dumps += 1
        return [
            self._table(
                19,
                {
                    21: n,
                    22: n + 100,
                    23: 7654321,
                    24: 1234567 + step * self.dumps,
                    26: k,
                    27: state,
                },
                owner,
            )
            for n, k, state, step, owner in self.queue_pairs
        ]

    def _table(self, table, numbers, owner):
        entry = {key: netlink.u32(value) for key, value in numbers.items()}
        if owner:
            entry |= {29: owner} if isinstance(owner, bytes) else {28: netlink.u32(owner)}
        return netlink.pack({table: netlink.pack({table + 1: netlink.pack(entry)})})


class Node(Loop):
    def __init__(self, rig):
        super().__init__(rig)
        self.kernel, self.visible, self.writes = StandInKernel(), {PROBER: "0::/agent\n"}, 0
        self.item = {"metadata": {"resourceVersion": "0"}, "spec": {}}
        rig.patch(netlink, "ask", self.kernel.ask)
        rig.patch(netns, "has_host", lambda _: True)
        rig.patch(processes, "cgroups_of", self.visible.get)
        rig.patch(readings, "_TIMEOUT_SECONDS", 200)
        rig.patch(readings, "_SCAN_SECONDS", 200)
        rig.api.apply = self._apply

    def start(self, *groups):
        super().start(*groups)
        self.inspector = Inspector(self.fabric)

    def _apply(self, _, body, *__):
        self.writes += 1
        status = json.loads(json.dumps(body["status"]))
        jsonschema.validate(
            status.get("inspections", {}),
            SCHEMA["properties"]["status"]["properties"]["inspections"],
        )
        self.item |= {"metadata": {"resourceVersion": str(self.writes)}, "status": status}

    def give(self, number, **fields):
        self.hold(number, **fields)
        ledger = self.rig.parts.ledger
        ledger.put(replace(ledger.get(f"claim-{number}"), pods=(Ref(uid=f"u-{number}"),)))

    def run(self, pid, uid, opens="uverbs0", state="S"):
        cgroup = f"0::/kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice/cri-1.scope\n"
        directory = self.rig.tree.root / f"proc/{pid}"
        write(directory, {"cgroup": cgroup, "stat": f"{pid} (a) T (b) {state} 1 1"})
        (directory / "fd").mkdir()
        (directory / "fd/3").symlink_to(f"/dev/infiniband/{opens}" if opens else "/data/uverbs0")
        return cgroup

    def passes(self):
        self.inspector.reconcile()
        self.rig.clock.advance(0.25)
        self.fabric.publisher.reconcile()

    def ask(self, *uids, version=1):
        name, request = f"r{self.writes}", InspectionRequest(version, uids)
        self.item["spec"] = {"inspections": {name: documents.write_inspection_request(request)}}
        self.passes()
        return documents.read_inspection(self.item["status"], name)

    def nic(self, uid="u-1"):
        return self.ask(uid).pods[uid].nics[NIC]


@pytest.fixture
def node(rig, tree):
    add_rails(tree, 2, **ETHERNET)
    made = Node(rig)
    made.start()
    made.give(1)
    return made


def test_an_only_holder_gets_its_connections_without_the_kernel_s_or_the_prober_s(node):
    node.run(100, "u-1")
    node.kernel.add(17)
    node.kernel.add(18, step=5)
    node.kernel.add(19, state=ERR)
    node.kernel.add(20, owner=b"nvme_rdma\0")
    node.kernel.add(21, kind=UD, owner=PROBER)
    node.kernel.regions = [None]
    nic = node.nic()
    assert nic.queue_pairs == (
        QueuePair(19, 119, QpState.ERR),
        QueuePair(18, 118, QpState.RTS, sent=True),
        QueuePair(17, 117, QpState.RTS),
    )
    assert (nic.nic, nic.rdma_device, nic.driver, nic.rail) == (NIC, "rail0", "mlx5_core", "0")
    assert (nic.network, nic.problem, nic.stopped) == ("10.0.1.0/24", "", False)
    assert (nic.only_holder, nic.attributed, nic.opened, nic.memory_regions) == (True,) * 4
    assert not any(secret in json.dumps(node.item) for secret in ("12345", "7654321"))


def test_a_pod_that_has_only_opened_its_nic_is_not_given_the_prober_s_memory_region(node):
    node.run(100, "u-1")
    node.kernel.regions, node.kernel.region_bytes = [None], REGION_BYTES
    nic = node.nic()
    assert nic.opened and not nic.memory_regions


def test_a_pod_that_does_no_rdma_is_not_given_the_prober_s_memory_region(node):
    node.run(100, "u-1", opens="")
    node.kernel.regions = [PROBER, None, b"ib_core\0"]
    nic = node.nic()
    assert (nic.opened, nic.memory_regions, nic.attributed, nic.problem) == (False, False, True, "")


@pytest.mark.parametrize(("opens", "stopped"), [("uverbs0", True), ("uverbs1", False)])
def test_a_stopped_process_counts_only_for_the_nic_that_it_has_open(node, opens, stopped):
    node.run(100, "u-1")
    node.run(101, "u-1", opens, state="T")
    assert node.nic().stopped is stopped


def test_on_a_shared_nic_only_a_visible_pid_attributes_a_queue_pair(node):
    node.give(2)
    node.give(3)
    cgroups = {100: node.run(100, "u-1"), 200: node.run(200, "u-2")}
    node.run(300, "u-3", opens="")
    node.kernel.add(17)
    node.kernel.add(18)
    nic = node.nic()
    assert (nic.only_holder, nic.attributed, len(nic.queue_pairs)) == (False, False, 2)
    assert node.nic("u-3").queue_pairs == ()
    node.visible |= cgroups
    node.kernel.queue_pairs.clear()
    node.kernel.add(17, owner=100)
    node.kernel.add(18, owner=200)
    nic = node.nic()
    assert (nic.attributed, [each.number for each in nic.queue_pairs]) == (True, [17])


def test_a_user_of_the_nic_that_does_not_hold_it_leaves_its_queue_pairs_in_doubt(node):
    node.run(100, "u-1")
    node.run(200, "privileged")
    node.kernel.add(17, state=ERR)
    nic = node.nic()
    assert (nic.only_holder, nic.attributed) == (True, False)


def test_what_cannot_be_seen_is_a_problem_and_not_an_idle_nic(node):
    assert "no process of the pod" in node.nic().problem
    node.run(100, "u-1")

    def fail():
        raise OSError(errno.EIO, "Input/output error")

    node.kernel.before_dump = fail
    nic = node.nic()
    assert nic.problem == "its queue pairs cannot be read: Input/output error"


def test_a_stuck_driver_gets_one_read_and_the_request_its_answer(node):
    node.rig.patch(readings, "_TIMEOUT_SECONDS", 0.2)
    entered, release = [], threading.Event()
    node.kernel.before_dump = lambda: (entered.append(1), release.wait())
    try:
        assert "did not answer" in node.nic().problem
        assert "did not answer" in node.nic().problem
        assert len(entered) <= 1
    finally:
        release.set()


def test_queue_pairs_are_read_once_for_a_request_whose_answer_goes_with_it(node):
    node.run(100, "u-1")
    node.kernel.add(17)
    node.passes()
    assert node.kernel.dumps == 0
    assert node.ask("u-1", "stranger").pods["stranger"].nics == {}
    writes = node.writes
    node.passes()
    node.inspector = Inspector(node.fabric)  # as after a restart
    node.fabric.publisher.answer({})
    node.passes()
    assert (node.kernel.dumps, node.writes) == (2, writes)
    node.item["spec"] = {}
    node.passes()
    assert "inspections" not in node.item["status"]


def test_an_answer_does_not_wait_for_a_spent_write_budget(node):
    for n in range(40):
        node.prober.results[NIC] = ProbeResult(ADDRESS, outage_id=str(n))
        node.fabric.reconcile()
        node.passes()
    assert node.writes < 40
    assert node.ask("u-1")


def test_an_answer_is_bounded_and_keeps_the_failed_queue_pairs(node):
    node.give(2, kernel_name="rail1")
    for number in range(1, MAX_QUEUE_PAIRS + 1):
        node.kernel.add(number, state=ERR if number == MAX_QUEUE_PAIRS else RTS)
    nics = [nic for pod in node.ask("u-1", "u-2").pods.values() for nic in pod.nics.values()]
    half = MAX_QUEUE_PAIRS // 2
    assert [(len(nic.queue_pairs), nic.omitted) for nic in nics] == [(half, half)] * 2
    assert {nic.queue_pairs[0].state for nic in nics} == {QpState.ERR}


def test_a_request_of_another_version_is_told_so(node):
    assert "another release" in node.ask("u-1", version=2).problem


def test_a_pool_s_pod_holds_all_of_the_pool_s_nics(rig, tree):
    add_rails(tree, 2, **ETHERNET)
    pool = {"resourceName": "hca", "rdmaHcaMax": 4, "selectors": {"vendors": ["15b3"]}}
    rig.config = rig.directory / "config"
    rig.config.write_text(json.dumps({"configList": [pool]}))
    rig.api_pods = {"u-1": Pod(Ref(uid="u-1"), False, {"rdma/hca": 1})}
    node = Node(rig)
    node.start()
    node.run(100, "u-1")
    nics = node.ask("u-1").pods["u-1"].nics.values()
    assert [(nic.only_holder, nic.opened) for nic in nics] == [(True, True), (True, False)]


def test_a_pod_s_network_is_its_own_and_not_its_port_s(node):
    [(_, granted)] = node.rig.parts.ledger.holders(NIC)
    bare = Holding(granted.device, replace(granted, attachment=None))
    assert bare.network("10.9.0.0/24", on_host_network=True) == "10.9.0.0/24"
    assert bare.network("10.9.0.0/24", on_host_network=False) == ""
    device = replace(granted.device, attributes={"linkLayer": "InfiniBand"})
    child = Holding(device, replace(granted, network=Network(type="ipoib", pkey=0x12)))
    assert child.network("ib:fe80/0xffff", on_host_network=False) == "ib:fe80/0x8012"
