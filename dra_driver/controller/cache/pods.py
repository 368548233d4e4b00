"""The fields that the controller keeps of pods that wait, or that a kubelet has rejected."""

import re
from typing import NamedTuple

from dra_driver.controller.cache import placement
from dra_driver.controller.cache.placement import Placement
from dra_driver.kube import evict_after, fields, objects
from dra_driver.model import Ref

UNSCHEDULED = "spec.nodeName=,status.phase=Pending"  # a field selector
FAILED = "status.phase=Failed"  # a field selector
_WORD = re.compile(r"[\w./-]*\w")
_REFUSALS = ("cannot allocate all claims", "DynamicResources", "trying to allocate devices")
_FAILURES = ("Unschedulable", "SchedulerError")

Labels = frozenset[tuple[str, str]]


class Pod(NamedTuple):
    """Pod is an unscheduled pod that asks for a claim or an extended resource."""

    ref: Ref
    claim_names: tuple[str, ...]
    resource_names: frozenset[str]  # the extended resources that it asks for
    refused: bool  # the scheduler says that it cannot allocate the claims
    placement: Placement = Placement()
    tried: bool = False  # The scheduler has failed to place it, for whatever cause.
    amounts: tuple[tuple[str, int], ...] = ()  # The least that it needs of each extended resource.
    evict_after_problem: str = ""


class Rejected(NamedTuple):
    """Rejected is a pod that its kubelet did not admit, for want of an extended resource."""

    ref: Ref
    node: str
    resource_name: str
    by_claim: bool  # The scheduler had served that resource through a DeviceClass.


def read_pod(item: objects.Pod) -> Pod | None:
    """Returns None unless it asks for a claim or an extended resource."""
    status = item.get("status", {})
    names, resources = fields.claim_names(item), fields.extended_resources(item)
    if not names and not resources:
        return None
    messages = (each.get("message", "") for each in status.get("conditions", ()))
    return Pod(
        ref=fields.ref(item),
        claim_names=names,
        resource_names=resources,
        refused=any(words in message for message in messages for words in _REFUSALS),
        placement=placement.of_pod(item),
        tried=any(each.get("reason") in _FAILURES for each in status.get("conditions", ())),
        amounts=tuple(sorted(fields.resource_amounts(item).items())),
        evict_after_problem=evict_after.problem(item),
    )


def read_rejected(item: objects.Pod) -> Rejected | None:
    """Returns None unless the kubelet's refusal names an extended resource of the pod."""
    status = item.get("status", {})
    reason = status.get("reason", "")
    if reason == "UnexpectedAdmissionError":
        named = _WORD.findall(status.get("message", ""))
    else:
        named = [reason.removeprefix("OutOf")]
    if not (name := min(fields.extended_resources(item).intersection(named), default="")):
        return None
    mappings = status.get("extendedResourceClaimStatus", {}).get("requestMappings", ())
    by_claim = any(each["resourceName"] == name for each in mappings)
    return Rejected(fields.ref(item), item["spec"].get("nodeName", ""), name, by_claim)
