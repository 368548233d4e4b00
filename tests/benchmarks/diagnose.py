"""`kubectl rdma diagnose` on a large job, from the start of its process to the end.

    python -m tests.benchmarks.diagnose [--pods N] [--nics N]

The API server is real, with the chart's CRD. No agent runs: one stand-in, in this process, answers
for all of them at once. A real agent takes about a second to probe and to read queue pairs.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dra_driver.cli import terminal
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.fabric import documents
from dra_driver.kube.client import RDMA_NODES
from tests.benchmarks.population import NODES_A_BLOCK, add_namespace
from tests.support import answering, fabrics
from tests.support.cluster import Cluster

QUEUE_PAIRS = 16  # on each NIC


def load(client, pods, nics):
    blocks = pods // NODES_A_BLOCK + 1
    statuses = fabrics.rails(blocks, NODES_A_BLOCK, nics, probed=True, most=pods)

    def add(node):
        head = {"apiVersion": RDMA_NODES.api_version, "kind": "RdmaNode"}
        client.create(RDMA_NODES, head | {"metadata": {"name": node}, "spec": {}})
        status = documents.write_status(statuses[node])
        client.merge(RDMA_NODES, {"metadata": {"name": node}, "status": status}, "status")
        labels = {"batch.kubernetes.io/job-name": "train"}
        answering.add_rank(client, "ml", f"train-{node}", node, list(statuses[node].nics), labels)

    add_namespace(client, "ml")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, statuses))


def stand_in_for_agents(client, version, pods, nics):
    devices, seen = [f"nic{n}" for n in range(nics)], set()
    with ThreadPoolExecutor(4) as pool:
        for event in client.watch(RDMA_NODES, "", version, 600):
            item = event["object"]
            if item.get("spec", {}).get("inspections") and item["metadata"]["name"] not in seen:
                seen.add(item["metadata"]["name"])
                pool.submit(answering.answer, client, item, devices, QUEUE_PAIRS)
            if len(seen) == pods:
                return


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--pods", type=int, default=512, help="each has a node of its own")
    parser.add_argument("--nics", type=int, default=8, help="of each pod")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        ControlPlane(Path(directory), scheduler=False, controller_manager=False) as plane,
    ):
        client = Cluster(plane).client
        load(client, options.pods, options.nics)
        version = next(client.pages(RDMA_NODES))["metadata"]["resourceVersion"]
        arguments = client, version, options.pods, options.nics
        threading.Thread(target=stand_in_for_agents, args=arguments, daemon=True).start()
        words = ["diagnose", "job/train", "-n", "ml", "-o", "json", "--timeout=300"]
        command = [sys.executable, "-m", "dra_driver", *words, f"--kubeconfig={plane.kubeconfig}"]
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
        found = json.loads(subprocess.check_output(command))
        seconds, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        rows = [
            ["Start to exit, s", f"{seconds:.1f}"],
            ["The command's own CPU, s", f"{cpu:.1f}"],
            ["Paths probed", str(len(found["paths"]))],
            [f"Load average, on {os.cpu_count()} cores", f"{os.getloadavg()[0]:.1f}"],
        ]
    print(terminal.table(["", f"{options.pods} PODS OF {options.nics} NICS"], rows))
    print(found["message"])
    return int(found["verdict"] != "Elsewhere")


if __name__ == "__main__":
    sys.exit(main())
