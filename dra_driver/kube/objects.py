"""The API objects that the driver reads, with only the fields that it reads.

They are the server's own JSON, so nothing is converted. A field is optional wherever the server
leaves it out when it is empty.
"""

from typing import Any, Generic, Required, TypedDict, TypeVar

from dra_driver.kube.scheduling_objects import NodeSpec

T = TypeVar("T")


class ManagedFields(TypedDict, total=False):
    """ManagedFields names a writer that owns some of an object's fields."""

    manager: str


class OwnerReference(TypedDict, total=False):
    """OwnerReference names an object that another one depends on."""

    apiVersion: Required[str]
    kind: Required[str]
    name: Required[str]
    uid: Required[str]
    controller: bool


class Metadata(TypedDict, total=False):
    """Metadata identifies a stored object."""

    name: Required[str]
    uid: Required[str]
    resourceVersion: Required[str]
    namespace: str
    labels: dict[str, str]
    annotations: dict[str, str]
    generation: int
    deletionTimestamp: str
    ownerReferences: list[OwnerReference]
    managedFields: list[ManagedFields]


class Stored(TypedDict):
    """Stored is any object that the API server keeps."""

    metadata: Metadata


ListMetadata = TypedDict(
    "ListMetadata", {"resourceVersion": Required[str], "continue": str}, total=False
)


class Page(TypedDict, Generic[T]):
    """Page is one part of a list. `continue` in its metadata leads to the next."""

    metadata: ListMetadata
    items: list[T] | None


class WatchEvent(TypedDict, Generic[T]):
    """WatchEvent is one change in a watch. The object of a BOOKMARK has only a resourceVersion."""

    type: str
    object: T


class Condition(TypedDict, total=False):
    """Condition is one aspect of the state of a Node, a pod or an allocated device."""

    type: Required[str]
    status: Required[str]
    reason: str
    message: str
    lastTransitionTime: str


class NodeStatus(TypedDict, total=False):
    """NodeStatus is what a kubelet reports of its node."""

    capacity: dict[str, str]
    allocatable: dict[str, str]
    addresses: list[dict[str, str]]
    conditions: list[Condition]


class Node(Stored, total=False):
    """Node is a v1 Node."""

    spec: NodeSpec
    status: NodeStatus


class ContainerResources(TypedDict, total=False):
    """ContainerResources holds a container's limits, where it asks for extended resources."""

    limits: dict[str, str]


class Container(TypedDict, total=False):
    """Container is a container or an init container of a pod."""

    resources: ContainerResources
    restartPolicy: str


class PodClaim(TypedDict, total=False):
    """PodClaim names a claim of a pod.

    One made from a template is named only in the pod's status.
    """

    resourceClaimName: str


class PodSpec(TypedDict, total=False):
    """PodSpec is what a pod asks for."""

    containers: Required[list[Container]]
    initContainers: list[Container]
    nodeName: str
    nodeSelector: dict[str, str]
    resourceClaims: list[PodClaim]


class RequestMapping(TypedDict):
    """RequestMapping names an extended resource that a pod gets through a claim."""

    resourceName: str


class ExtendedResourceClaimStatus(TypedDict, total=False):
    """ExtendedResourceClaimStatus describes the claim that serves a pod's extended resources."""

    requestMappings: list[RequestMapping]
    resourceClaimName: str


class ContainerStatus(TypedDict, total=False):
    """ContainerStatus has a state with one key: waiting, running or terminated."""

    state: dict[str, Any]
    lastState: dict[str, Any]
    restartCount: int


class PodStatus(TypedDict, total=False):
    """PodStatus is what the scheduler and the kubelet report of a pod."""

    phase: str
    startTime: str
    conditions: list[Condition]
    reason: str
    message: str
    initContainerStatuses: list[ContainerStatus]
    containerStatuses: list[ContainerStatus]
    resourceClaimStatuses: list[PodClaim]
    extendedResourceClaimStatus: ExtendedResourceClaimStatus


class Pod(Stored, total=False):
    """Pod is a v1 Pod."""

    spec: Required[PodSpec]
    status: PodStatus


class Event(Stored, total=False):
    """Event is a v1 Event."""

    involvedObject: Required[dict[str, str]]
    type: str
    message: str
    count: int


class ConfigMap(Stored, total=False):
    """ConfigMap is a v1 ConfigMap."""

    data: dict[str, str]


class LeaseSpec(TypedDict, total=False):
    """LeaseSpec says who holds a Lease, and for how long."""

    holderIdentity: str
    leaseDurationSeconds: int
    leaseTransitions: int
    acquireTime: str
    renewTime: str


class Lease(Stored, total=False):
    """Lease is a coordination.k8s.io/v1 Lease."""

    spec: LeaseSpec


class IPAddressSpec(TypedDict):
    """IPAddressSpec names what an address belongs to, which for ours is a Node."""

    parentRef: dict[str, str]


class IPAddress(Stored):
    """IPAddress is a networking.k8s.io/v1 IPAddress."""

    spec: IPAddressSpec


class Cordon(TypedDict, total=False):
    """Cordon says why a NIC is out of service, who took it out, and when."""

    reason: str
    by: str
    at: str


class RdmaNodeSpec(TypedDict, total=False):
    """RdmaNodeSpec is what the cluster tells a node. Its cordons are filed by device name."""

    cordons: dict[str, Cordon]
    probes: dict[str, Any]  # fabric/documents.py reads this, the checks and the status.
    checks: dict[str, Any]
    inspections: dict[str, Any]


class RdmaNode(Stored, total=False):
    """RdmaNode is this driver's own object, of which each node can have one of its name."""

    spec: RdmaNodeSpec
    status: dict[str, Any]


class ServiceCIDRSpec(TypedDict, total=False):
    """ServiceCIDRSpec lists the ranges that Services get their addresses from."""

    cidrs: list[str]


class ServiceCIDR(Stored):
    """ServiceCIDR is a networking.k8s.io/v1 ServiceCIDR."""

    spec: ServiceCIDRSpec
