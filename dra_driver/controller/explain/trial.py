"""Tries a pod's claims on one node after another.

Each unknown is assumed to allow the pod, and is recorded. So a failure to fit is certain.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from dra_driver.controller.cache import placement
from dra_driver.controller.cache.claims import Ask, Claim, Constraint
from dra_driver.controller.cache.devices import Device
from dra_driver.controller.explain import cel
from dra_driver.controller.explain.budget import Budget, OverBudgetError
from dra_driver.controller.explain.search import MAX_RESULTS, Candidate, Option, Search
from dra_driver.controller.explain.view import View

_MAX_DEPTH = 256  # The search recurses once for each device.

Requests = Sequence[Sequence[Option]]


class Prospect(NamedTuple):
    """Prospect is what one node has for the claims."""

    devices: tuple[Device, ...]
    candidates: tuple[Candidate, ...]  # One for each of `devices`.
    doubt: str  # Why the scheduler might not find the fit that we find.
    hazard: str  # Why the scheduler might stop with an error here, and so fail on every node.


class Trial:
    """Trial holds some pending claims, and searches once for all nodes that are alike."""

    def __init__(self, view: View, claims: Sequence[Claim], budget: Budget) -> None:
        self.view = view
        self.budget = budget
        self.asks: list[Ask] = []
        self.constraints: list[Constraint] = []
        self.requests: list[list[Option]] = []
        for n, claim in enumerate(claims):
            numbered = list(enumerate(claim.constraints, len(self.constraints)))
            self.constraints += claim.constraints
            for request in claim.requests:
                self.requests.append([self._option(ask, n, numbered) for ask in request])
        if sum(min(MAX_RESULTS, sum(map(_most, claim.requests))) for claim in claims) > _MAX_DEPTH:
            raise OverBudgetError
        self._selectors: dict[int, list[cel.Selector]] = {}
        self._prospects: dict[str, Prospect] = {}
        self._fits: dict[Hashable, bool] = {}

    def expressions(self, ask: Ask) -> tuple[str, ...]:
        return (*self.view.classes[ask.class_name].expressions, *ask.expressions)

    def prospect(self, node: str) -> Prospect:
        if node not in self._prospects:
            self._prospects[node] = self._look(node)
        return self._prospects[node]

    def fits(
        self,
        node: str,
        without: Collection[int] = (),
        instead: Requests = (),
        *,
        repeats: bool = True,
    ) -> bool:
        """`without` numbers constraints to leave out. `instead` stands in for the requests."""
        prospect = self.prospect(node)
        listed = {name for device in prospect.devices for name in device.lists}
        without = [*without, *(n for n, c in enumerate(self.constraints) if c.attribute in listed)]
        asked = tuple(map(tuple, instead)), repeats, *without
        key = prospect.candidates, bool(prospect.doubt), asked
        if key not in self._fits:
            requests = instead or self.requests
            if prospect.doubt:  # A device that only may match must not count against All.
                requests = [[o._replace(amount=o.amount or 1) for o in each] for each in requests]
            kept = {n: each.distinct for n, each in enumerate(self.constraints) if n not in without}
            search = Search(requests, prospect.candidates, kept, self.budget, repeats)
            self._fits[key] = search.succeeds()
        return self._fits[key]

    def _option(self, ask: Ask, claim: int, constraints: list[tuple[int, Constraint]]) -> Option:
        self.asks.append(ask)
        covering = tuple(n for n, each in constraints if each.covers(ask))
        amount = None if ask.every else ask.amount
        return Option(len(self.asks) - 1, claim, amount, ask.admin, covering)

    def _look(self, node: str) -> Prospect:
        devices, candidates, doubt, hazard = [], [], "", ""
        for device in self.view.devices(node):
            self.budget.check()
            selected = usable = 0
            room = self.view.room(device)
            for number, ask in enumerate(self.asks):
                outcome, selector = self._select(number, device)
                if outcome is False:
                    continue
                if isinstance(outcome, cel.Failure):
                    if room or ask.admin or ask.every or device.shared:
                        hazard = f"{selector} fails on {device.name} of {node} ({outcome.message})"
                    continue
                doubt = _unread(ask, device, outcome) or doubt
                selected |= 1 << number
                taints = self.view.taints(device, self.budget)
                if (room or ask.admin) and not placement.untolerated(taints, ask.tolerations):
                    usable |= 1 << number
            if selected:
                values = tuple(device.attribute(each.attribute) for each in self.constraints)
                devices.append(device)
                candidates.append(Candidate(selected, usable, room, device.shared, values))
        return Prospect((*devices,), (*candidates,), doubt, hazard)

    def _select(self, number: int, device: Device) -> tuple[cel.Outcome, str]:
        if number not in self._selectors:
            self.budget.check()
            self._selectors[number] = list(map(cel.selector, self.expressions(self.asks[number])))
        result: cel.Outcome = True
        for selector in self._selectors[number]:
            if any(name.partition("/")[2] in selector.source for name in device.lists):
                result = cel.Unknown(f"{selector.text} may read a list attribute of {device.name}")
                continue
            outcome = selector.evaluate(device, self.budget)
            if isinstance(outcome, cel.Unknown):
                result = outcome
            elif outcome is not True:
                return outcome, selector.text
        return result, ""


def _most(request: Sequence[Ask]) -> int:
    return max((MAX_RESULTS if ask.every else ask.amount for ask in request), default=0)


def _unread(ask: Ask, device: Device, outcome: cel.Outcome) -> str:
    if isinstance(outcome, cel.Unknown):
        return outcome.message
    if ask.sized or device.shares is None:
        return f"only the scheduler weighs the capacity that request {ask.name} would consume"
    return device.unread and f"only the scheduler weighs {device.unread}, as {device.name} has"
