"""A state machine on the agent's own wiring, with networks, overlapping calls and driver reloads.

The Agent is built as `rdma-dra node` builds it, and its loops are stepped by hand. The stand-ins
are a dictionary for the API server, a set for the kernel's netdevs, and the kubelet's files.
"""

import dataclasses
import itertools
import json
import shutil
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.main import Agent, Options
from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.agent.plugins.nri.connection import Status
from dra_driver.demo.hosts import HostTree, write
from dra_driver.demo.kubelet import StandInKubelet
from dra_driver.health import holder_health
from dra_driver.kube.client import CLAIMS, IP_ADDRESSES, ApiError
from dra_driver.model import DRIVER, Error, Ref, Sandbox, device_of
from dra_driver.runtime.threads import Supervisor
from tests.support import hosts
from tests.support.node import node_config

RESOURCE = "example.com/nic"
SOLO, PAIR = "pci-0000-20-00-0", "pci-0000-21-00-0"
LIMITS = {SOLO: 1, PAIR: 2}
UNITS = [SOLO, f"{PAIR}-s0", f"{PAIR}-s1"]


class Api:
    """`stall` runs once in the middle of a write, which then lands or not, and gets no answer."""

    def __init__(self):
        self.claims, self.addresses, self.stall = {}, {}, None

    def find(self, resource, name, namespace=""):
        return self.claims.get(name) if resource is CLAIMS else None

    def list(self, resource, **_):
        return list(self.addresses.values()) if resource is IP_ADDRESSES else []

    def create(self, _, body):
        name = body["metadata"]["name"]
        stall, self.stall = self.stall, None
        if name in self.addresses:
            raise ApiError(409, "taken")
        if not stall or stall():
            self.addresses.setdefault(name, body | {"metadata": body["metadata"] | {"uid": name}})
        if stall:
            raise ApiError(0, "no answer")

    def delete(self, _, name, **preconditions):
        self.addresses.pop(name, None)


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
        self.stack = ExitStack()
        self.directory = Path(tempfile.mkdtemp())
        self.stack.callback(shutil.rmtree, self.directory)
        self.tree = HostTree(self.directory / "host")
        hosts.add_rails(self.tree, 2, **hosts.ETHERNET)
        write(self.tree.root, {"proc/sys/kernel/random/boot_id": "the-only-boot"})
        self.numbers = {"rail0": 0, "rail1": 1}
        network = {"type": "macvlan", "subnet": "10.1.0.0/28"}
        groups = [
            {"name": f"g{n}", "match": {"ifName": f"rail{n}"}, "shares": n + 1}
            | {"resourceName": RESOURCE, "network": network}
            for n in (0, 1)
        ]
        (self.directory / "config").write_text(json.dumps(node_config(*groups)))
        self.kubelet = StandInKubelet(self.directory / "k", self.directory / "cdi")
        self.kubelet.write_checkpoint()
        self.api, self.pods, self.ids = Api(), [], itertools.count()
        self.netdevs, self.namespaces, self.skew = set(), set(), 0
        for target, name, value in (
            (time, "time", lambda real=time.time: real() + self.skew),
            (time, "monotonic", lambda real=time.monotonic: real() + self.skew),
            (Agent, "_connect", lambda _: self.api),
            (Status, "problem", property(lambda _: "", lambda *_: None)),
            (Kubelet, "_list", lambda _: []),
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
            self.stack.enter_context(mock.patch.object(target, name, value, create=True))
        self.agent = None
        self.restart()

    def enter(self, granted, attachment, tag):
        self.netdevs.add((attachment.sandbox.id, tag))
        return dataclasses.replace(attachment, ready=True, interface="net1")

    def teardown(self):
        with self.stack:
            for pod in list(self.pods):
                self.end(pod)
            for _ in range(3):
                self.time_passes(80)
            assert not self.agent._ledger.grants(), "a grant was left"
            assert not self.api.addresses, "an address leaked"
            assert not self.netdevs, "a netdev was left"
            self.agent._ledger.close()

    @rule()
    def restart(self):
        if self.agent:
            self.agent._ledger.close()
        paths = {"kubelet_dir": "k", "cdi_dir": "cdi", "nri_socket": "nri", "config": "config"}
        options = Options(
            **{flag: self.directory / name for flag, name in paths.items()},
            **dict.fromkeys(("kubeconfig", "http_address")),
            **{"node_name": "n", "mode": "both", "unlimited_memlock": True, "use_cdi": False},
            host_root=self.tree.root,
        )
        self.agent = agent = Agent(options, Supervisor())
        agent._pods._asked.set()
        self.claims, self.sandboxes = agent._dra.claims, agent._networking.sandboxes
        self.units = agent._device_plugin._backend.units
        agent._monitor.read_first()
        agent._releaser.reconcile(first=True)
        agent._specs.sync(with_pools=False)
        agent._networking.ipam.audit()
        self.sandboxes.synchronized(pod.sandbox for pod in self.pods)

    @rule(seconds=st.sampled_from([1, 6, 80]))
    def time_passes(self, seconds):
        self.skew += seconds
        self.agent._monitor.refresh(linger=60)
        self.agent._releaser.reconcile()
        self.sandboxes.repair()
        self.agent._networking.ipam.release_unused()
        for pod in self.pods:
            assert any(box == pod.ref.uid for box, _ in self.netdevs), "an interface stayed away"

    @rule(swap=st.booleans())
    def reload_driver(self, swap):
        if swap:
            self.numbers = {name: 1 - number for name, number in self.numbers.items()}
        hosts.reload_driver(self.tree, self.numbers)
        self.netdevs.clear()
        self.agent._monitor.rescan_soon()
        self.agent._monitor.refresh(linger=60)

    @rule(
        unit=st.sampled_from(UNITS),
        trouble=st.sampled_from(["none", "cancelled", "stalled", "retried", "unprepared"]),
        lands=st.booleans(),
    )
    def prepare(self, unit, trouble, lands):
        pod, claim = self.new_ref(), self.new_ref()
        result = {"request": "r", "driver": DRIVER, "pool": "n", "device": unit}
        self.api.claims[claim.name] = {
            "metadata": {"uid": claim.uid, "namespace": "ns", "name": claim.name},
            "status": {
                "allocation": {"devices": {"results": [result]}},
                "reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.uid}],
            },
        }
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
        if next(each.healthy for each in self.units.advertised(RESOURCE) if each.id == unit):
            (grant,) = self.units.allocate(RESOURCE, [unit])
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
            attachments, attacks = self.agent._networking.attachments, [late_attach]

            def detach(grant_id, real=attachments.detach, **options):
                real(grant_id, **options)
                if attacks and attacks.pop():
                    attachments.attach(grant_id, pod.sandbox, lambda: True)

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
    def every_pod_is_on_the_books_within_the_limit_and_is_told_the_truth(self):
        for name, count in Counter(device_of(pod.unit) for pod in self.pods).items():
            assert count <= LIMITS[name]
        snapshot, addresses = self.agent._monitor.snapshot, []
        for pod in self.pods:
            grant = self.agent._ledger.get(
                f"claim-{pod.claim.uid}" if pod.claim else f"unit-{pod.unit}"
            )
            assert grant, "an acknowledged grant was lost"
            (granted,), name = grant.holdings, device_of(pod.unit)
            addresses.append(granted.address.partition("/")[0])
            fault = holder_health.fault(grant, granted, snapshot.states[name], snapshot.boot)
            if pod.node != self.node_of(name):
                assert fault and fault.reason == "Replaced"
        assert len(set(addresses)) == len(addresses)
        assert self.api.addresses.keys() >= set(addresses)


TestWholeAgent = WholeAgent.TestCase
TestWholeAgent.settings = settings(max_examples=40, stateful_step_count=30)
