"""A state machine that mixes both APIs, pod exits, link faults and restarts.

The agent's own parts run here on a real ledger. The API server is a dictionary, the kubelet is its
files, and the clock is made up.
"""

import itertools
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from dra_driver.agent.allocator import unit_gc
from dra_driver.agent.allocator.allocate import Units
from dra_driver.agent.allocator.cdi import Specs
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.pod_watch import Pod
from dra_driver.agent.plugins.dra.prepare import Claims
from dra_driver.agent.plugins.nri.networking import Networking
from dra_driver.agent.publish import slices
from dra_driver.demo.hosts import HostTree
from dra_driver.demo.kubelet import StandInKubelet
from dra_driver.host.discovery import Host
from dra_driver.model import DRIVER, Error, Ref, device_of
from tests.support.node import node_config

RESOURCE = "example.com/nic"
LIMITS = {"solo": 1, "trio": 3}
UNITS = ["solo", "trio-s0", "trio-s1", "trio-s2"]


class BothApis(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        tree = HostTree(self.directory / "host")
        for name in LIMITS:
            tree.add_nic(f"rxe_{name}", None, netdev=name, link_layer="Ethernet")
        groups = [
            {"name": n, "match": {"ifName": n}, "shares": s, "resourceName": RESOURCE}
            for n, s in LIMITS.items()
        ]
        (self.directory / "config").write_text(json.dumps(node_config(*groups)))
        self.kubelet = StandInKubelet(self.directory / "k", self.directory / "cdi")
        self.kubelet.write_checkpoint()
        self.numbers = itertools.count()
        self.api_claims, self.api_pods = {}, {}
        self.prepared = {}  # the truth: each running claim's units
        self.running = {}  # and each running pod's unit
        self.now = 1000.0
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        self.patches = [
            mock.patch("dra_driver.agent.allocator.unit_gc.time", clock),
            mock.patch("dra_driver.agent.allocator.allocate.time", clock),
            mock.patch.object(Kubelet, "pod_resources", lambda _: self.pod_resources()),
        ]
        for patch in self.patches:
            patch.start()
        self.ledger = None
        self.restart()

    def teardown(self):
        try:
            for claim in list(self.prepared):
                self.claims.unprepare(claim.uid)
            for pod in list(self.running):
                self.end(pod)
            for _ in range(3):
                self.time_passes(unit_gc.ALLOCATE_GRACE_SECONDS)
            assert not self.ledger.grants(), "a device leaked"
            assert not list((self.directory / "cdi").glob("*"))
        finally:
            for patch in self.patches:
                patch.stop()
            self.ledger.close()
            shutil.rmtree(self.directory)

    def pod_resources(self):
        return [
            each._replace(pod=Ref(namespace="ns", name=each.pod.name))
            for each in self.kubelet.listed
        ]

    @rule()
    def restart(self):
        if self.ledger:
            self.ledger.close()
        paths = self.kubelet.paths
        self.ledger = ledger = Ledger(paths.plugin_directory)
        self.monitor = monitor = Monitor(
            Host(self.directory / "host"), ConfigFile(self.directory / "config"), ledger
        )
        monitor.read_first()
        specs = Specs(self.directory / "cdi", monitor, ledger)
        client = SimpleNamespace(find=lambda _, name, namespace: self.api_claims.get(name))
        networking = Networking(
            client=None,
            node_name="n",
            host_root=self.directory / "host",
            nri_socket=self.directory / "nri.sock",
            memlock=True,
            monitor=monitor,
            ledger=ledger,
            kubelet=paths,
        )
        self.claims = Claims(
            attachments=networking.attachments,
            client=client,
            node_name="n",
            monitor=monitor,
            ledger=ledger,
            specs=specs,
            kubelet=paths,
        )
        self.units = Units(monitor, ledger)
        self.holders = unit_gc.UnitReleaser(
            monitor, ledger, paths, SimpleNamespace(by_uid=lambda: dict(self.api_pods))
        )
        self.holders.reconcile(first=True)
        specs.sync(with_pools=False)

    @rule()
    def kubelet_forgets_what_it_listed(self):
        self.kubelet.listed = []

    @rule(seconds=st.sampled_from([1, 6, 60]))
    def time_passes(self, seconds):
        self.now += seconds
        self.holders.reconcile()

    @rule(units=st.lists(st.sampled_from(UNITS), min_size=1, max_size=2, unique=True))
    def prepare(self, units):
        name = f"c{next(self.numbers)}"
        ref = Ref(uid=name, namespace="ns", name=name)
        results = [
            {"request": "r", "driver": DRIVER, "pool": "n", "device": unit} for unit in units
        ]
        metadata = {"uid": name, "namespace": "ns", "name": name}
        self.api_claims[name] = {
            "metadata": metadata,
            "status": {"allocation": {"devices": {"results": results}}},
        }
        (content,) = slices.contents(self.monitor.snapshot, self.ledger.held(), slices.Features())
        free = {device["name"] for device in content.devices}.difference(*self.prepared.values())
        try:
            self.claims.prepare(ref)
            self.prepared[ref] = units
        except Error:
            assert not free.issuperset(units), "the scheduler's choice was refused"

    @precondition(lambda self: self.prepared)
    @rule(data=st.data(), again=st.booleans())
    def prepare_again_or_unprepare(self, data, again):
        claim = data.draw(st.sampled_from(list(self.prepared)))
        if again:
            self.claims.prepare(claim)
        else:
            self.claims.unprepare(claim.uid)
            del self.prepared[claim]

    @rule(unit=st.sampled_from(UNITS), init_container=st.booleans(), seen_early=st.booleans())
    def allocate(self, unit, init_container, seen_early):
        if unit in self.running.values():  # the kubelet keeps track of its own
            self.units.allocate(RESOURCE, [unit])
            return
        if not next(each.healthy for each in self.units.advertised(RESOURCE) if each.id == unit):
            if not self.has_room(unit):
                with pytest.raises(Error):
                    self.units.allocate(RESOURCE, [unit])
            return
        self.units.allocate(RESOURCE, [unit])  # advertised Healthy, so it must not be refused
        name = f"p{next(self.numbers)}"
        pod = Ref(uid=name, namespace="ns", name=name)
        self.running[pod] = unit
        self.kubelet.record(RESOURCE, [unit], pod)
        if init_container:
            self.kubelet.listed.pop()
        if seen_early:  # in the checkpoint, but not yet on disk or in the agent's watch
            (self.kubelet.paths.root / "pods" / pod.uid).rmdir()
            self.holders.reconcile()
            self.kubelet.add_pod(pod)
        self.api_pods[pod.uid] = Pod(pod, False, frozenset([RESOURCE]))

    @precondition(lambda self: self.running)
    @rule(data=st.data(), force=st.booleans())
    def delete_pod(self, data, force):
        pod = data.draw(st.sampled_from(list(self.running)))
        if force:  # its process runs on
            self.api_pods.pop(pod.uid, None)
            self.kubelet.listed = [each for each in self.kubelet.listed if each.pod != pod]
        else:
            self.end(pod)

    def end(self, pod):
        self.api_pods.pop(pod.uid, None)
        self.kubelet.remove_pod(pod)
        del self.running[pod]

    def in_use(self):
        return Counter(
            map(device_of, itertools.chain(self.running.values(), *self.prepared.values()))
        )

    def has_room(self, unit):
        return self.in_use()[device_of(unit)] < LIMITS[device_of(unit)]

    @invariant()
    def no_device_is_over_its_limit_or_off_the_books(self):
        for device, holders_now in self.in_use().items():
            assert holders_now <= len(self.ledger.holders(device)) <= LIMITS[device]


TestBothApis = BothApis.TestCase
TestBothApis.settings = settings(max_examples=60, stateful_step_count=40)
