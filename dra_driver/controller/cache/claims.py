"""The fields that the controller keeps of claims, their templates and their classes."""

from collections.abc import Iterator
from itertools import islice
from sys import intern
from typing import NamedTuple

from dra_driver.config import parameters
from dra_driver.controller.cache import placement, selectors
from dra_driver.controller.cache.placement import Terms, Toleration
from dra_driver.controller.cache.selectors import Scope
from dra_driver.kube import device_status, fields
from dra_driver.kube import dra_objects as api
from dra_driver.kube.device_status import CONTROLLER_MANAGER, HEALTHY, READY, ReadyStatus
from dra_driver.kube.objects import Condition
from dra_driver.model import DRIVER, Ref
from dra_driver.runtime.logs import one_line

_MAX_PROBLEMS = 8


class Ask(NamedTuple):
    """Ask is a request, or one alternative of a request."""

    class_name: str
    amount: int = 1  # for allocationMode All, the least that will do
    scope: Scope = Scope()
    every: bool = False  # allocationMode All
    admin: bool = False
    name: str = ""  # For an alternative, "request/alternative".
    expressions: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    sized: bool = False  # It asks for an amount of a device's capacity.


class Constraint(NamedTuple):
    """Constraint makes the devices of some requests, or of all, agree or differ in an attribute."""

    attribute: str
    distinct: bool
    requests: tuple[str, ...]

    def covers(self, ask: Ask) -> bool:
        names = {ask.name, ask.name.partition("/")[0]}
        return not self.requests or not names.isdisjoint(self.requests)


class Result(NamedTuple):
    """Result is an allocated device of ours, with what its status entry says."""

    node: str
    unit: str
    share_id: str = ""
    admin: bool = False
    ready: ReadyStatus | None = None
    healthy: ReadyStatus | None = None  # None until the node has prepared it
    tolerations: tuple[Toleration, ...] = ()


class Claim(NamedTuple):
    """Claim is a ResourceClaim that is pending or allocated, of any driver."""

    ref: Ref
    results: tuple[Result, ...] = ()
    pods: tuple[Ref, ...] = ()
    requests: tuple[tuple[Ask, ...], ...] = ()  # only while it is pending
    configured: bool = False  # it has opaque config for this driver
    problems: tuple[str, ...] = ()  # with that config
    marked: bool = False  # the controller owns a field of its status
    constraints: tuple[Constraint, ...] = ()
    allocated: bool = False
    taken: tuple[tuple[str, str, str], ...] = ()  # Each is a driver, a pool and a device.
    nodes: Terms | None = None  # Its pods must run there, once it is allocated.
    # Entries of `taken` with no share ID. They stay fully used even if the device becomes shared.
    whole: tuple[tuple[str, str, str], ...] = ()
    for_group: bool = False  # It has holders that are not among `pods`.
    owner_uid: str = ""  # Of the pod that it was made for, once it is allocated.

    @property
    def node(self) -> str:
        return self.results[0].node if self.results else ""


class Template(NamedTuple):
    """Template is a ResourceClaimTemplate whose RdmaConfig is wrong."""

    ref: Ref
    problems: tuple[str, ...]


class DeviceClass(NamedTuple):
    """DeviceClass is a class of any driver, with what its selectors are certain to mean."""

    ref: Ref
    scope: Scope
    resource_name: str = ""
    problems: tuple[str, ...] = ()
    expressions: tuple[str, ...] = ()


def read_claim(item: api.ResourceClaim) -> Claim | None:
    """Keeps other drivers' allocations too, since a pod can wait for a GPU beside its NIC."""
    devices = item.get("spec", {}).get("devices", {})
    allocation = item.get("status", {}).get("allocation")
    configs = list(_configs(devices, "spec.devices"))
    problems = _problems(configs) if configs else ()
    if not allocation:
        if "deletionTimestamp" in item["metadata"]:
            return None
        rules = tuple(map(_constraint, devices.get("constraints") or ()))
        return Claim(
            fields.ref(item),
            configured=bool(configs),
            problems=problems,
            requests=tuple(map(_alternatives, devices.get("requests") or ())),
            constraints=rules,
        )
    managers = [each.get("manager") for each in item["metadata"].get("managedFields", ())]
    taken, whole = [], []
    for each in allocation.get("devices", {}).get("results") or ():
        if not each.get("adminAccess"):
            taken.append((intern(each["driver"]), intern(each["pool"]), intern(each["device"])))
            if "shareID" not in each:
                whole.append(taken[-1])
    owner = fields.controller_of(item)
    return Claim(
        fields.ref(item),
        configured=bool(configs),
        problems=problems,
        owner_uid=owner["uid"] if owner else "",
        results=_results(item),
        pods=fields.consumers(item),
        for_group=fields.is_for_group(item),
        marked=CONTROLLER_MANAGER in managers,
        allocated=True,
        taken=tuple(taken),
        whole=tuple(whole),
        nodes=placement.terms(allocation.get("nodeSelector")),
    )


def read_template(item: api.ResourceClaimTemplate) -> Template | None:
    """Returns None unless its config is wrong."""
    devices = item["spec"].get("spec", {}).get("devices", {})
    problems = _problems(list(_configs(devices, "spec.spec.devices")))
    return Template(fields.ref(item), problems) if problems else None


def read_class(item: api.DeviceClass) -> DeviceClass:
    spec = item["spec"]
    return DeviceClass(
        fields.ref(item),
        selectors.scope(spec.get("selectors")),
        spec.get("extendedResourceName", ""),
        _problems(list(_configs(spec, "spec"))),
        selectors.expressions(spec.get("selectors")),
    )


def _constraint(item: api.Constraint) -> Constraint:
    attribute = item.get("matchAttribute") or item.get("distinctAttribute", "")
    return Constraint(attribute, "distinctAttribute" in item, tuple(item.get("requests") or ()))


def _configs(parent: api.DeviceClaim | api.ClassSpec, path: str) -> Iterator[tuple[object, str]]:
    for n, entry in enumerate(parent.get("config") or ()):
        opaque = entry.get("opaque") or {}
        if opaque.get("driver") == DRIVER:
            yield opaque.get("parameters"), f"{path}.config[{n}].opaque.parameters"


def _problems(configs: list[tuple[object, str]]) -> tuple[str, ...]:
    """Stops after a few problems, since a tenant chooses how many entries there are."""
    found = (problem for value, path in configs for problem in parameters.check(value, path))
    return tuple(map(one_line, islice(found, _MAX_PROBLEMS)))


def _options(request: api.Request) -> list[api.RequestTerms]:
    return request.get("firstAvailable") or ([request["exactly"]] if "exactly" in request else [])


def _name(request: api.Request, option: api.RequestTerms) -> str:
    return intern("/".join(filter(None, (request.get("name"), option.get("name")))))


def _alternatives(request: api.Request) -> tuple[Ask, ...]:
    return tuple(
        Ask(
            class_name=intern(each["deviceClassName"]),
            amount=each.get("count", 1),
            scope=selectors.scope(each.get("selectors")),
            every=each.get("allocationMode") == "All",
            admin=bool(each.get("adminAccess")),
            name=_name(request, each),
            expressions=selectors.expressions(each.get("selectors")),
            tolerations=tuple(map(placement.toleration, each.get("tolerations") or ())),
            sized=bool(each.get("capacity")),
        )
        for each in _options(request)
    )


def _results(item: api.ResourceClaim) -> tuple[Result, ...]:
    entries = device_status.entries(item)
    # Kubernetes 1.34 does not copy a request's tolerations to its results.
    requests = item.get("spec", {}).get("devices", {}).get("requests") or ()
    tolerations = {
        _name(request, each): tuple(map(placement.toleration, each["tolerations"]))
        for request in requests
        for each in _options(request)
        if each.get("tolerations")
    }
    results = []
    for each in fields.results(item):
        unit, share_id = key = device_status.key(each)
        said = {
            condition["type"]: _ready_status(condition)
            for condition in (entries[key].get("conditions") if key in entries else None) or ()
            if condition["type"] in (READY, HEALTHY)
        }
        node, admin = intern(each["pool"]), bool(each.get("adminAccess"))
        ready, healthy = said.get(READY), said.get(HEALTHY)
        tolerated = tolerations.get(each.get("request", ""), ())
        results.append(Result(node, intern(unit), share_id, admin, ready, healthy, tolerated))
    return tuple(results)


def _ready_status(condition: Condition) -> ReadyStatus:
    reason, message = intern(condition["reason"]), intern(condition.get("message", ""))
    return ReadyStatus(condition["status"] == "True", reason, message)
