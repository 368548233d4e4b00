"""A node whose agent is connected to a stand-in container runtime."""

import itertools

from dra_driver.kube import reservations
from dra_driver.kube.client import IP_ADDRESSES
from dra_driver.model import DRIVER
from tests.support import nri_runtime
from tests.support.node import ROCE_RESOURCE, node_config
from tests.support.waiting import eventually

UNLIMITED = (2**64 - 1, 2**64 - 1)
_subnets = itertools.count(1)


def new_prefix():
    """Addresses are unique across the cluster that tests share."""
    return f"10.80.{next(_subnets)}"


def roce_network(shares=1, **network):
    roce = {"name": "roce", "match": {"linkLayer": "Ethernet"}, "resourceName": ROCE_RESOURCE}
    return node_config(
        {**roce, "shares": shares, "network": {"type": "macvlan", **network}}, {"name": "ib"}
    )


def rdma_config(**fields):
    parameters = {"apiVersion": f"{DRIVER}/v1alpha1", "kind": "RdmaConfig", **fields}
    return [{"source": "FromClaim", "opaque": {"driver": DRIVER, "parameters": parameters}}]


def start(node, *flags, runtime=None):
    """Starts an agent, and returns the runtime once that has synchronized it."""
    runtime = runtime or nri_runtime.Runtime(node.directory / "nri.sock")
    node.start(*flags, ready=False)
    runtime.accept()
    node.agent.wait_ready()
    eventually(lambda: not node.cluster or node.kubelet.drivers)
    return runtime


def sandbox(pod, netns=""):
    return nri_runtime.sandbox(pod.name, pod.uid, netns, pod.namespace)


def addresses(node):
    selector = reservations.of_node(node.name)
    return {a["metadata"]["name"] for a in node.client.list(IP_ADDRESSES, labelSelector=selector)}
