"""`rdma-dra cordon`."""

import argparse
import json
import math
import sys
import time
from http import HTTPStatus

from dra_driver.cli import cells, cluster, flags, targets, terminal
from dra_driver.kube import cordons
from dra_driver.kube.client import ApiError, Client, Object
from dra_driver.model import Error, Reason
from dra_driver.runtime.logs import printable

NEEDS = (
    "this needs to list nodes, resourceslices and resourceclaims, to get nodes, and to get, list, "
    "create and patch rdmanodes.rdma.dra.internal"
)
_AGENT_SECONDS = 10.0
_SECONDS = flags.whole_number(1, 30 * 86400, "seconds")
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.1, 2.0


def configure(parser: argparse.ArgumentParser) -> None:
    targets.configure(parser)
    flags.add(parser, "--reason", type=_reason, metavar="TEXT", help="why, for `status` to show")
    flags.add_switch(parser, "--wait", help="return only when the NIC has no holder left")
    text = "how long to wait: by default 10 s for the agent, and with --wait for ever for holders"
    flags.add(parser, "--timeout", type=_SECONDS, metavar="SECONDS", help=text)


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, NEEDS) as client:
        node = cluster.node(client, options.node)
        name = targets.resolve(node, options.device)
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
            print("Waiting for its holders to end. Ctrl-C leaves it cordoned.", file=sys.stderr)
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
            raise Error(f"someone has uncordoned {name}: see `kubectl rdma --node {only}`")
        applied = all(each["reason"] == Reason.CORDONED for each in targets.covered(node, name))
        if applied and node["healthy"] and (not free or _is_free(node, name)):
            return node
        if time.monotonic() > deadline and applied and node["healthy"]:
            holders = ", ".join(map(cells.holder, _holders(node, name)))
            cure = "wait again, or delete those pods"
            raise Error(f"{name} is cordoned, but still held by {holders}: {cure}")
        if time.monotonic() > deadline or not (node["healthy"] or free):
            cause = node["message"] or "check that its pod is ready, and as new as this command"
            raise Error(
                f"the cordon of {name} is recorded, but the agent has not confirmed it, so the NIC "
                f"may be in use: {cause}"
            )
        time.sleep(pause)
        pause = min(1.5 * pause, _LAST_POLL_SECONDS)


def _holders(node: Object, name: str) -> list[Object]:
    return [holder for device in targets.covered(node, name) for holder in device["holders"]]


def _is_free(node: Object, name: str) -> bool:
    """A monitor with adminAccess never ends, and so does not count."""
    return not any(map(cells.held, targets.covered(node, name)))


def _reason(text: str) -> str:
    if len(text) > cordons.MAX_REASON:
        raise ValueError(f"is longer than {cordons.MAX_REASON} characters")
    return printable(" ".join(text.split()))
