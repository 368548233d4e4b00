"""Learns which pod holds each device-plugin unit, and frees the unit when that pod has ended.

The API has no deallocate call, and each source is wrong at times. PodResources omits live holders
around Allocate, for init containers, after a force-delete and after a kubelet restart. The
checkpoint keeps stale entries. The API server forgets a force-deleted pod while it still runs. So
any one of them can keep a unit held, and so does a source that does not answer.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from dra_driver.agent.allocator import gc, grants
from dra_driver.agent.allocator.allocator import Allocator
from dra_driver.agent.kubelet import Assignment, Kubelet
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.watches import Pod
from dra_driver.model import Grant, Ref, device_of, unit_grant_id
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
ALLOCATE_GRACE_SECONDS = 10.0  # A new holder was seen to take 7 s to show in any source.
LINGER_SECONDS = 5.0  # A process was seen to outlast its pod's last trace by 3 s.


class _PodSources:
    """_PodSources has what each source says during one pass, and asks it only when needed."""

    def __init__(
        self, kubelet: Kubelet, pods: Callable[[], dict[str, Pod] | None], finished: set[str]
    ) -> None:
        """`finished` outlives the pass, so that an API outage brings no finished pod back."""
        self._kubelet = kubelet
        self._pods = pods
        self._finished = finished
        self.checkpoint = kubelet.checkpoint()
        finished.intersection_update(each.pod.uid for each in self.checkpoint or ())

    @cached_property
    def listed(self) -> list[Assignment] | None:
        return self._kubelet.pod_resources()

    @cached_property
    def pods(self) -> dict[str, Pod] | None:
        return self._pods()

    def has_exited(self, uid: str) -> bool:
        """Absence is never remembered: a pod is in the checkpoint before it has a directory."""
        pod = (self.pods or {}).get(uid)
        if pod and pod.finished:
            self._finished.add(uid)
        running = pod is not None and not pod.finished
        return not running and gc.has_exited(self._kubelet, uid, self._finished)

    def complete(self, ref: Ref) -> Ref:
        """Adds the name to a UID, or the UID to a name."""
        for pod in (self.pods or {}).values():
            if pod.ref.uid == ref.uid if ref.uid else str(pod.ref) == str(ref):
                return pod.ref
        return ref


@dataclass
class UnitCollector:
    """UnitCollector names each unit's pod in its grant, and frees the unit when that pod exits."""

    allocator: Allocator
    monitor: Monitor
    ledger: Ledger
    kubelet: Kubelet
    pods: Callable[[], dict[str, Pod] | None]
    clock: Clock

    def __post_init__(self) -> None:
        self._finished: set[str] = set()
        self._idle_since: dict[str, float] = {}
        self._first = True
        self._pods_unreadable = LastError(log)

    def reconcile(self) -> float | None:
        """The first pass must come before anything is published or prepared."""
        sources = _PodSources(self.kubelet, self.pods, self._finished)
        self._adopt(sources, (sources.listed or []) if self._first else [])
        self._first = False
        units = [grant for grant in self.ledger.grants() if not grant.claim]
        for grant in units:
            self._review(grant, sources)
        unreadable = bool(units) and self.kubelet.has_pod("any") is None
        problem = (
            f"cannot read {self.kubelet.root}/pods, so a deleted pod's NIC stays held: mount it"
        )
        self._pods_unreadable.set(problem * unreadable)
        return _POLL_SECONDS if units else None  # A pod's exit sends no signal.

    def _adopt(self, sources: _PodSources, listed: list[Assignment]) -> None:
        """Records holders that the ledger lacks, because it was lost or damaged."""
        snapshot, damaged = self.monitor.snapshot, self.ledger.damaged()
        ours = {group.resource_name for group in snapshot.config.groups}
        found = {
            each.unit: (each.resource_name, 0.0)
            for each in [*(sources.checkpoint or ()), *listed]
            if each.resource_name in ours
            and device_of(each.unit) in snapshot.states
            and not self.ledger.get(unit_grant_id(each.unit))
            and not (each.pod.uid and sources.has_exited(each.pod.uid))
        }
        for grant_id in damaged:
            unit = grant_id.removeprefix(unit_grant_id(""))
            if unit != grant_id and (state := snapshot.states.get(device_of(unit))):
                name = state.group.resource_name if state.group else ""
                found.setdefault(unit, (name or "an unknown resource", self.clock.wall()))
        for unit, (resource_name, granted_at) in found.items():
            granted = grants.granted_device(snapshot.states[device_of(unit)], unit)
            grant = Grant(holdings=(granted,), resource_name=resource_name, granted_at=granted_at)
            if not (grant.id in damaged and damaged[grant.id].retrying):
                self.allocator.restore_unit(grant)
                log.info("adopted %s, which the kubelet gave out as %s", unit, resource_name)

    def _review(self, grant: Grant, sources: _PodSources) -> None:
        pods = self._live_pods(grant, sources)
        ended = not pods and gc.may_release(grant, self.kubelet, self._finished)
        if not ended or not self._is_unclaimed(grant, sources):
            self._idle_since.pop(grant.id, None)
            # The last pod's name stays until the release, for whoever asks what holds the device.
            if pods and pods != grant.pods:
                named = dataclasses.replace(grant, pods=pods)
                # If the unit was allocated again meanwhile, the sources may be out of date.
                self.allocator.update(grant.id, lambda now: named if now == grant else now)
            return
        idle_for = self.clock.now() - self._idle_since.setdefault(grant.id, self.clock.now())
        fresh = 0 <= self.clock.wall() - grant.granted_at < ALLOCATE_GRACE_SECONDS
        if idle_for >= LINGER_SECONDS and not fresh:
            del self._idle_since[grant.id]
            if self.allocator.release(grant.id, grant):
                log.info("released %s: %s has ended", grant.holdings[0].device.label, grant.holder)

    def _live_pods(self, grant: Grant, sources: _PodSources) -> tuple[Ref, ...]:
        known = {ref.uid: ref for ref in [*_pods_of(grant, sources.checkpoint), *grant.pods]}
        refs = [ref for uid, ref in sorted(known.items()) if uid and not sources.has_exited(uid)]
        refs = refs or _pods_of(grant, sources.listed)
        return tuple(dict.fromkeys(map(sources.complete, refs)))

    def _is_unclaimed(self, grant: Grant, sources: _PodSources) -> bool:
        """Returns whether every source has answered, and no pod is left that might hold it."""
        if sources.checkpoint is None or sources.listed is None:
            return False
        if sources.pods is None:
            return self.kubelet.checkpoint_file.exists()
        placed = {each.pod.uid for each in sources.checkpoint}
        placed.update(sources.complete(each.pod).uid for each in sources.listed)
        return not any(
            grant.resource_name in pod.resources and not pod.finished and uid not in placed
            for uid, pod in sources.pods.items()
        )


def _pods_of(grant: Grant, assignments: Iterable[Assignment] | None) -> list[Ref]:
    wanted = grant.resource_name, grant.holdings[0].unit
    return [each.pod for each in assignments or () if (each.resource_name, each.unit) == wanted]
