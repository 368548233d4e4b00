"""`kubectl_complete-rdma`, which kubectl runs to complete a word of `kubectl rdma` in any shell."""

import argparse
import contextlib
import sys
from collections.abc import Iterable

from dra_driver.cli import cluster, flags, workloads
from dra_driver.cli.main import CLUSTER_COMMANDS, PLUGIN, load, split_command
from dra_driver.controller.reader import Reader
from dra_driver.kube import credentials
from dra_driver.kube.client import NODES, PODS, Resource
from dra_driver.kube.objects import Stored
from dra_driver.model import Error
from dra_driver.runtime.logs import printable

_NAMESPACES = Resource[Stored]("v1", "namespaces")
# These last lines tell the shell whether to offer file names too.
_FILES, _NO_FILES = ":0", ":4"


def main() -> int:
    *before, word = sys.argv[1:] or [""]
    with contextlib.suppress(Error):  # A message would garble the line that is being typed.
        for candidate in _candidates(before, word):
            if candidate and candidate.startswith(word):
                print(printable(candidate))
    print(_FILES if before[-1:] == ["--kubeconfig"] else _NO_FILES)
    return 0


def _candidates(before: list[str], word: str) -> Iterable[str]:
    name, rest = split_command(before)
    if name and name not in CLUSTER_COMMANDS:
        return ()
    _, parser = load(PLUGIN, name or "status")
    if word.startswith("-"):
        return [flag for flag in parser.flags() if flag.startswith("--")]
    flag = parser.flags().get(rest[-1]) if rest else None
    if flag and flag.nargs is None:
        if "|" in str(flag.metavar):
            return str(flag.metavar).split("|")
        return _names(flag.dest, _typed(parser, rest[:-1]))
    if not name:
        return CLUSTER_COMMANDS
    options = _typed(parser, rest)
    missing = (each.dest for each in parser.operands() if not getattr(options, each.dest))
    return _names(next(missing, ""), options)


def _typed(parser: flags.Parser, words: list[str]) -> argparse.Namespace:
    for operand in parser.operands():
        operand.nargs, operand.required = operand.nargs or "?", False
    return parser.parse([word for word in words if word not in ("-h", "--help")])


def _names(kind: str, options: argparse.Namespace) -> Iterable[str]:
    """`kind` is the name of the flag or operand."""
    if kind == "context":
        return credentials.contexts(options.kubeconfig)
    if kind not in ("node", "other_node", "nodes", "namespace", "pod", "device"):
        return ()
    with cluster.connect(options, "") as client:
        if kind == "device":
            nics = Reader(client, options.node).nics().values()
            return [name for nic in nics for name in (nic.name, nic.rdma_device, nic.netdev)]
        found: Iterable[Stored]
        if kind == "pod":
            pods = list(client.list(PODS, options.namespace or client.namespace))
            return [*(pod["metadata"]["name"] for pod in pods), *workloads.owners(pods)]
        found = client.list(_NAMESPACES) if kind == "namespace" else client.list(NODES)
        return [item["metadata"]["name"] for item in found]
