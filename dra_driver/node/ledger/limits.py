"""The one rule for how many may hold a device, which both APIs are held to."""

from collections.abc import Sequence

from dra_driver import phrases
from dra_driver.model import Offer
from dra_driver.node.ledger.store import Hold

_NAMED_HOLDERS = 4


def room(offer: Offer, holds: Sequence[Hold]) -> int:
    """Returns how many more holders the device can take.

    One who was granted it alone keeps it alone.
    """
    if any(hold.holding.exclusive for hold in holds):
        return 0
    return max(0, offer.shares - len(holds))


def open_units(offer: Offer, holds: Sequence[Hold], resource_name: str) -> set[str]:
    """Returns the units that one API may advertise: those it has given, and all that fit.

    `resource_name` is "" for DRA. Each API keeps track of its own holders, but cannot see others.
    """
    own = {hold.holding.unit for hold in holds if hold.grant.resource_name == resource_name}
    foreign = {hold.holding.unit: hold.grant.resource_name for hold in holds}
    spare = [unit for unit in offer.units if unit not in own]
    if resource_name:  # a unit has one ledger file, so it cannot serve two resource names
        spare = [unit for unit in spare if not foreign.get(unit)]
    spare.sort(key=lambda unit: unit in foreign)
    # A device is over its limit after `shares` is lowered. Then no unit may pass to a new holder.
    within_limit = len(holds) < 2 or (room(offer, holds[1:]) and not holds[0].holding.exclusive)
    kept = own.intersection(offer.units) if within_limit else set()
    return kept.union(spare[: room(offer, holds)])


def describe(offer: Offer, holds: Sequence[Hold]) -> str:
    """Says who is in the way."""
    named = phrases.name_some(dict.fromkeys(hold.grant.holder for hold in holds), _NAMED_HOLDERS)
    shares = f"has {len(holds)} of {offer.shares} shares" if offer.shares > 1 else "is"
    return f"{offer.device.label} {shares} held by {named}"
