"""These tests have a cluster of their own, because the controller acts on all that is in one."""

import itertools
from contextlib import ExitStack

import pytest

from dra_driver.demo.control_plane import ControlPlane
from dra_driver.kube.client import CLAIM_TEMPLATES, CLAIMS, LEASES
from tests.support import chart
from tests.support.cluster import Cluster
from tests.support.controller import Controller
from tests.support.plugin import Plugin


@pytest.fixture(scope="session")
def own_cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("controller")) as plane:
        yield Cluster(plane)


@pytest.fixture
def cluster(own_cluster):
    yield own_cluster
    client = own_cluster.client
    for resource in (CLAIM_TEMPLATES, CLAIMS):
        for item in client.list(resource):
            client.delete(resource, item["metadata"]["name"], item["metadata"]["namespace"])
    client.delete(LEASES, "rdma-dra-controller", chart.NAMESPACE)


@pytest.fixture
def make_controller(cluster, tmp_path):
    def close(controller):
        controller.close()
        print(f"--- {controller.log}\n{controller.tail(60)}")  # shown when the test has failed
        assert "Traceback" not in controller.output()

    numbers = itertools.count()
    with ExitStack() as stack:

        def make(*flags):
            controller = Controller(cluster, tmp_path / str(next(numbers)), *flags)
            stack.callback(close, controller)
            return controller

        yield make


@pytest.fixture
def plugin(cluster, tmp_path):
    return Plugin(cluster.plane.kubeconfig, tmp_path)


@pytest.fixture
def controller(make_controller):
    return make_controller().wait_leading()
