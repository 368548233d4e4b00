"""Runs the lab by hand. While it is up, pytest uses it and does not boot its own."""

import argparse
import os
import sys
from dataclasses import replace

from dra_driver.demo import binaries
from dra_driver.model import Error
from tests.e2e.lab import cache, cluster, lifecycle, topology


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tests.e2e.lab", description=__doc__)
    parser.add_argument("--variant", choices=topology.VARIANTS, default="standard")
    text = "the one-node lab in exclusive RDMA netns mode"
    parser.add_argument(
        "--exclusive", dest="variant", action="store_const", const="exclusive", help=text
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="install and build all that the lab needs")
    up = commands.add_parser("up", help="start the lab and leave it running")
    up.add_argument("--nodes", type=int, choices=range(1, 10), metavar="COUNT")
    up.add_argument(
        "--disable-gate", action="append", default=[], choices=sorted(topology.FEATURE_GATES)
    )
    commands.add_parser("reload", help="rebuild the driver's image and restart its pods")
    commands.add_parser("down", help="stop every lab")
    node = commands.add_parser("node", help="run a script on a node")
    node.add_argument("number", type=int)
    node.add_argument("script")
    for program in ("kubectl", "helm"):
        # With no usable prefix, argparse passes the program's own options through.
        commands.add_parser(
            program, help=f"run {program} against the lab", prefix_chars="\0", add_help=False
        ).add_argument("arguments", nargs=argparse.REMAINDER)
    return parser


def _running(variant: topology.Variant) -> cluster.Lab:
    if lab := lifecycle.find(variant):
        return lab
    raise Error(f"the {variant.name} lab is not up. Start it with the command `up`.")


def _dispatch(options: argparse.Namespace) -> None:
    variant = topology.VARIANTS[options.variant]
    if options.command == "node":
        print(_running(variant).node(options.number).run(options.script), end="")
        return
    if options.command in ("kubectl", "helm"):
        command = _running(variant).command(binaries.find(options.command), *options.arguments)
        os.execvp(command[0], command)
    with lifecycle.turn():
        match options.command:
            case "build":
                lifecycle.build(variant)
            case "up":
                gates = {name: name not in options.disable_gate for name in variant.feature_gates}
                nodes = options.nodes or variant.nodes
                lifecycle.keep(replace(variant, nodes=nodes, feature_gates=gates))
                cache.say(f"up, with its logs in {variant.directory}")
            case "reload":
                lifecycle.reload(_running(variant))
            case "down":
                for each in topology.VARIANTS.values():
                    lifecycle.stop(each)


if __name__ == "__main__":
    try:
        _dispatch(_parser().parse_args())
    except (Error, TimeoutError, ValueError) as error:
        sys.exit(f"lab: {error}")
