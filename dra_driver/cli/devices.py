"""`rdma-dra devices`."""

import argparse
import json
import sys
from typing import Any

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.agent.state_files import plugin_directory
from dra_driver.cli import flags, terminal, topology
from dra_driver.cli.terminal import Cell
from dra_driver.config import cautions, loader, matching
from dra_driver.host import pci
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
    states = scan_once(host, config, plugin_directory(options.kubelet_dir))
    for warning in (*config.warnings, *matching.idle_excludes(config, [s.device for s in states])):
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


def _reasons(state: DeviceState) -> list[str]:
    conditions = () if state.device.unusable else state.conditions
    found = [state.unavailable_reason, *(each.message for each in conditions), *cautions.of(state)]
    return list(filter(None, found))


def _json(state: DeviceState) -> dict[str, Any]:
    device = state.device
    nodes = device.nodes(management=state.management)
    return {
        "name": device.name,
        "attributes": device.attributes,
        "offered": state.offered,
        "healthy": not state.conditions,
        "withheld": bool(state.conditions.blocking),
        "conditions": [each.as_json() for each in state.conditions],
        "reason": "; ".join(_reasons(state)),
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
        for reason in _reasons(state):
            names.setdefault(reason, []).append(state.device.kernel_name)
    notes = [terminal.paint(f"{', '.join(each)}: {reason}") for reason, each in names.items()]
    return ["", *notes] if notes else []


def _status(state: DeviceState) -> Cell:
    if not state.offered:
        status = Cell("not offered", "yellow")
    elif blocking := state.conditions.blocking:
        status = Cell(blocking.reason, "red" if blocking.rule.alerts else "dim")
    elif state.conditions:
        status = Cell(f"offered, {state.conditions[0].reason}", "yellow")
    else:
        status = Cell("offered", "green")
    return Cell(f"{status.text} (simulated)", status.colour) if state.device.simulated else status
