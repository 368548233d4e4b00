"""Whether some requests can all be met from one node's devices, by the scheduler's rules."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dra_driver.controller.explain.budget import Budget

MAX_RESULTS = 32  # The API lets one claim have no more devices.


class Option(NamedTuple):
    """Option is one way to meet a request. An amount of None means every device that it selects."""

    number: int
    claim: int
    amount: int | None
    admin: bool
    constraints: tuple[int, ...]


class Candidate(NamedTuple):
    """Candidate is all that the search needs of a device, so equal ones are interchangeable."""

    selected: int  # One bit for each option whose selectors match.
    usable: int  # One bit for each option that could have the device if no other wanted it.
    room: int
    shared: bool
    values: tuple[Hashable, ...]  # The attribute for each constraint, or None if missing.


@dataclass
class Search:
    """Search backtracks over options and devices. `distinct` has the constraints that apply."""

    requests: Sequence[Sequence[Option]]
    candidates: Sequence[Candidate]
    distinct: dict[int, bool]
    budget: Budget
    repeats: bool = True  # A request for a number of devices can be given several shares of one.

    def __post_init__(self) -> None:
        self._users: list[list[int]] = [[] for _ in self.candidates]  # The claims on each device.
        self._values: dict[int, list[Hashable]] = {number: [] for number in self.distinct}
        self._sizes: Counter[int] = Counter()

    def succeeds(self) -> bool:
        # One request that fails alone would otherwise fail anew for each choice of the others.
        alone = (replace(self, requests=[request]) for request in self.requests)
        return all(search._meet(0) for search in alone) and self._meet(0)

    def _meet(self, request: int) -> bool:
        if request == len(self.requests):
            return True
        for option in self.requests[request]:
            bit = 1 << option.number
            places = [n for n, each in enumerate(self.candidates) if each.usable & bit]
            amount = option.amount or sum(bool(each.selected & bit) for each in self.candidates)
            if not amount or self._sizes[option.claim] + amount > MAX_RESULTS:
                continue
            self._sizes[option.claim] += amount
            if self._pick(request, option, places, amount):
                return True
            self._sizes[option.claim] -= amount
        return False

    def _pick(self, request: int, option: Option, places: list[int], left: int) -> bool:
        if not left:
            return self._meet(request + 1)
        self.budget.check()
        constraints = [number for number in option.constraints if number in self.distinct]
        places = [place for place in places if self._allows(option, constraints, place)]
        repeats = self.repeats and option.amount is not None
        if sum(self._room(place) if repeats else 1 for place in places) < left:
            return False
        tried = set()
        for n, place in enumerate(places):
            candidate, users = self.candidates[place], self._users[place]
            if (state := (candidate, *users)) in tried:
                continue
            tried.add(state)
            users.append(option.claim)
            for number in constraints:
                self._values[number].append(candidate.values[number])
            rest = places[n if repeats and candidate.shared else n + 1 :]
            if self._pick(request, option, rest, left - 1):
                return True
            users.pop()
            for number in constraints:
                self._values[number].pop()
        return False

    def _room(self, place: int) -> int:
        candidate = self.candidates[place]
        return candidate.room - len(self._users[place]) if candidate.shared else 1

    def _allows(self, option: Option, constraints: list[int], place: int) -> bool:
        candidate, users = self.candidates[place], self._users[place]
        if candidate.shared:
            free = self._room(place) > 0
        else:
            free = option.claim not in users if option.admin else not users
        return free and all(self._agrees(n, candidate.values[n]) for n in constraints)

    def _agrees(self, constraint: int, value: Hashable) -> bool:
        earlier = self._values[constraint]
        if value is None or not earlier:
            return value is not None
        return value not in earlier if self.distinct[constraint] else value == earlier[0]
