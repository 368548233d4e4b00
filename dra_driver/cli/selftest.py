"""`rdma-dra selftest`."""

import argparse
import dataclasses
import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping

from dra_driver.cli import cluster, flags, node_requests, terminal
from dra_driver.kube.client import NODES
from dra_driver.model import UsageError
from dra_driver.selftest.report import Report, Result
from dra_driver.selftest.run import NEEDS, SelfTest

_COLOURS = {Result.PASS: "green", Result.FAIL: "red", Result.SKIP: "yellow"}
_COLUMNS = {
    "MODEL": "model",
    "DRIVER": "driver",
    "FIRMWARE": "firmware",
    "LINK": "linkLayer",
    "GBPS": "rateGbps",
}


def configure(parser: argparse.ArgumentParser) -> None:
    for name, label in (("node", "A"), ("other_node", "B")):
        parser.add_argument(name, metavar="NODE", help=f"the report calls it node {label}")
    cluster.configure(parser)
    seconds = flags.whole_number(1, 3600, "seconds")
    text = "how long a pod may take to start, to answer or to go"
    flags.add(parser, "--timeout", type=seconds, default="120", metavar="SECONDS", help=text)


def run(options: argparse.Namespace) -> int:
    names = options.node, options.other_node
    if options.node == options.other_node:
        raise UsageError("the test moves traffic between two nodes: name two different ones")
    with cluster.connect(options, NEEDS) as client, node_requests.exiting_on_signals():
        for name in names:
            if not client.find(NODES, name):
                cluster.node(client, name)  # This raises, and suggests a name.
        report = SelfTest(client, names, options.namespace or "", options.timeout, _tell).run()
    print(_json(report) if options.output == "json" else "\n".join(_lines(report)))
    return 0 if report.passed else 1


def _tell(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def _json(report: Report) -> str:
    document = {
        "passed": report.passed,
        "versions": report.versions,
        "nodes": [{"node": label, **versions} for label, versions in report.nodes.items()],
        "nics": [{"node": at, "rail": rail, **facts} for (at, rail), facts in report.nics.items()],
        "steps": [dataclasses.asdict(step) for step in report.steps],
    }
    return json.dumps(document, indent=2)


def _lines(report: Report) -> Iterator[str]:
    yield terminal.paint(_versions(report.versions))
    for label, versions in report.nodes.items():
        yield terminal.paint(f"{label}: {_versions(versions)}")
    if report.nics:
        yield from ("", _nics(report))
    yield ""
    width = max(len(step.name) for step in report.steps)
    for step in report.steps:
        result = terminal.paint(step.result, _COLOURS[step.result])
        yield f"{result}  {terminal.paint(f'{step.name:<{width}}  {step.message}')}"
        if step.cure:
            yield " " * (width + 8) + terminal.paint(f"-> {step.cure}", "bold")
    verdict = terminal.paint("PASS", "green") if report.passed else terminal.paint("FAIL", "red")
    yield from ("", f"{verdict}. This report leaves out names and addresses, so you can share it.")


def _versions(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _nics(report: Report) -> str:
    """Gives one row to a node's NICs that are alike."""
    rails = defaultdict(list)
    for (label, rail), facts in report.nics.items():
        rails[label, *(facts.get(key, "") for key in _COLUMNS.values())].append(rail)
    rows = [[label, ",".join(own), *facts] for (label, *facts), own in sorted(rails.items())]
    return terminal.table(("NODE", "RAILS", *_COLUMNS), rows)
