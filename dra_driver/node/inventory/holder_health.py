"""What is true of a holder's running container, which a driver reload leaves with old nodes.

A container keeps the device nodes and the names that it started with. A grant's copy of the device
is what they were, so comparing it with the present device needs no record of the reload itself.
"""

import dataclasses
from collections.abc import Collection, Iterable

from dra_driver.host import health
from dra_driver.model import Device, Fault, Grant, Holding, Offer, Reason


def fault(grant: Grant, holding: Holding, offer: Offer | None, boot: str) -> Fault | None:
    """Returns why this holder cannot work, which can be so although its device can."""
    if not offer or offer.gone:
        return offer.trouble if offer else health.GONE
    if is_replaced(grant, holding, offer.device, boot):
        cure = "restart its containers or delete the pod" if grant.claim else "delete the pod"
        cause = "the device was reloaded, renamed or renumbered after this pod's container got it"
        return Fault(Reason.REPLACED, f"{cause}: {cure}")
    if holding.attachment and holding.attachment.lost and not offer.trouble:
        cause = "a driver reload took its interface or device from the pod"
        return Fault(Reason.REPLACED, f"{cause}: it is put back if it can be, or delete the pod")
    if holding.device.uverbs and not (offer.device.uverbs or offer.trouble or holding.device_moved):
        return Fault(Reason.GONE, "its uverbs node left /dev/infiniband: load the ib_uverbs module")
    return offer.trouble


def is_replaced(grant: Grant, holding: Holding, now: Device, boot: str) -> bool:
    return _may_run(grant, boot) and (bool(holding.stale_nodes) or _has_changed(holding, now))


def openers(grants: Iterable[Grant], boot: str) -> dict[str, list[tuple[str, Grant]]]:
    """Maps each device node to the grants whose containers have it, and the device that it was."""
    found: dict[str, list[tuple[str, Grant]]] = {}
    for grant in (each for each in grants if _may_run(each, boot)):
        for holding in (each for each in grant.holdings if not each.admin):
            for path in {*_nodes(holding.device, holding.management), *holding.stale_nodes}:
                found.setdefault(path, []).append((holding.device.name, grant))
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


def brought_up_to_date(holding: Holding, now: Device) -> Holding:
    """Gives the holding the present device, and remembers the nodes that it had as stale."""
    if not _has_changed(holding, now):
        return holding
    stale = sorted({*holding.stale_nodes, *_nodes(holding.device, holding.management)})
    return dataclasses.replace(holding, device=now, stale_nodes=tuple(stale), restarted=())


def after_restart(holding: Holding, now: Device, container: str, every: Collection[str]) -> Holding:
    """Notes that `container` starts with the present nodes. `every` names all that hold them."""
    holding = brought_up_to_date(holding, now)
    restarted = {*holding.restarted, container}
    if restarted.issuperset(every):
        return dataclasses.replace(holding, stale_nodes=(), restarted=())
    return dataclasses.replace(holding, restarted=tuple(sorted(restarted)))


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


def _has_changed(holding: Holding, now: Device) -> bool:
    then = holding.device
    return bool(now.uverbs) and (then.kernel_name, then.uverbs) != (now.kernel_name, now.uverbs)


def _nodes(device: Device, management: bool) -> set[str]:
    """Leaves out rdma_cm, which belongs to no one device."""
    return {node.path for node in device.nodes(management=management) if node != device.rdma_cm}
