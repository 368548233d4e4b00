"""A state machine on the agent's own wiring, with networks, overlapping calls and driver reloads.

The parts are built as `rdma-dra node` builds it, and its loops are stepped by hand. The stand-ins
are a dictionary for the API server, a set for the kernel's netdevs, and the kubelet's files.
"""

import dataclasses
import itertools
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from dra_driver.agent.allocator import cdi
from dra_driver.agent.allocator.cdi import Specs
from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.agent.plugins.device_plugin.service import Resource
from dra_driver.demo.hosts import write
from dra_driver.health import holder_health
from dra_driver.model import Error, Ref, Sandbox, device_of
from tests.support import hosts
from tests.support.agent import Rig

RESOURCE = "example.com/nic"
SOLO, PAIR = "pci-0000-20-00-0", "pci-0000-21-00-0"
LIMITS = {SOLO: 1, PAIR: 2}
UNITS = [SOLO, f"{PAIR}-s0", f"{PAIR}-s1"]


@dataclasses.dataclass
class Pod:
    ref: Ref
    unit: str
    node: str  # This is the uverbs node that its container started with.
    claim: Ref | None = None

    @property
    def sandbox(self):
        return Sandbox(id=self.ref.uid, pod=self.ref, netns=self.ref.uid)


class WholeAgent(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.rig = rig = Rig(Path(tempfile.mkdtemp()))
        rig.callback(shutil.rmtree, rig.directory)
        self.tree, self.kubelet, self.api = rig.tree, rig.kubelet, rig.api
        hosts.add_rails(self.tree, 2, **hosts.ETHERNET)
        write(self.tree.root, {"proc/sys/kernel/random/boot_id": "the-only-boot"})
        self.numbers = {"rail0": 0, "rail1": 1}
        network = {"type": "macvlan", "subnet": "10.1.0.0/28"}
        self.groups = [
            {"name": f"g{n}", "match": {"ifName": f"rail{n}"}, "shares": n + 1}
            | {"resourceName": RESOURCE, "network": network}
            for n in (0, 1)
        ]
        self.pods, self.ids, self.netdevs, self.namespaces = [], itertools.count(), set(), set()
        for target, name, value in (
            (Interfaces, "namespace", lambda _, box: box.id if box.id in self.namespaces else None),
            (Interfaces, "on_host_network", lambda *_: False),
            (Interfaces, "enter", lambda _, *rest: self.enter(*rest)),
            (
                Interfaces,
                "leave",
                lambda _, __, had, tag: self.netdevs.discard((had.sandbox.id, tag)) or True,
            ),
            (Interfaces, "may_have_lost", lambda *_: True),
            (
                Interfaces,
                "lost_interface",
                lambda _, __, had, tag: (had.sandbox.id, tag) not in self.netdevs,
            ),
        ):
            rig.patch(target, name, value)
        self.restart()

    def enter(self, granted, attachment, tag):
        self.netdevs.add((attachment.sandbox.id, tag))
        return dataclasses.replace(attachment, ready=True, interface="net1")

    def teardown(self):
        with self.rig:
            for pod in list(self.pods):
                self.end(pod)
            for _ in range(3):
                self.time_passes(80)
            assert not self.agent.ledger.grants(), "a grant was left"
            assert not self.api.addresses, "an address leaked"
            assert not self.netdevs, "a netdev was left"

    @rule()
    def restart(self):
        self.rig.start(*self.groups)
        self.agent = agent = self.rig.parts
        self.claims, self.sandboxes = agent.dra.claims, agent.sandboxes
        self.resource = Resource(RESOURCE, agent.device_plugin._backend, is_pool=False)
        agent.nri.set_connected()
        agent.unit_gc.reconcile()
        agent.ipam.audit()
        self.sandboxes.synchronized(pod.sandbox for pod in self.pods)

    @rule(seconds=st.sampled_from([1, 6, 80]))
    def time_passes(self, seconds):
        self.rig.after(seconds)
        self.agent.unit_gc.reconcile()
        self.sandboxes.repair()
        self.agent.ipam.release_unused()
        for pod in self.pods:
            assert any(box == pod.ref.uid for box, _ in self.netdevs), "an interface stayed away"

    @rule(swap=st.booleans())
    def reload_driver(self, swap):
        if swap:
            self.numbers = {name: 1 - number for name, number in self.numbers.items()}
        hosts.reload_driver(self.tree, self.numbers)
        self.netdevs.clear()
        self.agent.monitor.scanner.rescan_soon()
        self.rig.after(0)

    @rule(
        unit=st.sampled_from(UNITS),
        trouble=st.sampled_from(["none", "cancelled", "stalled", "retried", "unprepared"]),
        lands=st.booleans(),
    )
    def prepare(self, unit, trouble, lands):
        pod, claim = self.new_ref(), self.new_ref()
        self.api.add_claim(claim, [unit], [pod])
        waiting = [trouble != "cancelled"]

        def call(wanted):
            with suppress(Error):
                grant = self.claims.prepare(claim, wanted)
                assert wanted(), "a call that nobody waits for made a grant"
                self.start(Pod(pod, unit, grant.holdings[0].device.uverbs.path, claim))

        def meanwhile():
            waiting[0] = False
            if trouble == "retried":
                call(lambda: True)
            elif trouble == "unprepared":
                self.claims.unprepare(claim.uid)
            return lands

        self.api.stall = None if trouble in ("none", "cancelled") else meanwhile
        call(lambda: waiting[0])
        self.api.stall = None

    @rule(unit=st.sampled_from(UNITS))
    def allocate(self, unit):
        if any(pod.unit == unit and not pod.claim for pod in self.pods):
            return
        if next(each.healthy for each in self.resource.advertised() if each.id == unit):
            (grant,) = self.agent.allocator.allocate_units(RESOURCE, [unit])
            self.kubelet.record(RESOURCE, [unit], pod := self.new_ref())
            self.start(Pod(pod, unit, grant.holdings[0].device.uverbs.path))

    def start(self, pod):
        name = device_of(pod.unit)
        assert pod.node == self.node_of(name), "a container got another NIC's node"
        others = (each for each in self.pods if device_of(each.unit) != name)
        assert all(each.node != pod.node for each in others), "another pod can open this NIC"
        self.kubelet.add_pod(pod.ref)
        self.pods.append(pod)
        self.namespaces.add(pod.ref.uid)
        self.sandboxes.started(pod.sandbox)
        grants = self.sandboxes.grants_of(pod.sandbox)
        self.sandboxes.reserve(pod.sandbox, grants)
        self.sandboxes.attach(pod.sandbox, grants)

    @precondition(lambda self: any(pod.claim for pod in self.pods))
    @rule(data=st.data())
    def an_abandoned_unprepare_arrives_late(self, data):
        pod = data.draw(st.sampled_from([pod for pod in self.pods if pod.claim]))
        with suppress(Error):
            self.claims.unprepare(pod.claim.uid, lambda: False)

    @precondition(lambda self: self.pods)
    @rule(data=st.data(), late_attach=st.booleans())
    def delete_pod(self, data, late_attach):
        self.end(data.draw(st.sampled_from(self.pods)), late_attach)

    def end(self, pod, late_attach=False):
        self.pods.remove(pod)
        if pod.claim:
            attachments, attacks = self.agent.attachments, [late_attach]

            def detach(grant_id, real=attachments.detach, **options):
                real(grant_id, **options)
                if attacks and attacks.pop():
                    attachments.attach(grant_id, 0, pod.sandbox, lambda: True)

            with mock.patch.object(attachments, "detach", detach):
                self.claims.unprepare(pod.claim.uid)
            assert all(box != pod.ref.uid for box, _ in self.netdevs), "a netdev has no grant"
        self.sandboxes.detach(pod.sandbox, self.sandboxes.stopped(pod.sandbox))
        self.namespaces.remove(pod.ref.uid)
        self.kubelet.remove_pod(pod.ref)

    def new_ref(self):
        name = f"x{next(self.ids)}"
        return Ref(uid=name, namespace="ns", name=name)

    def node_of(self, name):
        return f"/dev/infiniband/uverbs{self.numbers['rail0' if name == SOLO else 'rail1']}"

    @invariant()
    def every_pod_has_a_grant_within_the_limit_and_is_told_of_a_reload(self):
        for name, count in Counter(device_of(pod.unit) for pod in self.pods).items():
            assert count <= LIMITS[name]
        snapshot, addresses = self.agent.monitor.snapshot, []
        for pod in self.pods:
            grant = self.agent.ledger.get(
                f"claim-{pod.claim.uid}" if pod.claim else f"unit-{pod.unit}"
            )
            assert grant, "an acknowledged grant was lost"
            (granted,), name = grant.holdings, device_of(pod.unit)
            addresses.append(granted.address.partition("/")[0])
            fault = holder_health.failure(grant, granted, snapshot.states[name], snapshot.boot)
            if pod.node != self.node_of(name):
                assert fault and fault.reason == "Replaced"
        assert len(set(addresses)) == len(addresses)
        assert self.api.addresses.keys() >= set(addresses)


TestWholeAgent = WholeAgent.TestCase
TestWholeAgent.settings = settings(max_examples=40, stateful_step_count=30)


@pytest.fixture
def machine():
    machine = WholeAgent()
    with machine.rig:
        yield machine


def test_a_claim_that_is_prepared_during_a_repair_keeps_its_grant(machine):
    (machine.kubelet.paths.plugin_directory / "grants/claim-x1.json").write_text("{")
    machine.restart()

    machine.api.before_list = lambda: machine.prepare(SOLO, "none", False)
    machine.agent.claim_gc.reconcile()
    assert machine.pods
    assert machine.agent.ledger.get("claim-x1")


def test_a_driver_reload_during_a_prepare_leaves_grant_and_spec_alike(machine, monkeypatch):
    def write(*arguments, real=Specs.write):
        machine.reload_driver(swap=True)
        real(*arguments)

    monkeypatch.setattr(Specs, "write", write)
    machine.start = machine.pods.append
    machine.prepare(SOLO, "none", False)
    grant = machine.agent.ledger.get("claim-x1")
    nodes, _ = machine.kubelet.container(cdi.device_ids(grant))
    assert nodes[0] == grant.holdings[0].device.uverbs.path


def test_a_detach_keeps_what_was_written_during_its_kernel_call(machine, monkeypatch):
    machine.prepare(SOLO, "none", False)
    ledger = machine.agent.ledger

    def leave(*_):
        grant = ledger.get("claim-x1")
        restarted = dataclasses.replace(grant.holdings[0], restarted=("main",))
        ledger.put(dataclasses.replace(grant, holdings=(restarted,)))
        return True

    monkeypatch.setattr(Interfaces, "leave", leave)
    machine.agent.attachments.detach("claim-x1")
    (granted,) = ledger.get("claim-x1").holdings
    assert (granted.attachment, granted.restarted) == (None, ("main",))
