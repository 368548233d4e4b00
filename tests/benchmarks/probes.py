"""What the prober costs, and how soon a black hole leaves its slice. It needs root.

    python -m tests.benchmarks.probes

The agents, their probers, the controller and the API server are real. libibverbs is a stand-in.
"""

import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from dra_driver.demo.control_plane import ControlPlane
from tests.benchmarks.usage import idle_percent, rss_mib
from tests.support.cluster import Cluster
from tests.support.controller import Controller
from tests.support.hosts import add_rails
from tests.support.node import nodes
from tests.support.waiting import becomes
from tests.support.wire import Wire, prober_pid, reported, start_probing, wait_sound

NODES, NICS = 7, 8


def measure(wire, members):
    start_probing(wire, members)
    node = max(members, key=lambda each: len(str(reported(each))))
    prober = SimpleNamespace(pid=prober_pid(node.agent.output()))
    peers = sum(len(nic["paths"]) for nic in reported(node).values())
    own, agents = idle_percent([prober, node.agent], 5)
    print(f"Prober of {NICS} NICs, {peers} paths: {own:.2f}% of a core, {rss_mib(prober):.1f} MiB")
    print(f"Its agent: {agents:.2f}% of a core, {rss_mib(node.agent):.1f} MiB")
    delays = {NICS - 1: [], NICS: []}
    # Each trial has a node and a rail of its own, since a node that keeps failing is rate-limited.
    for rail, node in enumerate(members):
        for left, mtu in ((NICS - 1, 0), (NICS, 4096)):
            started = time.monotonic()
            wire.set_mtu(node.host, f"rail{rail}", mtu)
            becomes(lambda node=node: len(node.schedulable()), left)
            delays[left].append(time.monotonic() - started)
        wait_sound(members)
        time.sleep(3 + rail / NODES)  # The trials are spread over the phase of the probes.
    for title, times in zip(
        ("Black hole to unschedulable", "Back on offer"), delays.values(), strict=True
    ):
        print(f"{title}: median {median(times):.2f} s, worst {max(times):.2f} s")


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        ControlPlane(Path(name, "plane"), scheduler=False) as plane,
        Wire() as wire,
        nodes(verbose=False) as make_node,
    ):
        cluster = Cluster(plane)
        with Controller(cluster, Path(name, "controller")):
            measure(wire, [make_node(cluster, populate=add_rails) for _ in range(NODES)])


if __name__ == "__main__":
    main()
