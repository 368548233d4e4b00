"""Extended resources: which units are advertised, which are best together, and their grants."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dra_driver.agent.allocator import availability, preference
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.model import (
    NUMA_NODE,
    DeviceState,
    Error,
    Grant,
    GrantedDevice,
    device_of,
    unit_grant_id,
)

log = logging.getLogger(__name__)


class Unit(NamedTuple):
    """Unit is one device-plugin ID, as ListAndWatch advertises it."""

    id: str
    healthy: bool
    numa_node: int | None = None


def grant_for(
    state: DeviceState, unit: str, resource_name: str, granted_at: float, boot: str = ""
) -> Grant:
    group = state.group
    granted = GrantedDevice(
        unit=unit,
        device=state.device,
        exclusive=state.shares == 1,
        management=state.management,
        network=group.network if group else None,
        traffic_class=group.traffic_class if group else None,
        limits=group.limits if group else None,
    )
    return Grant(holdings=(granted,), resource_name=resource_name, granted_at=granted_at, boot=boot)


class Units:
    """Units grants the devices of groups, or shares of them, to the device-plugin API.

    A refused Allocate fails its pod for good, and a ReplicaSet then burns several pods a second.
    So `advertised` and `allocate` ask the same question, `_refusal`.
    """

    def __init__(
        self,
        monitor: Monitor,
        ledger: Ledger,
        network_refusal: Callable[[DeviceState], str] = lambda _: "",
        taint_refusal: Callable[[DeviceState], str] = lambda _: "",
    ) -> None:
        self._taint_refusal = taint_refusal
        self._network_refusal = network_refusal
        self._monitor = monitor
        self._ledger = ledger

    def advertised(self, resource_name: str) -> list[Unit]:
        units = []
        for state in self._states(resource_name).values():
            holders = self._ledger.holders(state.device.name)
            if state.gone and not holders:
                continue
            usable = (
                set()
                if self._refusal(state)
                else availability.open_units(state, holders, resource_name)
            )
            numa = state.device.attributes.get(NUMA_NODE)
            units += [
                Unit(u, u in usable, None if numa is None else int(numa)) for u in state.units
            ]
        return units

    def allocate(self, resource_name: str, units: Sequence[str]) -> list[Grant]:
        """Grants all of `units`, or none. Asking again succeeds: init containers do."""
        with self._ledger.transaction():
            states, now = self._states(resource_name), time.time()
            before = {unit: self._ledger.get(unit_grant_id(unit)) for unit in units}
            try:
                for unit, old in before.items():
                    state = states.get(device_of(unit))
                    if not state or unit not in state.units:
                        raise Error(f"{unit[:64]} is not a unit of {resource_name} on this node")
                    self._admit(state, unit, resource_name, old)
                    new = grant_for(state, unit, resource_name, now, self._monitor.snapshot.boot)
                    self._ledger.put(_renewed(old, new))
            except Error:
                for unit, old in before.items():
                    if not old and self._ledger.get(unit_grant_id(unit)):
                        self._ledger.remove(unit_grant_id(unit))
                raise
            grants = [grant for unit in before if (grant := self._ledger.get(unit_grant_id(unit)))]
        labels = ", ".join(grant.holdings[0].device.label for grant in grants)
        log.info("allocated %s: %s", resource_name, labels)
        return grants

    def check_unchanged(self, units: Sequence[str]) -> None:
        """After a reboot the kubelet replays the old Allocate reply, whose numbers may be stale."""
        for unit in units:
            if not (grant := self._ledger.get(unit_grant_id(unit))):
                continue
            granted = grant.holdings[0].device
            state = self._monitor.snapshot.states.get(granted.name)
            now = state.device.uverbs if state and not state.gone else None
            if granted.uverbs and (not now or now.path != granted.uverbs.path):
                raise Error(
                    f"{granted.label} was {granted.uverbs.path} when this pod got it, and is now "
                    f"{now.path if now else 'gone'}. The container would get the wrong NIC: "
                    "delete the pod, so that it is allocated afresh"
                )
            boot = self._monitor.snapshot.boot
            with self._ledger.transaction():
                if self._ledger.get(grant.id) is grant and boot not in ("", grant.boot):
                    self._ledger.put(dataclasses.replace(grant, boot=boot))

    def preferred(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Prefers compute NICs, then distinct ones, the least shared, and the closest on PCIe."""
        return preference.choose(self._monitor.snapshot.states, available, required, size)

    def _states(self, resource_name: str) -> dict[str, DeviceState]:
        return {
            name: state
            for name, state in self._monitor.snapshot.states.items()
            if state.offered and state.group and state.group.resource_name == resource_name
        }

    def _refusal(self, state: DeviceState) -> str:
        if state.fault:
            return f"{state.device.label} is {state.fault.adjective}: {state.fault.message}"
        refusal = self._ledger.disk.problem or self._ledger.doubt(state.device.name)
        return refusal or self._taint_refusal(state) or self._network_refusal(state)

    def _admit(self, state: DeviceState, unit: str, resource_name: str, old: Grant | None) -> None:
        repeated = old is not None and old.resource_name == resource_name
        if (refusal := self._refusal(state)) and (state.gone or state.exposed or not repeated):
            raise Error(refusal)
        holders = self._ledger.holders(state.device.name)
        others = [holder for holder in holders if not repeated or holder.grant is not old]
        if (old and not repeated) or not availability.room(state, others):
            raise Error(f"{availability.describe(state, others)}. Create the pod again")


def _renewed(old: Grant | None, new: Grant) -> Grant:
    """The last pod's process may outlive its hand-over, so it stays on the grant until it ends."""
    if not old:
        return new
    granted = old.holdings[0]
    if not old.attached and new.holdings[0] != granted:
        granted = dataclasses.replace(new.holdings[0], later_fields=granted.later_fields)
    granted = dataclasses.replace(granted, device=new.holdings[0].device)
    return dataclasses.replace(old, holdings=(granted,), granted_at=new.granted_at, boot=new.boot)
