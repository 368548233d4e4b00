"""What is true of a holder's running container, which a driver reload leaves with old nodes.

A container keeps the device nodes and the names that it started with. A grant's copy of the device
is what they were, so comparing it with the present device needs no record of the reload itself.
"""

import dataclasses
from collections.abc import Collection, Iterable

from dra_driver.health import checks
from dra_driver.model import Device, DeviceState, Fault, Grant, GrantedDevice, Reason


def fault(
    grant: Grant, granted: GrantedDevice, state: DeviceState | None, boot: str
) -> Fault | None:
    """Returns why this holder cannot work, which can be so although its device can."""
    if not state or state.gone:
        return state.trouble if state else checks.GONE
    if is_replaced(grant, granted, state.device, boot):
        cure = "restart its containers or delete the pod" if grant.claim else "delete the pod"
        cause = "the device was reloaded, renamed or renumbered after this pod's container got it"
        return Fault(Reason.REPLACED, f"{cause}: {cure}")
    if granted.attachment and granted.attachment.lost and not state.trouble:
        cause = "a driver reload took its interface or device from the pod"
        return Fault(Reason.REPLACED, f"{cause}: it is put back if it can be, or delete the pod")
    if granted.device.uverbs and not (state.device.uverbs or state.trouble or granted.device_moved):
        return Fault(Reason.GONE, "its uverbs node left /dev/infiniband: load the ib_uverbs module")
    return state.trouble


def is_replaced(grant: Grant, granted: GrantedDevice, now: Device, boot: str) -> bool:
    return _may_run(grant, boot) and (bool(granted.stale_nodes) or _has_changed(granted, now))


def openers(grants: Iterable[Grant], boot: str) -> dict[str, list[tuple[str, Grant]]]:
    """Maps each device node to the grants whose containers have it, and the device that it was."""
    found: dict[str, list[tuple[str, Grant]]] = {}
    for grant in (each for each in grants if _may_run(each, boot)):
        for granted in (each for each in grant.holdings if not each.admin):
            for path in {*_nodes(granted.device, granted.management), *granted.stale_nodes}:
                found.setdefault(path, []).append((granted.device.name, grant))
    return found


def exposure(device: Device, found: dict[str, list[tuple[str, Grant]]]) -> Fault | None:
    """Returns a fault if a container that holds another device can open this one."""
    for path in _nodes(device, management=True):
        for name, grant in found.get(path, ()):
            if name != device.name:
                return Fault(
                    Reason.EXPOSED,
                    f"after a driver reload, {grant.holder} can open it through {path}, which was "
                    f"{name}'s: restart or delete that pod",
                )
    return None


def brought_up_to_date(granted: GrantedDevice, now: Device) -> GrantedDevice:
    """Gives the holding the present device, and remembers the nodes that it had as stale."""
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
