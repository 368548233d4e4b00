"""`rdma-dra explain`."""

import argparse
import json
import time
from collections.abc import Iterator

from dra_driver.cli import cells, cluster, terminal, workloads
from dra_driver.cli.terminal import Cell
from dra_driver.controller import pod_report
from dra_driver.kube import fields
from dra_driver.kube.client import Client, Object
from dra_driver.kube.objects import Pod

_NEEDS = (
    "explain needs to get pods and resourceclaims, and to list nodes, deviceclasses, "
    "resourceslices and resourceclaims"
)
_WATCH_SECONDS = 5.0
_VERDICTS = {False: "cannot be placed", True: "can be placed", None: "is Pending"}
_COLUMNS = {"DEVICE": "name", "RDMA": "rdmaDevice", "GBPS": "rateGbps", "LEAF": "leafSwitch"}
_WIDE_COLUMNS = {"NETDEV": "ifName", "GROUP": "group", "ROLE": "role", "RAIL": "rail"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pod", metavar="POD", help=workloads.FORMS)
    cluster.configure(parser, ("table", "wide", "json"))
    cluster.add_watch(parser)


def run(options: argparse.Namespace) -> int:
    workloads.check_names(options.pod, options)
    with cluster.connect(options, _NEEDS) as client:
        screens = _screens(client, options)
        if options.watch:
            cluster.show_changes(screens)
        print(next(screens))
    return 0


def _screens(client: Client, options: argparse.Namespace) -> Iterator[str]:
    while True:
        pods = workloads.named(client, options.pod, options.namespace or client.namespace).pods
        report = pod_report.describe(client, min(pods, key=_progress))
        is_json = options.output == "json"
        yield json.dumps(report, indent=2) if is_json else _text(report, options.output == "wide")
        time.sleep(_WATCH_SECONDS)


def _progress(pod: Pod) -> tuple[bool, bool, bool]:
    """Sorts first the pod that is furthest from running, since that one holds a job up."""
    started = pod.get("status", {}).get("phase") != "Pending"
    return fields.finished(pod), "nodeName" in pod["spec"], started


def _text(report: Object, wide: bool) -> str:
    pod, message, devices = report["pod"], report["message"], report["devices"]
    if not report["node"]:
        lines = [f"{pod} {_VERDICTS[report['placeable']]}: {message}"]
        lines += ["", f"The scheduler last said: {report['scheduler']}"] * bool(report["scheduler"])
        return "\n".join(map(terminal.paint, lines))
    holds = "" if devices else ", and holds no RDMA device that the cluster can see"
    notes = [f"{each['name']}: {each['message']}" for each in devices if not each["healthy"]]
    parts = [
        terminal.paint(f"{pod} is {report['phase']} on {report['node']}{holds}"),
        _table(devices, _COLUMNS | _WIDE_COLUMNS if wide else _COLUMNS) if devices else "",
        "\n".join(map(terminal.paint, filter(None, [message, *notes]))),
    ]
    return "\n\n".join(filter(None, parts))


def _table(devices: list[Object], columns: dict[str, str]) -> str:
    rows: list[list[str | Cell]] = [
        [
            *(str(each[key] or "") for key in columns.values()),
            *(each["interface"], ",".join(each["addresses"]), cells.health(each), each["through"]),
        ]
        for each in devices
    ]
    return terminal.table((*columns, "INTERFACE", "ADDRESSES", "HEALTH", "THROUGH"), rows)
