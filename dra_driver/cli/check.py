"""`rdma-dra check`. It asks the agents through their RdmaNodes, and needs no controller."""

import argparse
import json
from collections.abc import Mapping, Sequence

from dra_driver import phrases
from dra_driver.cli import bandwidth, cluster, flags, node_requests, rdma_nodes, targets, terminal
from dra_driver.config.schema import did_you_mean
from dra_driver.controller.cache.rdma_nodes import RdmaNode
from dra_driver.fabric import findings, path_faults
from dra_driver.fabric.api import (
    CORDONED,
    POD,
    Nic,
    StatsByPeer,
    device_in,
    node_of,
    without_pod,
)
from dra_driver.fabric.probe import path_tests
from dra_driver.fabric.probe.path_tests import Outcome, Plan
from dra_driver.model import Error, UsageError

_NEEDS = "this needs to get, list and patch rdmanodes.rdma.dra.internal"
_SECONDS = flags.whole_number(1, 600, "seconds")
_SILENT = "its node did not answer in time: check the agent there, or raise --timeout"
_SPLIT = ". Some of these nodes cannot reach each other"
_ALONE = "none of the other nodes in this check has a NIC that can be probed on its rail"


def configure(parser: argparse.ArgumentParser) -> None:
    cluster.configure(parser)
    text = "the nodes to check (default: all). A single node is checked against its usual peers"
    parser.add_argument("nodes", nargs="*", type=targets.node_name, metavar="NODE", help=text)
    text = "measure each idle NIC's bandwidth to a NIC of the same model on the same leaf switch"
    parser.add_argument("--bandwidth", action="store_true", help=text)
    text = "how long to wait for the nodes, or for each bandwidth test"
    flags.add(parser, "--timeout", type=_SECONDS, default="30", metavar="SECONDS", help=text)


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, _NEEDS) as client:
        items = rdma_nodes.fetch(client)
        nodes = _choose(items, options.nodes)
        if options.bandwidth:
            return bandwidth.run(client, items, nodes, options.timeout, options.output)
        nics = findings.endpoints(
            {name: items[name].status for name in _with_partners(items, nodes)}
        )
        plan = path_tests.plan(nics)
        stats = node_requests.ask(client, plan, {}, options.timeout).stats
    outcomes = path_tests.outcomes(stats)
    results = [each for each in outcomes if set(map(node_of, each.ends)) & nodes]
    compute = {
        name: nic
        for name, nic in nics.items()
        if nic.rail
        and node_of(name) in nodes
        # A pod's address with no other to be paired with leaves nothing unchecked.
        and (not name.endswith(POD) or device_in(name) in plan.get(node_of(name), {}))
    }
    checked = {name for each in results for name in each.ends}
    checked |= set(map(without_pod, checked))
    splits = path_tests.splits(compute)
    unchecked = {n: _why(n, compute[n], plan, stats) for n in sorted(compute.keys() - checked)}
    causes = splits + path_tests.causes(outcomes, nics)
    # No job can get a cordoned NIC, so that alone is no failure.
    unknown = [why for why in unchecked.values() if why != CORDONED]
    passed = (
        bool(results) and not unknown and not splits and not any(each.problem for each in results)
    )
    if options.output == "json":
        paths = [each._asdict() for each in results]
        document = {"passed": passed, "paths": paths, "causes": causes, "unchecked": unchecked}
        print(json.dumps(document, indent=2))
    else:
        print(_text(results, causes, unchecked, nics) + _SPLIT * bool(splits))
    return 0 if passed else 1


def _choose(items: Mapping[str, RdmaNode], wanted: Sequence[str]) -> set[str]:
    if wanted and all(name in items and items[name].status.nics for name in wanted):
        return set(wanted)
    known = {name for name, item in items.items() if item.status.nics}
    if not known:
        raise Error(rdma_nodes.NONE_YET)
    for name in wanted:
        if name not in known:
            hint = did_you_mean(name, known) or ": see `kubectl rdma fabric -o wide`"
            raise UsageError(f"no node {name} has reported a NIC{hint}")
    return known


def _with_partners(items: Mapping[str, RdmaNode], nodes: set[str]) -> set[str]:
    if len(nodes) > 1:
        return nodes
    [node] = nodes
    usual = {node_of(peer) for peers in items[node].spec.peers.values() for peer in peers}
    return nodes | set(sorted(usual & items.keys() or items.keys() - nodes)[:4])


def _why(name: str, nic: Nic, plan: Plan, stats: Mapping[str, StatsByPeer]) -> str:
    if not nic.address:
        return nic.unprobed
    if name in stats:
        return "the nodes at the other end of its paths did not answer"
    node, _, device = name.partition("/")
    return _SILENT if device in plan.get(node, {}) else _ALONE


def _text(
    results: list[Outcome], causes: list[str], unchecked: Mapping[str, str], nics: Mapping[str, Nic]
) -> str:
    failed = [each for each in results if each.problem]
    lines = [("FAILED", f"{' <-> '.join(each.ends)}: {each.problem}") for each in failed]
    lines += [("CAUSE", cause) for cause in causes]
    lines += [
        ("UNKNOWN", f"{path_faults.label(n, nics[n])}: {why}") for n, why in unchecked.items()
    ]
    shown = [
        terminal.paint(f"{word:<8}", "yellow" if word == "UNKNOWN" else "red")
        + terminal.paint(line)
        for word, line in lines
    ]
    slowest = max((each.microseconds for each in results), default=0)
    summary = f"{phrases.count(len(results), 'path')} checked: {len(failed)} failed"
    summary += f", {phrases.count(len(unchecked), 'NIC')} not checked" if unchecked else ""
    summary += f". The slowest round trip took {slowest / 1000:.2f} ms" if slowest else ""
    return "\n".join([*shown, summary])
