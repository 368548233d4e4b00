"""The Kubernetes objects that the demo and the tests create."""

from dra_driver.kube.client import NODES, Client, Object
from dra_driver.kube.objects import Node
from dra_driver.model import COMPUTE, DRIVER


def add_node(client: Client, name: str) -> Node:
    """A Node that the scheduler takes for a ready one, although no kubelet is behind it."""
    room = {"cpu": "64", "memory": "512Gi", "pods": "1100"}
    status = {
        "capacity": room,
        "allocatable": room,
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    metadata = {
        "name": name,
        "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"},
    }
    return client.create(NODES, {"metadata": metadata, "status": status})


def device_class(name: str, driver: str = DRIVER) -> Object:
    selector = {"cel": {"expression": f'device.driver == "{driver}"'}}
    return {"metadata": {"name": name}, "spec": {"selectors": [selector]}}


def compute_class() -> Object:
    """Returns the chart's rdma-compute, for a cluster that has no chart."""
    manifest = device_class("rdma-compute")
    role = f'device.attributes["{DRIVER}"].?role.orValue("")'
    manifest["spec"]["selectors"][0]["cel"]["expression"] += f' && {role} == "{COMPUTE}"'
    return manifest


def rdma_node_definition() -> Object:
    """Returns the chart's CRD without its schema, for a cluster that has no chart."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1alpha1", "served": True, "storage": True, "subresources": {"status": {}}}
    spec = {
        "group": DRIVER,
        "scope": "Cluster",
        "names": {"kind": "RdmaNode", "plural": "rdmanodes", "singular": "rdmanode"},
        "versions": [version | {"schema": schema}],
    }
    return {"metadata": {"name": f"rdmanodes.{DRIVER}"}, "spec": spec}


def devices(class_name: str = "rdma", *, count: int = 1, cel: str = "") -> Object:
    """A claim's spec, with one request called `nic`."""
    request: Object = {"deviceClassName": class_name, "count": count}
    if cel:
        request["selectors"] = [{"cel": {"expression": cel}}]
    return {"devices": {"requests": [{"name": "nic", "exactly": request}]}}


def template(namespace: str, name: str, spec: Object) -> Object:
    return {"metadata": {"namespace": namespace, "name": name}, "spec": {"spec": spec}}


def pod(
    namespace: str, name: str, *, template: str = "", claim: str = "", **spec: object
) -> Object:
    container: Object = {"name": "main", "image": "example.invalid/trainer"}
    if template or claim:
        source = (
            {"resourceClaimTemplateName": template} if template else {"resourceClaimName": claim}
        )
        spec["resourceClaims"] = [{"name": "rdma", **source}]
        container["resources"] = {"claims": [{"name": "rdma"}]}
    return {
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"containers": [container], **spec},
    }
