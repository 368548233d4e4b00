"""The API objects that the driver reads, with only the fields that it reads.

They are the server's own JSON, so nothing is converted. A field is optional wherever the server
leaves it out when it is empty.
"""

from typing import Any, Generic, Required, TypedDict, TypeVar

T = TypeVar("T")


class ManagedFields(TypedDict, total=False):
    """Names a writer that owns some of an object's fields."""

    manager: str


class Metadata(TypedDict, total=False):
    """Identifies a stored object."""

    name: Required[str]
    uid: Required[str]
    resourceVersion: Required[str]
    namespace: str
    labels: dict[str, str]
    annotations: dict[str, str]
    deletionTimestamp: str
    ownerReferences: list[dict[str, Any]]
    managedFields: list[ManagedFields]


class Stored(TypedDict):
    """Is any object that the API server keeps."""

    metadata: Metadata


ListMetadata = TypedDict(
    "ListMetadata", {"resourceVersion": Required[str], "continue": str}, total=False
)


class Page(TypedDict, Generic[T]):
    """Is one part of a list. `continue` in its metadata leads to the next."""

    metadata: ListMetadata
    items: list[T] | None


class WatchEvent(TypedDict, Generic[T]):
    """Is one change in a watch. The object of a BOOKMARK has only a resourceVersion."""

    type: str
    object: T


class Condition(TypedDict, total=False):
    """Is one aspect of the state of a Node, a pod or an allocated device."""

    type: Required[str]
    status: Required[str]
    reason: str
    message: str
    lastTransitionTime: str


class NodeStatus(TypedDict, total=False):
    """Is what a kubelet reports of its node."""

    capacity: dict[str, str]
    allocatable: dict[str, str]
    conditions: list[Condition]


class Node(Stored, total=False):
    """Is a v1 Node."""

    status: NodeStatus


class ContainerResources(TypedDict, total=False):
    """Holds a container's limits, where it asks for extended resources."""

    limits: dict[str, str]


class Container(TypedDict, total=False):
    """Is a container or an init container of a pod."""

    resources: ContainerResources


class PodClaim(TypedDict, total=False):
    """Names a claim of a pod. One made from a template is named only in the pod's status."""

    resourceClaimName: str


class PodSpec(TypedDict, total=False):
    """Is what a pod asks for."""

    containers: Required[list[Container]]
    initContainers: list[Container]
    nodeName: str
    nodeSelector: dict[str, str]
    resourceClaims: list[PodClaim]


class RequestMapping(TypedDict):
    """Names an extended resource that a pod gets through a claim."""

    resourceName: str


class ExtendedResourceClaimStatus(TypedDict, total=False):
    """Describes the claim that the scheduler made for a pod's extended resources."""

    requestMappings: list[RequestMapping]


class PodStatus(TypedDict, total=False):
    """Is what the scheduler and the kubelet report of a pod."""

    phase: str
    conditions: list[Condition]
    resourceClaimStatuses: list[PodClaim]
    extendedResourceClaimStatus: ExtendedResourceClaimStatus


class Pod(Stored, total=False):
    """Is a v1 Pod."""

    spec: Required[PodSpec]
    status: PodStatus


class Event(Stored, total=False):
    """Is a v1 Event."""

    involvedObject: Required[dict[str, str]]
    type: str
    count: int


class LeaseSpec(TypedDict, total=False):
    """Says who holds a Lease, and for how long."""

    holderIdentity: str
    leaseDurationSeconds: int
    leaseTransitions: int
    acquireTime: str
    renewTime: str


class Lease(Stored, total=False):
    """Is a coordination.k8s.io/v1 Lease."""

    spec: LeaseSpec


class IPAddressSpec(TypedDict):
    """Names what an address belongs to, which for ours is a Node."""

    parentRef: dict[str, str]


class IPAddress(Stored):
    """Is a networking.k8s.io/v1 IPAddress."""

    spec: IPAddressSpec


class ServiceCIDRSpec(TypedDict, total=False):
    """Lists the ranges that Services get their addresses from."""

    cidrs: list[str]


class ServiceCIDR(Stored):
    """Is a networking.k8s.io/v1 ServiceCIDR."""

    spec: ServiceCIDRSpec
