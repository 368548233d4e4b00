"""`rdma-dra cordon`."""

import argparse
import json
import math
import sys
import time
from http import HTTPStatus

from dra_driver.cli import cells, cluster, flags, targets, terminal
from dra_driver.controller import overview
from dra_driver.kube import cordons, fields
from dra_driver.kube.client import CLAIMS, EVENTS, PODS, ApiError, Client, Object
from dra_driver.model import DRIVER, Error, Reason
from dra_driver.runtime.logs import printable

NEEDS = (
    "this needs to list nodes, resourceslices and resourceclaims, to get nodes, and to get, list, "
    "create and patch rdmanodes.rdma.dra.internal"
)
_FAILED_PREPARE = "FailedPrepareDynamicResources"  # The kubelet's Event.
_AGENT_SECONDS = 10.0
_SECONDS = flags.whole_number(1, 30 * 86400, "seconds")
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.1, 2.0


def configure(parser: argparse.ArgumentParser) -> None:
    targets.configure(parser)
    flags.add(
        parser,
        "--reason",
        type=_reason,
        metavar="TEXT",
        help="why the NIC is cordoned; `status` shows this text",
    )
    flags.add_switch(parser, "--wait", help="wait until no pod holds the NIC")
    text = "how long to wait (default: 10 s for the agent to confirm, and no limit for --wait)"
    flags.add(parser, "--timeout", type=_SECONDS, metavar="SECONDS", help=text)


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, NEEDS) as client:
        node = cluster.node(client, options.node)
        name = targets.resolve(client, node, options.device)
        label, earlier = targets.label(node, name), node["cordons"].get(name)
        # Running it again, as with --wait, must not erase who cordoned the NIC and why.
        if not earlier or options.reason not in (None, earlier.get("reason")):
            _write(client, options.node, name, options.reason or "")
        deadline = time.monotonic() + (options.timeout or math.inf)
        patience = _AGENT_SECONDS if options.wait else options.timeout or _AGENT_SECONDS
        node = _await(client, options.node, name, time.monotonic() + patience, free=False)
        if options.output != "json":
            lines = [f"  held by {cells.holder(each)}" for each in _holders(node, name)]
            news = f"{label} is {'already ' * bool(earlier)}cordoned{'' if lines else ', and free'}"
            print(*map(terminal.paint, [news, *lines]), sep="\n", flush=True)
        if options.wait and not _is_free(node, name):
            print(
                "Waiting for those pods to end. If you press Ctrl-C, the NIC stays cordoned.",
                file=sys.stderr,
            )
            node = _await(client, options.node, name, deadline, free=True)
            if options.output != "json":
                print(terminal.paint(f"{label} is free"))
    if options.output == "json":
        report = {"node": node["name"], "device": name, "cordon": node["cordons"].get(name)}
        print(json.dumps(report | {"holders": _holders(node, name)}, indent=2))
    return 0


def _write(client: Client, node: str, name: str, reason: str) -> None:
    try:
        cordons.add(client, node, name, reason)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        cure = "upgrade the chart, or apply deploy/install.yaml"
        raise Error(f"the cluster lacks Node {node} or the RdmaNode CRD: {cure}") from error


def _await(client: Client, only: str, name: str, deadline: float, *, free: bool) -> Object:
    """Returns the node once its agent withholds the NIC, since until then a pod can get it."""
    pause = _FIRST_POLL_SECONDS
    while True:
        node = cluster.node(client, only)
        if name not in node["cordons"]:
            cure = f"see `kubectl rdma --node {only}`"
            raise Error(f"someone has uncordoned {name}, or its RdmaNode was lost: {cure}")
        applied = all(each["reason"] == Reason.CORDONED for each in targets.covered(node, name))
        for device in targets.covered(node, name) if applied else ():
            device["holders"] = [h for h in device["holders"] if not _is_refused(client, device, h)]
        if applied and node["healthy"] and (not free or _is_free(node, name)):
            return node
        if time.monotonic() > deadline and applied and node["healthy"]:
            holders = ", ".join(map(cells.holder, _holders(node, name)))
            cure = "wait again, or delete those pods"
            raise Error(f"{name} is cordoned, but still held by {holders}: {cure}")
        if time.monotonic() > deadline or not (node["healthy"] or free):
            cause = (
                node["message"]
                or "check that the agent's pod is Ready, and that its version is at least 0.2.0"
            )
            raise Error(
                f"the cordon of {name} is recorded, but the agent has not confirmed it, so the NIC "
                f"may be in use: {cause}"
            )
        time.sleep(pause)
        pause = min(1.5 * pause, _LAST_POLL_SECONDS)


def _is_refused(client: Client, device: Object, holder: Object) -> bool:
    """A claim that was allocated just before the cordon never gets the NIC, and never ends.

    It counts as a holder until the kubelet has reported the refusal, and whenever in doubt.
    """
    if "claim" not in holder:
        return False
    namespace, _, name = holder["claim"].partition("/")
    try:
        claim = client.get(CLAIMS, name, namespace)
        if any(each["driver"] == DRIVER for each in claim.get("status", {}).get("devices") or ()):
            return False
        for pod in fields.consumers(claim):
            about = f"involvedObject.uid={pod.uid},reason={_FAILED_PREPARE}"
            told = (
                each.get("message", "")
                for each in client.list(EVENTS, namespace, fieldSelector=about)
            )
            if any(device["name"] in text and cordons.REFUSAL in text for text in told):
                return (
                    client.get(PODS, pod.name, namespace).get("status", {}).get("phase")
                    == "Pending"
                )
    except ApiError as error:
        if error.transient:
            raise
    return False


def _holders(node: Object, name: str) -> list[Object]:
    return [holder for device in targets.covered(node, name) for holder in device["holders"]]


def _is_free(node: Object, name: str) -> bool:
    """A monitor with adminAccess never ends, and so does not count."""
    return not any(map(overview.held, targets.covered(node, name)))


def _reason(text: str) -> str:
    if len(text) > cordons.MAX_REASON:
        raise ValueError(f"is longer than {cordons.MAX_REASON} characters")
    return printable(" ".join(text.split()))
