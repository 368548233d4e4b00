"""The controller on a large cluster, and on one a tenth of that size.

    python -m tests.benchmarks.controller [--nodes N]

The API server is real, and the controller is a process under the chart's RBAC. No agent, kubelet or
scheduler runs: the objects that they would write are loaded directly.
"""

import argparse
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dra_driver.cli import terminal
from dra_driver.config import native
from dra_driver.demo import hosts, objects
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.host.discovery import Host
from dra_driver.host.survey import survey
from dra_driver.kube import device_status, fields
from dra_driver.kube.client import CLAIMS, EVENTS, NODES, PODS, SLICES
from dra_driver.kube.device_status import HEALTHY, NODE_MANAGER, READY, Verdict
from dra_driver.model import DRIVER
from dra_driver.node.dra import slices
from dra_driver.node.inventory.tracker import Snapshot
from tests.benchmarks.usage import cpu_seconds, rss_mib
from tests.support import chart
from tests.support.cluster import ACCOUNTS, Cluster
from tests.support.node import Service
from tests.support.waiting import eventually

CLAIMS_PER_NODE = 5
PENDING_ON_EVERY = 2  # of these nodes one claim waits, so a tenth of all claims do
CHANGES = 20
IDLE_SECONDS = 10
# Title, target at 1,000 nodes, and whether it is a cost that may grow no faster than the cluster.
ROWS = {
    "sync": ("Start to synced, s", 30, True),
    "sync_cpu": ("CPU until synced, s", None, True),
    "memory": ("Peak RSS, MiB", 200, True),
    "median": ("Link down to Event, median, s", 1, False),
    "worst": ("Link down to Event, worst, s", 1, False),
    "change_cpu": ("CPU for one change, s", None, False),
    "idle_cpu": ("Idle CPU, % of a core", None, False),
    "idle_writes": ("Idle writes, besides the Lease", None, False),
}


class Population:
    """Nodes of 8 NICs with the bulk of real ones: 60 labels and 50 images."""

    def __init__(self, cluster, directory):
        self.client = cluster.client
        self.held = []  # node, device and claim
        self.pending = 0
        self._nodes = 0
        offers = survey(Host(hosts.gpu_server(directory).root), native.DEFAULT)
        snapshot = Snapshot(native.DEFAULT, {offer.device.name: offer for offer in offers})
        self._devices = slices.contents(snapshot, {}, slices.Features())[0].devices
        self.client.create(ACCOUNTS, {"metadata": {"namespace": "default", "name": "default"}})

    def grow(self, nodes):
        with ThreadPoolExecutor(8) as pool:
            self.pending += sum(pool.map(self._add, range(self._nodes, nodes)))
        self._nodes = nodes

    def report(self, node, device, claim, *, ok=True):
        verdict = Verdict(ok, "DeviceHealthy" if ok else "LinkDown", f"{device} (mlx5_0, ib0)")
        entry = device_status.identity(node, device, "") | {
            "conditions": [verdict.condition(kind, {}) for kind in (READY, HEALTHY)],
            "data": {"rdmaDevice": "mlx5_0", "linkLayer": "InfiniBand", "rateGbps": 400},
            "networkData": {"interfaceName": "ib0"},
        }
        device_status.apply(self.client, claim, [entry], NODE_MANAGER)

    def _add(self, number):
        node, waits = f"gpu-{number}", int(number % PENDING_ON_EVERY == 0)
        self._add_node(node)
        for device in self._devices[: CLAIMS_PER_NODE - waits]:
            self._add_held(node, device["name"])
        if waits:
            self._claim(f"{node}-waits", count=5 + number % 8)
            self.client.create(PODS, objects.pod("default", node, claim=f"{node}-waits"))
        return waits

    def _add_node(self, node):
        labels = {f"feature.node.kubernetes.io/cpu-feature-{n}": "true" for n in range(59)}
        images = [{"names": [f"example.invalid/image-{n}@sha256:{n:064x}"]} for n in range(50)]
        metadata = {"name": node, "labels": labels | {"kubernetes.io/hostname": node}}
        status = {"conditions": [{"type": "Ready", "status": "True"}], "images": images}
        self.client.create(NODES, {"metadata": metadata, "status": status})
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": self._devices}
        self.client.create(SLICES, {"metadata": {"name": node}, "spec": spec})

    def _add_held(self, node, device):
        claim = self._claim(f"{node}-{device}")
        result = {"request": "nic", "driver": DRIVER, "pool": node, "device": device}
        pod = {"resource": "pods", "name": f"{node}-{device}", "uid": str(uuid.uuid4())}
        claim["status"] = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [pod]}
        held = node, device, fields.ref(self.client.replace(CLAIMS, claim, "status"))
        self.report(*held)
        self.held.append(held)

    def _claim(self, name, count=1):
        metadata = {"namespace": "default", "name": name}
        spec = objects.devices("rdma-ib", count=count)
        return self.client.create(CLAIMS, {"metadata": metadata, "spec": spec})


def reaction(population):
    """Seconds from sending a claim's failure to seeing the Event on its pod."""
    client, (node, device, claim) = population.client, population.held.pop()
    selector = f"involvedObject.name={claim.name}"
    version = client.request("GET", EVENTS, EVENTS.path("default"), query={"limit": "1"})
    version = version["metadata"]["resourceVersion"]
    started = time.monotonic()
    population.report(node, device, claim, ok=False)
    next(client.watch(EVENTS, "default", version, 60, fieldSelector=selector))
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
                and not controller.metric(f"{name}_queue_depth")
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
        controller.wait_until(lambda: controller.metric("rdma_dra_controller_synced"))
        figures = {"sync": time.monotonic() - started, "sync_cpu": cpu_seconds(controller)}
        settle(controller, population)
        before, delays = cpu_seconds(controller), []
        for _ in range(CHANGES):
            delays.append(reaction(population))
            time.sleep(1)  # so that no two changes share a pass over the pending claims
        figures |= {"median": statistics.median(delays), "worst": max(delays)}
        figures["change_cpu"] = (cpu_seconds(controller) - before) / CHANGES
        return figures | idle(controller) | {"memory": rss_mib(controller, peak=True)}


def idle(controller):
    def writes():
        name = "rdma_dra_api_writes_total"
        return controller.metric(name) - controller.metric(name, resource="leases")

    written, before = writes(), cpu_seconds(controller)
    time.sleep(IDLE_SECONDS)
    used = cpu_seconds(controller) - before
    return {"idle_cpu": 100 * used / IDLE_SECONDS, "idle_writes": writes() - written}


def verdict(key, small, large):
    _, limit, linear = ROWS[key]
    checks = {f"under {limit}": large < limit} if limit else {}
    checks |= {"at most 10 times": large <= 10 * small} if linear else {}
    checks |= {"none": not large} if key == "idle_writes" else {}
    return ", ".join(checks), "" if not checks else "met" if all(checks.values()) else "MISSED"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=1000, help="at least 100 (default: 1000)")
    nodes = max(100, parser.parse_args().nodes)
    sizes, results = (nodes // 10, nodes), []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with ControlPlane(directory / "plane", scheduler=False, controller_manager=False) as plane:
            cluster = Cluster(plane)
            population = Population(cluster, directory / "host")
            for size in sizes:
                print(f"Loading {size} nodes and {size * CLAIMS_PER_NODE} claims", file=sys.stderr)
                population.grow(size)
                results.append(measure(cluster, population, directory))
    rows = []
    for key, (title, *_) in ROWS.items():
        small, large = (figures[key] for figures in results)
        rows.append([title, f"{small:.3g}", f"{large:.3g}", *verdict(key, small, large)])
    print(terminal.table(["", *(f"{size} NODES" for size in sizes), "TARGET", ""], rows))
    return int(any(row[-1] == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
