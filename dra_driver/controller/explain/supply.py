"""Counts what each node has left, and finds the node that comes closest to a demand.

Every count is an upper bound on what the scheduler could allocate, so a shortage is certain.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from dra_driver import phrases
from dra_driver.controller.cache.claims import Ask
from dra_driver.controller.cache.nodes import Nic
from dra_driver.controller.cache.selectors import COMPUTE_NICS
from dra_driver.model import COMPUTE, Reason

FREE, HELD = "free", "held"
_EXTENDED_ONLY, _UNREACHABLE = "kept for an extended resource", "out of reach"
_WITHHELD = tuple(reason.rule.phrase for reason in Reason)
_NAMED_HOLDERS = 3


class Capacity:
    """Capacity counts one node's devices by state. `taken` has the claims on each unit."""

    def __init__(
        self, node: str, nics: Iterable[Nic], taken: Mapping[str, int], *, reachable: bool = True
    ) -> None:
        self.node = node
        self._nics = list(nics)
        self._states: dict[str, Counter[str]] = {"": Counter()}  # by group; "" is every group
        for nic in self._nics:
            states = _states(nic, taken) if reachable else {_UNREACHABLE: nic.shares}
            for group in _groups(nic):
                if (counts := self._states.get(group)) is None:
                    counts = self._states[group] = Counter()
                for state, number in states.items():
                    counts[state] = counts.get(state, 0) + number

    @cached_property
    def counts(self) -> Hashable:
        """Returns a value that is equal for two nodes that no count can tell apart."""
        return frozenset((group, *n) for group, each in self._states.items() for n in each.items())

    def total(self, group: str) -> int:
        return self._states[group].total() if group in self._states else 0

    def usable(self, group: str, *, admin: bool = False, tolerant: bool = False) -> int:
        if not (states := self._states.get(group)):
            return 0
        faulty = sum(states[word] for word in _WITHHELD) if tolerant else 0
        return states[FREE] + faulty + (states[HELD] if admin else 0)

    def describe(self, group: str) -> str:
        """Returns text such as "6 free, 1 held, 1 link down"."""
        states = self._states.get(group, Counter())
        order = (HELD, *_WITHHELD, _EXTENDED_ONLY, _UNREACHABLE)
        counts = [f"{states[FREE]} {FREE}", *(f"{states[w]} {w}" for w in order if states[w])]
        shared = any(nic.shares > 1 for nic in self._of(group))
        return ", ".join(counts) + (" (counting shares)" if shared else "")

    def outside_holders(self, group: str) -> str:
        """Names the holders that `kubectl get resourceclaims` would not show."""
        return name_holders([str(h) for n in self._of(group) if n.for_claims for h in n.holders])

    def _of(self, group: str) -> list[Nic]:
        return [nic for nic in self._nics if group in _groups(nic)]


class Demand(NamedTuple):
    """Demand is how many devices some requests need from one group, or with "" from any."""

    group: str
    amount: int
    what: str  # such as "of rdma-ib"
    admin: bool
    tolerant: bool

    def lack(self, capacity: Capacity) -> int:
        usable = capacity.usable(self.group, admin=self.admin, tolerant=self.tolerant)
        return max(0, self.amount - usable)

    def __str__(self) -> str:
        return f"{self.amount} {self.what}"


def demands(asks: Sequence[Ask]) -> list[Demand]:
    """Returns a need for each group and one for all together. Each must be met."""
    result = []
    for admin in (False, True):  # adminAccess takes nothing from the other requests
        same = [ask for ask in asks if ask.admin == admin]
        for group in sorted({ask.scope.group for ask in same}, reverse=True):
            members = [ask for ask in same if group in ("", ask.scope.group)]
            amounts = [ask.amount for ask in members]
            classes = " and ".join(dict.fromkeys(ask.class_name for ask in members))
            what = f"of {classes}" if all(a.scope.group == group for a in members) else "in all"
            tolerant = any(ask.tolerations for ask in members)
            result.append(Demand(group, (max if admin else sum)(amounts), what, admin, tolerant))
    return result


def best(capacities: Iterable[Capacity], wanted: Sequence[Demand]) -> Capacity:
    """Returns the one that lacks least. Of equals, the one that has most to free or to repair."""

    def rank(capacity: Capacity) -> tuple[int, int, str]:
        lack = sum(demand.lack(capacity) for demand in wanted)
        return (
            lack,
            -sum(min(capacity.total(demand.group), demand.amount) for demand in wanted),
            capacity.node,
        )

    return min(capacities, key=rank)


def name_holders(names: Iterable[str]) -> str:
    return phrases.name_some(dict.fromkeys(names), _NAMED_HOLDERS)


def _groups(nic: Nic) -> set[str]:
    return {"", nic.group, COMPUTE_NICS if nic.role == COMPUTE else ""}


def _states(nic: Nic, taken: Mapping[str, int]) -> dict[str, int]:
    if blocking := nic.conditions.blocking:
        return {blocking.rule.phrase: nic.shares}
    if not nic.for_claims:
        return {_EXTENDED_ONLY: nic.shares}
    free = sum(max(0, room - taken.get(unit, 0)) for unit, room in nic.units)
    return {FREE: free, HELD: nic.shares - free}
