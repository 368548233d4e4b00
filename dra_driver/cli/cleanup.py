"""`rdma-dra cleanup`, which the chart runs after an uninstall."""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus

from dra_driver import phrases
from dra_driver.cli import cluster, flags
from dra_driver.fabric.topology.blocks import BLOCK_LABEL, FABRIC_LABEL
from dra_driver.kube import reservations
from dra_driver.kube.client import IP_ADDRESSES, NODES, RDMA_NODES, ApiError, Client
from dra_driver.model import Error

_NEEDS = "cleanup needs to list and patch nodes, and to list and delete ipaddresses"
_LABELS = (FABRIC_LABEL, BLOCK_LABEL)
_SECONDS = flags.whole_number(0, 3600, "seconds")
_POLL_SECONDS = 0.5
_WORKERS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_kubeconfig(parser)
    flags.add(parser, "--context", metavar="NAME", help="the kubeconfig's context to use")
    text = "how long to wait for the RdmaNode CRD to be deleted"
    flags.add(parser, "--timeout", type=_SECONDS, default="60", metavar="SECONDS", help=text)


def run(options: argparse.Namespace) -> int:
    with cluster.connect(options, _NEEDS) as client, ThreadPoolExecutor(_WORKERS) as pool:
        _await_uninstall(client, options.timeout)
        nodes = {
            item["metadata"]["name"]
            for label in _LABELS
            for item in client.list(NODES, labelSelector=label)
        }
        addresses = []
        with _unless_absent():  # Kubernetes before 1.33 has no IPAddress.
            listed = client.list(IP_ADDRESSES, labelSelector=reservations.OURS)
            addresses = [item["metadata"]["name"] for item in listed]
        list(pool.map(partial(_unlabel, client), nodes))
        list(pool.map(partial(client.delete, IP_ADDRESSES), addresses))
    removed = phrases.count(len(addresses), "IPAddress object")
    print(f"Removed {removed}, and the labels of {phrases.count(len(nodes), 'node')}.")
    return 0


def _await_uninstall(client: Client, seconds: float) -> None:
    """Under a running driver, a deleted reservation would let two pods get one address."""
    deadline = time.monotonic() + seconds
    with _unless_absent():
        while client.request("GET", RDMA_NODES, f"/apis/{RDMA_NODES.api_version}"):
            if time.monotonic() >= deadline:
                raise Error(
                    "rdma-dra is still installed, as its RdmaNode CRD exists: run `helm "
                    "uninstall`, or `kubectl delete -f deploy/install.yaml`, first"
                )
            time.sleep(_POLL_SECONDS)


def _unlabel(client: Client, node: str) -> None:
    with _unless_absent():
        client.merge(NODES, {"metadata": {"name": node, "labels": dict.fromkeys(_LABELS)}})


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
