"""What the commands of `kubectl rdma` share: kubectl's flags, a client, and --watch."""

import argparse
import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus

from dra_driver.cli import flags
from dra_driver.config.schema import did_you_mean
from dra_driver.controller import overview
from dra_driver.controller.cache import shapes
from dra_driver.kube import credentials
from dra_driver.kube.client import ApiError, Client, Object
from dra_driver.model import Error, UsageError
from dra_driver.runtime import heap

_CLEAR = "\x1b[H\x1b[2J"


def configure(parser: argparse.ArgumentParser, formats: Sequence[str] = ("table", "json")) -> None:
    flags.add_kubeconfig(parser)
    flags.add(parser, "--context", metavar="NAME", help="the kubeconfig's context to use")
    flags.add(parser, "-n", "--namespace", metavar="NAME", help="the namespace to look for pods in")
    flags.add_choice(parser, "-o", "--output", choices=formats, help="the output format")


def add_watch(parser: argparse.ArgumentParser) -> None:
    flags.add_switch(parser, "-w", "--watch", help="print again at each change, until Ctrl-C")


@contextlib.contextmanager
def connect(options: argparse.Namespace, needs: str) -> Iterator[Client]:
    """Adds the cure to each error of the API server. `needs` names the command's permissions."""
    cures: dict[int, str] = {
        0: "check the kubeconfig with `kubectl get nodes`",
        HTTPStatus.UNAUTHORIZED: "log in to the cluster again",
        HTTPStatus.FORBIDDEN: needs,
        HTTPStatus.NOT_FOUND: "this needs resource.k8s.io/v1, which came with Kubernetes 1.34",
    }
    try:
        with heap.growing():
            yield Client(credentials.load(options.kubeconfig, options.context))
    except ApiError as error:
        raise Error(f"{error}: {cures.get(error.status, 'try again')}") from error


def node(client: Client, name: str) -> Object:
    """Returns one node's overview."""
    if not (found := overview.fetch(client, name)):
        hint = did_you_mean(
            name, (item["metadata"]["name"] for item in client.list(shapes.NODE_LABELS))
        )
        raise UsageError(f"there is no node {name}{hint or ': see `kubectl get nodes`'}")
    return found[0]


def show_changes(screens: Iterable[str]) -> None:
    """Redraws a terminal. In a pipe, each new screen follows the last."""
    last = None
    for screen in screens:
        if screen != last:
            start = _CLEAR if sys.stdout.isatty() else "" if last is None else "\n"
            print(start + screen, flush=True)
        last = screen
