"""`rdma-dra status`, which is also `kubectl rdma`."""

import argparse
import json
from http import HTTPStatus

from dra_driver import phrases
from dra_driver.cli import flags, terminal
from dra_driver.cli.terminal import Cell
from dra_driver.config.schema import did_you_mean
from dra_driver.controller import overview
from dra_driver.controller.explain import supply
from dra_driver.kube import credentials
from dra_driver.kube.client import NODES, ApiError, Client, Object
from dra_driver.model import Error, Reason, UsageError

_CURES: dict[int, str] = {
    0: "check the kubeconfig with `kubectl get nodes`",
    HTTPStatus.UNAUTHORIZED: "log in to the cluster again",
    HTTPStatus.FORBIDDEN: "status needs to list nodes, resourceslices and resourceclaims",
    HTTPStatus.NOT_FOUND: "status needs resource.k8s.io/v1, which came with Kubernetes 1.34",
}
_NO_NODES = (
    "No node publishes RDMA devices. Check that the rdma-dra agent's pods are ready. With "
    "--mode device-plugin or a shared-plugin config they publish none: use `kubectl describe node`."
)


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_kubeconfig(parser)
    flags.add_output(parser)
    flags.add(parser, "--node", type=flags.node_name, metavar="NAME", help="only this node")
    flags.add_switch(parser, "--unhealthy", help="only the devices that are not healthy")


def run(options: argparse.Namespace) -> int:
    nodes = _fetch(Client(credentials.load(options.kubeconfig)), options.node)
    shown = _unhealthy(nodes) if options.unhealthy else nodes
    if options.output == "json":
        print(json.dumps({"nodes": shown}, indent=2))
    else:
        parts = [_table(shown), _notes(shown), _summary(nodes)] if nodes else [_NO_NODES]
        print("\n\n".join(filter(None, parts)))
    return 0


def _fetch(client: Client, only: str | None) -> list[Object]:
    try:
        nodes = overview.fetch(client, only)
        if only and not nodes:
            hint = did_you_mean(only, (item["metadata"]["name"] for item in client.list(NODES)))
            raise UsageError(f"there is no node {only}{hint or ': see `kubectl get nodes`'}")
    except ApiError as error:
        raise Error(f"{error}: {_CURES.get(error.status, 'try again')}") from error
    return nodes


def _has_failed(device: Object) -> bool:
    return not device["healthy"] and device["reason"] != Reason.SPARE


def _unhealthy(nodes: list[Object]) -> list[Object]:
    kept = (n | {"devices": [d for d in n["devices"] if _has_failed(d)]} for n in nodes)
    return [node for node in kept if node["devices"] or not node["healthy"]]


def _table(nodes: list[Object]) -> str:
    header = ("NODE", "DEVICE", "RDMA", "NETDEV", "GROUP", "LINK", "GBPS", "HEALTH", "HELD", "BY")
    keys = ("name", "rdmaDevice", "ifName", "group", "linkLayer", "rateGbps")
    rows: list[list[str | Cell]] = []
    for node in nodes:
        for device in node["devices"]:
            held = sum(not holder.get("adminAccess") for holder in device["holders"])
            holders = supply.name_holders([_holder(holder) for holder in device["holders"]])
            facts = [str(device[key] or "") for key in keys]
            rows.append(
                [
                    node["name"],
                    *facts,
                    _health(device),
                    f"{held}/{device['shares'] or '?'}",
                    holders,
                ]
            )
    return terminal.table(header, rows) if rows else ""


def _health(device: Object) -> Cell:
    text, colour = (
        ("healthy", "green")
        if device["healthy"]
        else (device["reason"], "red" if _has_failed(device) else "dim")
    )
    return Cell(f"{text} (simulated)" if device["simulated"] else text, colour)


def _holder(holder: Object) -> str:
    through = holder.get("resourceName") or f"claim {holder['claim'].partition('/')[2]}"
    through += ", admin" if holder.get("adminAccess") else ""
    if holder["pods"]:
        return f"{supply.name_holders(holder['pods'])} ({through})"
    return f"claim {holder['claim']}" if "claim" in holder else f"a pod ({through})"


def _notes(nodes: list[Object]) -> str:
    lines = []
    for node in nodes:
        if not node["healthy"]:
            lines.append(node["message"])
        elif not node["devices"]:
            lines.append(f"{node['name']} offers no device: run `rdma-dra devices` there")
        else:
            failed = (device for device in node["devices"] if _has_failed(device))
            lines += [f"{node['name']} {device['name']}: {device['message']}" for device in failed]
    return "\n".join(map(terminal.paint, lines))


def _summary(nodes: list[Object]) -> str:
    devices = [device for node in nodes for device in node["devices"]]
    failed = sum(map(_has_failed, devices))
    held = sum(any(not h.get("adminAccess") for h in device["holders"]) for device in devices)
    counts = [phrases.count(len(nodes), "node"), phrases.count(len(devices), "device")]
    return f"{', '.join(counts)}: {failed} unhealthy, {held} held"
