"""Tells a pod that its kubelet rejected for one of our extended resources what was in the way.

The kubelet refuses by count, before it calls the agent, so its own message names no NIC.
"""

import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from dra_driver import phrases
from dra_driver.controller.agent_config import AgentConfig
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.pods import Rejected
from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import device_of

REJECTED = "RdmaPodRejected"
_NAMED = 4


@dataclass
class RejectedPods:
    """RejectedPods explains each rejection once, from the node's NICs as they are just after it.

    If they show no cause, it looks once more after `patience` seconds, as a slice can come late.
    """

    cache: Cache
    events: EventWriter
    config: AgentConfig
    patience: float

    def __post_init__(self) -> None:
        self.queue = WorkQueue[tuple[Rejected, bool]]("rejections")  # True for the second look
        self.cache.rejected.listen(self._on_pod)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._reconcile)

    def _on_pod(self, _: Key, old: Rejected | None, new: Rejected | None) -> None:
        # The first list has pods of any age, and the NICs' present state does not explain those.
        if new and new != old and self.cache.rejected.synced.is_set():
            self.queue.add((new, False))

    def _reconcile(self, key: tuple[Rejected, bool]) -> None:
        pod, again = key
        groups = self.config.resources().get(pod.resource_name)
        if not groups:
            return
        if message := self._explain(pod, groups):
            self.events.write_once(DesiredEvent("Pod", pod.ref, "rejected", REJECTED, message))
        elif not again:
            self.queue.add_after((pod, True), self.patience)

    def _explain(self, pod: Rejected, groups: Collection[str]) -> str:
        if pod.by_claim:
            return (
                f"a DeviceClass serves {pod.resource_name}, but the kubelet on {pod.node} still "
                "takes it for a device plugin's: check that it has the gate DRAExtendedResource, "
                "and restart it once the pods that the device plugin served there have ended"
            )
        if causes := list(self._causes(pod.node, groups)):
            return (
                f"{pod.node} had too few {pod.resource_name} left when the pod arrived. "
                f"{phrases.name_some(causes, _NAMED)}. Unless its owner does, create the pod again"
            )
        return ""

    def _causes(self, node: str, groups: Collection[str]) -> Iterator[str]:
        """Leaves out the holders of the resource itself, since the scheduler has counted those."""
        claims = self.cache.claims_on(node)
        for name, nic in sorted(self.cache.nics(node).items()):
            if nic.group not in groups:
                continue
            holders = [
                f"pod {claim.pods[0]} through claim {claim.ref.name}"
                if claim.pods
                else f"claim {claim.ref}"
                for claim in claims
                if any(device_of(each.unit) == name and not each.admin for each in claim.results)
            ]
            if blocking := nic.conditions.blocking:
                yield f"{nic.label}: {blocking.message}"
            elif holders:
                yield f"{nic.label} is held by {phrases.name_some(holders, _NAMED)}"
