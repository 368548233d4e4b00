"""Lowers an extended resource in the Node's status, ahead of the kubelet's next report.

The kubelet reports every 10 s. Until then the scheduler would send pods for a NIC that a claim has
taken or whose link is dead, and each of them would fail admission.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dra_driver.agent.watches import Watches
from dra_driver.kube.client import NODES, Client
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

_HANDOVER_SECONDS = 20.0


@dataclass
class Allocatable:
    """Allocatable writes only what the kubelet has been told, and is about to report itself.

    It leaves a rise to the kubelet. A claim that waits for a freed NIC then gets it first, and is
    not sent to it together with an extended resource.
    """

    client: Client
    watches: Watches
    healthy_units: Callable[[], Mapping[str, int]]
    clock: Clock

    def __post_init__(self) -> None:
        self._started = self.clock.now()

    def reconcile(self) -> None:
        node = self.watches.node
        reported = node.allocatable if node else {}
        # The kubelet reports 0 if it looked between one agent's exit and the next one's start.
        handover = self.clock.now() - self._started < _HANDOVER_SECONDS
        changes = {
            name: str(healthy)
            for name, healthy in self.healthy_units().items()
            if healthy < reported.get(name, 0) or (handover and healthy and reported.get(name) == 0)
        }
        if changes:
            patch = {
                "metadata": {"name": self.watches.node_name},
                "status": {"allocatable": changes},
            }
            self.client.merge(NODES, patch, "status")
            log.debug("set this Node's allocatable to %s", changes)
