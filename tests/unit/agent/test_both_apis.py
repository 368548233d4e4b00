"""A state machine that mixes both APIs with every fault that can make the agent refuse a pod.

Its property: an API advertises a unit only if its call would grant it, and no device ever has more
holders than shares. The agent's own parts run on a real ledger, with the Rig's stand-ins.
"""

import errno
import itertools
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dra_driver.agent.allocator import unit_gc
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger import store
from dra_driver.agent.plugins.device_plugin.service import Resource
from dra_driver.agent.publish import slices
from dra_driver.agent.watches import Pod
from dra_driver.kube.client import ApiError
from dra_driver.model import Error, Ref, device_of
from dra_driver.runtime import files
from tests.support.agent import Rig

RESOURCE = "example.com/nic"
GROUPS = {
    "solo": {},
    "trio": {"shares": 3},
    "tuned": {"trafficClass": 106},  # Its pods need NRI.
    "unfit": {"network": {"type": "ipoib"}},  # An Ethernet NIC can never have this network.
}
LIMITS = {name: terms.get("shares", 1) for name, terms in GROUPS.items()}
UNITS = ["solo", "trio-s0", "trio-s1", "trio-s2", "tuned", "unfit"]


class BothApis(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.rig = rig = Rig(Path(tempfile.mkdtemp()))
        rig.callback(shutil.rmtree, rig.directory)
        for name in GROUPS:
            rig.tree.add_nic(f"rxe_{name}", None, netdev=name, link_layer="Ethernet")
        self.kubelet, self.numbers, rig.api_pods = rig.kubelet, itertools.count(), {}
        self.prepared = {}  # The truth: each running claim's units,
        self.running = {}  # and each running pod's unit.
        self.disk_full, self.nri, self.lists_fail = False, True, False
        rig.api.before_list = self.before_list
        rig.patch(Kubelet, "pod_resources", lambda _: self.pod_resources())
        rig.patch(store, "_looks_writable", lambda _: not self.disk_full)
        rig.patch(files, "replace_all", self.replace)
        self.restart()

    def replace(self, contents, real=files.replace_all, **options):
        if self.disk_full and any("/grants/" in path for path in contents):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(contents, **options)

    def before_list(self):
        if self.lists_fail:
            raise ApiError(500, "the list failed")

    def pod_resources(self):
        listed = self.kubelet.listed
        return [each._replace(pod=Ref(namespace="ns", name=each.pod.name)) for each in listed]

    def teardown(self):
        with self.rig:
            self.disk_full = self.lists_fail = False
            for claim in list(self.prepared):
                self.agent.dra.claims.unprepare(claim.uid)
            for pod in list(self.running):
                self.end(pod)
            for _ in range(3):
                self.time_passes(unit_gc.ALLOCATE_GRACE_SECONDS)
            assert not self.agent.ledger.grants(), "a device leaked"
            assert not self.agent.ledger.damaged()
            assert not list((self.rig.directory / "cdi").glob("rdma.dra.internal-*"))

    @initialize(features=st.builds(slices.Features, taints=st.booleans()))
    def choose_cluster(self, features):
        self.features = features

    @rule()
    def restart(self):
        terms = {"resourceName": RESOURCE}
        self.rig.start(*({"name": n, "match": {"ifName": n}} | terms | GROUPS[n] for n in GROUPS))
        self.agent = self.rig.parts
        self.set_nri(self.nri)

    @rule(seconds=st.sampled_from([1, 6, 60]))
    def time_passes(self, seconds):
        self.rig.clock.advance(seconds)
        for reconcile in (
            self.agent.ledger.refresh,
            self.agent.unit_gc.reconcile,
            self.agent.claim_gc.reconcile,
        ):
            with suppress(Error):
                reconcile()
        self.rig.after(0)

    @rule(full=st.booleans())
    def set_disk(self, full):
        self.disk_full = full
        self.time_passes(0)

    @rule(connected=st.booleans())
    def set_nri(self, connected):
        self.nri = connected
        self.agent.nri.set_connected() if connected else self.agent.nri.set_disconnected("no NRI")
        self.time_passes(0)

    @rule(name=st.sampled_from(["solo", "trio"]), state=st.sampled_from(["DOWN", "ACTIVE"]))
    def set_link(self, name, state):
        self.rig.tree.nics[f"rxe_{name}"].set_state(state)
        self.time_passes(0)

    @precondition(lambda self: self.agent.ledger.grants())
    @rule(data=st.data(), lists_fail=st.booleans())
    def damage_a_grant(self, data, lists_fail):
        grant_id = data.draw(st.sampled_from(sorted(g.id for g in self.agent.ledger.grants())))
        (self.kubelet.paths.plugin_directory / f"grants/{grant_id}.json").write_text("{")
        self.lists_fail = lists_fail
        self.restart()

    @rule()
    def kubelet_forgets_what_it_listed(self):
        self.kubelet.listed = []

    def in_slices(self):
        snapshot = self.agent.monitor.snapshot
        (content,) = slices.contents(snapshot, self.agent.ledger.held(), self.features)
        return {device["name"] for device in content.devices if "taints" not in device}

    def healthy_units(self):
        resource = Resource(RESOURCE, self.agent.device_plugin._backend, is_pool=False)
        return {unit.id for unit in resource.advertised() if unit.healthy}

    def call(self, grant, advertised):
        """Makes the call, and returns whether it was granted."""
        before = advertised()
        try:
            grant()
        except Error as error:
            assert not before, f"advertised, but refused: {error}"
            return False
        return True

    @rule(units=st.lists(st.sampled_from(UNITS), min_size=1, max_size=2, unique=True))
    def prepare(self, units):
        name = f"c{next(self.numbers)}"
        claim = Ref(uid=name, namespace="ns", name=name)
        self.rig.api.add_claim(claim, units, [pod := Ref(uid=f"{name}-pod", name=name)])
        taken = set().union(*self.prepared.values())  # The scheduler knows its own claims.
        if self.call(
            lambda: self.agent.dra.claims.prepare(claim),
            lambda: set(units) <= self.in_slices() - taken,
        ):
            self.prepared[claim] = units
            self.kubelet.add_pod(pod)
        else:
            del self.rig.api.claims[name]

    @precondition(lambda self: self.prepared)
    @rule(data=st.data(), again=st.booleans())
    def prepare_again_or_unprepare(self, data, again):
        claim = data.draw(st.sampled_from(list(self.prepared)))
        if not again:
            self.agent.dra.claims.unprepare(claim.uid)
            del self.prepared[claim], self.rig.api.claims[claim.name]
        elif self.nri and self.agent.ledger.get(f"claim-{claim.uid}"):
            self.agent.dra.claims.prepare(claim)
        self.rig.after(0)

    @rule(unit=st.sampled_from(UNITS), init_container=st.booleans(), seen_early=st.booleans())
    def allocate(self, unit, init_container, seen_early):
        def grant():
            self.agent.allocator.allocate_units(RESOURCE, [unit])

        if unit in self.running.values():  # The pod's next container asks again.
            self.disk_full or grant()
        elif unit not in self.healthy_units():
            if self.in_use()[device_of(unit)] == LIMITS[device_of(unit)]:
                with pytest.raises(Error):
                    grant()
        elif self.call(grant, lambda: unit in self.healthy_units()):
            self.start_pod(unit, init_container, seen_early)

    def start_pod(self, unit, init_container, seen_early):
        name = f"p{next(self.numbers)}"
        pod = Ref(uid=name, namespace="ns", name=name)
        self.running[pod] = unit
        self.kubelet.record(RESOURCE, [unit], pod)
        if init_container:
            self.kubelet.listed.pop()
        if seen_early:  # It is in the checkpoint, but not yet on disk or in the agent's watch.
            (self.kubelet.paths.root / "pods" / pod.uid).rmdir()
            self.agent.unit_gc.reconcile()
            self.kubelet.add_pod(pod)
        self.rig.api_pods[pod.uid] = Pod(pod, False, {RESOURCE: 1})

    @precondition(lambda self: self.running)
    @rule(data=st.data(), force=st.booleans())
    def delete_pod(self, data, force):
        pod = data.draw(st.sampled_from(list(self.running)))
        if force:  # Its process runs on.
            self.rig.api_pods.pop(pod.uid, None)
            self.kubelet.listed = [each for each in self.kubelet.listed if each.pod != pod]
        else:
            self.end(pod)

    def end(self, pod):
        self.rig.api_pods.pop(pod.uid, None)
        self.kubelet.remove_pod(pod)
        del self.running[pod]

    def in_use(self):
        return Counter(
            map(device_of, itertools.chain(self.running.values(), *self.prepared.values()))
        )

    @invariant()
    def no_device_is_over_its_limit_or_missing_from_the_ledger(self):
        for device, count in self.in_use().items():
            recorded = len(self.agent.ledger.holders(device))
            assert max(count, recorded) <= LIMITS[device]
            assert count <= recorded or self.agent.ledger.damaged()


TestBothApis = BothApis.TestCase
TestBothApis.settings = settings(max_examples=120, stateful_step_count=40)
