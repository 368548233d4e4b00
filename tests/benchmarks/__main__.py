"""Measures the node agent as a process against a real API server. See docs/performance.md."""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from dra_driver.demo.control_plane import ControlPlane
from dra_driver.demo.hosts import link
from dra_driver.demo.process import Process
from dra_driver.kube import credentials
from dra_driver.kube.client import Client, Resource
from dra_driver.rpc import device_plugin_pb2
from tests.benchmarks.contenders import Floor, Ours, Peer
from tests.benchmarks.usage import cpu_seconds, idle_percent, rss_mib
from tests.support import hosts
from tests.support.cluster import Cluster
from tests.support.node import IB_RESOURCE

# The kubelet prepares a pod's claims after its volumes are mounted, which it polls for this often.
KUBELET_SECONDS = 0.3


def report(measure, ours, other=None, unit="ms", against=""):
    scale = 1000 if unit == "ms" else 1
    line = f"{measure:<46}{ours * scale:>8.2f} {unit:<4}"
    if other:
        line += f"{other * scale:>8.2f} {unit:<4} {against:<18} ratio {ours / other:.2f}"
    print(line.rstrip(), flush=True)


def time_prepare(contender, claims, *, bound, gap):
    """With `bound`, each claim gets a pod first. `gap` stands for the kubelet's own work."""
    pods = claims if bound else ()
    contender.bind(*pods)
    time.sleep(gap)
    seconds = contender.prepare(*claims)
    contender.unprepare(*claims)
    contender.delete_pods(*pods)
    return seconds


def compare(bench, measure, claims, rounds, gap, rest=0):
    """Reports the median for each contender. They take turns, and so share the noise."""
    for bound, case in ((True, "pod bound"), (False, "no prefetch")):
        samples = {contender: [] for contender in claims}
        for _ in range(rounds):
            for contender, times in samples.items():
                times.append(time_prepare(contender, claims[contender], bound=bound, gap=gap))
                time.sleep(rest)  # Our status writes must not slow the next contender's burst.
        report(f"{measure}, {case}", *map(median, samples.values()), against=bench.rival_name)


def prepare(bench):
    for held in (1, 100):
        with Ours(bench, 101) as ours, bench.rival(bench, 101) as rival:
            probes = {}
            for contender in (ours, rival):
                probe, *others = contender.claims(held + 1)
                probes[contender] = [probe]
                for claim in others:
                    contender.prepare(claim)
            time.sleep(3 + held / 50)  # for the claims' status writes
            compare(bench, f"Prepare p50, {held} held", probes, bench.calls, gap=0.02)


def thousand(bench):
    with Ours(bench, 1024, hosts.add_virtual_functions) as ours:
        report("Idle CPU, 1,024 VFs", idle_percent([ours.process], 10)[0], unit="%")
        units = list(ours.kubelet.units[IB_RESOURCE])
        request = device_plugin_pb2.PreferredAllocationRequest()
        request.container_requests.add(available_deviceIDs=units, allocation_size=32)
        before = cpu_seconds(ours.process)
        for _ in range(20):
            ours.kubelet.call_plugin(IB_RESOURCE, "GetPreferredAllocation", request)
        report(
            "GetPreferredAllocation, 32 of 1,024, CPU", (cpu_seconds(ours.process) - before) / 20
        )
        claims = ours.claims(1024)
        for first in range(0, len(claims), 64):
            ours.prepare(*claims[first : first + 64])
        report("Idle CPU, 1,024 VFs, all held", idle_percent([ours.process], 30)[0], unit="%")
        report("RSS, 1,024 VFs, all held", rss_mib(ours.process), unit="MiB")


def burst(bench):
    with Ours(bench, 100) as ours, bench.rival(bench, 100) as rival:
        claims = {contender: contender.claims(100) for contender in (ours, rival)}
        compare(bench, "100 prepares at once", claims, rounds=5, gap=KUBELET_SECONDS, rest=1)


def start(bench):
    with ExitStack() as stack:
        samples = {stack.enter_context(kind(bench, 8)): [] for kind in bench.processes}
        for _ in range(9):
            for contender, times in samples.items():
                contender.process.stop()
                contender.wipe()
                times.append(contender.start())
    report("Start to slice published", *map(median, samples.values()), against="peer")


def memory(bench):
    with ExitStack() as stack:
        running = [stack.enter_context(kind(bench, 8)).process for kind in bench.processes]
        time.sleep(20)
        report("Idle RSS", *map(rss_mib, running), unit="MiB", against="peer")


def idle(bench):
    with ExitStack() as stack:
        running = [stack.enter_context(kind(bench, 8)).process for kind in bench.processes]
        time.sleep(10)
        writes = running[0].metric("rdma_dra_api_writes_total")
        report("Idle CPU, 8 NICs", *idle_percent(running, 20), unit="%", against="peer")
        report("Idle API writes", running[0].metric("rdma_dra_api_writes_total") - writes, unit="")


def link_events(bench):
    """A veth gives the kernel's own event, and a file stands in for the port's state."""
    if os.geteuid():
        print("Link down with an event: not measured, as it needs root")
        return
    with Process(["unshare", "--net", "sleep", "infinity"], bench.directory / "netns.log") as host:
        namespace = Path(f"/proc/{host.pid}/ns/net")
        host.wait_until(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink())

        def ip(command):
            subprocess.run(["nsenter", f"--net={namespace}", "ip", *command.split()], check=True)

        def fail(n):
            ours.host.nics[f"mlx5_{n}"].set_state("DOWN")
            ip(f"link set far{n} down")

        ours, times = Ours(bench, 16), []
        link(ours.host.root / "proc/1/ns/net", namespace)
        for n in range(16):
            ip(f"link add ib{n} up type veth peer name far{n}")
            ip(f"link set far{n} up")
        with ours:
            for n in range(16):
                time.sleep(1.1 + n / 16)
                times.append(ours.time_slices(partial(fail, n), listed(15 - n)))
    report("Link down with an event, to withdrawn, median", median(times))
    report("Link down with an event, to withdrawn, worst", max(times))


def listed(count):
    return lambda event: len(event["object"]["spec"]["devices"] or ()) == count


def reactions(bench):
    """The worst of 8 tries each, spread over the poll's phase."""

    def kubelet_restart():
        ours.kubelet.stop()
        started = time.perf_counter()
        ours.kubelet.start()
        while len(ours.kubelet.units) < 2:
            time.sleep(0.005)
        return time.perf_counter() - started

    def plug(n):
        return lambda: ours.host.add_nic(f"late_{n}", f"0000:f{n}:00.0")

    def fail(n):
        return lambda: ours.host.nics[f"mlx5_{n}"].set_state("DOWN")

    with Ours(bench, 8) as ours:
        for name, attempt in {
            "Wipe to slice repaired": lambda n: ours.time_slices(
                ours.wipe, lambda e: e["type"] == "ADDED"
            ),
            "Kubelet restart to units advertised": lambda n: kubelet_restart(),
            "New device to slice, with no uevent": lambda n: ours.time_slices(
                plug(n), listed(9 + n)
            ),
            "Link down to device withdrawn": lambda n: ours.time_slices(fail(n), listed(15 - n)),
        }.items():
            times = []
            for n in range(8):
                time.sleep(0.5 + n / 8)
                times.append(attempt(n))
            report(f"{name}, worst", max(times))


MEASURES = {
    f.__name__: f for f in (prepare, thousand, burst, start, memory, idle, link_events, reactions)
}


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--peer", type=Path, help="a dra-example-kubeletplugin binary")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--calls", type=int, default=120, help="for each median of `prepare`")
    options = parser.parse_args()
    # As on a node, state is on a disk (/tmp often is not), and CDI specs are in memory.
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as tmpfs,
        tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as directory,
        ControlPlane(
            Path(directory, "cluster"), scheduler=False, controller_manager=False
        ) as plane,
    ):
        Cluster(plane)  # This installs the CRD, so that our agent reports its NICs.
        bench = SimpleNamespace(
            directory=Path(directory),
            tmpfs=Path(tmpfs),
            plane=plane,
            client=Client(credentials.load(str(plane.kubeconfig))),
            peer=options.peer,
            calls=options.calls,
            rival=Peer if options.peer else Floor,
            rival_name="peer" if options.peer else "GET + synced file",
            processes=[Ours, Peer] if options.peer else [Ours],
        )
        account = {"metadata": {"namespace": "default", "name": "default"}}
        bench.client.create(Resource("v1", "serviceaccounts"), account)  # Pods need it.
        for name in options.only:
            MEASURES[name](bench)


main()
