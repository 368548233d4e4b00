"""`rdma-dra diagnose`. It asks the agents through their RdmaNodes, and needs no controller."""

import argparse
import json

from dra_driver import phrases
from dra_driver.cli import cluster, flags, terminal, workloads
from dra_driver.cli.evidence import gather
from dra_driver.cli.terminal import Cell
from dra_driver.diagnosis import connections, devices
from dra_driver.diagnosis.evidence import Evidence, Held, Rank, Verdict
from dra_driver.diagnosis.verdict import Diagnosis, diagnose
from dra_driver.fabric.api import Nic
from dra_driver.fabric.inspections import FAILED
from dra_driver.kube.client import Object
from dra_driver.model import Error, UsageError

_NEEDS = "diagnose needs to get and list the pods of that namespace"
_SECONDS = flags.whole_number(1, 600, "seconds")
_ROWS, _FINDINGS, _NAMED = 10, 3, 2
_COLOURS = {Verdict.NETWORK: "red", Verdict.SEPARATED: "red", Verdict.ELSEWHERE: "green"}
_HEADER = ("POD", "NODE", "STATE", "NICS", "SWITCH PORTS", "HEALTH", "QUEUE PAIRS", "RDMA")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pod", nargs="?", metavar="POD", help=workloads.FORMS)
    flags.add(
        parser,
        "-l",
        "--selector",
        metavar="SELECTOR",
        help="diagnose the pods that have these labels",
    )
    cluster.configure(parser, ("table", "wide", "json"))
    text = "how long to wait for the nodes"
    flags.add(parser, "--timeout", type=_SECONDS, default="20", metavar="SECONDS", help=text)


def run(options: argparse.Namespace) -> int:
    if bool(options.pod) == bool(options.selector):
        raise UsageError("give one of POD, job/NAME, jobset/NAME and -l SELECTOR")
    workloads.check_names(options.pod, options)
    try:
        with cluster.connect(options, _NEEDS) as client:
            namespace = options.namespace or client.namespace
            if options.selector:
                workload = workloads.selected(client, options.selector, namespace)
            else:
                workload = workloads.named(client, options.pod, namespace)
            evidence = gather(client, workload, options.timeout)
    except Error as error:
        # Scripts take the exit status 1 for a fault of the network, so no error may have it.
        raise UsageError(str(error)) from error
    found = diagnose(evidence)
    if options.output == "json":
        print(json.dumps(_document(workload.namespace, evidence, found), indent=2))
    else:
        print(text(evidence, found, wide=options.output == "wide"))
    return int(found.verdict.blames_network)


def text(evidence: Evidence, found: Diagnosis, *, wide: bool = False) -> str:
    ranks = list(evidence.ranks)
    if len(ranks) > _ROWS and not wide:
        by_pod = {each.pod: each for each in ranks}
        named = dict.fromkeys(pod for each in found.findings for pod in each.pods)
        ranks = [by_pod[pod] for pod in named][:_ROWS] or ranks[:_NAMED]
    table = terminal.table(_HEADER, [_row(each, evidence) for each in ranks])
    if hidden := len(evidence.ranks) - len(ranks):
        table += f"\nand {phrases.count(hidden, 'more rank')}: see -o wide"
    # Once a fault is certain, what else is unknown matters only if the user can mend it.
    rest = [
        each.message
        for each in found.findings[1:]
        if wide
        or each.message in evidence.gaps
        or each.verdict is not Verdict.UNKNOWN
        or not (found.verdict.blames_network or evidence.gaps)
    ]
    if len(rest) > _FINDINGS and not wide:
        halted = [each.message for each in found.findings if each.verdict is Verdict.ELSEWHERE]
        kept = [m for n, m in enumerate(rest) if n < _FINDINGS or m in (*evidence.gaps, *halted)]
        more = len(rest) - len(kept)
        rest = kept + [f"{phrases.count(more, 'more finding')}: see -o wide"] * bool(more)
    parts = (
        terminal.paint(found.sentence, _COLOURS.get(found.verdict, "yellow")),
        table,
        "\n".join(terminal.paint(f"Also: {each}") for each in rest),
    )
    return "\n\n".join(filter(None, parts))


def _state(rank: Rank) -> str:
    if rank.stopped:
        return "Stopped"
    return "Exited" if rank.ended and rank.phase == "Running" else rank.phase


def _row(rank: Rank, evidence: Evidence) -> list[str | Cell]:
    failures = {each.device: devices.failure_of(each, evidence) for each in rank.devices}
    shown = [each for each in rank.devices if failures[each.device]] or rank.devices
    ports = [str(end) for each in shown if (end := evidence.nics.get(each.nic, Nic()).neighbour)]
    reasons = ",".join(sorted({each.reason for each in failures.values() if each}))
    pairs = [end.queue_pair for end in connections.ends(rank)]
    total = len(pairs) + sum(each.omitted for each in rank.uses)
    failed = sum(each.state in FAILED for each in pairs)
    return [
        rank.pod,
        rank.node,
        _state(rank),
        phrases.name_some([each.rdma_device or each.device for each in shown], _NAMED),
        phrases.name_some(ports, 1),
        Cell(reasons, "red") if reasons else "no fault" * bool(shown),
        f"{total}{f', {failed} failed' * bool(failed)}" if rank.uses else "",
        connections.activity(rank) if rank.devices else "",
    ]


def _document(namespace: str, evidence: Evidence, found: Diagnosis) -> Object:
    ranks = [
        {
            "pod": rank.pod,
            "node": rank.node,
            "state": _state(rank),
            "rdma": connections.activity(rank),
            "devices": [_device(each, evidence) for each in rank.devices],
        }
        for rank in evidence.ranks
    ]
    return {
        "verdict": found.verdict,
        "message": found.sentence,
        "namespace": namespace,
        "findings": [each._asdict() for each in found.findings],
        "ranks": ranks,
        "paths": [each._asdict() for each in evidence.outcomes],
    }


def _device(held: Held, evidence: Evidence) -> Object:
    nic, failure = evidence.nics.get(held.nic, Nic()), devices.failure_of(held, evidence)
    use = held.use and {
        "queuePairs": [each._asdict() for each in held.use.queue_pairs],
        "omitted": held.use.omitted,
        "attributed": held.use.attributed,
        "opened": held.use.opened,
        "memoryRegions": held.use.memory_regions,
        "stopped": held.use.stopped,
        "network": held.use.network,
        "problem": held.use.problem,
    }
    return {
        "name": held.device,
        "rdmaDevice": held.rdma_device,
        "nic": held.nic,
        "rail": nic.rail,
        "switchPort": str(nic.neighbour or ""),
        "failure": failure._asdict() if failure else None,
        "use": use,
    }
