"""`rdma-dra explain`."""

import argparse
import json
import time
from collections.abc import Iterator

from dra_driver.cli import cells, cluster, terminal
from dra_driver.cli.terminal import Cell
from dra_driver.config.schema import did_you_mean
from dra_driver.controller import diagnosis
from dra_driver.kube.client import PODS, Client, Object
from dra_driver.model import UsageError

_NEEDS = (
    "explain needs to get pods and resourceclaims, and to list nodes, deviceclasses, "
    "resourceslices and resourceclaims"
)
_WATCH_SECONDS = 5.0
_VERDICTS = {False: "cannot be placed", True: "can be placed", None: "waits"}
_COLUMNS = {"DEVICE": "name", "RDMA": "rdmaDevice", "GBPS": "rateGbps", "LEAF": "leafSwitch"}
_WIDE_COLUMNS = {"NETDEV": "ifName", "GROUP": "group", "ROLE": "role", "RAIL": "rail"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pod", metavar="POD", help="its name, or NAMESPACE/NAME")
    cluster.configure(parser, ("table", "wide", "json"))
    cluster.add_watch(parser)


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, _NEEDS) as client:
        screens = _screens(client, options)
        if options.watch:
            cluster.show_changes(screens)
        print(next(screens))
    return 0


def _screens(client: Client, options: argparse.Namespace) -> Iterator[str]:
    prefix, _, name = options.pod.rpartition("/")
    given = "" if prefix in ("pod", "pods") else prefix  # `kubectl get -o name` writes pod/NAME.
    namespace = given or options.namespace or client.namespace
    while pod := name and client.find(PODS, name, namespace):
        report = diagnosis.diagnose(client, pod)
        is_json = options.output == "json"
        yield json.dumps(report, indent=2) if is_json else _text(report, options.output == "wide")
        time.sleep(_WATCH_SECONDS)
    hint = did_you_mean(name, (item["metadata"]["name"] for item in client.list(PODS, namespace)))
    raise UsageError(f"namespace {namespace} has no pod {name}{hint or ': check the name and -n'}")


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
