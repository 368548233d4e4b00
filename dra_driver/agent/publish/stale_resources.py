"""Removes the key that a departed device plugin leaves in its Node's status.

The kubelet sets it to 0 and keeps it. While it is there the scheduler takes the resource for a
device plugin's, and never tries the DeviceClass that has the same extendedResourceName.
"""

import logging
import threading

from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.node_watch import NodeWatch
from dra_driver.kube.client import NODES, Client, retry_forever
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 60.0
_SETTLE_SECONDS = 0.5


class StaleResources:
    """StaleResources removes a key of ours only once its capacity is 0.

    The kubelet keeps that above 0 while any plugin serves the name, and for 5 minutes after.
    """

    def __init__(self, client: Client, node: NodeWatch, monitor: Monitor) -> None:
        self._client = client
        self._node = node
        self._monitor = monitor

    def run(self, stop: threading.Event) -> None:
        wake, condition = threading.Event(), LastError(log)
        self._monitor.changed.connect(wake)
        self._node.changed.connect(wake)
        for _ in wakeups(wake, stop, every=_RECHECK_SECONDS, settle=_SETTLE_SECONDS):
            retry_forever(self._remove, stop, condition)

    def _remove(self) -> None:
        groups, node = self._monitor.snapshot.config.groups, self._node.node
        if node and (stale := node.zeroed & {group.resource_name for group in groups if group.dra}):
            nulls = dict.fromkeys(stale)
            status = {"capacity": nulls, "allocatable": nulls}
            patch = {"metadata": {"name": self._node.name}, "status": status}
            self._client.merge(NODES, patch, "status")
            log.info("removed the stale %s from this Node's status", ", ".join(sorted(stale)))
