"""Hands a pod that cannot start on its node back to its owner, which makes another.

A bound pod cannot be moved, and the kubelet retries a failed prepare for ever.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dra_driver.controller.cache import claims, placement
from dra_driver.controller.cache.claims import Claim, Result
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import Nic, Slice
from dra_driver.controller.cache.placement import Taint
from dra_driver.controller.evictor import Evictor
from dra_driver.controller.explain import answers, supply
from dra_driver.controller.explain.view import View
from dra_driver.kube import cordons, fields
from dra_driver.kube.client import CLAIMS, PODS, Client
from dra_driver.kube.informer import Key
from dra_driver.kube.objects import Pod
from dra_driver.kube.withheld import HELD
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import UNHEALTHY_TAINT, Reason, device_of
from dra_driver.runtime.clock import Clock

NOT_OFFERED = "NotOffered"
_BEHIND_SECONDS = 1.0
_LOOK_AGAIN_SECONDS = 20.0  # For a pod that may have to go later. We do not watch bound pods.
_RETRY_SECONDS = 10.0  # Each attempt reads the pod, and many pods can wait for the rate limit.
_ANSWER_SECONDS = 1.0


class Obstacle(NamedTuple):
    """Obstacle is why a pod cannot start with a NIC that its claim was allocated."""

    reason: str
    message: str


@dataclass
class _Stuck:
    """_Stuck is a claim that has had an obstacle, though perhaps not the same one, for a while."""

    due: float
    settled: bool = False  # Its pod is evicted, or never will be, so it costs no more requests.


@dataclass
class StuckPods:
    """StuckPods evicts an owned, unstarted pod whose own claim stays stuck for `patience` seconds.

    An obstacle counts only if the slices show it, or else the next pod would get the same NIC.
    """

    client: Client
    cache: Cache
    evictor: Evictor
    patience: float
    clock: Clock

    def __post_init__(self) -> None:
        self.queue = WorkQueue[str]("evictions")  # of nodes
        self._stuck: dict[str, dict[str, _Stuck]] = {}  # by node, and then by the claim's UID
        self.cache.claims.listen(self._on_change)
        self.cache.slices.listen(self._on_change)
        self.cache.nodes.listen(lambda key, *_: self._look_at(key[1]))

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self.reconcile)

    def reconcile(self, node: str) -> None:
        if not self.cache.current:
            self.queue.add_after(node, _BEHIND_SECONDS)
            return
        # The kubelet cannot finish deleting a pod whose driver is gone, so such a pod stays.
        here = [] if self.cache.absence(node) else self.cache.claims_on(node)
        nics, taken = self.cache.nics(node), _taken(here)
        # The pod's replacement would return to the same NIC through a claim that outlives the pod.
        own = (c for c in here if [pod.uid for pod in c.pods] == [c.owner_uid])
        blocked = [claim for claim in own if obstacle(claim, nics, taken)]
        before, now = self._stuck.pop(node, {}), self.clock.now()
        stuck = {c.ref.uid: before.get(c.ref.uid) or _Stuck(now + self.patience) for c in blocked}
        if stuck:
            self._stuck[node] = stuck
        for claim in blocked:
            state = stuck[claim.ref.uid]
            if not state.settled and state.due <= now:
                wait = self._hand_back(claim, nics, taken)
                state.due, state.settled = now + wait, not wait
            if not state.settled:
                self.queue.add_after(node, state.due - now)

    def _on_change(self, _: Key, old: Claim | Slice | None, new: Claim | Slice | None) -> None:
        for each in filter(None, (old, new)):
            self._look_at(each.node)

    def _look_at(self, node: str) -> None:
        if node in self._stuck or self.cache.claim_keys_on(node):
            self.queue.add(node)

    def _hand_back(self, claim: Claim, nics: Mapping[str, Nic], taken: Counter[str]) -> float:
        """Returns the seconds until the next attempt, or 0 if there is to be none."""
        (ref,) = claim.pods
        pod = self.client.find(PODS, ref.name, ref.namespace)
        if not pod or pod["metadata"]["uid"] != ref.uid or not _may_evict(pod):
            return 0
        found = obstacle(claim, nics, taken, prepared=_has_sandbox(pod))
        # The scheduler reserves a claim before it binds the pod, and can wait long between them.
        if not found or pod["spec"].get("nodeName") != claim.node:
            return _LOOK_AGAIN_SECONDS
        if placement.of_pod(pod).pinned and not self._fits_again(pod, claim.node):
            return _LOOK_AGAIN_SECONDS
        cause = f"it cannot start on {claim.node} with claim {claim.ref.name}. {found.message}"
        wait = self.evictor.evict(pod, found.reason, cause)
        return max(wait, _RETRY_SECONDS) if wait else 0

    def _fits_again(self, pod: Pod, node: str) -> bool:
        """Returns False if a new pod like this one is certain to find no devices on the node."""
        cache, ref = self.cache, fields.ref(pod)
        anew = []
        for name in fields.claim_names(pod):
            item = self.client.find(CLAIMS, name, ref.namespace)
            owner = fields.controller_of(item) if item else None
            if item and owner and owner["uid"] == ref.uid:
                item["status"] = {}
                anew.append(claims.read_claim(item))
        view = View(
            classes={name: each for (_, name), each in cache.classes.items().items()},
            nodes={name: each for (_, name), each in cache.nodes.items().items() if name == node},
            slices=cache.slices_on(node),
            others=[each for each in cache.others.items().values() if each.node in ("", node)],
            claims=[each for each in cache.claims.items().values() if each.owner_uid != ref.uid],
            taint_rules=cache.taint_rules.items().values(),
        )
        question = answers.question(filter(None, anew), placement.of_pod(pod))
        return answers.answer(view, question, _ANSWER_SECONDS).placeable is not False


def obstacle(
    claim: Claim, nics: Mapping[str, Nic], taken: Mapping[str, int], *, prepared: bool = False
) -> Obstacle | None:
    """`taken` counts the node's claims on each unit. `prepared` overrules a missing status."""
    for result in claim.results:
        nic = nics.get(device_of(result.unit))
        if prepared or result.healthy:
            found = _failure(result, nic) if nic else None
        else:
            found = _refusal(result, nic, taken)
        if found:
            return found
    return None


def _failure(result: Result, nic: Nic) -> Obstacle | None:
    """A prepared claim keeps its NIC through a cordon, but its pod is of no use on a dead link."""
    failures = (each for each in nic.conditions if each.withholds and each.rule.affects_pods)
    if (failure := next(failures, None)) and not accepts(result, nic):
        return Obstacle(failure.reason, f"{nic.label}: {failure.message}")
    return None


def _refusal(result: Result, nic: Nic | None, taken: Mapping[str, int]) -> Obstacle | None:
    """Says why the agent does not prepare the result."""
    if not nic:
        return Obstacle(Reason.GONE, f"{device_of(result.unit)} is no longer in the node's slices")
    if (blocking := nic.conditions.blocking) and not accepts(result, nic):
        # A cordon's message names the operator, and this one goes to the tenant.
        why = cordons.REFUSAL if blocking.reason is Reason.CORDONED else blocking.message
        return Obstacle(blocking.reason, f"{nic.label}: {why}")
    room = dict(nic.units).get(result.unit, 0)
    if result.admin or taken[result.unit] <= room:
        return None
    if nic.holders:
        return Obstacle(
            HELD, f"{nic.label} is held by {supply.name_holders(map(str, nic.holders))}"
        )
    # After an edit of `shares`, a unit can leave the slice while the agent still has room for it.
    if not nic.for_claims or not nic.units:
        return Obstacle(NOT_OFFERED, f"{nic.label} is no longer offered to claims")
    return None


def accepts(result: Result, nic: Nic) -> bool:
    """Returns whether the claim has asked for the NIC even in its present state."""
    blocking = nic.conditions.blocking
    if result.admin or not blocking:
        return True
    taint = Taint(UNHEALTHY_TAINT, blocking.reason, "NoSchedule")
    return bool(nic.units) and not placement.untolerated([taint], result.tolerations)


def _taken(here: Iterable[Claim]) -> Counter[str]:
    return Counter(result.unit for claim in here for result in claim.results if not result.admin)


def _may_evict(pod: Pod) -> bool:
    pending = pod.get("status", {}).get("phase") == "Pending" and not fields.started(pod)
    leaving = "deletionTimestamp" in pod["metadata"]
    return bool(fields.controller_of(pod)) and pending and not leaving


def _has_sandbox(pod: Pod) -> bool:
    """The kubelet makes the sandbox only after it has prepared every claim."""
    conditions = pod.get("status", {}).get("conditions", ())
    return any(
        (c["type"], c["status"]) == ("PodReadyToStartContainers", "True") for c in conditions
    )
