"""The controller on a large cluster, with the fabric on.

    python -m tests.benchmarks.controller [--nodes N]

The API server is real, and the controller is a process under the chart's RBAC. No agent, kubelet or
scheduler runs: the objects that they would write are loaded directly.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.publish import slices
from dra_driver.cli import terminal
from dra_driver.config import native
from dra_driver.demo import hosts, objects
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.fabric import documents
from dra_driver.fabric.api import ProbeSpec
from dra_driver.fabric.probe.failure_detector import FailureDetector
from dra_driver.fabric.topology import blocks
from dra_driver.fabric.topology.blocks import BLOCK_LABEL, FABRIC_LABEL
from dra_driver.host.discovery import Host
from dra_driver.kube import device_status, fields
from dra_driver.kube.client import CLAIMS, EVENTS, NODES, PODS, RDMA_NODES, SLICES
from dra_driver.kube.device_status import (
    CONTROLLER_MANAGER,
    HEALTHY,
    NODE_MANAGER,
    READY,
    ReadyStatus,
)
from dra_driver.model import DRIVER
from tests.benchmarks.usage import cpu_seconds, rss_mib
from tests.support import chart, fabrics
from tests.support.cluster import ACCOUNTS, NAMESPACES, Cluster
from tests.support.node import Service
from tests.support.waiting import eventually

CLAIMS_PER_NODE = 5
PENDING_ON_EVERY = 20  # Of so many nodes one claim waits, so one in a hundred claims does.
NODES_A_BLOCK, NAMESPACES_USED = 32, 10
CHANGES = 20
ROWS = {
    "sync": "Start to synced, s",
    "sync_cpu": "CPU until synced, s",
    "memory": "Peak RSS, MiB",
    "median": "Link down to Event, median, s",
    "worst": "Link down to Event, worst, s",
}


def add_namespace(client, name):
    client.create(NAMESPACES, {"metadata": {"name": name}})
    client.create(ACCOUNTS, {"metadata": {"namespace": name, "name": "default"}})


class Population:
    """Nodes of 8 NICs with the bulk of real ones: 60 labels and 50 images."""

    def __init__(self, cluster, directory):
        self.client = cluster.client
        self.held = []  # node, device and claim
        self.pending = 0
        states = scan_once(Host(hosts.gpu_server(directory).root), native.DEFAULT)
        snapshot = Snapshot(native.DEFAULT, {state.device.name: state for state in states})
        self._devices = slices.contents(snapshot, {}, slices.Features())[0].devices
        self._statuses, self._labels, self._spec = {}, {}, lambda node: ProbeSpec()
        for n in range(NAMESPACES_USED):
            add_namespace(self.client, f"team-{n}")

    def grow(self, nodes):
        """Gives each node the labels and spec that an earlier leader would have left."""
        self._statuses = fabrics.rails(
            nodes // NODES_A_BLOCK + 1, NODES_A_BLOCK, 8, probed=True, prefix="gpu-", most=nodes
        )
        self._labels = blocks.lay_out(self._statuses, {}).labels
        detector = FailureDetector("earlier")
        for name, status in self._statuses.items():
            detector.observe(name, status)
        detector.step(0)
        self._spec = detector.spec
        with ThreadPoolExecutor(8) as pool:
            self.pending += sum(pool.map(self._add, range(nodes)))

    def report_nics(self, node):
        status = documents.write_status(self._statuses[node])
        body = {"apiVersion": RDMA_NODES.api_version, "kind": "RdmaNode", "status": status}
        self.client.apply(RDMA_NODES, body | {"metadata": {"name": node}}, NODE_MANAGER, "status")

    def drop_link(self, node):
        fabrics.change(self._statuses, f"{node}/nic0", down=True, address="")
        self.report_nics(node)

    def report(self, node, device, claim, *, ok=True):
        ready = ReadyStatus(ok, "DeviceHealthy" if ok else "LinkDown", f"{device} (mlx5_0, ib0)")
        entry = device_status.identity(node, device, "") | {
            "conditions": [ready.condition(kind, {}) for kind in (READY, HEALTHY)],
            "data": {"rdmaDevice": "mlx5_0", "linkLayer": "InfiniBand", "rateGbps": 400},
            "networkData": {"interfaceName": "ib0"},
        }
        device_status.apply(self.client, claim, [entry], NODE_MANAGER)

    def _add(self, number):
        node, waits = f"gpu-{number}", int(number % PENDING_ON_EVERY == 0)
        namespace = f"team-{number // PENDING_ON_EVERY % NAMESPACES_USED}"
        self._add_node(node)
        for device in self._devices[: CLAIMS_PER_NODE - waits]:
            self._add_held(namespace, node, device["name"])
        if waits:
            self._claim(namespace, f"{node}-waits", count=5 + number % 8)
            self.client.create(PODS, objects.pod(namespace, node, claim=f"{node}-waits"))
        return waits

    def _add_node(self, node):
        labels = {f"feature.node.kubernetes.io/cpu-feature-{n}": "true" for n in range(59)}
        images = [{"names": [f"example.invalid/image-{n}@sha256:{n:064x}"]} for n in range(50)]
        labels |= dict(zip((FABRIC_LABEL, BLOCK_LABEL), self._labels[node], strict=True))
        metadata = {"name": node, "labels": labels | {"kubernetes.io/hostname": node}}
        status = {"conditions": [{"type": "Ready", "status": "True"}], "images": images}
        self.client.create(NODES, {"metadata": metadata, "status": status})
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": self._devices}
        self.client.create(SLICES, {"metadata": {"name": node}, "spec": spec})
        body = {"apiVersion": RDMA_NODES.api_version, "kind": "RdmaNode"}
        body |= {
            "metadata": {"name": node},
            "spec": {"probes": documents.write_spec(self._spec(node))},
        }
        self.client.apply(RDMA_NODES, body, CONTROLLER_MANAGER)
        self.report_nics(node)

    def _add_held(self, namespace, node, device):
        claim = self._claim(namespace, f"{node}-{device}")
        result = {"request": "nic", "driver": DRIVER, "pool": node, "device": device}
        pod = {"resource": "pods", "name": f"{node}-{device}", "uid": str(uuid.uuid4())}
        claim["status"] = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [pod]}
        held = node, device, fields.ref(self.client.replace(CLAIMS, claim, "status"))
        self.report(*held)
        self.held.append(held)

    def _claim(self, namespace, name, count=1):
        metadata = {"namespace": namespace, "name": name}
        spec = objects.devices("rdma-ib", count=count)
        return self.client.create(CLAIMS, {"metadata": metadata, "spec": spec})


def reaction(population):
    """Seconds from sending a claim's failure to seeing the Event on its pod."""
    client, (node, device, claim) = (
        population.client,
        population.held.pop(random.randrange(len(population.held))),
    )
    selector = f"involvedObject.name={claim.name}"
    version = client.request("GET", EVENTS, EVENTS.path(claim.namespace), query={"limit": "1"})
    version = version["metadata"]["resourceVersion"]
    population.drop_link(node)
    started = time.monotonic()
    population.report(node, device, claim, ok=False)
    next(client.watch(EVENTS, claim.namespace, version, 60, fieldSelector=selector))
    return time.monotonic() - started


def settle(controller, population):
    """Waits until every claim and pod that waits has been told why."""
    name = "rdma_dra_controller"
    eventually(
        lambda: (
            time.sleep(1)
            or (
                controller.metric(f"{name}_warnings", reason="InsufficientRdmaDevices")
                == 2 * population.pending
                and not controller.metric(f"{name}_queue_depth", queue="events")
            )
        ),
        "the Events of the pending claims",
        timeout=600,
    )


def measure(cluster, population, directory):
    kubeconfig = cluster.plane.write_kubeconfig(directory / "config", cluster.token("controller"))
    flags = [f"--kubeconfig={kubeconfig}", f"--namespace={chart.NAMESPACE}"]
    started = time.monotonic()
    with Service(["controller", *flags], directory / "controller.log") as controller:
        controller.wait_until(
            lambda: time.sleep(0.5) or controller.metric("rdma_dra_controller_synced")
        )
        figures = {"sync": time.monotonic() - started, "sync_cpu": cpu_seconds(controller)}
        settle(controller, population)
        delays = []
        for _ in range(CHANGES):
            delays.append(reaction(population))
            time.sleep(1)  # so that no two changes share a pass over the pending claims
        figures |= {"median": statistics.median(delays), "worst": max(delays)}
        return figures | {"memory": rss_mib(controller, peak=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=5000, help="at least 100 (default: 5000)")
    nodes = max(100, parser.parse_args().nodes)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with ControlPlane(directory / "plane", scheduler=False, controller_manager=False) as plane:
            cluster = Cluster(plane)
            population = Population(cluster, directory / "host")
            print(f"Loading {nodes} nodes and {nodes * CLAIMS_PER_NODE} claims", file=sys.stderr)
            population.grow(nodes)
            figures = measure(cluster, population, directory)
    rows = [[title, f"{figures[key]:.3g}"] for key, title in ROWS.items()]
    print(terminal.table(["", f"{nodes} NODES"], rows))


if __name__ == "__main__":
    main()
