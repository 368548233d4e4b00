"""Removes the key that a departed device plugin leaves in its Node's status.

The kubelet sets it to 0 and keeps it. While it is there the scheduler takes the resource for a
device plugin's, and never tries the DeviceClass that has the same extendedResourceName.
"""

import logging
import threading

from dra_driver.kube import fields
from dra_driver.kube.client import NODES, Client, Object, persist
from dra_driver.kube.informer import Informer
from dra_driver.node.inventory.tracker import Inventory
from dra_driver.service.logs import Condition
from dra_driver.service.threads import Supervisor, wakeups

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 60.0
_SETTLE_SECONDS = 0.5


def remove_stale_resources(
    client: Client, node_name: str, inventory: Inventory, supervisor: Supervisor
) -> None:
    stop, wake, condition = supervisor.stopping, threading.Event(), Condition(log)
    selector = f"metadata.name={node_name}"
    informer = Informer(client, NODES, _zeroed, lambda *_: wake.set(), fieldSelector=selector)
    inventory.changed.connect(wake)
    supervisor.spawn("node-watch", lambda: informer.run(stop))

    def remove() -> None:
        ours = {group.resource_name for group in inventory.snapshot.config.groups if group.dra}
        if stale := ours & (informer.get(("", node_name)) or frozenset()):
            nulls = dict.fromkeys(stale)
            status = {"capacity": nulls, "allocatable": nulls}
            client.merge(NODES, {"metadata": {"name": node_name}, "status": status}, "status")
            log.info("removed the stale %s from this Node's status", ", ".join(sorted(stale)))

    for _ in wakeups(wake, stop, every=_RECHECK_SECONDS, settle=_SETTLE_SECONDS):
        persist(remove, stop, condition)


def _zeroed(node: Object) -> frozenset[str]:
    """Capacity stays above 0 while any plugin serves the name, and for 5 minutes after."""
    return frozenset(name for name, amount in fields.amounts(node).items() if amount == "0")
