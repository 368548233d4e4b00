"""`node` runs with the alpha gates off, `alpha_node` with them on, and `any_node` with each."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from dra_driver.demo.control_plane import ControlPlane
from tests.support.cluster import ALPHA_GATES, Cluster
from tests.support.node import Node


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        yield Cluster(plane)


@pytest.fixture(scope="session")
def alpha_cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("alpha"), feature_gates=ALPHA_GATES) as plane:
        yield Cluster(plane, alpha=True)


@pytest.fixture
def make_node():
    def close(node):
        node.close()
        for agent in node.agents:  # pytest shows this when the test has failed
            print(f"--- {agent.log.name}\n{agent.tail(60)}")

    with ExitStack() as stack:

        def make(cluster=None, **options):
            # Not tmp_path, which is too long for the sockets below it.
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="rdma-", dir="/tmp"))
            node = Node(Path(directory), cluster, **options)
            stack.callback(close, node)
            return node

        yield make


@pytest.fixture
def node(make_node, cluster):
    return make_node(cluster)


@pytest.fixture
def alpha_node(make_node, alpha_cluster):
    return make_node(alpha_cluster)


@pytest.fixture(params=["cluster", "alpha_cluster"], ids=["gates-off", "gates-on"])
def any_node(request, make_node):
    return make_node(request.getfixturevalue(request.param))


@pytest.fixture
def lone_node(make_node):
    """With no API server at all."""
    return make_node()
