"""Decides which functions of a port are offered: its PF, or else its VFs, and never both."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from dra_driver.host.vf_pools import VfPool
from dra_driver.model import Device, DeviceState

_HAS_VFS = "its VFs are offered in its place"
_EXCLUDE = "to offer the PF, give the groups `exclude: {isVF: [true]}`"


def choose(
    states: Sequence[DeviceState], held: Collection[str], pools: Mapping[str, VfPool]
) -> list[DeviceState]:
    """A scheduler cannot know that two devices share a cable, so the offer has to rule it out."""
    vfs = defaultdict(list)
    for state in states:
        if state.device.virtual and state.group:
            vfs[state.device.function_name].append(state)
    holds = {s.device.function_name for s in states if s.device.virtual and s.device.name in held}

    def order(state: DeviceState) -> tuple[bool, bool, bool, str]:
        """A claim for a whole node takes each port's first VF, so that must be a usable one."""
        pool, wanted = pools.get(state.device.function_name), state.group and state.group.vfs
        unready = bool(wanted and not (pool and pool.is_ready(state.device, wanted)))
        return not state.offered, is_idle(state), unready, state.device.name

    indexes = {
        state.device.name: index
        for family in vfs.values()
        for index, state in enumerate(sorted(family, key=order))
    }
    chosen = []
    for state in states:
        name, port = state.device.name, state.device.function_name
        if not state.device.virtual:
            reason = _why_not_the_pf(state, vfs.get(port, ()), name in holds, pools.get(name))
        else:
            reason = "a pod holds its PF" * (port in held)
            state = dataclasses.replace(state, vf_index=indexes.get(name, 0))
        if reason and state.offered and state.group:
            state = dataclasses.replace(state, unavailable_reason=reason)
        chosen.append(state)
    return chosen


def is_idle(state: DeviceState) -> bool:
    """Returns whether this is a VF that nobody has set up, and that the config does not ask for."""
    if not state.device.virtual or state.link.active or (state.group and state.group.vfs):
        return False
    return state.link.switched_off or lacks_guid(state.device)


def lacks_guid(device: Device) -> bool:
    guid = str(device.attributes["nodeGUID"])
    return device.attributes["linkLayer"] == "InfiniBand" and bool(guid) and not guid.strip("0:")


def _why_not_the_pf(
    state: DeviceState, vfs: Sequence[DeviceState], has_holder: bool, pool: VfPool | None
) -> str:
    if state.group and (wanted := state.group.vfs):
        # Until its pool is complete, the PF stays listed, with a condition that says why not.
        return _HAS_VFS if pool and pool.is_complete(wanted) else ""
    if any(each.offered and not is_idle(each) for each in vfs):
        return f"{_HAS_VFS}: {_EXCLUDE}"
    return "a pod holds one of its VFs" * has_holder
