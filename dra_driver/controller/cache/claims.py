"""The little that the controller keeps of claims, their templates and their classes."""

from collections.abc import Iterator
from sys import intern
from typing import NamedTuple

from dra_driver.config import parameters
from dra_driver.controller.cache import selectors
from dra_driver.controller.cache.selectors import Scope
from dra_driver.kube import device_status, fields
from dra_driver.kube import dra_objects as api
from dra_driver.kube.device_status import CONTROLLER_MANAGER, HEALTHY, READY, Verdict
from dra_driver.model import DRIVER, Ref


class Ask(NamedTuple):
    """Ask is a request, or one alternative of a request."""

    class_name: str
    amount: int = 1  # for allocationMode All, the least that will do
    scope: Scope = Scope()
    every: bool = False  # allocationMode All
    admin: bool = False
    tolerant: bool = False  # it may be given a tainted device


class Result(NamedTuple):
    """Result is an allocated device of ours, with what its status entry says."""

    node: str
    unit: str
    share_id: str = ""
    admin: bool = False
    ready: Verdict | None = None
    healthy: Verdict | None = None  # None until the node has prepared it


class Claim(NamedTuple):
    """Claim is a ResourceClaim that is pending, or that has a device or a config of ours."""

    ref: Ref
    results: tuple[Result, ...] = ()
    pods: tuple[Ref, ...] = ()
    requests: tuple[tuple[Ask, ...], ...] = ()  # only while it is pending
    constrained: bool = False
    configured: bool = False  # it has opaque config for this driver
    problems: tuple[str, ...] = ()  # with that config
    marked: bool = False  # the controller owns a field of its status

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


def read_claim(item: api.ResourceClaim) -> Claim | None:
    """Returns None once it is allocated elsewhere.

    Whose a pending claim is depends on the classes.
    """
    devices = item.get("spec", {}).get("devices", {})
    allocation = item.get("status", {}).get("allocation")
    configs = list(_configs(devices, "spec.devices"))
    claim = Claim(fields.ref(item), configured=bool(configs), problems=_problems(configs))
    if not allocation:
        if "deletionTimestamp" in item["metadata"]:
            return None
        requests = tuple(map(_alternatives, devices.get("requests") or ()))
        return claim._replace(requests=requests, constrained=bool(devices.get("constraints")))
    managers = (each.get("manager") for each in item["metadata"].get("managedFields", ()))
    claim = claim._replace(
        results=_results(item), pods=fields.consumers(item), marked=CONTROLLER_MANAGER in managers
    )
    return claim if claim.results or claim.problems else None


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
    )


def _configs(parent: api.DeviceClaim | api.ClassSpec, path: str) -> Iterator[tuple[object, str]]:
    for n, entry in enumerate(parent.get("config") or ()):
        opaque = entry.get("opaque") or {}
        if opaque.get("driver") == DRIVER:
            yield opaque.get("parameters"), f"{path}.config[{n}].opaque.parameters"


def _problems(configs: list[tuple[object, str]]) -> tuple[str, ...]:
    return tuple(problem for value, path in configs for problem in parameters.check(value, path))


def _alternatives(request: api.Request) -> tuple[Ask, ...]:
    options = request.get("firstAvailable") or (
        [request["exactly"]] if "exactly" in request else []
    )
    return tuple(
        Ask(
            class_name=intern(each["deviceClassName"]),
            amount=each.get("count", 1),
            scope=selectors.scope(each.get("selectors")),
            every=each.get("allocationMode") == "All",
            admin=bool(each.get("adminAccess")),
            tolerant=bool(each.get("tolerations")),
        )
        for each in options
    )


def _results(item: api.ResourceClaim) -> tuple[Result, ...]:
    entries = device_status.entries(item)
    return tuple(
        Result(
            node=intern(each["pool"]),
            unit=intern(each["device"]),
            share_id=each.get("shareID", ""),
            admin=bool(each.get("adminAccess")),
            ready=_verdict(entries.get(device_status.key(each)), READY),
            healthy=_verdict(entries.get(device_status.key(each)), HEALTHY),
        )
        for each in fields.results(item)
    )


def _verdict(entry: api.DeviceStatus | None, kind: str) -> Verdict | None:
    if not (condition := device_status.find_condition(entry, kind)):
        return None
    reason, message = intern(condition["reason"]), intern(condition.get("message", ""))
    return Verdict(condition["status"] == "True", reason, message)
