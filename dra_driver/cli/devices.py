"""`rdma-dra devices`."""

import argparse
import json
import sys
from typing import Any

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.cli import flags, terminal, topology
from dra_driver.cli.terminal import Cell
from dra_driver.config import cautions, loader
from dra_driver.host import nic_history, pci
from dra_driver.host.discovery import Host
from dra_driver.model import NUMA_NODE, PCIE_ROOT, DeviceState, UsageError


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
    states = scan_once(host, config, nic_history.path_in(options.kubelet_dir))
    for warning in config.warnings:
        print(terminal.paint(f"warning: {options.config}: {warning}"), file=sys.stderr)
    if options.output == "json":
        print(json.dumps({"devices": [_json(state) for state in states]}, indent=2))
    elif options.topology:
        if tree := topology.draw([(o.device, _status(o)) for o in states], pci.gpus(host.sys)):
            print("\n".join([tree, *_notes(states)]))
    elif states:
        print("\n".join([_table(states), *_notes(states)]))
    if not states:
        stream = sys.stderr if options.output == "json" else sys.stdout
        print(terminal.paint(f"No RDMA devices: {host.why_empty()}"), file=stream)
    return 0


def _reason(state: DeviceState) -> str:
    fault = None if state.device.unusable else state.fault or state.tolerated
    notes = [caution.message for caution in cautions.of(state)]
    return "; ".join(filter(None, [state.refusal, fault.message if fault else "", *notes]))


def _json(state: DeviceState) -> dict[str, Any]:
    device = state.device
    nodes = device.nodes(management=state.management)
    return {
        "name": device.name,
        "attributes": device.attributes,
        "offered": state.offered,
        "healthy": not state.fault,
        "reason": _reason(state),
        "deviceNodes": [node.path for node in (device.pool_nodes if state.pools else nodes)],
    }


def _table(states: list[DeviceState]) -> str:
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
    for state in states:
        values = [str(state.device.attributes.get(key, "")) for key in keys]
        group = state.group.name if state.group else ",".join(p.resource_name for p in state.pools)
        rows.append([state.device.name, *values, group, _status(state)])
    return terminal.table(header, rows)


def _notes(states: list[DeviceState]) -> list[str]:
    names: dict[str, list[str]] = {}
    for state in states:
        if reason := _reason(state):
            names.setdefault(reason, []).append(state.device.kernel_name)
    notes = [terminal.paint(f"{', '.join(each)}: {reason}") for reason, each in names.items()]
    return ["", *notes] if notes else []


def _status(state: DeviceState) -> Cell:
    if not state.offered:
        status = Cell("not offered", "yellow")
    elif state.fault:
        status = Cell(state.fault.reason, "red" if state.fault.alarming else "dim")
    elif state.tolerated:
        status = Cell(f"offered, {state.tolerated.reason}", "yellow")
    else:
        status = Cell("offered", "green")
    return Cell(f"{status.text} (simulated)", status.colour) if state.device.simulated else status
