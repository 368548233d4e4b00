"""What both the agent and the controller read out of claims, pods, Nodes and slices."""

from sys import intern

from dra_driver.kube.client import Object
from dra_driver.model import DRIVER, Ref


def ref(item: Object) -> Ref:
    metadata = item["metadata"]
    namespace = intern(metadata.get("namespace", ""))
    return Ref(uid=metadata["uid"], namespace=namespace, name=metadata["name"])


def results(claim: Object) -> list[Object]:
    """The claim's allocated devices of this driver. Each one's pool is named after its node."""
    allocation = claim.get("status", {}).get("allocation") or {}
    every = allocation.get("devices", {}).get("results") or ()
    return [result for result in every if result["driver"] == DRIVER]


def consumers(claim: Object) -> tuple[Ref, ...]:
    """The pods that the claim is reserved for."""
    namespace = intern(claim["metadata"]["namespace"])
    return tuple(
        Ref(uid=consumer["uid"], namespace=namespace, name=consumer["name"])
        for consumer in claim["status"].get("reservedFor") or ()
        if consumer["resource"] == "pods"
    )


def extended_resources(pod: Object) -> frozenset[str]:
    """Those that any container asks for. Charts often write a limit of 0, which is no request."""
    containers = [*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())]
    limits = (each.get("resources", {}).get("limits", {}) for each in containers)
    return frozenset(intern(n) for each in limits for n in each if "/" in n and each[n] != "0")


def finished(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def amounts(node: Object) -> dict[str, str]:
    """Of each resource in its status. Where both give one, the capacity counts."""
    status = node.get("status", {})
    return {**status.get("allocatable", {}), **status.get("capacity", {})}


def attributes(device: Object) -> Object:
    """Of a device in a slice, without their type tags."""
    return {key: next(iter(value.values())) for key, value in device.get("attributes", {}).items()}
