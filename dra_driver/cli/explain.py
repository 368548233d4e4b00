"""`rdma-dra explain`."""

import argparse
import json
import re
import time
from collections.abc import Iterator

from dra_driver.cli import cells, cluster, terminal
from dra_driver.cli.terminal import Cell
from dra_driver.config.schema import did_you_mean
from dra_driver.controller import diagnosis
from dra_driver.kube import fields
from dra_driver.kube.client import PODS, Client, Object
from dra_driver.kube.objects import Pod
from dra_driver.model import UsageError

_NEEDS = (
    "explain needs to get pods and resourceclaims, and to list nodes, deviceclasses, "
    "resourceslices and resourceclaims"
)
_JOB, _JOB_LABEL = ("job", "jobs", "job.batch"), "batch.kubernetes.io/job-name"
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}"  # A near miss passes, and gets a suggestion.
_POD = re.compile(rf"(?:{_NAME}/)?{_NAME}")
_WATCH_SECONDS = 5.0
_VERDICTS = {False: "cannot be placed", True: "can be placed", None: "waits"}
_COLUMNS = {"DEVICE": "name", "RDMA": "rdmaDevice", "GBPS": "rateGbps", "LEAF": "leafSwitch"}
_WIDE_COLUMNS = {"NETDEV": "ifName", "GROUP": "group", "ROLE": "role", "RAIL": "rail"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pod", metavar="POD", help="its name, NAMESPACE/NAME or job/NAME")
    cluster.configure(parser, ("table", "wide", "json"))
    cluster.add_watch(parser)


def run(options: argparse.Namespace) -> int:
    if not _POD.fullmatch(options.pod):
        raise UsageError(
            f"{options.pod!a} is not a pod's name: give NAME, NAMESPACE/NAME or job/NAME"
        )
    if options.namespace and not re.fullmatch(_NAME, options.namespace):
        raise UsageError(f"{options.namespace!a} is not a namespace: see `kubectl get namespaces`")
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
    # A namespace can be called job too, and a pod of that name in it comes first.
    if name and prefix in _JOB and not client.find(PODS, name, prefix):
        namespace = options.namespace or client.namespace
        name = _pod_of_job(client, namespace, name)
    while pod := name and client.find(PODS, name, namespace):
        report = diagnosis.diagnose(client, pod)
        is_json = options.output == "json"
        yield json.dumps(report, indent=2) if is_json else _text(report, options.output == "wide")
        time.sleep(_WATCH_SECONDS)
    hint = did_you_mean(name, (item["metadata"]["name"] for item in client.list(PODS, namespace)))
    raise UsageError(f"namespace {namespace} has no pod {name}{hint or ': check the name and -n'}")


def _pod_of_job(client: Client, namespace: str, job: str) -> str:
    """Returns the name of the pod that is furthest from running, since that one holds a Job up."""

    def progress(pod: Pod) -> tuple[bool, bool, bool]:
        started = pod.get("status", {}).get("phase") != "Pending"
        return fields.finished(pod), "nodeName" in pod["spec"], started

    pods = client.list(PODS, namespace, labelSelector=_JOB_LABEL)
    own = [p for p in pods if p["metadata"].get("labels", {})[_JOB_LABEL] == job]
    if not own:
        cure = f"check the name and -n, or see `kubectl describe job {job}`"
        raise UsageError(f"namespace {namespace} has no pod of a Job {job}: {cure}")
    return min(own, key=progress)["metadata"]["name"]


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
