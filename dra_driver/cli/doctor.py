"""`rdma-dra doctor`."""

import argparse
import dataclasses
import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from dra_driver import phrases
from dra_driver.cli import flags, terminal
from dra_driver.config import loader
from dra_driver.doctor import pod
from dra_driver.doctor.findings import Finding, Report, Status
from dra_driver.model import Error, UsageError
from dra_driver.runtime.logs import printable

_COLOURS = {
    Status.PROBLEM: "red",
    Status.WARNING: "yellow",
    Status.UNKNOWN: "cyan",
    Status.OK: "green",
}
_MAX_SUBJECTS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_switch(
        parser, "--in-pod", help="check the container that this runs in, instead of the node"
    )
    text = "save this node's devices and findings for a bug report; use - for standard output"
    flags.add(parser, "--bundle", metavar="FILE", help=text)
    flags.add_output(parser)
    flags.add_host(parser)
    flags.add_runtime(parser)
    flags.add_switch(
        parser, "--use-cdi", "-use-cdi", help="set this to the value that the agent has"
    )
    flags.add_switch(
        parser, "--unlimited-memlock", on=True, help="set this to the value that the agent has"
    )


def run(options: argparse.Namespace) -> int:
    if options.bundle:
        return _bundle(options)
    report = pod.examine(options.host_root, os.environ) if options.in_pod else _examine(options)
    counts = Counter(finding.status for findings in report.values() for finding in findings)
    print(_json(report, counts) if options.output == "json" else _text(report, counts))
    return 1 if counts[Status.PROBLEM] else 0


def _examine(options: argparse.Namespace) -> Report:
    from dra_driver.doctor import node  # it loads gRPC, which a pod's checks can do without

    return node.examine(flags.collect(options, node.Settings), loader.load(options.config))


def _bundle(options: argparse.Namespace) -> int:
    from dra_driver.doctor import bundle

    if options.in_pod:
        raise UsageError("--bundle saves a node: leave out --in-pod, and run it in the agent's pod")
    if options.bundle == "-" and sys.stdout.isatty():
        raise UsageError(
            "--bundle - writes an archive: redirect it, and run kubectl exec without -t"
        )
    report = _examine(options)
    counts = Counter(finding.status for findings in report.values() for finding in findings)
    saved = bundle.pack(options.host_root, options.kubelet_dir, _json(report, counts))
    if options.bundle == "-":
        sys.stdout.buffer.write(saved.archive)
    else:
        try:
            Path(options.bundle).write_bytes(saved.archive)
        except OSError as error:
            cure = "name a writable file, or use `--bundle - > FILE`"
            raise Error(f"cannot write {options.bundle} ({error.strerror}): {cure}") from error
    notes = [f"{name} does not answer, so it is saved only in part" for name in saved.stuck]
    notes.append(
        f"Saved {phrases.count(saved.devices, 'device')}, with addresses and names replaced. "
        "`rdma-dra devices --host-root FILE` reads it."
    )
    print(*map(printable, notes), sep="\n", file=sys.stderr)
    return 0


def _json(report: Report, counts: Counter[Status]) -> str:
    findings: list[dict[str, Any]] = [
        {"check": check, **dataclasses.asdict(finding)}
        for check, found in report.items()
        for finding in found
    ]
    summary = {status: counts[status] for status in _COLOURS}
    return json.dumps({"findings": findings, "summary": summary}, indent=2)


def _text(report: Report, counts: Counter[Status]) -> str:
    width = max(map(len, report))
    lines = []
    for check, findings in report.items():
        for finding in findings:
            status = terminal.paint(f"{finding.status:<7}", _COLOURS[finding.status])
            lines.append(f"{status}  {check:<{width}}  {terminal.paint(_sentence(finding))}")
            if finding.cure:
                lines.append(" " * (width + 11) + terminal.paint(f"-> {finding.cure}", "bold"))
    return "\n".join([*lines, "", _summary(counts)])


def _sentence(finding: Finding) -> str:
    subjects = phrases.name_some(finding.subjects, _MAX_SUBJECTS)
    return f"{subjects}: {finding.message}" if subjects else finding.message


def _summary(counts: Counter[Status]) -> str:
    problems, warnings = counts[Status.PROBLEM], counts[Status.WARNING]
    return (
        f"{phrases.count(problems, 'problem')}, {phrases.count(warnings, 'warning')}, "
        f"{counts[Status.UNKNOWN]} unknown, {counts[Status.OK]} ok"
    )
