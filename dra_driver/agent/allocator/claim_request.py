"""An allocated claim, read out of its JSON once, as the allocator needs it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dra_driver.config import parameters
from dra_driver.kube import fields
from dra_driver.kube.dra_objects import DeviceConfig, ResourceClaim, Toleration
from dra_driver.model import UNHEALTHY_TAINT, Grant, Parameters, Reason, Ref, device_of

_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"
_DNS_LABEL = re.compile(r"[a-z0-9-]{1,63}")


class Result(NamedTuple):
    """Result is one unit of this driver that the scheduler chose for the claim."""

    node: str
    unit: str
    request: str
    share_id: str
    admin: bool
    tolerations: Sequence[Toleration]

    def tolerates(self, reason: Reason) -> bool:
        return any(
            each.get("key", "") in ("", UNHEALTHY_TAINT)
            and each.get("effect", "") in ("", "NoSchedule")
            and (each.get("operator") == "Exists" or each.get("value") == reason)
            for each in self.tolerations
        )


@dataclass(frozen=True)
class ClaimRequest:
    """ClaimRequest is what the scheduler gave a claim of our devices, and who uses the claim."""

    claim: Ref
    pods: tuple[Ref, ...]
    results: tuple[Result, ...]
    configs: Sequence[DeviceConfig]
    pod_claim_name: str = ""

    @cached_property
    def parameters(self) -> Mapping[str, Parameters]:
        """Maps each request to its RdmaConfig. Raises Error if one is invalid."""
        requests = dict.fromkeys(result.request for result in self.results)
        return {request: parameters.resolve(self.configs, request) for request in requests}

    def devices_on(self, node: str) -> frozenset[str]:
        return frozenset(device_of(each.unit) for each in self.results if each.node == node)

    def is_granted_by(self, grant: Grant) -> bool:
        """Compares the devices, because a claim keeps its UID when it is allocated anew."""
        granted = [(each.request, each.unit, each.share_id) for each in grant.holdings]
        return granted == [(each.request, each.unit, each.share_id) for each in self.results]


def read(claim: ResourceClaim) -> ClaimRequest:
    """Returns a request with no results if the claim has none of our devices."""
    tolerations = _tolerations(claim)
    results = tuple(
        Result(
            node=each["pool"],
            unit=each["device"],
            request=each["request"],
            share_id=each.get("shareID", ""),
            admin=bool(each.get("adminAccess")),
            tolerations=tolerations.get(each["request"], ()),
        )
        for each in fields.results(claim)
    )
    configs = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("config")
    # The name becomes part of a path, and a tenant can write any text in an annotation.
    name = claim["metadata"].get("annotations", {}).get(_POD_CLAIM_NAME, "")
    name = name if _DNS_LABEL.fullmatch(name) else ""
    return ClaimRequest(fields.ref(claim), fields.consumers(claim), results, configs or (), name)


def _tolerations(claim: ResourceClaim) -> dict[str, list[Toleration]]:
    """Reads the spec, because Kubernetes 1.34 does not copy tolerations to the results."""
    found = {}
    for request in claim.get("spec", {}).get("devices", {}).get("requests") or ():
        if "exactly" in request:
            found[request["name"]] = request["exactly"].get("tolerations", [])
        for option in request.get("firstAvailable", ()):
            found[f"{request['name']}/{option['name']}"] = option.get("tolerations", [])
    return found
