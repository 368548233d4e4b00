"""The order of the devices in the slices, which decides what a claim for several of them gets.

The scheduler takes the first free devices that fit. The shares and the VFs of one port have one
cable, so each port's first free device has to come before any port's second.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Place(NamedTuple):
    """Place is one device of a slice."""

    name: str
    port: str
    frontend: bool
    free: bool


class DeviceOrder:
    """DeviceOrder keeps an order for as long as it serves, since a new one rewrites every slice."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def arrange(self, places: Sequence[Place]) -> list[str]:
        """Returns the names in order. Front-end ports come last."""
        by_name = {each.name: each for each in places}
        kept = [by_name[name] for name in self._names if name in by_name]
        if len(kept) < len(places) or kept != sorted(kept, key=lambda each: each.frontend):
            kept = _in_turns(places)
        # Every turn counts, since the scheduler can allocate several claims before one is prepared.
        if (free := [each for each in kept if each.free]) != _spread(free):
            kept = _spread(places)
        self._names = [each.name for each in kept]
        return self._names


def _in_turns(places: Sequence[Place]) -> list[Place]:
    seen, turns = Counter[str](), {}
    for each in places:
        turns[each.name] = seen[each.port]
        seen[each.port] += 1
    return sorted(places, key=lambda each: (each.frontend, turns[each.name]))


def _spread(places: Sequence[Place]) -> list[Place]:
    """A stable sort keeps the ports in their order, and puts each one's free devices first."""
    first = {place.port: n for n, place in reversed(list(enumerate(places)))}
    return _in_turns(sorted(places, key=lambda each: (first[each.port], not each.free)))
