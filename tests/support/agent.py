"""The agent inside the test's own process, on a clock that moves only when it is told to."""

import json
import time
from contextlib import ExitStack
from unittest import mock

from dra_driver.agent import parts
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.parts import Options, Parts
from dra_driver.demo.hosts import HostTree
from dra_driver.demo.kubelet import StandInKubelet
from dra_driver.kube.client import CLAIMS, IP_ADDRESSES, ApiError
from dra_driver.model import DRIVER
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.runner import Runner
from tests.support.node import node_config


class SteppedClock(Clock):
    def __init__(self):
        self.started, self.seconds = time.time(), 0.0

    def now(self):
        return 1000 + self.seconds

    def wall(self):
        return self.started + self.seconds

    def wait(self, event, seconds):
        self.advance(0 if event.is_set() else seconds)

    def advance(self, seconds):
        self.seconds += seconds


class SteppedRunner(Runner):
    """Its reconcilers run only inside `step`. Watches and listeners keep their threads."""

    def __init__(self):
        super().__init__(SteppedClock())
        self.stepped = []

    def _launch(self, task, drive):
        if drive != self._repeat:
            return super()._launch(task, drive)
        self._tasks.add(task)
        self.stepped.append(task)

    def step(self, seconds=0):
        """Runs each pass that is triggered or due, and returns the names of those loops."""
        self.clock.advance(seconds)
        ran = set()
        while due := [task for task in self.stepped if self._is_due(task)]:
            for task in due:
                task.run_once()
                ran.add(task.reconciler.name)
        return ran

    def _is_due(self, task):
        return task.due <= self.clock.now() or (task.wake.is_set() and not task.failure)


def options(directory, **changes):
    """The flags for the layout below `directory` that a Node and a Rig both have."""
    defaults = {
        "node_name": "n",
        "mode": "both",
        "host_root": directory / "host",
        "config": None,
        "kubeconfig": None,
        "kubelet_dir": directory / "k",
        "cdi_dir": directory / "cdi",
        "nri_socket": directory / "nri.sock",
        "unlimited_memlock": True,
        "http_address": None,
        "use_cdi": False,
    }
    return Options(**defaults | changes)


class StandInApi:
    """Dictionaries for claims and addresses.

    `stall` runs once in the middle of a write, which then lands or not, and gets no answer.
    `before_list` runs after a list of claims was read, and before it is returned.
    """

    def __init__(self):
        self.claims, self.addresses = {}, {}
        self.stall, self.before_list = None, lambda: None

    def add_claim(self, claim, units, pods=()):
        results = [{"request": "r", "driver": DRIVER, "pool": "n", "device": u} for u in units]
        self.claims[claim.name] = {
            "metadata": {"uid": claim.uid, "namespace": claim.namespace, "name": claim.name},
            "status": {
                "allocation": {"devices": {"results": results}},
                "reservedFor": [{"resource": "pods", "name": p.name, "uid": p.uid} for p in pods],
            },
        }

    def find(self, resource, name, namespace=""):
        return self.claims.get(name) if resource is CLAIMS else None

    def list(self, resource, **_):
        if resource is CLAIMS:
            claims = list(self.claims.values())
            self.before_list()
            return claims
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


class Rig(ExitStack):
    """The agent's own wiring, with no thread and no socket. A test calls each pass by hand.

    The stand-ins are StandInApi, a sysfs tree, and the kubelet's files.
    """

    def __init__(self, directory):
        super().__init__()
        self.directory, self.tree = directory, HostTree(directory / "host")
        self.kubelet = StandInKubelet(directory / "k", directory / "cdi")
        self.kubelet.write_checkpoint()
        self.api, self.clock, self.config, self.parts = StandInApi(), SteppedClock(), None, None
        self.api_pods = None
        self.patch(parts, "connect", lambda *_, **__: self.api)
        self.patch(parts.Watches, "pods", lambda _: self.api_pods and dict(self.api_pods))
        self.patch(Kubelet, "_list", lambda _: [])
        self.callback(lambda: self.parts and self.parts.ledger.close())

    def patch(self, target, name, value):
        self.enter_context(mock.patch.object(target, name, value))

    def start(self, *groups, **flags):
        """Starts the agent, or starts it again, in the order of `Agent.start`."""
        if groups:
            self.config = self.directory / "config"
            self.config.write_text(json.dumps(node_config(*groups)))
        if self.parts:
            self.parts.nri.release()
            self.parts.ledger.close()
        self.parts = agent = Parts(options(self.directory, config=self.config, **flags), self.clock)
        agent.monitor.read_first()
        agent.claim_gc.restrict_damaged()
        agent.allocator.sync_specs()
        return self.after(0)

    def after(self, *seconds, linger=60):
        """Makes a monitor pass after each step, and returns the devices by their kernel names."""
        for step in seconds:
            self.clock.advance(step)
            self.parts.files.sync()
            self.parts.monitor.reconcile(linger=linger)
            self.parts.files.sync()
        return {s.device.kernel_name: s for s in self.parts.monitor.snapshot.states.values()}
