"""Why one pod waits, or what it holds, as `rdma-dra explain` shows it."""

import dataclasses
from collections.abc import Iterator, Mapping

from dra_driver.controller import overview
from dra_driver.controller.cache import placement, pods, shapes
from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.explain import answers, explanations, extended_resources
from dra_driver.controller.explain.answers import Answer
from dra_driver.controller.explain.view import View
from dra_driver.controller.reader import Reader
from dra_driver.kube import device_status, fields
from dra_driver.kube.client import CLAIMS, Client, Object
from dra_driver.kube.dra_objects import DeviceStatus
from dra_driver.kube.objects import Pod
from dra_driver.model import device_of

_SECONDS = 20.0


def describe(client: Client, pod: Pod) -> Object:
    node, status = pod["spec"].get("nodeName", ""), pod.get("status", {})
    view = Reader(client, node or None, every_driver=not node).view()
    wanted = pods.read_pod(pod)
    known = {c.ref.name: c for c in view.claims if c.ref.namespace == pod["metadata"]["namespace"]}
    names = wanted.claim_names if wanted else ()
    claims = [known[name] for name in names if name in known]
    found = _placed(view, pod, claims) if node else _waiting(client, view, pod, names, known)
    refusals = (c for c in status.get("conditions", ()) if c["type"] == "PodScheduled")
    return {
        "pod": str(fields.ref(pod)),
        "phase": status.get("phase", ""),
        "node": node,
        "placeable": found.placeable,
        "reason": found.reason,
        "message": found.message,
        "scheduler": next((each.get("message", "") for each in refusals), ""),
        "devices": list(_held(client, view, pod)) if node else [],
    }


def _placed(view: View, pod: Pod, claims: list[Claim]) -> Answer:
    for claim in () if fields.finished(pod) else claims:
        if not claim.allocated:
            cause = "a pod that sets nodeName bypasses the scheduler. Use a nodeSelector"
            return Answer(True, "", f"claim {claim.ref.name} is not allocated: {cause}")
        if claim.problems:
            return Answer(True, "", f"claim {claim.ref.name}: {'; '.join(claim.problems)}")
        if blocked := view.explainer.blocked(claim):
            return Answer(True, *blocked)
    return Answer(True)


def _waiting(
    client: Client, view: View, pod: Pod, names: tuple[str, ...], known: Mapping[str, Claim]
) -> Answer:
    if missing := [name for name in names if name not in known]:
        return Answer(False, "", f"its ResourceClaim {missing[0]} does not exist: create it")
    sources = pod["spec"].get("resourceClaims", ())
    if len(pod.get("status", {}).get("resourceClaimStatuses", ())) < sum(
        "resourceClaimName" not in source for source in sources
    ):
        cure = "check that the template exists, and the namespace's ResourceQuota"
        return Answer(False, "", f"no claim has been made from its template yet: {cure}")
    where = placement.of_pod(pod)
    if short := _short_of_resources(client, view, pod, where):
        return short
    claims = [known[name] for name in names]
    if wanted := pods.read_pod(pod):
        served = extended_resources.served_by_class(view.classes, view.nodes)
        claims += extended_resources.implied_claims(wanted, served)
    if not claims:
        return Answer(
            None, "", "it has no ResourceClaim, so see the scheduler's message for the cause"
        )
    view = dataclasses.replace(view, release=client.release())
    return answers.answer(view, answers.question(claims, where), _SECONDS)


def _short_of_resources(
    client: Client, view: View, pod: Pod, where: placement.Placement
) -> Answer | None:
    """Finds an extended resource of which no node that the pod allows has a healthy unit."""
    by_class = {each.resource_name for each in view.classes.values()}
    served = {name for node in view.nodes.values() for name in node.resource_names}
    if not (wanted := fields.extended_resources(pod) - (by_class - served)):
        return None
    allowed = {
        n for n, node in view.nodes.items() if not where.refusal(n, node.labels, node.taints)
    }
    healthy = {
        name
        for item in client.list(shapes.NODES)
        for name, amount in item.get("status", {}).get("allocatable", {}).items()
        if amount != "0" and item["metadata"]["name"] in allowed
    }
    for name in sorted((wanted - healthy) & by_class):
        lingering = all(name in view.nodes[node].resource_names for node in allowed)
        if allowed and lingering and client.release() == (1, 34):
            cause = f"each node that the pod allows still lists {name} as a device plugin's"
            cure = "The kubelet drops that entry 5 minutes after the agent changes to mode dra"
            return Answer(False, "", f"{cause}, so Kubernetes 1.34 does not use its class. {cure}")
    for name in sorted(wanted - healthy - by_class):
        if hint := explanations.near_miss(name, ours=served, served=served):
            return Answer(False, *hint)
        cure = "`kubectl rdma` shows which NICs are held, unhealthy or cordoned"
        return Answer(False, "", f"no node that the pod allows has a healthy {name}: {cure}")
    return None


def _held(client: Client, view: View, pod: Pod) -> Iterator[Object]:
    ref, name = fields.ref(pod), pod["spec"]["nodeName"]
    for node in overview.describe(view, {}, name):
        for device in node["devices"]:
            for holder in (each for each in device["holders"] if str(ref) in each["pods"]):
                claim = holder.get("claim", "").partition("/")[2]
                item = client.find(CLAIMS, claim, ref.namespace) if claim else None
                entries = device_status.entries(item) if item else {}
                own = [e for (unit, _), e in entries.items() if device_of(unit) == device["name"]]
                network = own[0].get("networkData", {}) if own else {}
                yield {
                    **{key: value for key, value in device.items() if key != "holders"},
                    **(_claim_failure(own) if claim else _own_failure(view, pod, device["name"])),
                    "through": f"claim {claim}" if claim else holder["resourceName"],
                    "interface": network.get("interfaceName", ""),
                    "addresses": network.get("ips", []),
                }


def _own_failure(view: View, pod: Pod, device: str) -> Object:
    """An extended resource has no claim, so the slice tells what is wrong for its holder."""
    nic, name = view.nics[pod["spec"]["nodeName"]][device], str(fields.ref(pod))
    for holder in nic.holders:
        failure = nic.failure_of(holder)
        if failure and name in map(str, holder.pods):
            return {"healthy": False, "reason": str(failure.reason), "message": failure.description}
    return {}


def _claim_failure(entries: list[DeviceStatus]) -> Object:
    """A claim's status also tells of a fault that a cordon hides, or that only its holder has."""
    for entry in entries:
        ready = device_status.find_condition(entry, device_status.READY)
        if ready and ready["status"] != "True":
            return {
                "healthy": False,
                "reason": ready["reason"],
                "message": ready.get("message", ""),
            }
    return {}
