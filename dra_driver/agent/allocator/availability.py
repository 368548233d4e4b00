"""The one rule for how many may hold a device, which both APIs are held to."""

from collections.abc import Sequence

from dra_driver import phrases
from dra_driver.agent.ledger.store import Holder
from dra_driver.model import DeviceState

_NAMED_HOLDERS = 4


def room(state: DeviceState, holders: Sequence[Holder]) -> int:
    """Returns how many more holders the device can take.

    One who was granted it alone keeps it alone.
    """
    if any(holder.granted.exclusive for holder in holders):
        return 0
    return max(0, state.shares - len(holders))


def open_units(state: DeviceState, holders: Sequence[Holder], resource_name: str) -> set[str]:
    """Returns the units that one API may advertise: those it has given, and all that fit.

    `resource_name` is "" for DRA. Each API keeps track of its own holders, but cannot see others.
    """
    own = {holder.granted.unit for holder in holders if holder.grant.resource_name == resource_name}
    foreign = {holder.granted.unit: holder.grant.resource_name for holder in holders}
    spare = [unit for unit in state.units if unit not in own]
    if resource_name:  # a unit has one ledger file, so it cannot serve two resource names
        spare = [unit for unit in spare if not foreign.get(unit)]
    spare.sort(key=lambda unit: unit in foreign)
    # A device is over its limit after `shares` is lowered. Then no unit may pass to a new holder.
    within_limit = len(holders) < 2 or (
        room(state, holders[1:]) and not holders[0].granted.exclusive
    )
    kept = own.intersection(state.units) if within_limit else set()
    return kept.union(spare[: room(state, holders)])


def describe(state: DeviceState, holders: Sequence[Holder]) -> str:
    """Says who is in the way."""
    named = phrases.name_some(
        dict.fromkeys(holder.grant.holder for holder in holders), _NAMED_HOLDERS
    )
    shares = f"has {len(holders)} of {state.shares} shares" if state.shares > 1 else "is"
    return f"{state.device.label} {shares} held by {named}"
