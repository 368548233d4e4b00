"""Follows the pods that hold a failed NIC, and evicts those that have `evict-after`."""

import math
import threading
from collections import defaultdict
from dataclasses import dataclass, field

from dra_driver.controller.cache import pods
from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import Slice
from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.controller.evictor import Evictor
from dra_driver.controller.reconcilers.recovery import failures, restarts
from dra_driver.controller.reconcilers.recovery.failures import Failure
from dra_driver.controller.reconcilers.recovery.owners import Owner, OwnerEvents, Rank, owners_of
from dra_driver.controller.reconcilers.recovery.restarts import REFUSED, RETRY_SECONDS, Restarts
from dra_driver.controller.reconcilers.recovery.share import Share
from dra_driver.kube import evict_after, fields
from dra_driver.kube.client import PODS, ApiError, Client
from dra_driver.kube.informer import Key
from dra_driver.kube.objects import Pod
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import Ref
from dra_driver.runtime.clock import Clock

INVALID, SKIPPED, LIMITED = "InvalidRdmaEvictAfter", "RdmaEvictionSkipped", "RdmaEvictionLimited"
_BEHIND_SECONDS = 1.0
_LOOK_AGAIN_SECONDS = 60.0  # Bound pods are not watched, and one can be annotated at any time.
_OFF = "the administrator has turned that off, with controller.evictAnnotatedPods or evictStuckPods"


@dataclass
class _Holder:
    """_Holder is a pod with a failed NIC, as it was when it was last read."""

    failures: list[Failure] = field(default_factory=list)
    since: dict[str, float] = field(default_factory=dict)  # For each NIC that can evict the pod.
    read_at: float = -math.inf  # When to read the pod next.
    uid: str = ""
    owners: tuple[Owner, ...] = ()
    waiting: bool = False  # It is to be evicted if the fault lasts.
    problem: str = ""  # With its annotation.
    event: DesiredEvent | None = None  # Says why it is not evicted.


@dataclass
class FailedPods:
    """FailedPods reads a pod only while a NIC of that pod has failed.

    It times a fault from when it first saw it, so a new leader evicts late and never early.
    """

    client: Client
    cache: Cache
    events: EventWriter
    owners: OwnerEvents
    evictor: Evictor | None  # None if annotated pods may not be evicted.
    share: Share
    clock: Clock

    def __post_init__(self) -> None:
        self.queue = WorkQueue[str | Ref]("recovery")  # of nodes, and of Jobs that restart
        self._holders: dict[str, dict[Ref, _Holder]] = {}  # by node
        self._restarts = self.evictor and Restarts(
            self.client, self.events, self.evictor, self.share
        )
        self.cache.claims.listen(self._on_claim)
        self.cache.slices.listen(self._on_slice)
        self.cache.nodes.listen(lambda key, *_: self._look_at(key[1], failed=False))
        self.cache.pods.listen(self._on_new_pod)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self.reconcile)

    def reconcile(self, key: str | Ref) -> None:
        if isinstance(key, Ref):
            wait = self._restarts.advance(key) if self._restarts else 0
        else:
            wait = self._reconcile_node(key) if self.cache.current else _BEHIND_SECONDS
        if wait:
            self.queue.add_after(key, wait)

    def _on_claim(self, _: Key, old: Claim | None, new: Claim | None) -> None:
        for each in filter(None, (old, new)):
            failed = any(result.healthy and not result.healthy.ok for result in each.results)
            self._look_at(each.node, failed=failed)

    def _on_slice(self, _: Key, old: Slice | None, new: Slice | None) -> None:
        for each in filter(None, (old, new)):
            failed = any(
                nic.conditions.affecting_pods or any(holder.failure for holder in nic.holders)
                for nic in each.nics
            )
            self._look_at(each.node, failed=failed)

    def _look_at(self, node: str, *, failed: bool) -> None:
        if failed or node in self._holders:
            self.queue.add(node)

    def _on_new_pod(self, _: Key, old: pods.Pod | None, new: pods.Pod | None) -> None:
        """A user should hear of a wrong value when the pod is made, and not when a NIC fails."""
        if new and new.evict_after_problem != (old.evict_after_problem if old else ""):
            self._report_problem(new.ref, new.evict_after_problem)

    def _report_problem(self, pod: Ref, problem: str) -> None:
        if problem:
            self.events.write_once(DesiredEvent("Pod", pod, "evict-after", INVALID, problem))

    def _reconcile_node(self, node: str) -> float:
        holders = self._update(node)
        try:
            for ref, holder in holders.items():
                if holder.read_at <= self.clock.now():
                    wait = self._visit(node, ref, holder)
                    holder.read_at = self.clock.now() + wait
        finally:
            self._publish(node, holders)
        if not holders:
            return 0
        return max(min(each.read_at for each in holders.values()) - self.clock.now(), 0.01)

    def _update(self, node: str) -> dict[Ref, _Holder]:
        claims = self.cache.claims_on(node)
        found = defaultdict[Ref, list[Failure]](list)
        for failure in failures.on_node(claims, self.cache.nics(node)):
            found[failure.pod].append(failure)
        # What an absent agent last said may be outdated, and its kubelet cannot end the pod.
        absent, now = self.cache.absence(node), self.clock.now()
        before = self._holders.get(node, {})
        holders = {ref: before.get(ref) or _Holder() for ref in found}
        for ref, holder in holders.items():
            evicting = [each.device for each in found[ref] if not each.futile and not absent]
            since = {device: holder.since.get(device, now) for device in evicting}
            if (found[ref], since) != (holder.failures, holder.since):
                holder.failures, holder.since, holder.read_at = found[ref], since, now
        if holders:
            self._holders[node] = holders
        else:
            self._holders.pop(node, None)
        return holders

    def _publish(self, node: str, holders: dict[Ref, _Holder]) -> None:
        ranks = defaultdict[Owner, dict[str, Rank]](dict)
        for ref, holder in holders.items():
            for owner in holder.owners:
                ranks[owner][ref.name] = Rank(ref.name, node, holder.failures[0].message)
        self.owners.set(node, {owner: list(each.values()) for owner, each in ranks.items()})
        self.events.set((SKIPPED, node), [each.event for each in holders.values() if each.event])
        self.share.set_failing(node, any(each.waiting for each in holders.values()))

    def _visit(self, node: str, ref: Ref, holder: _Holder) -> float:
        """Reads the pod and acts on it. Returns the seconds until the next visit."""
        pod = self.client.find(PODS, ref.name, ref.namespace)
        holder.waiting, holder.event = False, None
        if not pod or ref.uid not in ("", pod["metadata"]["uid"]):
            holder.owners = ()
            return _LOOK_AGAIN_SECONDS
        if pod["spec"].get("nodeName") != node:
            holder.owners = ()
            return RETRY_SECONDS
        if holder.uid not in ("", pod["metadata"]["uid"]):  # It has an earlier holder's name.
            holder.since = dict.fromkeys(holder.since, self.clock.now())
        holder.uid, holder.owners = pod["metadata"]["uid"], tuple(owners_of(pod))
        if (problem := evict_after.problem(pod)) != holder.problem:
            holder.problem = problem
            self._report_problem(fields.ref(pod), problem)
        if (patience := evict_after.seconds(pod)) is None:
            return _LOOK_AGAIN_SECONDS
        return self._judge(node, pod, holder, patience) if fields.running(pod) else RETRY_SECONDS

    def _judge(self, node: str, pod: Pod, holder: _Holder, patience: float) -> float:
        if not self.evictor or not holder.since:
            if why := holder.failures[0].futile if self.evictor else _OFF:
                holder.event = _event(pod, SKIPPED, f"not evicted for its failed NIC, as {why}")
            return _LOOK_AGAIN_SECONDS
        holder.waiting = True
        self.share.set_failing(node, True)
        device = min(holder.since, key=holder.since.__getitem__)
        if (left := holder.since[device] + patience - self.clock.now()) > 0:
            return min(left, _LOOK_AGAIN_SECONDS)
        if not self.share.allows(node):
            message = (
                f"not evicted yet, as NICs have failed on over {self.share.percent}% of the nodes, "
                "and that share is evicted already: look for a common cause with "
                "`kubectl rdma fabric`"
            )
            holder.event = _event(pod, LIMITED, message)
            return RETRY_SECONDS
        failure = next(each for each in holder.failures if each.device == device)
        cause = f"its NIC on {node} has failed for {patience:g} s, its evict-after. "
        try:
            wait = self.evictor.evict(pod, failure.reason, cause + failure.message)
        except ApiError as error:
            if not error.status:  # A request that got no answer may still have been granted.
                self._restart_job(pod)
                raise
            holder.event = _event(pod, REFUSED, restarts.refusal(error))
            return RETRY_SECONDS
        if not wait:
            holder.waiting = False
            self.share.record(node, own_fault=True)
            # The share must count this Job's nodes before it judges another.
            if job := self._restart_job(pod):
                self.reconcile(job)
        return wait or _LOOK_AGAIN_SECONDS

    def _restart_job(self, pod: Pod) -> Ref | None:
        job = restarts.job_of(pod)
        if self._restarts and job:
            self._restarts.begin(job, pod)
            self.queue.add(job, first=True)
        return job


def _event(pod: Pod, reason: str, message: str) -> DesiredEvent:
    return DesiredEvent("Pod", fields.ref(pod), "not-evicted", reason, message)
