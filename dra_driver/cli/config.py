"""`rdma-dra config check` and `rdma-dra config convert`."""

import argparse
import sys
import textwrap
from pathlib import Path

import yaml

from dra_driver.cli import terminal
from dra_driver.config import document, loader, parameters, shared_plugin
from dra_driver.config.schema import did_you_mean
from dra_driver.model import Config, UsageError

_ACTIONS = ("check", "convert")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        metavar="check|convert",
        help="lint FILE, or print the native config for a shared-plugin FILE",
    )
    parser.add_argument("file", metavar="FILE", help="YAML or JSON; - for standard input")


def run(options: argparse.Namespace) -> int:
    if options.action not in _ACTIONS:
        hint = did_you_mean(options.action, _ACTIONS) or ". Use check or convert"
        raise UsageError(f"unknown action {options.action}{hint}")
    source = "standard input" if options.file == "-" else options.file
    tree = document.parse(
        document.read(Path("/dev/stdin" if options.file == "-" else source)), source
    )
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


def _summary(config: Config, source: str) -> str:
    if config.pools:
        pools = ", ".join(f"{pool.resource_name} ({pool.units} units)" for pool in config.pools)
        return terminal.paint(f"{source}: a valid shared-plugin config, with {pools}")
    groups = ", ".join(group.name for group in config.groups) or "none"
    return terminal.paint(f"{source}: a valid NodeConfig, with groups {groups}")


def _converted(config: Config, source: str) -> str:
    if not config.pools:
        raise UsageError(f"{source} is a NodeConfig already. Only a shared-plugin one is converted")
    native, differences = shared_plugin.convert(config)
    comments = [
        textwrap.fill(difference, 100, initial_indent="# - ", subsequent_indent="#   ")
        for difference in differences
    ]
    body = yaml.safe_dump(native, sort_keys=False, default_flow_style=None).rstrip()
    return "\n".join(["# What would differ from the shared plugin's config:", *comments, body])
