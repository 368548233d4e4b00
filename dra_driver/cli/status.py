"""`rdma-dra status`, which is also `kubectl rdma`."""

import argparse
import json
import sys
from collections import Counter, defaultdict

from dra_driver import phrases
from dra_driver.cli import cells, cluster, flags, summary, terminal
from dra_driver.cli.terminal import Cell
from dra_driver.controller import overview
from dra_driver.controller.explain import supply
from dra_driver.kube.client import Object
from dra_driver.model import Reason

_NEEDS = "status needs to list nodes, resourceslices and resourceclaims"
_NO_NODES = (
    "No node publishes RDMA devices. Check that the rdma-dra agent's pods are ready, and that you "
    "may list rdmanodes.rdma.dra.internal."
)
_CONTENDED = (
    "the scheduler gave it to a claim while an extended resource had it: run `kubectl rdma "
    "explain` on the claim's pod"
)
_COLUMNS = {
    "DEVICE": "name",
    "RDMA": "rdmaDevice",
    "NETDEV": "ifName",
    "GROUP": "group",
    "LINK": "linkLayer",
    "GBPS": "rateGbps",
}
_WIDE_COLUMNS = {"ROLE": "role", "RAIL": "rail", "LEAF": "leafSwitch"}
_MOST_ROWS = 200  # With more devices, a terminal gets the summary.
_MOST_NOTES = 10  # The summary has no more.
_NAMED_NODES = 3


def configure(parser: argparse.ArgumentParser) -> None:
    cluster.configure(parser, ("table", "wide", "json"))
    cluster.add_watch(parser)
    flags.add(parser, "--node", type=flags.node_name, metavar="NAME", help="show only this node")
    flags.add_switch(parser, "--unhealthy", help="show only the devices that are not healthy")
    flags.add_switch(
        parser, "--summary", help="group nodes that are in the same state into one row"
    )


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, _NEEDS) as client:
        nodes = [cluster.node(client, options.node)] if options.node else overview.fetch(client)
        if options.watch:
            states = overview.follow(client, options.node)
            cluster.show_changes(_screen(each, options) for each in states)
        print(_screen(nodes, options))
    return 0


def _screen(nodes: list[Object], options: argparse.Namespace) -> str:
    shown = _held_in(nodes, options.namespace) if options.namespace else nodes
    shown = _unhealthy(shown) if options.unhealthy else shown
    if options.output == "json":
        return json.dumps({"nodes": shown}, indent=2)
    if not nodes:
        return _NO_NODES
    notes = [terminal.paint(line) for node in shown for line in _notes(node)]
    rows = sum(len(node["devices"]) for node in shown)
    crowded = rows > _MOST_ROWS and len(shown) > 1 and sys.stdout.isatty()
    if options.summary or (crowded and options.output != "wide"):
        table = summary.table(shown)
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more: use --node or -o wide"]
    else:
        table = _table(shown, _COLUMNS | _WIDE_COLUMNS if options.output == "wide" else _COLUMNS)
    return "\n\n".join(filter(None, [table, "\n".join(notes), _configs(nodes), _totals(nodes)]))


def _held_in(nodes: list[Object], namespace: str) -> list[Object]:
    def is_held(device: Object) -> bool:
        names = (n for each in device["holders"] for n in (each.get("claim", ""), *each["pods"]))
        return any(name.startswith(f"{namespace}/") for name in names)

    kept = (n | {"devices": list(filter(is_held, n["devices"])), "cordons": {}} for n in nodes)
    return [node for node in kept if node["devices"]]


def _unhealthy(nodes: list[Object]) -> list[Object]:
    def in_trouble(device: Object) -> bool:
        return cells.has_failed(device) or bool(cells.waiting(device))

    kept = (n | {"devices": list(filter(in_trouble, n["devices"]))} for n in nodes)
    return [node for node in kept if node["devices"] or not node["healthy"]]


def _table(nodes: list[Object], columns: dict[str, str]) -> str:
    rows: list[list[str | Cell]] = []
    for node in nodes:
        for device in node["devices"]:
            facts = [str(device[key] or "") for key in columns.values()]
            waiting = cells.waiting(device)
            held = f"{overview.held(device) - waiting}/{device['shares'] or '?'}"
            held += f", {waiting} waiting" if waiting else ""
            holders = supply.name_holders(map(cells.holder, device["holders"]))
            rows.append([node["name"], *facts, cells.health(device), held, holders])
    return terminal.table(("NODE", *columns, "HEALTH", "HELD", "BY"), rows) if rows else ""


def _notes(node: Object) -> list[str]:
    name, devices = node["name"], node["devices"] if node["healthy"] else []
    told = {d["name"]: d["message"] for d in devices if d["reason"] not in ("", Reason.SPARE)}
    for each in filter(cells.waiting, devices):
        told.setdefault(each["name"], _CONTENDED)
    # The agent's own message has the same facts, but it may be away or not list this NIC.
    for device, cordon in node["cordons"].items():
        who, why = cordon.get("by", "someone"), cordon.get("reason") or "no reason was given"
        told.setdefault(device, f"cordoned by {who}: {why}")
    lines = [f"{name} {device}: {message}" for device, message in told.items()]
    if not node["healthy"]:
        return [node["message"], *lines]
    return lines if devices else [f"{name} offers no device: run `rdma-dra devices` there", *lines]


def _configs(nodes: list[Object]) -> str:
    """Says where the ConfigMap's present content is in force, and why any agent refused it."""
    by_source, refusals = defaultdict(list), defaultdict(list)
    for node in (node for node in nodes if node["config"]):
        if node["config"]["current"] is not None:
            by_source[node["config"]["source"].rpartition("/")[0]].append(node)
        if node["config"]["problem"]:
            refusals[node["config"]["problem"]].append(node["name"])
    lines = []
    for source, members in by_source.items():
        behind = [node["name"] for node in members if not node["config"]["current"]]
        share = f"{len(members) - len(behind)} of {phrases.count(len(members), 'node')}"
        rest = f", and not on {phrases.name_some(behind, _NAMED_NODES)}" if behind else ""
        lines.append(f"The config in ConfigMap {source} is in force on {share}{rest}")
    for problem, names in list(refusals.items())[:_MOST_NOTES]:
        where = phrases.name_some(names, _NAMED_NODES)
        lines.append(
            f"The new config is invalid, so the previous one stays in force on {where}: {problem}"
        )
    return "\n".join(map(terminal.paint, lines))


def _totals(nodes: list[Object]) -> str:
    devices = [device for node in nodes for device in node["devices"]]
    reasons = Counter(device["reason"] for device in devices)
    counts = [phrases.count(len(nodes), "node"), phrases.count(len(devices), "device")]
    states = [
        f"{sum(map(cells.has_failed, devices))} unhealthy",
        *(f"{reasons[r]} {r.lower()}" for r in (Reason.CORDONED, overview.TAINTED) if reasons[r]),
        f"{sum(bool(overview.held(device)) for device in devices)} held",
    ]
    return f"{', '.join(counts)}: {', '.join(states)}"
