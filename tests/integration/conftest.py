"""`node` runs with the alpha gates off, `alpha_node` with them on, and `any_node` with each."""

import pytest

from dra_driver.demo.control_plane import ControlPlane
from tests.support.cluster import ALPHA_GATES, Cluster
from tests.support.node import nodes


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
    with nodes() as make:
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
