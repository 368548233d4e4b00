"""Learns which pod holds each device-plugin unit, and frees the unit when that pod has ended.

The API has no deallocate call, and each witness is wrong at times. PodResources omits live holders
around Allocate, for init containers, after a force-delete and after a kubelet restart. The
checkpoint keeps stale entries. The API server forgets a force-deleted pod while it still runs. So
any one of them can keep a unit held, and doubt never releases.
"""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterable
from functools import cached_property

from dra_driver.agent.allocator import allocate, gc
from dra_driver.agent.kubelet import Assignment, Kubelet
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.pod_watch import Pod, PodWatch
from dra_driver.model import Error, Grant, Ref, device_of, unit_grant_id
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)

_PASS_SECONDS = 1.0
_IDLE_SECONDS = 10.0
ALLOCATE_GRACE_SECONDS = 10.0  # a new holder was seen to take 7 s to show
LINGER_SECONDS = 5.0  # a process was seen to outlast its pod's last trace by 3 s


class _Witnesses:
    """What each source says during one pass. None is asked unless its answer is needed."""

    def __init__(self, kubelet: Kubelet, pods: PodWatch, finished: set[str]) -> None:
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
        return self._pods.by_uid()

    def has_ended(self, uid: str) -> bool:
        """Absence is never remembered: a pod is in the checkpoint before it has a directory."""
        pod = (self.pods or {}).get(uid)
        if pod and pod.finished:
            self._finished.add(uid)
        running = pod is not None and not pod.finished
        return not running and gc.has_ended(self._kubelet, uid, self._finished)

    def complete(self, ref: Ref) -> Ref:
        """Adds the name to a UID, or the UID to a name."""
        for pod in (self.pods or {}).values():
            if pod.ref.uid == ref.uid if ref.uid else str(pod.ref) == str(ref):
                return pod.ref
        return ref


class UnitReleaser:
    """UnitReleaser names each unit's pod in its grant, and frees the unit when that pod ends."""

    def __init__(self, monitor: Monitor, ledger: Ledger, kubelet: Kubelet, pods: PodWatch) -> None:
        self._monitor = monitor
        self._ledger = ledger
        self._kubelet = kubelet
        self._pods = pods
        self._finished: set[str] = set()
        self._idle_since: dict[str, float] = {}
        self._condition = LastError(log)
        self._blind = LastError(log)

    def run(self, stop: threading.Event) -> None:
        wake = threading.Event()
        self._monitor.changed.connect(wake)
        self._ledger.changed.connect(wake)
        for _ in wakeups(wake, stop, every=_IDLE_SECONDS, settle=_PASS_SECONDS):
            self.reconcile()
            if any(not grant.claim for grant in self._ledger.grants()):
                wake.set()  # the end of a pod sends no signal

    def reconcile(self, *, first: bool = False) -> None:
        """The `first` pass must come before anything is published or prepared."""
        witnesses = _Witnesses(self._kubelet, self._pods, self._finished)
        try:
            self._adopt(witnesses, (witnesses.listed or []) if first else [])
            for grant in self._ledger.grants():
                if not grant.claim:
                    self._review(grant, witnesses)
            self._condition.clear()
        except Error as error:
            self._condition.set(str(error))
        holds_units = any(not grant.claim for grant in self._ledger.grants())
        if holds_units and self._kubelet.has_pod("any") is None:
            pods = self._kubelet.root / "pods"
            self._blind.set(f"cannot read {pods}, so a deleted pod's NIC stays held: mount it")
        else:
            self._blind.clear()

    def _adopt(self, witnesses: _Witnesses, listed: list[Assignment]) -> None:
        """Records holders that the ledger lacks, because it was lost or damaged."""
        snapshot = self._monitor.snapshot
        ours = {group.resource_name for group in snapshot.config.groups}
        found = {
            each.unit: (each.resource_name, 0.0)
            for each in [*(witnesses.checkpoint or ()), *listed]
            if each.resource_name in ours
            and device_of(each.unit) in snapshot.states
            and not self._ledger.get(unit_grant_id(each.unit))
            and not (each.pod.uid and witnesses.has_ended(each.pod.uid))
        }
        for grant_id in self._ledger.doubts():
            unit = grant_id.removeprefix(unit_grant_id(""))
            if unit != grant_id and (state := snapshot.states.get(device_of(unit))):
                name = state.group.resource_name if state.group else ""
                found.setdefault(unit, (name or "an unknown resource", time.time()))
        for unit, (resource_name, granted_at) in found.items():
            state = snapshot.states[device_of(unit)]
            if unit_grant_id(unit) in self._ledger.unread():
                continue
            with self._ledger.transaction():
                old = self._ledger.get(unit_grant_id(unit))
                self._ledger.put(old or allocate.grant_for(state, unit, resource_name, granted_at))
            log.info("adopted %s, which the kubelet gave out as %s", unit, resource_name)

    def _review(self, grant: Grant, witnesses: _Witnesses) -> None:
        pods = self._live_pods(grant, witnesses)
        ended = not pods and gc.may_release(grant, self._kubelet, self._finished)
        if not ended or not self._is_unclaimed(grant, witnesses):
            self._idle_since.pop(grant.id, None)
            # The last pod's name stays until the release, for whoever asks what holds the device.
            if pods and pods != grant.pods:
                self._change(grant, dataclasses.replace(grant, pods=pods))
            return
        idle_for = time.monotonic() - self._idle_since.setdefault(grant.id, time.monotonic())
        fresh = 0 <= time.time() - grant.granted_at < ALLOCATE_GRACE_SECONDS
        if idle_for >= LINGER_SECONDS and not fresh:
            del self._idle_since[grant.id]
            if self._change(grant, None):
                log.info("released %s: %s has ended", grant.holdings[0].device.label, grant.holder)

    def _live_pods(self, grant: Grant, witnesses: _Witnesses) -> tuple[Ref, ...]:
        known = {ref.uid: ref for ref in [*_pods_of(grant, witnesses.checkpoint), *grant.pods]}
        refs = [ref for uid, ref in sorted(known.items()) if uid and not witnesses.has_ended(uid)]
        refs = refs or _pods_of(grant, witnesses.listed)
        return tuple(dict.fromkeys(map(witnesses.complete, refs)))

    def _is_unclaimed(self, grant: Grant, witnesses: _Witnesses) -> bool:
        """Returns whether every witness has answered, and no pod is left that might hold it."""
        if witnesses.checkpoint is None or witnesses.listed is None:
            return False
        if witnesses.pods is None:
            return self._kubelet.checkpoint_file.exists()
        placed = {each.pod.uid for each in witnesses.checkpoint}
        placed.update(witnesses.complete(each.pod).uid for each in witnesses.listed)
        return not any(
            grant.resource_name in pod.resource_names and not pod.finished and uid not in placed
            for uid, pod in witnesses.pods.items()
        )

    def _change(self, old: Grant, new: Grant | None) -> bool:
        """Does nothing if the unit was allocated again since the witnesses were heard."""
        with self._ledger.transaction():
            if self._ledger.get(old.id) != old:
                return False
            if new:
                self._ledger.put(new)
            else:
                self._ledger.remove(old.id)
        return True


def _pods_of(grant: Grant, assignments: Iterable[Assignment] | None) -> list[Ref]:
    wanted = grant.resource_name, grant.holdings[0].unit
    return [each.pod for each in assignments or () if (each.resource_name, each.unit) == wanted]
