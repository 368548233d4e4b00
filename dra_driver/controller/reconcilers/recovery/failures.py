"""Which pods of a node hold a failed NIC, by either API, and whether an eviction would help."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dra_driver.controller.cache.claims import Claim, Result
from dra_driver.controller.cache.nodes import Nic
from dra_driver.controller.reconcilers.eviction import accepts
from dra_driver.model import Reason, Ref, device_of

# A holder can have these while its NIC shows no fault, and a new pod would not have them.
_OF_A_HOLDER = (Reason.REPLACED, Reason.GONE)
_ON_OFFER = (
    "the fault is only reported, so the next pod could get the same NIC: "
    "cordon the NIC, and then delete the pod"
)
_TOLERATED = "its claim tolerates the fault, or has adminAccess"


class Failure(NamedTuple):
    """Failure is one failed NIC of one pod. The holder of an extended resource has no UID."""

    pod: Ref
    device: str
    reason: str
    message: str
    futile: str = ""  # Why an eviction would not help.


def on_node(claims: Iterable[Claim], nics: Mapping[str, Nic]) -> Iterator[Failure]:
    for claim in claims:
        for result in claim.results:
            yield from _of_result(claim, result, nics.get(device_of(result.unit)))
    for nic in nics.values():
        for holder in dict.fromkeys(nic.holders):
            if found := nic.failure_of(holder):
                futile = "" if holder.failure or found.withholds else _ON_OFFER
                message = f"{nic.label}: {found.message}"
                for pod in (each for each in holder.pods if each.name):
                    yield Failure(pod, nic.name, found.reason, message, futile)


def _of_result(claim: Claim, result: Result, nic: Nic | None) -> Iterator[Failure]:
    """Reads `healthy`, which only the agent writes. `ready` also fails when the agent is gone."""
    status, futile = result.healthy, ""
    if status and not status.ok and (not nic or status.reason in _OF_A_HOLDER):
        reason, message = status.reason, status.message
        futile = _TOLERATED if result.admin else ""
    elif nic and (found := nic.conditions.affecting_pods):
        reason, message = found.reason, f"{nic.label}: {found.message}"
        futile = _ON_OFFER if not found.withholds else _TOLERATED if accepts(result, nic) else ""
    else:
        return
    if not futile and [pod.uid for pod in claim.pods] != [claim.owner_uid]:
        futile = (
            f"claim {claim.ref.name} outlives the pod, and could bring the next one to the same "
            "NIC: use a ResourceClaimTemplate"
        )
    for pod in claim.pods:
        yield Failure(pod, device_of(result.unit), reason, message, futile)
