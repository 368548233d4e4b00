"""`rdma-dra devices`."""

import argparse
import json
import sys
from typing import Any

from dra_driver.cli import flags, terminal, topology
from dra_driver.cli.terminal import Cell
from dra_driver.config import cautions, loader
from dra_driver.host import memory, pci
from dra_driver.host.discovery import Host
from dra_driver.host.survey import survey
from dra_driver.model import NUMA_NODE, PCIE_ROOT, Offer, UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_host(parser)
    flags.add_kubelet_dir(parser)
    flags.add_output(parser)
    text = "draw NUMA nodes, PCIe switches, GPUs and NICs as a tree"
    flags.add_switch(parser, "--topology", help=text)


def run(options: argparse.Namespace) -> int:
    if options.topology and options.output == "json":
        raise UsageError(
            "--topology draws a tree, which has no JSON form: use -o json alone, and read each "
            "device's numaNode, pcieRoot, pcieSwitch and nearestGPU"
        )
    host, config = Host(options.host_root), loader.load(options.config)
    offers = survey(host, config, memory.path_in(options.kubelet_dir))
    for warning in config.warnings:
        print(terminal.paint(f"warning: {options.config}: {warning}"), file=sys.stderr)
    if options.output == "json":
        print(json.dumps({"devices": [_json(offer) for offer in offers]}, indent=2))
    elif options.topology:
        if tree := topology.draw([(o.device, _status(o)) for o in offers], pci.gpus(host.sys)):
            print("\n".join([tree, *_notes(offers)]))
    elif offers:
        print("\n".join([_table(offers), *_notes(offers)]))
    if not offers:
        stream = sys.stderr if options.output == "json" else sys.stdout
        print(terminal.paint(f"No RDMA devices: {host.why_empty()}"), file=stream)
    return 0


def _reason(offer: Offer) -> str:
    fault = None if offer.device.unusable else offer.fault or offer.tolerated
    notes = [caution.message for caution in cautions.of(offer)]
    return "; ".join(filter(None, [offer.refusal, fault.message if fault else "", *notes]))


def _json(offer: Offer) -> dict[str, Any]:
    device = offer.device
    nodes = device.nodes(management=offer.management)
    return {
        "name": device.name,
        "attributes": device.attributes,
        "offered": offer.offered,
        "healthy": not offer.fault,
        "reason": _reason(offer),
        "deviceNodes": [node.path for node in (device.pool_nodes if offer.pools else nodes)],
    }


def _table(offers: list[Offer]) -> str:
    header = (
        "NAME",
        "RDMA",
        "NETDEV",
        "LINK",
        "GBPS",
        "NUMA",
        "ROOT",
        "GPU",
        "ROLE",
        "RAIL",
        "GROUP",
        "STATUS",
    )
    keys = (
        "rdmaDevice",
        "ifName",
        "linkLayer",
        "rateGbps",
        NUMA_NODE,
        PCIE_ROOT,
        "nearestGPU",
        "role",
        "rail",
    )
    rows: list[list[str | Cell]] = []
    for offer in offers:
        values = [str(offer.device.attributes.get(key, "")) for key in keys]
        group = offer.group.name if offer.group else ",".join(p.resource_name for p in offer.pools)
        rows.append([offer.device.name, *values, group, _status(offer)])
    return terminal.table(header, rows)


def _notes(offers: list[Offer]) -> list[str]:
    names: dict[str, list[str]] = {}
    for offer in offers:
        if reason := _reason(offer):
            names.setdefault(reason, []).append(offer.device.kernel_name)
    notes = [terminal.paint(f"{', '.join(each)}: {reason}") for reason, each in names.items()]
    return ["", *notes] if notes else []


def _status(offer: Offer) -> Cell:
    if not offer.offered:
        status = Cell("not offered", "yellow")
    elif offer.fault:
        status = Cell(offer.fault.reason, "red" if offer.fault.alarming else "dim")
    elif offer.tolerated:
        status = Cell(f"offered, {offer.tolerated.reason}", "yellow")
    else:
        status = Cell("offered", "green")
    return Cell(f"{status.text} (simulated)", status.colour) if offer.device.simulated else status
