"""Measures the node agent as a process against a real API server. See docs/performance.md."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from dra_driver.demo.control_plane import ControlPlane
from dra_driver.demo.hosts import HostTree
from dra_driver.host.discovery import Host
from dra_driver.kube import credentials
from dra_driver.kube.client import Client
from tests.benchmarks.contenders import Floor, Ours, Peer, add_functions
from tests.benchmarks.usage import cpu_seconds, rss_mib

ROUNDS = 20
CALLS_A_ROUND = 20
IDLE_SECONDS = 60


def report(measure, ours, other=None, unit="ms", against=""):
    scale = 1000 if unit == "ms" else 1
    line = f"{measure:<46}{ours * scale:>8.2f} {unit:<4}"
    if other:
        line += f"{other * scale:>8.2f} {unit:<4} {against:<18} ratio {ours / other:.2f}"
    print(line.rstrip(), flush=True)


def prepare_medians(holding, *, gap=0.0, calls=CALLS_A_ROUND):
    """The p50 of each (contender, claims held), in alternating runs, which share the noise."""
    with ExitStack() as stack:
        probes, samples = [], [[] for _ in holding]
        for contender, held in holding:
            probe, *others = stack.enter_context(contender).claims(held + 1)
            probes.append(probe)
            for claim in others:
                contender.prepare(claim)
        time.sleep(3 + max(held for _, held in holding) / 50)  # for the claims' status writes
        for _ in range(ROUNDS):
            for (contender, _), probe, times in zip(holding, probes, samples, strict=True):
                for _ in range(calls):
                    times.append(contender.prepare(probe))
                    contender.unprepare(probe)
                    time.sleep(gap)
                time.sleep(0.2)  # or its background work would be charged to the next contender
    return [median(times) for times in samples]


def prepare(bench):
    rival, name = bench.rival, bench.rival_name
    report(
        "Prepare p50, 1 held",
        *prepare_medians([(Ours(bench, 8), 1), (rival(bench, 8), 1)]),
        against=name,
    )
    for label, options in (("close together", {}), ("100 ms apart", {"gap": 0.1, "calls": 5})):
        pair = [(Ours(bench, 101), 100), (rival(bench, 101), 100)]
        report(
            f"Prepare p50, 100 held, calls {label}", *prepare_medians(pair, **options), against=name
        )


def thousand(bench):
    pair = [(Ours(bench, 1001), 1000), (Ours(bench, 8), 1)]
    report("Prepare p50, 1,000 held", *prepare_medians(pair), against="ours, 1 held")
    with Ours(bench, 1000) as ours:
        ours.prepare(*ours.claims(1000))
        time.sleep(30)  # for the claims' status writes, and some rescans
        report("RSS, 1,000 devices held", rss_mib(ours.process), unit="MiB")


def burst(bench):
    with Ours(bench, 100) as ours, bench.rival(bench, 100) as rival:
        claims = {contender: contender.claims(100) for contender in (ours, rival)}
        samples = {contender: [] for contender in claims}
        for _ in range(9):
            for contender, batch in claims.items():
                samples[contender].append(contender.prepare(*batch))
                contender.unprepare(*batch)
                time.sleep(1)
    report("100 prepares at once", *map(median, samples.values()), against=bench.rival_name)


def start(bench):
    with ExitStack() as stack:
        samples = {stack.enter_context(kind(bench, 8)): [] for kind in bench.processes}
        for _ in range(9):
            for contender, times in samples.items():
                contender.process.stop()
                contender.wipe()
                times.append(contender.start())
    report("Start to slice published", *map(median, samples.values()), against="peer")


def idle(bench):
    with ExitStack() as stack:
        running = [stack.enter_context(kind(bench, 8)) for kind in bench.processes]
        time.sleep(30)
        writes = running[0].process.metric("rdma_dra_api_writes_total")
        before = [cpu_seconds(contender.process) for contender in running]
        time.sleep(IDLE_SECONDS)
        used = [
            cpu_seconds(c.process) - seconds for c, seconds in zip(running, before, strict=True)
        ]
        report(
            "Idle RSS",
            *(rss_mib(contender.process) for contender in running),
            unit="MiB",
            against="peer",
        )
        report("Idle CPU, 8 NICs", 100 * used[0] / IDLE_SECONDS, unit="%")
        report(
            "Idle API writes",
            running[0].process.metric("rdma_dra_api_writes_total") - writes,
            unit="",
        )


def discovery(bench):
    seconds = {}
    for count in (1024, 100):
        host = Host(add_functions(HostTree(bench.directory / f"vfs-{count}"), count).root)
        times = []
        for _ in range(7):
            started = time.perf_counter()
            assert len(host.discover()) == count
            times.append(time.perf_counter() - started)
        seconds[count] = median(times) / count
    report("Discovery of each of 1,024 functions", *seconds.values(), against="each of 100")


def reactions(bench):
    """The worst of 8 tries each, spread over the poll's phase."""

    def listed(count):
        return lambda event: len(event["object"]["spec"]["devices"] or ()) == count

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


MEASURES = {f.__name__: f for f in (prepare, thousand, burst, start, idle, discovery, reactions)}


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--peer", type=Path, help="a dra-example-kubeletplugin binary")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    options = parser.parse_args()
    # As on a node, state is on a disk (/tmp often is not), and CDI specs are in memory.
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as tmpfs,
        tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as directory,
        ControlPlane(
            Path(directory, "cluster"), scheduler=False, controller_manager=False
        ) as plane,
    ):
        bench = SimpleNamespace(
            directory=Path(directory),
            tmpfs=Path(tmpfs),
            plane=plane,
            client=Client(credentials.load(str(plane.kubeconfig))),
            peer=options.peer,
            rival=Peer if options.peer else Floor,
            rival_name="peer" if options.peer else "GET + synced file",
            processes=[Ours, Peer] if options.peer else [Ours],
        )
        for name in options.only:
            MEASURES[name](bench)


main()
