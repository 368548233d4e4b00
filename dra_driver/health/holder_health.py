"""What is true of a holder's running container, which a driver reload leaves with old nodes.

A container keeps the device nodes and the names that it started with. A grant's copy of the device
is what they were, so comparing it with the present device needs no record of the reload itself.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from dra_driver.model import Condition, Device, DeviceState, Grant, GrantedDevice, Reason

GONE = Condition(
    Reason.GONE,
    "the device is gone from /sys/class/infiniband: check dmesg for a driver or PCI error",
)

# For each device node, the grants whose containers can open it, and the device that it was then.
Openers = Mapping[str, Sequence[tuple[str, Grant]]]


def failure(
    grant: Grant, granted: GrantedDevice, state: DeviceState | None, boot: str
) -> Condition | None:
    """Returns why this holder cannot work. A holder can fail although its device is healthy."""
    if not state:
        return GONE
    failed = state.conditions.affecting_pods
    if state.gone:
        return failed
    if is_replaced(grant, granted, state.device, boot):
        cure = "restart its containers or delete the pod" if grant.claim else "delete the pod"
        cause = "the device was reloaded, renamed or renumbered after this pod's container got it"
        return Condition(Reason.REPLACED, f"{cause}: {cure}")
    if granted.attachment and granted.attachment.lost and not failed:
        cause = "a driver reload took its interface or device from the pod"
        cure = "it is put back if it can be, or delete the pod"
        return Condition(Reason.REPLACED, f"{cause}: {cure}")
    if granted.device.uverbs and not (state.device.uverbs or failed or granted.device_moved):
        message = "its uverbs node left /dev/infiniband: load the ib_uverbs module"
        return Condition(Reason.GONE, message)
    return failed


def is_replaced(grant: Grant, granted: GrantedDevice, now: Device, boot: str) -> bool:
    return _may_run(grant, boot) and (bool(granted.stale_nodes) or _has_changed(granted, now))


def openers(grants: Iterable[Grant], boot: str) -> Openers:
    found: dict[str, list[tuple[str, Grant]]] = {}
    for grant in (each for each in grants if _may_run(each, boot)):
        for granted in (each for each in grant.holdings if not each.admin):
            for path in {*_nodes(granted.device, granted.management), *granted.stale_nodes}:
                found.setdefault(path, []).append((granted.device.name, grant))
    return found


def exposure(device: Device, found: Openers) -> Condition | None:
    """Returns Exposed if a container that holds another device can open this one."""
    for path in _nodes(device, management=True):
        for name, grant in found.get(path, ()):
            if name != device.name:
                return Condition(
                    Reason.EXPOSED,
                    f"after a driver reload, {grant.holder} can open it through {path}, which was "
                    f"{name}'s: restart or delete that pod",
                )
    return None


def brought_up_to_date(granted: GrantedDevice, now: Device) -> GrantedDevice:
    """Records the present device in the grant, and remembers its earlier nodes as stale."""
    if not _has_changed(granted, now):
        return granted
    stale = sorted({*granted.stale_nodes, *_nodes(granted.device, granted.management)})
    return dataclasses.replace(granted, device=now, stale_nodes=tuple(stale), restarted=())


def after_restart(
    granted: GrantedDevice, now: Device, container: str, every: Collection[str]
) -> GrantedDevice:
    """Notes that `container` starts with the present nodes. `every` names all that hold them."""
    granted = brought_up_to_date(granted, now)
    restarted = {*granted.restarted, container}
    if restarted.issuperset(every):
        return dataclasses.replace(granted, stale_nodes=(), restarted=())
    return dataclasses.replace(granted, restarted=tuple(sorted(restarted)))


def in_boot(grant: Grant, boot: str, devices: dict[str, Device]) -> Grant:
    """Returns the grant for containers that start now. A reboot has ended all earlier ones."""
    if _may_run(grant, boot):
        return grant if grant.boot or not boot else dataclasses.replace(grant, boot=boot)
    holdings = (
        dataclasses.replace(
            each, device=devices.get(each.device.name, each.device), stale_nodes=(), restarted=()
        )
        for each in grant.holdings
    )
    return dataclasses.replace(grant, holdings=tuple(holdings), boot=boot)


def _may_run(grant: Grant, boot: str) -> bool:
    return not (grant.boot and boot) or grant.boot == boot


def _has_changed(granted: GrantedDevice, now: Device) -> bool:
    then = granted.device
    return bool(now.uverbs) and (then.kernel_name, then.uverbs) != (now.kernel_name, now.uverbs)


def _nodes(device: Device, management: bool) -> set[str]:
    """Leaves out rdma_cm, which belongs to no one device."""
    return {node.path for node in device.nodes(management=management) if node != device.rdma_cm}
