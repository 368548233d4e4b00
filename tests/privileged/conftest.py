"""These tests install Debian packages, so they need root, and `make e2e` runs them."""

import pytest

from dra_driver.demo.control_plane import ControlPlane
from tests.support.cluster import Cluster
from tests.support.controller import Controller
from tests.support.node import nodes
from tests.support.plugin import Plugin


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        yield Cluster(plane)


@pytest.fixture
def make_node():
    with nodes() as make:
        yield make


@pytest.fixture
def controller(cluster, tmp_path):
    controller = Controller(cluster, tmp_path / "controller", "--leader-elect=false")
    yield controller.wait_leading()
    controller.close()
    print(controller.tail(40))
    assert "Traceback" not in controller.output()


@pytest.fixture
def plugin(cluster, tmp_path):
    return Plugin(cluster.plane.kubeconfig, tmp_path)
