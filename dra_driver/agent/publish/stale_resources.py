"""Removes the key that a departed device plugin leaves in its Node's status.

The kubelet sets it to 0 and keeps it. While it is there the scheduler takes the resource for a
device plugin's, and never tries the DeviceClass that has the same extendedResourceName.
"""

import logging

from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.watches import Watches
from dra_driver.kube.client import NODES, Client

log = logging.getLogger(__name__)


def remove(client: Client, watches: Watches, monitor: Monitor) -> None:
    """Removes a key of ours only once its capacity is 0.

    The kubelet keeps the capacity above 0 while any plugin serves the name, and 5 minutes longer.
    """
    groups, node = monitor.snapshot.config.groups, watches.node
    if node and (stale := node.zeroed & {group.resource_name for group in groups if group.dra}):
        nulls = dict.fromkeys(stale)
        status = {"capacity": nulls, "allocatable": nulls}
        client.merge(NODES, {"metadata": {"name": watches.node_name}, "status": status}, "status")
        log.info("removed the stale %s from this Node's status", ", ".join(sorted(stale)))
