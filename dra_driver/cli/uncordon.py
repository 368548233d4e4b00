"""`rdma-dra uncordon`."""

import argparse
import json

from dra_driver.cli import cluster, cordon, targets, terminal
from dra_driver.kube import cordons
from dra_driver.kube.client import RDMA_NODES
from dra_driver.model import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    targets.configure(parser)


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, cordon.NEEDS) as client:
        node = cluster.node(client, options.node)
        name = targets.resolve(client, node, options.device)
        functions = {targets.function_of(d) for d in node["devices"] if d["name"] == name} - {name}
        recorded = cordons.of(client.find(RDMA_NODES, options.node))
        told = " ".join(c["message"] for each in node["devices"] for c in each["conditions"])
        lost = {
            each for each in (name, *functions) if cordons.lost_notice(node["name"], each) in told
        }
        # An absent agent cannot tell us of a cordon that only its disk has.
        if (removed := name in recorded or name in lost) or not node["healthy"]:
            cordons.remove(client, options.node, name, recorded.get(name, {}))
    label = targets.label(node, name)
    if function := next(iter(functions & {*recorded, *lost}), ""):
        cure = f"run `kubectl rdma uncordon {options.node} {function}`"
        raise UsageError(f"{label} stays out of service, because its PF is cordoned: {cure}")
    if options.output == "json":
        print(json.dumps({"node": options.node, "device": name, "changed": removed}, indent=2))
    else:
        print(terminal.paint(f"{label} {'is uncordoned' if removed else 'was not cordoned'}"))
    return 0
