"""Ends a pod's use of a pool's VF when the kubelet gives that VF to the next pod.

The device-plugin API has no call that frees a unit, so the next Allocate can come before the
collector has released the grant. The reset cannot wait for that release: it may renumber the VF's
device node, and the reply to Allocate fixes that number for the new pod.
"""

import logging
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from dra_driver.agent.allocator import gc
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.network.attachments import Attachments
from dra_driver.agent.vfs.pools import Pools
from dra_driver.agent.watches import Watches
from dra_driver.model import Error, Grant, Ref, unit_grant_id
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

# The kubelet can learn of a pod's end before our watch does. It admits no pod while it waits.
_PATIENCE_SECONDS, _POLL_SECONDS = 2.0, 0.05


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
        # The kubelet asks again for each container of the new pod. A reset at a later call would
        # outdate the earlier replies, so the pods of a grant are dealt with only once.
        self._dealt_with: dict[str, set[Ref]] = {}

    def clear(self, units: Iterable[str]) -> None:
        """Takes each VF back from a pod that has ended, and marks it for a reset.

        It never refuses, since a refused Allocate fails the new pod for good.
        """
        deadline = self.clock.now() + _PATIENCE_SECONDS
        for unit in units:
            if (grant := self.ledger.get(unit_grant_id(unit))) and self._is_due(grant):
                self._dealt_with[grant.id] = set(grant.pods)
                while (problem := self._take_back(grant)) and self.clock.now() < deadline:
                    self.clock.wait(threading.Event(), _POLL_SECONDS)
                if problem:
                    log.warning("%s goes to its next pod without a reset: %s", unit, problem)

    def _is_due(self, grant: Grant) -> bool:
        [granted] = grant.holdings
        dealt_with = self._dealt_with.get(grant.id, set()).issuperset(grant.pods)
        return granted.exclusive and not dealt_with and self.vfs.has(granted.device)

    def _take_back(self, grant: Grant) -> str:
        """Returns what is in the way, or ""."""
        if not all(map(self._has_ended, grant.pods)):
            return f"{grant.holder} seems to be running still"
        try:
            self.attachments.detach(grant.id)
            self.vfs.note_use(grant.holdings[0].device)
        except Error as error:
            return str(error)
        return ""

    def _has_ended(self, pod: Ref) -> bool:
        """A force-deleted pod counts as ended, although its processes may run a moment longer."""
        known = self.watches.pods() if self.watches else None
        if known and pod.uid in known:
            return known[pod.uid].finished
        # A grant has both the name and the UID only of a pod that the watch has shown.
        deleted = known is not None and bool(pod.uid and pod.name)
        return deleted or gc.has_exited(self.kubelet, pod.uid)
