"""Extended resources: which units are advertised, which are best together, and their grants."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dra_driver.model import (
    NUMA_NODE,
    Error,
    Grant,
    Holding,
    Offer,
    device_of,
    unit_grant_id,
)
from dra_driver.node.device_plugin import preference
from dra_driver.node.inventory.tracker import Inventory
from dra_driver.node.ledger import limits
from dra_driver.node.ledger.store import Ledger

log = logging.getLogger(__name__)


class Unit(NamedTuple):
    """Unit is one device-plugin ID, as ListAndWatch advertises it."""

    id: str
    healthy: bool
    numa_node: int | None = None


def grant_for(
    offer: Offer, unit: str, resource_name: str, granted_at: float, boot: str = ""
) -> Grant:
    group = offer.group
    holding = Holding(
        unit=unit,
        device=offer.device,
        exclusive=offer.shares == 1,
        management=offer.management,
        network=group.network if group else None,
        traffic_class=group.traffic_class if group else None,
        limits=group.limits if group else None,
    )
    return Grant(holdings=(holding,), resource_name=resource_name, granted_at=granted_at, boot=boot)


class Units:
    """Units grants the devices of groups, or shares of them, to the device-plugin API.

    A refused Allocate fails its pod for good, and a ReplicaSet then burns several pods a second.
    So `advertised` and `allocate` ask the same question, `_refusal`.
    """

    def __init__(
        self,
        inventory: Inventory,
        ledger: Ledger,
        network_refusal: Callable[[Offer], str] = lambda _: "",
        taint_refusal: Callable[[Offer], str] = lambda _: "",
    ) -> None:
        self._taint_refusal = taint_refusal
        self._network_refusal = network_refusal
        self._inventory = inventory
        self._ledger = ledger

    def advertised(self, resource_name: str) -> list[Unit]:
        units = []
        for offer in self._offers(resource_name).values():
            holds = self._ledger.holds(offer.device.name)
            if offer.gone and not holds:
                continue
            usable = (
                set() if self._refusal(offer) else limits.open_units(offer, holds, resource_name)
            )
            numa = offer.device.attributes.get(NUMA_NODE)
            units += [
                Unit(u, u in usable, None if numa is None else int(numa)) for u in offer.units
            ]
        return units

    def allocate(self, resource_name: str, units: Sequence[str]) -> list[Grant]:
        """Grants all of `units`, or none. Asking again succeeds: init containers do."""
        with self._ledger.transaction():
            offers, now = self._offers(resource_name), time.time()
            before = {unit: self._ledger.get(unit_grant_id(unit)) for unit in units}
            try:
                for unit, old in before.items():
                    offer = offers.get(device_of(unit))
                    if not offer or unit not in offer.units:
                        raise Error(f"{unit[:64]} is not a unit of {resource_name} on this node")
                    self._admit(offer, unit, resource_name, old)
                    new = grant_for(offer, unit, resource_name, now, self._inventory.snapshot.boot)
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
            offer = self._inventory.snapshot.offers.get(granted.name)
            now = offer.device.uverbs if offer and not offer.gone else None
            if granted.uverbs and (not now or now.path != granted.uverbs.path):
                raise Error(
                    f"{granted.label} was {granted.uverbs.path} when this pod got it, and is now "
                    f"{now.path if now else 'gone'}. The container would get the wrong NIC: "
                    "delete the pod, so that it is allocated afresh"
                )
            boot = self._inventory.snapshot.boot
            with self._ledger.transaction():
                if self._ledger.get(grant.id) is grant and boot not in ("", grant.boot):
                    self._ledger.put(dataclasses.replace(grant, boot=boot))

    def preferred(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Prefers compute NICs, then distinct ones, the least shared, and the closest on PCIe."""
        return preference.choose(self._inventory.snapshot.offers, available, required, size)

    def _offers(self, resource_name: str) -> dict[str, Offer]:
        return {
            name: offer
            for name, offer in self._inventory.snapshot.offers.items()
            if offer.offered and offer.group and offer.group.resource_name == resource_name
        }

    def _refusal(self, offer: Offer) -> str:
        if offer.fault:
            return f"{offer.device.label} is {offer.fault.adjective}: {offer.fault.message}"
        refusal = self._ledger.disk.problem or self._ledger.doubt(offer.device.name)
        return refusal or self._taint_refusal(offer) or self._network_refusal(offer)

    def _admit(self, offer: Offer, unit: str, resource_name: str, old: Grant | None) -> None:
        repeated = old is not None and old.resource_name == resource_name
        if (refusal := self._refusal(offer)) and (offer.gone or offer.exposed or not repeated):
            raise Error(refusal)
        holds = self._ledger.holds(offer.device.name)
        others = [hold for hold in holds if not repeated or hold.grant is not old]
        if (old and not repeated) or not limits.room(offer, others):
            raise Error(f"{limits.describe(offer, others)}. Create the pod again")


def _renewed(old: Grant | None, new: Grant) -> Grant:
    """The last pod's process may outlive its hand-over, so it stays on the grant until it ends."""
    if not old:
        return new
    holding = old.holdings[0]
    if not old.attached and new.holdings[0] != holding:
        holding = dataclasses.replace(new.holdings[0], later_fields=holding.later_fields)
    holding = dataclasses.replace(holding, device=new.holdings[0].device)
    return dataclasses.replace(old, holdings=(holding,), granted_at=new.granted_at, boot=new.boot)
