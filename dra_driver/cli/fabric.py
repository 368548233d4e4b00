"""`rdma-dra fabric`."""

import argparse
import json
from collections import defaultdict

from dra_driver import phrases
from dra_driver.cli import cluster, rdma_nodes, terminal
from dra_driver.cli.terminal import Cell
from dra_driver.controller.cache import shapes
from dra_driver.controller.cache.rdma_nodes import faults
from dra_driver.fabric import overview, picture
from dra_driver.fabric.api import POD, Neighbour, nic_id
from dra_driver.fabric.bandwidth import rates
from dra_driver.fabric.overview import Cable, Node, Overview
from dra_driver.fabric.probe import packets
from dra_driver.fabric.topology import blocks
from dra_driver.kube.client import Client, Object

_NEEDS = "this needs to list nodes and rdmanodes.rdma.dra.internal"
_NAMED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    cluster.configure(parser, ("table", "wide", "json", "dot", "svg"))


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, _NEEDS) as client:
        found = fetch(client)
    if options.output == "json":
        print(json.dumps(_document(found), indent=2))
    elif options.output in ("dot", "svg"):
        print(picture.dot(found) if options.output == "dot" else picture.svg(found))
    else:
        print(text(found, wide=options.output == "wide"))
        return 1 if found.findings else 0
    return 0


def fetch(client: Client) -> Overview:
    labels = {
        node["metadata"]["name"]: blocks.labels_in(node["metadata"].get("labels", {}))
        for node in client.list(shapes.NODE_LABELS)
    }
    listed = rdma_nodes.fetch(client, shapes.FINDINGS)
    items = {name: listed[name] for name in listed if name in labels}
    statuses = {name: item.status for name, item in items.items()}
    return overview.build(statuses, faults(items), labels)


def text(found: Overview, *, wide: bool = False) -> str:
    if not found.nodes:
        return rdma_nodes.NONE_YET
    problems = [
        f"{terminal.paint(each.kind, 'red')}: {terminal.paint(each.message)}"
        for each in found.findings
    ]
    table = _by_nic(found) if wide else _by_leaf(found)
    return "\n\n".join(filter(None, (table, "\n".join(problems), _unprobed(found), _sum(found))))


def _by_leaf(found: Overview) -> str:
    rows: list[list[str | Cell]] = []
    for labels, nodes in found.blocks().items():
        leaves: dict[tuple[str, str], list[tuple[Node, Cable]]] = defaultdict(list)
        for node in nodes:
            for cable in node.rails:
                end = cable.nic.neighbour
                leaves[cable.nic.rail, end.switch if end else "unknown"].append((node, cable))
        for rail, leaf in sorted(leaves, key=lambda key: (overview.natural(key[0]), key[1])):
            names, cables = (
                [n.name for n, _ in leaves[rail, leaf]],
                [c for _, c in leaves[rail, leaf]],
            )
            probed = f"{sum(not cable.unprobed for cable in cables)}/{len(cables)}"
            where = [labels.fabric, labels.block, rail, leaf]
            named = phrases.name_some(names, _NAMED)
            rows.append([*where, named, probed, _slowest(cables), _faults(cables)])
    header = ("FABRIC", "BLOCK", "RAIL", "LEAF", "NODES", "PROBED", "SLOWEST", "FAULTS")
    return terminal.table(header, rows)


def _by_nic(found: Overview) -> str:
    rows: list[list[str | Cell]] = []
    for node in found.nodes:
        for cable in node.cables:
            nic, end = cable.nic, cable.nic.neighbour or Neighbour("unknown")
            paths = len(nic.paths) + len(cable.pod.paths if cable.pod else ())
            peers = "no" if cable.unprobed else phrases.count(paths, "peer")
            names = [node.name, cable.device, nic.rdma_device, node.labels.block, nic.rail]
            rows.append([*names, end.switch, end.port, peers, _slowest([cable]), _faults([cable])])
    header = (
        "NODE",
        "DEVICE",
        "RDMA",
        "BLOCK",
        "RAIL",
        "LEAF",
        "PORT",
        "PROBED",
        "BANDWIDTH",
        "FAULTS",
    )
    return terminal.table(header, rows)


def _slowest(cables: list[Cable]) -> str:
    found = [each.slower for cable in cables if (each := rates.best(cable.nic.bandwidth))]
    return rates.text(min(found)) if found else ""


def _faults(cables: list[Cable]) -> Cell:
    kinds = [kind for cable in cables for kind in cable.faults or ["LinkDown"] * cable.nic.down]
    return Cell(", ".join(dict.fromkeys(kinds)), "red" if kinds else "")


def _unprobed(found: Overview) -> str:
    reasons = defaultdict(list)
    for node in found.nodes:
        for cable in node.rails:
            if cable.unprobed:
                reasons[cable.unprobed].append(nic_id(node.name, cable.device))
            elif cable.pod_unprobed:
                reasons[cable.pod_unprobed].append(nic_id(node.name, cable.device + POD))
    lines = [f"Not probed: {phrases.name_some(n, 2)}, as {why}" for why, n in reasons.items()]
    return "\n".join(map(terminal.paint, lines))


def _sum(found: Overview) -> str:
    ends = [cable.nic.neighbour for node in found.nodes for cable in node.rails]
    counts = {
        "node": len(found.nodes),
        "block": len({node.labels.block for node in found.nodes} - {""}),
        "NIC": len(ends),
    }
    sizes = ", ".join(phrases.count(number, noun) for noun, number in counts.items())
    unknown = f", {ends.count(None)} with no known switch" if None in ends else ""
    faulty = phrases.count(len(found.findings), "fault")
    unprobed = sum(bool(cable.unprobed) for node in found.nodes for cable in node.rails)
    if unprobed < len(ends):
        result = f"{faulty}, {phrases.count(unprobed, 'NIC')} not probed" if unprobed else faulty
    elif found.findings:
        result = f"{faulty}, and no NIC is probed"
    else:
        result = "no NIC is probed, so their health is unknown"
    return f"{sizes}{unknown}: {result}"


def _document(found: Overview) -> Object:
    nodes = [
        {"name": node.name, **node.labels._asdict(), "probes": node.mode}
        | {"nics": [_nic(cable) for cable in node.cables]}
        for node in found.nodes
    ]
    return {"nodes": nodes, "findings": [each._asdict() for each in found.findings]}


def _nic(cable: Cable) -> Object:
    def end(neighbour: Neighbour | None) -> Object | None:
        if not neighbour:
            return None
        return {"switch": neighbour.switch, "id": neighbour.id, "port": neighbour.port}

    pod = bandwidth = None
    if found := rates.best(cable.nic.bandwidth):
        bandwidth = {**found._asdict(), "at": rates.measured(cable.nic.bandwidth)[0].at}
    if cable.pod:
        host = packets.host_of(cable.pod.address)
        pod = {"address": host, "unprobed": cable.pod_unprobed, "paths": cable.pod.paths}
    return {
        "name": cable.device,
        "rdmaDevice": cable.nic.rdma_device,
        "rail": cable.nic.rail,
        "neighbour": end(cable.nic.neighbour),
        "shouldBe": end(cable.should_be),
        "linkDown": cable.nic.down,
        "unprobed": cable.unprobed,
        "paths": cable.nic.paths,
        "bandwidth": bandwidth,
        "faults": cable.faults,
        "pod": pod,
    }
