"""Extended resources: which units are advertised, which are best together, and their grants."""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dra_driver.host import pci
from dra_driver.model import (
    FRONTEND,
    NUMA_NODE,
    Device,
    Error,
    Grant,
    Holding,
    Offer,
    Reason,
    device_of,
    unit_grant_id,
)
from dra_driver.node.inventory.tracker import Inventory
from dra_driver.node.ledger import limits
from dra_driver.node.ledger.store import Ledger

log = logging.getLogger(__name__)

_MAX_SEEDS = 64
_LAST = 2**20  # A front-end port counts as more loaded than any compute NIC can be.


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
        offers = self._inventory.snapshot.offers
        spare: dict[str, list[str]] = {}
        for unit in sorted(set(available) - set(required), key=lambda u: (device_of(u), len(u), u)):
            spare.setdefault(device_of(unit), []).append(unit)
        devices = {name: offer.device for name, offer in offers.items()}
        load = {name: offers[name].shares - len(spare[name]) for name in spare if name in offers}
        load |= {name: load[name] + _LAST for name in load if offers[name].role == FRONTEND}
        # A greedy choice depends on where it starts, so each of the least shared NICs gets a turn.
        seeds = [[spare[name][0]] for name in sorted(spare, key=lambda name: load.get(name, 0))]
        starts = [list(required)] if required or not seeds or size < 1 else seeds[:_MAX_SEEDS]
        choices = [_extend(start, spare, size, devices, load) for start in starts]
        return min(choices, key=lambda choice: _cost(choice, devices, load))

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
        exposed = offer.fault and offer.fault.reason is Reason.EXPOSED
        if (refusal := self._refusal(offer)) and (offer.gone or exposed or not repeated):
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


def _closeness(one: Device | None, other: Device | None) -> int:
    if not one or not other:
        return 0
    node = one.attributes.get(NUMA_NODE)
    same_node = node is not None and node == other.attributes.get(NUMA_NODE)
    return pci.shared_hops(one.pci_path, other.pci_path) + same_node


def _extend(
    chosen: list[str],
    spare: dict[str, list[str]],
    size: int,
    devices: dict[str, Device],
    load: dict[str, int],
) -> list[str]:
    chosen = list(chosen)
    left = {name: [unit for unit in units if unit not in chosen] for name, units in spare.items()}
    uses: Counter[str] = Counter()
    pull: Counter[str] = Counter()  # how close each NIC is to those chosen so far

    def count(unit: str) -> None:
        uses[device_of(unit)] += 1
        for name in left:
            pull[name] += _closeness(devices.get(name), devices.get(device_of(unit)))

    for unit in chosen:
        count(unit)
    while len(chosen) < size and (names := [name for name, units in left.items() if units]):
        best = min(
            names,
            key=lambda name: (
                load.get(name, 0) >= _LAST,
                uses[name],
                load.get(name, 0),
                -pull[name],
            ),
        )
        chosen.append(left[best].pop(0))
        count(chosen[-1])
    return chosen


def _cost(choice: list[str], devices: dict[str, Device], load: dict[str, int]) -> tuple[int, int]:
    names = [device_of(unit) for unit in choice]
    closeness = sum(
        _closeness(devices.get(one), devices.get(other))
        for n, one in enumerate(names)
        for other in names[:n]
    )
    return sum(load.get(name, 0) for name in names), -closeness
