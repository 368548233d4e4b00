"""`rdma-dra uncordon`."""

import argparse
import json

from dra_driver.cli import cluster, cordon, targets, terminal
from dra_driver.kube import cordons
from dra_driver.model import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    targets.configure(parser)


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, cordon.NEEDS) as client:
        node = cluster.node(client, options.node)
        name = targets.resolve(node, options.device)
        functions = {targets.function_of(d) for d in node["devices"] if d["name"] == name} - {name}
        if removed := name in node["cordons"]:
            cordons.remove(client, options.node, name)
    label = targets.label(node, name)
    if function := next(iter(functions & node["cordons"].keys()), ""):
        cure = f"run `kubectl rdma uncordon {options.node} {function}`"
        raise UsageError(f"{label} stays out of service, because its PF is cordoned: {cure}")
    if options.output == "json":
        print(json.dumps({"node": options.node, "device": name, "changed": removed}, indent=2))
    else:
        print(terminal.paint(f"{label} {'is uncordoned' if removed else 'was not cordoned'}"))
    return 0
