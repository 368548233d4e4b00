"""Shared-plugin pools. A unit stands for all of a pool's NICs at once, and writes no grant."""

import logging
from collections.abc import Iterable
from pathlib import Path

from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.host import sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.net import links
from dra_driver.model import Device, DeviceNode, Pool, Reason
from dra_driver.runtime.exhaustion import raise_if_ours

log = logging.getLogger(__name__)


def members(snapshot: Snapshot, pool: Pool) -> list[Device]:
    """Includes NICs whose link is down, since a pod keeps its devices when they recover."""
    states = snapshot.states.values()
    return [o.device for o in states if pool in o.pools and o.offered and not o.gone]


def cordoned(snapshot: Snapshot, pool: Pool) -> list[Device]:
    states = (snapshot.states[device.name] for device in members(snapshot, pool))
    return [state.device for state in states if state.conditions.find(Reason.CORDONED)]


def is_ready(snapshot: Snapshot, pool: Pool) -> bool:
    """Returns whether the pool has a NIC that works, and none that is cordoned.

    A unit gives all of the pool's NICs, so a cordon of one withholds every unit.
    """
    states = (state for state in snapshot.states.values() if pool in state.pools)
    works = any(state.offered and not state.conditions.blocking for state in states)
    return works and not cordoned(snapshot, pool)


def nodes(devices: Iterable[Device]) -> list[DeviceNode]:
    return list(dict.fromkeys(node for device in devices for node in device.pool_nodes))


def set_links_up(snapshot: Snapshot, host: Host, host_root: Path) -> None:
    """Sets each pool's netdevs up, as the shared plugin does at start. Some hosts rely on that."""
    names: set[str] = set()
    for pool in snapshot.config.pools:
        for device in members(snapshot, pool):
            names.update(n for n in device.netdevs if n in pool.selectors.get("ifNames", [n]))
    for name in sorted(names):
        flags = sysfs.hexadecimal(f"{host.sys}/class/net/{name}/flags")
        if flags is None or not flags & links.IFF_UP:
            try:
                links.set_up(host_root, name)
                log.info("set %s up", name)
            except OSError as error:
                raise_if_ours(error)
                log.warning("cannot set %s up (%s): run `ip link set %s up`", name, error, name)
