"""The controller on a large cluster, with the fabric on.

    python -m tests.benchmarks.controller [--nodes N]

The controller is a real process, and the API server is a stand-in. No agent, kubelet or scheduler
runs: the objects that they would write are loaded directly.
"""

import argparse
import queue
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from dra_driver.cli import terminal
from dra_driver.kube.client import CLAIMS, EVENTS, RDMA_NODES
from tests.benchmarks.population import Population, device_entry
from tests.benchmarks.stand_in_api import StandInApi
from tests.benchmarks.usage import cpu_seconds, rss_mib
from tests.support import chart
from tests.support.node import Service
from tests.support.waiting import eventually

FAILURES, SECONDS_APART = 40, 1.0
ROWS = {
    "sync": "Start to synced, s",
    "sync_cpu": "CPU until synced, s",
    "memory": "Peak RSS, MiB",
    "median": "Link down to Event, median, s",
    "worst": "Link down to Event, worst, s",
    "busy": "CPU during the failures, % of a core",
}


def reaction(api, population):
    """Returns the seconds from storing a claim's failure to receiving the Event on its pod."""
    node, device, namespace, name = population.held.pop(random.randrange(len(population.held)))
    told = queue.SimpleQueue()

    def on_write(plural, item):
        if plural == EVENTS.plural and item["involvedObject"]["name"] == name:
            told.put(time.monotonic())

    api.on_write, started = on_write, time.monotonic()
    down = {"nics": {device: {"down": True, "address": None}}}
    api.write(RDMA_NODES.plural, "", node, {"status": down})
    failed = {"devices": [device_entry(node, device, ok=False)]}
    api.write(CLAIMS.plural, namespace, name, {"status": failed})
    return told.get(timeout=60) - started


def measure(api, population, directory):
    """The failures start at once, so they meet the first passes over the fabric and the pods."""
    kubeconfig = api.write_kubeconfig(directory / "config")
    flags = [f"--kubeconfig={kubeconfig}", f"--namespace={chart.NAMESPACE}"]
    started = time.monotonic()
    with Service(["controller", *flags], directory / "controller.log") as controller:
        eventually(lambda: "synced in" in controller.output(), "the first lists", timeout=600)
        synced, cpu, delays = time.monotonic(), cpu_seconds(controller), []
        for _ in range(FAILURES):
            delays.append(reaction(api, population))
            time.sleep(SECONDS_APART)
        return {
            "sync": synced - started,
            "sync_cpu": cpu,
            "memory": rss_mib(controller, peak=True),
            "median": statistics.median(delays),
            "worst": max(delays),
            "busy": 100 * (cpu_seconds(controller) - cpu) / (time.monotonic() - synced),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=15000, help="at least 100 (default: 15000)")
    nodes = max(100, parser.parse_args().nodes)
    with tempfile.TemporaryDirectory() as name, StandInApi() as api:
        print(f"Loading {nodes} nodes into a stand-in API server", file=sys.stderr)
        population = Population(Path(name, "host"), nodes)
        population.load_into(api)
        figures = measure(api, population, Path(name))
    rows = [[title, f"{figures[key]:.2f}"] for key, title in ROWS.items()]
    print(terminal.table(["", f"{nodes} NODES"], rows))


if __name__ == "__main__":
    main()
