"""The objects of resource.k8s.io/v1, in the manner of `objects`."""

from typing import Any, Required, TypedDict

from dra_driver.kube.objects import Condition, Stored
from dra_driver.kube.scheduling_objects import NodeSelector


class Cel(TypedDict, total=False):
    """Cel holds an expression that a device must satisfy."""

    expression: str


class Selector(TypedDict, total=False):
    """Selector narrows the devices of a class or a request."""

    cel: Cel


class Toleration(TypedDict, total=False):
    """Toleration lets a request have a device with a matching taint."""

    key: str
    operator: str
    value: str
    effect: str


class RequestTerms(TypedDict, total=False):
    """RequestTerms is the `exactly` of a request, or one of its named alternatives."""

    deviceClassName: Required[str]
    name: str
    selectors: list[Selector]
    allocationMode: str
    count: int
    adminAccess: bool
    tolerations: list[Toleration]
    capacity: dict[str, Any]


class Request(TypedDict, total=False):
    """Request asks for devices in one way, or in the first of several that can be met."""

    name: Required[str]
    exactly: RequestTerms
    firstAvailable: list[RequestTerms]


class Opaque(TypedDict, total=False):
    """Opaque carries a tenant's JSON to one driver. The API server checks only its size."""

    driver: str
    parameters: object


class DeviceConfig(TypedDict, total=False):
    """DeviceConfig is one config entry of a class, a claim or an allocation."""

    source: str
    requests: list[str]
    opaque: Opaque


class Constraint(TypedDict, total=False):
    """Constraint makes the devices of several requests agree, or differ, in one attribute."""

    requests: list[str]
    matchAttribute: str
    distinctAttribute: str


class DeviceClaim(TypedDict, total=False):
    """DeviceClaim is all that a claim asks for."""

    requests: list[Request]
    constraints: list[Constraint]
    config: list[DeviceConfig]


class ClaimSpec(TypedDict, total=False):
    """ClaimSpec is the spec of a claim, which cannot be changed."""

    devices: DeviceClaim


class DeviceKey(TypedDict, total=False):
    """DeviceKey identifies an allocated device, or one share of it."""

    driver: Required[str]
    pool: Required[str]
    device: Required[str]
    shareID: str


class AllocationResult(DeviceKey, total=False):
    """AllocationResult is one device that the scheduler chose, and the request that it serves."""

    request: Required[str]
    adminAccess: bool


class AllocatedDevices(TypedDict, total=False):
    """AllocatedDevices lists the scheduler's choices, and the claim's and classes' config."""

    results: list[AllocationResult]
    config: list[DeviceConfig]


class Allocation(TypedDict, total=False):
    """Allocation is present from when the scheduler allocates a claim until it is deallocated."""

    devices: AllocatedDevices
    nodeSelector: NodeSelector


class Consumer(TypedDict):
    """Consumer names an object, usually a pod, that a claim is reserved for."""

    resource: str
    name: str
    uid: str


class DeviceStatus(DeviceKey, total=False):
    """DeviceStatus is what a driver says of one allocated device."""

    conditions: list[Condition] | None
    data: dict[str, Any]
    networkData: dict[str, Any]


class ClaimStatus(TypedDict, total=False):
    """ClaimStatus is what the scheduler and the drivers say of a claim."""

    allocation: Allocation
    reservedFor: list[Consumer]
    devices: list[DeviceStatus]


class ResourceClaim(Stored, total=False):
    """ResourceClaim is a request for devices, and once allocated the devices themselves."""

    spec: ClaimSpec
    status: ClaimStatus


class TemplateSpec(TypedDict, total=False):
    """TemplateSpec holds the spec that each claim made from a template gets."""

    spec: ClaimSpec


class ResourceClaimTemplate(Stored):
    """ResourceClaimTemplate makes a claim for each pod that names it."""

    spec: TemplateSpec


class ClassSpec(TypedDict, total=False):
    """ClassSpec says which devices a class has, and how they are configured."""

    selectors: list[Selector]
    config: list[DeviceConfig]
    extendedResourceName: str


class DeviceClass(Stored):
    """DeviceClass is a set of devices that a request can name."""

    spec: ClassSpec


class Taint(TypedDict, total=False):
    """Taint keeps a device from the requests that do not tolerate it."""

    key: Required[str]
    effect: Required[str]
    value: str
    timeAdded: str


class Capacity(TypedDict, total=False):
    """Capacity is an amount that a device's holders divide among them."""

    value: str
    requestPolicy: dict[str, Any]


class Sharing(TypedDict, total=False):
    """Sharing holds the fields that let several claims have one device."""

    allowMultipleAllocations: bool
    capacity: dict[str, Capacity]


class SliceDevice(Sharing, total=False):
    """SliceDevice is one device on offer. Each attribute maps its one type tag to its value."""

    name: Required[str]
    attributes: dict[str, dict[str, Any]]
    taints: list[Taint]
    consumesCounters: list[dict[str, Any]]
    bindingConditions: list[str]


class SlicePool(TypedDict):
    """SlicePool ties a node's slices together. Only those of the newest generation count."""

    name: str
    generation: int
    resourceSliceCount: int


class SliceSpec(TypedDict, total=False):
    """SliceSpec lists the devices of one slice."""

    driver: Required[str]
    pool: Required[SlicePool]
    nodeName: str
    devices: list[SliceDevice] | None


class ResourceSlice(Stored):
    """ResourceSlice publishes some of a node's devices to the scheduler."""

    spec: SliceSpec


class TaintSelector(TypedDict, total=False):
    """TaintSelector picks devices by every field that it has."""

    driver: str
    pool: str
    device: str
    deviceClassName: str
    selectors: list[Selector]


class TaintRuleSpec(TypedDict, total=False):
    """TaintRuleSpec is a taint and its devices. With no selector, it has no devices."""

    taint: Required[Taint]
    deviceSelector: TaintSelector


class DeviceTaintRule(Stored):
    """DeviceTaintRule is an administrator's taint on devices of any driver."""

    spec: TaintRuleSpec
