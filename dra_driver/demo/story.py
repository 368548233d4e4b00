"""The demo: the real agent, API server and scheduler, on a sample host with a stand-in kubelet."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from dra_driver.demo import hosts, objects, samples
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.demo.kubelet import StandInKubelet
from dra_driver.demo.process import Process
from dra_driver.kube import credentials, device_status, fields
from dra_driver.kube.client import (
    CLAIM_TEMPLATES,
    CLAIMS,
    DEVICE_CLASSES,
    PODS,
    SLICES,
    Client,
    Object,
)
from dra_driver.kube.objects import Pod
from dra_driver.model import DRIVER, Error, Value

T = TypeVar("T")

NODE = "gpu-node"
SELECTOR = f'device.attributes["{DRIVER}"].rateGbps >= 100'
_PATIENCE_SECONDS = 120


class Placement(NamedTuple):
    """Placement is what a pod got from the scheduler and the agent."""

    claim: str
    device: str
    nodes: list[str]
    variables: dict[str, str]


class Stage:
    """Stage is a running cluster, with the things that the demo does to it."""

    def __init__(
        self, plane: ControlPlane, host: hosts.HostTree, kubelet: StandInKubelet, agent: Process
    ) -> None:
        self.plane = plane
        self.host = host
        self.failed: list[str] = []
        self._kubelet = kubelet
        self._agent = agent
        self._client = Client(credentials.load(str(plane.kubeconfig)))

    def set_up(self) -> None:
        objects.add_node(self._client, NODE)
        self._client.create(DEVICE_CLASSES, objects.device_class("rdma"))
        self._client.create(DEVICE_CLASSES, objects.compute_class())
        template = objects.template(
            "default", "fast-nic", objects.devices("rdma-compute", cel=SELECTOR)
        )
        self._client.create(CLAIM_TEMPLATES, template)
        self._until("the agent's ResourceSlice", lambda: self._kubelet.drivers and self.published())

    def published(self) -> dict[str, dict[str, Value]]:
        """Returns the attributes of each device in the node's slices."""
        return {
            device["name"]: fields.attributes(device)
            for item in self._client.list(SLICES)
            for device in item["spec"]["devices"] or ()
        }

    def run_pod(self, name: str) -> Placement:
        """Waits for the scheduler, then prepares the claim as a kubelet would."""
        self._client.create(PODS, objects.pod("default", name, template="fast-nic"))

        def scheduled() -> Pod | None:
            pod = self._client.get(PODS, name, "default")
            return pod if pod["spec"].get("nodeName") else None

        pod = self._until(f"the scheduler to place {name}", scheduled)
        self._kubelet.add_pod(fields.ref(pod))
        claim_name = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
        claim = fields.ref(self._client.get(CLAIMS, claim_name, "default"))
        result = self._kubelet.prepare(claim).claims[claim.uid]
        if result.error:
            raise Error(f"the agent refused {claim}: {result.error}")
        (device,) = result.devices
        nodes, variables = self._kubelet.container(device.cdi_device_ids)
        return Placement(claim.name, device.device_name, nodes, variables)

    def fail_link(self, device: str) -> None:
        self.failed.append(str(self.published()[device]["rdmaDevice"]))
        self.host.nics[self.failed[-1]].set_state("DOWN")
        self._until(f"{device} to leave the slice", lambda: device not in self.published())

    def ready_condition(self, claim: str, status: str) -> Object:
        """Waits until the claim's device has a Ready condition with this status."""

        def find() -> Object | None:
            entries = device_status.entries(self._client.get(CLAIMS, claim, "default"))
            ready = (device_status.condition(e, device_status.READY) for e in entries.values())
            return next((each for each in ready if each.get("status") == status), None)

        return self._until(f"Ready={status} on {claim}", find)

    def check(self) -> None:
        self.plane.check()
        self._agent.check()

    def _until(self, what: str, probe: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (result := probe()):
            self.check()
            if time.monotonic() > deadline:
                raise Error(f"gave up waiting for {what}. The agent's log:\n{self._agent.tail()}")
            time.sleep(0.1)
        return result


@contextmanager
def stage(
    directory: Path, progress: Callable[[str], None], sample: str = samples.DEFAULT
) -> Iterator[Stage]:
    with ExitStack() as stack:
        plane = stack.enter_context(ControlPlane(directory / "cluster", progress=progress))
        host = samples.build(sample, directory / "host")
        kubelet = stack.enter_context(StandInKubelet(directory / "k", directory / "cdi"))
        flags = {
            "node-name": NODE,
            "host-root": host.root,
            "kubeconfig": plane.kubeconfig,
            "kubelet-dir": kubelet.paths.root,
            "cdi-dir": kubelet.cdi_directory,
            "nri-socket": directory / "nri.sock",
        }
        command = [sys.executable, "-m", "dra_driver", "node"]
        command += [f"--{flag}={value}" for flag, value in flags.items()]
        # The user's own RDMA_DRA_* settings are for a real node.
        env = {key: value for key, value in os.environ.items() if not key.startswith("RDMA_DRA_")}
        agent = stack.enter_context(
            Process(command, directory / "agent.log", name="the agent", env=env)
        )
        running = Stage(plane, host, kubelet, agent)
        running.set_up()
        yield running
