"""The example quota, against the real API server, quota controller and scheduler."""

import pytest
import yaml

from dra_driver.agent.publish.slices import Features
from dra_driver.demo import objects
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.kube.client import CLAIMS, DEVICE_CLASSES, PODS, SLICES, ApiError, Resource
from tests.support import chart, scenarios
from tests.support.cluster import ALPHA_GATES, Cluster
from tests.support.node import IB_RESOURCE, ROCE_RESOURCE
from tests.support.waiting import eventually

QUOTAS = Resource("v1", "resourcequotas")


@pytest.fixture
def client(tmp_path):
    # Only a control plane that expects kubelets runs the quota controller.
    with ControlPlane(tmp_path, feature_gates=ALPHA_GATES, kubelets=True) as plane:
        client = Cluster(plane).client
        plane.kubectl("apply", "-f", str(chart.ROOT / "deploy/examples/team-quota.yaml"))

        def counted():
            status = client.get(QUOTAS, "rdma", "default")["status"]
            return status and status.get("used", {}).keys() == status["hard"].keys()

        eventually(counted, "the quota controller to count")
        yield client


def claim(client, spec):
    metadata = {"namespace": "default", "generateName": "claim-"}
    return client.create(CLAIMS, {"metadata": metadata, "spec": spec})


def ask_for(client, resource):
    pod = objects.pod("default", "legacy", tolerations=[{"operator": "Exists"}])
    pod["spec"]["containers"][0]["resources"] = {"limits": {resource: 1}}
    return client.create(PODS, pod)


def test_no_class_mode_or_resource_gets_a_ninth_nic(client):
    classes = [item["metadata"]["name"] for item in client.list(DEVICE_CLASSES)]
    assert classes == ["rdma", "rdma-compute", "rdma-ib", "rdma-other", "rdma-roce"]
    claim(client, objects.devices("rdma-ib", count=8))
    for name in classes:
        for request in (
            {"exactly": {"deviceClassName": name}},
            {"exactly": {"deviceClassName": name, "allocationMode": "All"}},
            {"firstAvailable": [{"name": "only", "deviceClassName": name}]},
        ):
            with pytest.raises(ApiError, match="exceeded quota"):
                claim(client, {"devices": {"requests": [{"name": "nic", **request}]}})
    for resource in (IB_RESOURCE, ROCE_RESOURCE):
        with pytest.raises(ApiError, match="exceeded quota"):
            ask_for(client, resource)

    # A class's implicit resource name must not get the pod a claim of the scheduler's making.
    objects.add_node(client, "n1")
    client.create(SLICES, *scenarios.nic_slices("n1", [scenarios.offer(0)], Features()))
    ask_for(client, "deviceclass.resource.kubernetes.io/rdma-ib")
    eventually(lambda: client.get(PODS, "legacy", "default")["status"].get("conditions"))
    assert len(list(client.list(CLAIMS))) == 1


def test_with_one_allocator_a_class_and_its_resource_have_the_same_limit():
    """Kubernetes 1.34 does not charge a claim to the resource, so this compares the manifests."""
    text = (chart.ROOT / "deploy/examples/team-quota-one-allocator.yaml").read_text()
    hard = yaml.safe_load(text)["spec"]["hard"]
    documents = chart.render({"mode": "dra", "deviceClasses": {"extendedResourceNames": True}})
    for each in (each for each in documents if each["kind"] == "DeviceClass"):
        limit = hard.pop(f"{each['metadata']['name']}.deviceclass.resource.k8s.io/devices")
        if name := each["spec"].get("extendedResourceName"):
            assert hard.pop(f"requests.{name}") == limit
    assert not hard
