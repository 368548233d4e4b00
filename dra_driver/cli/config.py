"""`rdma-dra config init`, `config check` and `config convert`."""

import argparse
import sys
import textwrap
from pathlib import Path

import yaml

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.cli import flags, terminal
from dra_driver.config import (
    document,
    loader,
    manifests,
    native,
    parameters,
    proposal,
    shared_plugin,
)
from dra_driver.config.schema import did_you_mean
from dra_driver.host.discovery import Host
from dra_driver.model import Config, Error, UsageError

_ACTIONS = ("init", "check", "convert")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        metavar="init|check|convert",
        help="init prints a config for this host, check validates FILE, and convert turns a "
        "shared-plugin FILE into a NodeConfig",
    )
    text = "a config file, Helm values, a ConfigMap or a NicClusterPolicy; use - for standard input"
    parser.add_argument("file", metavar="FILE", nargs="?", help=text)
    flags.add_host_root(parser)
    flags.add_switch(parser, "--helm", help="with init, print the config as Helm values")


def run(options: argparse.Namespace) -> int:
    if options.action not in _ACTIONS:
        hint = did_you_mean(options.action, _ACTIONS) or ". Use init, check or convert"
        raise UsageError(f"unknown action {options.action}{hint}")
    if options.action == "init":
        if options.file:
            raise UsageError(f"init takes no file: redirect its output, as in `> {options.file}`")
        print(_proposal(Host(options.host_root), helm=options.helm))
        return 0
    if not options.file:
        raise UsageError(f"{options.action} needs a FILE, or - for standard input")
    source = "standard input" if options.file == "-" else options.file
    data = document.read(Path("/dev/stdin" if options.file == "-" else source))
    tree, source = manifests.unwrap(document.parse_all(data, source), source)
    if options.action == "check" and isinstance(tree, dict) and tree.get("kind") == "RdmaConfig":
        if problems := parameters.check(tree, ""):
            raise document.ConfigError(source, problems)
        print(terminal.paint(f"{source}: a valid RdmaConfig"))
        return 0
    config = loader.from_tree(tree, source)
    for warning in config.warnings:
        print(terminal.paint(f"warning: {source}: {warning}"), file=sys.stderr)
    print(_summary(config, source) if options.action == "check" else _converted(config, source))
    return 0


def _proposal(host: Host, *, helm: bool) -> str:
    states = scan_once(host, native.DEFAULT)
    if not any(state.group and not state.device.unusable for state in states):
        cause = states[0].unavailable_reason if states else host.why_empty()
        raise Error(f"this host has no RDMA device to write a config for: {cause}")
    from dra_driver.host.net import host_links  # Only this action needs pyroute2.

    names = [o.device.netdev for o in states if o.device.attributes["transport"] == "roce"]
    root = host.path
    netdevs = {name: host_links.describe(root, name) for name in names if name}
    return proposal.propose(states, netdevs, helm=helm)


def _summary(config: Config, source: str) -> str:
    if config.pools:
        pools = ", ".join(f"{pool.resource_name} ({pool.units} units)" for pool in config.pools)
        return terminal.paint(f"{source}: a valid shared-plugin config, with {pools}")
    groups = ", ".join(group.name for group in config.groups) or "none"
    return terminal.paint(f"{source}: a valid NodeConfig, with groups {groups}")


def _converted(config: Config, source: str) -> str:
    if not config.pools:
        raise UsageError(
            f"{source} is a NodeConfig already. Only a shared-plugin config can be converted"
        )
    converted, differences = shared_plugin.convert(config)
    comments = [
        textwrap.fill(difference, 100, initial_indent="# - ", subsequent_indent="#   ")
        for difference in differences
    ]
    body = yaml.safe_dump(converted, sort_keys=False, default_flow_style=None).rstrip()
    return "\n".join(["# What would differ from the shared plugin's config:", *comments, body])
