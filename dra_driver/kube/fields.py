"""What both the agent and the controller read out of claims, pods, Nodes and slices."""

from collections import Counter
from collections.abc import Mapping
from sys import intern

from kubernetes.utils import parse_quantity

from dra_driver.kube.dra_objects import AllocationResult, ResourceClaim, SliceDevice
from dra_driver.kube.objects import Container, Node, OwnerReference, Pod, Stored
from dra_driver.model import DRIVER, Ref, Value


def ref(item: Stored) -> Ref:
    metadata = item["metadata"]
    namespace = intern(metadata.get("namespace", ""))
    return Ref(uid=metadata["uid"], namespace=namespace, name=metadata["name"])


def controller_of(item: Stored) -> OwnerReference | None:
    """Returns the owner that manages the object, such as a pod's Job."""
    owners = item["metadata"].get("ownerReferences", ())
    return next((each for each in owners if each.get("controller")), None)


def results(claim: ResourceClaim) -> list[AllocationResult]:
    """Returns the claim's allocated devices of this driver. Each pool is named after its node."""
    allocation = claim.get("status", {}).get("allocation") or {}
    every = allocation.get("devices", {}).get("results") or ()
    return [result for result in every if result["driver"] == DRIVER]


def consumers(claim: ResourceClaim) -> tuple[Ref, ...]:
    """Returns the pods that the claim is reserved for."""
    namespace = intern(claim["metadata"]["namespace"])
    return tuple(
        Ref(uid=consumer["uid"], namespace=namespace, name=consumer["name"])
        for consumer in claim.get("status", {}).get("reservedFor") or ()
        if consumer["resource"] == "pods"
    )


def is_for_group(claim: ResourceClaim) -> bool:
    """Returns whether it is reserved for a PodGroup or the like, whose pods it does not name."""
    reserved = claim.get("status", {}).get("reservedFor") or ()
    return any(consumer["resource"] != "pods" for consumer in reserved)


def claim_names(pod: Pod) -> tuple[str, ...]:
    """Returns the claims that it names, and those made from its templates and limits so far."""
    status = pod.get("status", {})
    sources = (*pod["spec"].get("resourceClaims", ()), *status.get("resourceClaimStatuses", ()))
    names = [each.get("resourceClaimName") for each in sources]
    # The scheduler deletes the claim for a pod's extended resources if it fails to bind the pod.
    if pod["spec"].get("nodeName"):
        names.append(status.get("extendedResourceClaimStatus", {}).get("resourceClaimName"))
    return tuple(dict.fromkeys(filter(None, names)))


def extended_resources(pod: Pod) -> frozenset[str]:
    """Returns the names that its containers ask for. A limit of 0, common in charts, is none."""
    containers = [*pod["spec"]["containers"], *pod["spec"].get("initContainers", ())]
    limits = (each.get("resources", {}).get("limits", {}) for each in containers)
    return frozenset(intern(n) for each in limits for n in each if "/" in n and each[n] != "0")


def started(pod: Pod) -> bool:
    """A pod stays Pending while its init containers run, so the phase alone does not decide."""
    status = pod.get("status", {})
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return status.get("phase") == "Running" or any(
        each.get("restartCount")
        or each.get("lastState")
        or each.get("state", {}).keys() - {"waiting"}
        for each in containers
    )


def running(pod: Pod) -> bool:
    """Returns whether it has started, and has neither ended nor been told to."""
    return started(pod) and not finished(pod) and "deletionTimestamp" not in pod["metadata"]


def finished(pod: Pod) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def amounts(node: Node) -> dict[str, str]:
    """Returns the capacity of each resource, or else the amount that is allocatable."""
    status = node.get("status", {})
    return {**status.get("allocatable", {}), **status.get("capacity", {})}


def quantity(text: str) -> float:
    """Returns the number that text such as "80Gi" stands for, or raises ValueError."""
    return float(parse_quantity(text))


def attributes(device: SliceDevice) -> dict[str, Value]:
    """Returns a published device's attributes, without their type tags."""
    typed = device.get("attributes", {})
    return {name: tagged[tag] for name, tagged in typed.items() for tag in tagged}


def typed_attributes(values: Mapping[str, Value]) -> dict[str, dict[str, Value]]:
    """Returns the form in which the API takes a device's attributes. It undoes `attributes`."""
    kinds = {bool: "bool", int: "int"}
    return {name: {kinds.get(type(value), "string"): value} for name, value in values.items()}


def resource_amounts(pod: Pod) -> dict[str, int]:
    """Returns how much of each extended resource a pod needs at once.

    A plain init container ends before the others start, so they may reuse its devices.
    """
    spec, names = pod["spec"], extended_resources(pod)

    def of(container: Container) -> Counter[str]:
        limits = container.get("resources", {}).get("limits", {})
        return Counter({name: int(quantity(limits[name])) for name in names & limits.keys()})

    lasting, peak = Counter[str](), Counter[str]()
    for container in spec.get("initContainers", ()):
        peak |= lasting + of(container)
        if container.get("restartPolicy") == "Always":
            lasting += of(container)
    return dict(peak | sum(map(of, spec["containers"]), lasting))


def node_owner(name: str, uid: str) -> dict[str, str]:
    """Returns the owner reference of an object that is to be deleted with its Node."""
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}
