"""Ends a pod's use of a pool's VF when the kubelet gives that VF to the next pod.

The device-plugin API has no call that frees a unit, so the next Allocate can come before the
collector has released the grant. The reset cannot wait for that release: it may renumber the VF's
device node, and the reply to Allocate fixes that number for the new pod.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass

from dra_driver.agent.allocator import gc
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.network.attachments import Attachments
from dra_driver.agent.vfs.pools import Pools
from dra_driver.agent.watches import Watches
from dra_driver.model import Grant, Ref, unit_grant_id
from dra_driver.runtime.clock import Clock

# The kubelet can learn of a pod's end before our watch does. It admits no pod while it waits.
_CATCH_UP_SECONDS, _POLL_SECONDS = 2.0, 0.05


@dataclass
class Handover:
    """Handover leaves a VF alone while its pod runs, as after the kubelet lost its checkpoint."""

    ledger: Ledger
    kubelet: Kubelet
    watches: Watches | None
    attachments: Attachments
    vfs: Pools
    clock: Clock

    def __post_init__(self) -> None:
        # The kubelet asks again for each container of the new pod, and one reset is enough.
        self._cleared_of: dict[str, set[Ref]] = {}

    def clear(self, units: Iterable[str]) -> None:
        """Takes each VF back from a pod that has ended, and marks it for a reset. Raises Error."""
        deadline = self.clock.now() + _CATCH_UP_SECONDS
        for unit in units:
            grant = self.ledger.get(unit_grant_id(unit))
            if grant and self._is_due(grant) and self._wait_ended(grant.pods, deadline):
                self.attachments.detach(grant.id)
                self.vfs.note_use(grant.holdings[0].device)
                self._cleared_of[grant.id] = set(grant.pods)

    def _is_due(self, grant: Grant) -> bool:
        [granted] = grant.holdings
        cleared = self._cleared_of.get(grant.id, set()).issuperset(grant.pods)
        return granted.exclusive and not cleared and self.vfs.has(granted.device)

    def _wait_ended(self, pods: tuple[Ref, ...], deadline: float) -> bool:
        while not all(map(self._has_ended, pods)):
            if not self.watches or (left := deadline - self.clock.now()) <= 0:
                return False
            self.clock.wait(threading.Event(), min(left, _POLL_SECONDS))
        return True

    def _has_ended(self, pod: Ref) -> bool:
        """A force-deleted pod counts as ended, although its processes may run a moment longer."""
        known = self.watches.pods() if self.watches else None
        if known and pod.uid in known:
            return known[pod.uid].finished
        # A grant has both the name and the UID only of a pod that the watch has shown.
        deleted = known is not None and bool(pod.uid and pod.name)
        return deleted or gc.has_exited(self.kubelet, pod.uid)
