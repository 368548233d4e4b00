"""The fields that the controller keeps of pods that wait for the scheduler."""

from typing import NamedTuple

from dra_driver.controller.cache import placement
from dra_driver.controller.cache.placement import Placement
from dra_driver.kube import fields, objects
from dra_driver.model import Ref

UNSCHEDULED = "spec.nodeName=,status.phase=Pending"  # a field selector
_REFUSALS = ("cannot allocate all claims", "DynamicResources", "trying to allocate devices")
_FAILURES = ("Unschedulable", "SchedulerError")

Labels = frozenset[tuple[str, str]]


class Pod(NamedTuple):
    """Pod is an unscheduled pod that asks for a claim or an extended resource."""

    ref: Ref
    claim_names: tuple[str, ...]
    resource_names: frozenset[str]  # the extended resources that it asks for
    node_selector: Labels
    refused: bool  # the scheduler says that it cannot allocate the claims
    placement: Placement = Placement()
    tried: bool = False  # The scheduler has failed to place it, for whatever cause.


def read_pod(item: objects.Pod) -> Pod | None:
    """Returns None unless it asks for a claim or an extended resource."""
    spec, status = item["spec"], item.get("status", {})
    names, resources = fields.claim_names(item), fields.extended_resources(item)
    if not names and not resources:
        return None
    messages = (each.get("message", "") for each in status.get("conditions", ()))
    return Pod(
        ref=fields.ref(item),
        claim_names=names,
        resource_names=resources,
        node_selector=frozenset(spec.get("nodeSelector", {}).items()),
        refused=any(words in message for message in messages for words in _REFUSALS),
        placement=placement.of_pod(item),
        tried=any(each.get("reason") in _FAILURES for each in status.get("conditions", ())),
    )
