"""The demo: the real agent, API server and scheduler, on a sample host with a stand-in kubelet."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from dra_driver.demo import hosts, objects, samples, switches
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.demo.kubelet import StandInKubelet
from dra_driver.demo.process import Process
from dra_driver.fabric.topology.blocks import BLOCK_LABEL
from dra_driver.kube import credentials, device_status, fields
from dra_driver.kube.client import (
    CLAIM_TEMPLATES,
    CLAIMS,
    DEVICE_CLASSES,
    NODES,
    PODS,
    SLICES,
    Client,
    Object,
    Resource,
)
from dra_driver.kube.objects import Pod, Stored
from dra_driver.model import DRIVER, Error, Value

T = TypeVar("T")

NODE = "gpu-node"
# Each has a block and a port on that block's leaves. The first of them is NODE.
PLACES = {
    NODE: ("a", 1),
    **{
        f"gpu-{block}{port}": (block, port)
        for block in "ab"
        for port in (1, 2, 3)
        if (block, port) != ("a", 1)
    },
}
MISCABLED = "gpu-b2"
_DEFINITIONS = Resource[Stored]("apiextensions.k8s.io/v1", "customresourcedefinitions")
SELECTOR = f'device.attributes["{DRIVER}"].rateGbps >= 100'
_PATIENCE_SECONDS = 120


class Placement(NamedTuple):
    """Placement is what a pod got from the scheduler and the agent."""

    claim: str
    device: str
    nodes: list[str]
    variables: dict[str, str]
    node: str


class Stage:
    """Stage is a running cluster, with the things that the demo does to it."""

    def __init__(
        self, plane: ControlPlane, host: hosts.HostTree, kubelet: StandInKubelet, agent: Process
    ) -> None:
        self.plane = plane
        self.host = host
        self.failed: list[str] = []
        self.others: dict[str, tuple[hosts.HostTree, StandInKubelet]] = {}
        self._kubelet = kubelet
        self._agent = agent
        self._client = Client(credentials.load(str(plane.kubeconfig)))
        # This starts the other nodes and the controller.
        self.grow: Callable[[], None] = lambda: None

    def set_up(self) -> None:
        objects.add_node(self._client, NODE)
        self._client.create(DEVICE_CLASSES, objects.device_class("rdma"))
        self._client.create(DEVICE_CLASSES, objects.compute_class())
        template = objects.template(
            "default", "fast-nic", objects.devices("rdma-compute", cel=SELECTOR)
        )
        self._client.create(CLAIM_TEMPLATES, template)
        self._until("the agent's ResourceSlice", lambda: self._kubelet.drivers and self.published())

    def published(self, node: str = NODE) -> dict[str, dict[str, Value]]:
        """Returns the attributes of each device in the node's slices."""
        return {
            device["name"]: fields.attributes(device)
            for item in self._client.list(SLICES, fieldSelector=f"spec.nodeName={node}")
            for device in item["spec"]["devices"] or ()
        }

    def run_pod(self, name: str) -> Placement:
        """Waits for the scheduler, then prepares the claim as a kubelet would."""
        self._client.create(PODS, objects.pod("default", name, template="fast-nic"))

        def scheduled() -> Pod | None:
            pod = self._client.get(PODS, name, "default")
            return pod if pod["spec"].get("nodeName") else None

        return self._prepare(self._until(f"the scheduler to place {name}", scheduled))

    def _machine(self, node: str) -> tuple[hosts.HostTree, StandInKubelet]:
        return self.others.get(node, (self.host, self._kubelet))

    def _prepare(self, pod: Pod) -> Placement:
        node = pod["spec"]["nodeName"]
        _, kubelet = self._machine(node)
        self._until(f"the agent of {node} to register", lambda: kubelet.drivers)
        kubelet.add_pod(fields.ref(pod))
        claim_name = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
        claim = fields.ref(self._client.get(CLAIMS, claim_name, "default"))
        result = kubelet.prepare(claim).claims[claim.uid]
        if result.error:
            raise Error(f"the agent refused {claim}: {result.error}")
        (device,) = result.devices
        nodes, variables = kubelet.container(device.cdi_device_ids)
        return Placement(claim.name, device.device_name, nodes, variables, node)

    def fail_link(self, device: str) -> None:
        self.failed.append(str(self.published()[device]["rdmaDevice"]))
        self.host.nics[self.failed[-1]].set_state("DOWN")
        self._until(f"{device} to leave the slice", lambda: device not in self.published())

    def ready_condition(self, claim: str, status: str) -> Object:
        """Waits until the claim's device has a Ready condition with this status."""

        def find() -> Object | None:
            entries = device_status.entries(self._client.get(CLAIMS, claim, "default"))
            ready = (
                dict(device_status.find_condition(e, device_status.READY) or {})
                for e in entries.values()
            )
            return next((each for each in ready if each.get("status") == status), None)

        return self._until(f"Ready={status} on {claim}", find)

    def blocks(self) -> dict[str, str]:
        """Waits until every agent has reported, and the controller has labelled every node."""

        def find() -> dict[str, str] | None:
            nodes = (item["metadata"] for item in self._client.list(NODES))
            found = {each["name"]: each["labels"].get(BLOCK_LABEL, "") for each in nodes}
            return found if all(found.values()) and len(set(found.values())) == 2 else None

        return self._until("the nodes' labels", find)

    def run_job(self, name: str, size: int) -> list[str]:
        """Returns the nodes of pods that want a node each, and all of them one block."""
        self._client.create(
            CLAIM_TEMPLATES, objects.template("default", name, objects.devices("rdma-compute"))
        )
        members = {"labelSelector": {"matchLabels": {"job": name}}}
        required = "requiredDuringSchedulingIgnoredDuringExecution"
        affinity = {
            "podAffinity": {required: [members | {"topologyKey": BLOCK_LABEL}]},
            "podAntiAffinity": {required: [members | {"topologyKey": "kubernetes.io/hostname"}]},
        }
        for n in range(size):
            pod = objects.pod("default", f"{name}-{n}", template=name, affinity=affinity)
            pod["metadata"]["labels"] = {"job": name, "batch.kubernetes.io/job-name": name}
            self._client.create(PODS, pod)

        def placed() -> list[str] | None:
            pods = self._client.list(PODS, "default", labelSelector=f"job={name}")
            nodes = [pod["spec"].get("nodeName", "") for pod in pods]
            return nodes if all(nodes) else None

        return self._until(f"the scheduler to place {name}", placed)

    def start_pod(self, name: str) -> Placement:
        """Does for a pod that has a node what a kubelet would, short of running it."""
        placement = self._prepare(self._client.get(PODS, name, "default"))
        metadata = {"namespace": "default", "name": name}
        self._client.merge(PODS, {"metadata": metadata, "status": {"phase": "Running"}}, "status")
        return placement

    def fail_link_of(self, placement: Placement) -> None:
        rdma_device = self.published(placement.node)[placement.device]["rdmaDevice"]
        self._machine(placement.node)[0].nics[str(rdma_device)].set_state("DOWN")
        self.ready_condition(placement.claim, "False")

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
        client = Client(credentials.load(str(plane.kubeconfig)))
        client.create(_DEFINITIONS, objects.rdma_node_definition())
        plane.kubectl("wait", "--for=condition=Established", "crd", "--all")

        def run(command: str, log: Path, flags: Mapping[str, object]) -> Process:
            words = [
                sys.executable,
                "-m",
                "dra_driver",
                command,
                f"--kubeconfig={plane.kubeconfig}",
            ]
            words += [f"--{flag}={value}" for flag, value in flags.items()]
            # The user's own RDMA_DRA_* settings are for a real node.
            env = {k: value for k, value in os.environ.items() if not k.startswith("RDMA_DRA_")}
            return stack.enter_context(Process(words, log, name=f"the {log.stem}", env=env))

        def add_agent(name: str, home: Path) -> tuple[hosts.HostTree, StandInKubelet, Process]:
            host = samples.build(sample, home / "host")
            kubelet = stack.enter_context(StandInKubelet(home / "k", home / "cdi"))
            memory = kubelet.paths.plugin_directory
            switches.connect(host.root, memory, *PLACES[name], swapped=name == MISCABLED)
            flags = {
                "node-name": name,
                "host-root": host.root,
                "kubelet-dir": kubelet.paths.root,
                "cdi-dir": kubelet.cdi_directory,
                "nri-socket": home / "nri.sock",
            }
            return host, kubelet, run("node", home / "agent.log", flags)

        def grow() -> None:
            for number, name in enumerate(list(PLACES)[1:]):
                objects.add_node(client, name)
                running.others[name] = add_agent(name, directory / str(number))[:2]
            run("controller", directory / "controller.log", {"leader-elect": "false"})

        running = Stage(plane, *add_agent(NODE, directory))
        running.grow = grow
        running.set_up()
        yield running
