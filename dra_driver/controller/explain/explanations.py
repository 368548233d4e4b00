"""Why a claim or a pod waits: pure functions of one view of the cluster, which never guess."""

import difflib
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dra_driver.config.schema import did_you_mean
from dra_driver.controller.cache.claims import Ask, Claim, DeviceClass
from dra_driver.controller.cache.nodes import Nic, Node
from dra_driver.controller.cache.pods import Labels
from dra_driver.controller.cache.selectors import COMPUTE_NICS
from dra_driver.controller.explain import supply
from dra_driver.controller.explain.budget import Budget
from dra_driver.controller.explain.supply import Capacity, Demand
from dra_driver.model import DRIVER, device_of

MISSING_CLASS = "DeviceClassNotFound"
NO_DRIVER = "NoRdmaNodes"
SHORTAGE = "InsufficientRdmaDevices"
UNDECIDED = "RdmaSelectionUnsatisfied"
NODES_EXCLUDED = "RdmaNodesExcluded"
UNKNOWN_RESOURCE = "UnknownRdmaResource"
HELD_OUTSIDE = "RdmaDeviceHeld"

_CLASS_PREFIX = "rdma"  # the chart's classes are rdma and rdma-<group>
_NEAR = 0.6  # difflib's usual cutoff

Request = tuple[Ask, ...]


class Explanation(NamedTuple):
    """Explanation is the reason and the message of an Event about waiting."""

    reason: str
    message: str


@dataclass
class Explainer:
    """Explainer answers from one view of the cluster. Identical claims share one cached answer."""

    classes: Mapping[str, DeviceClass]
    nodes: Mapping[str, Node]
    nics: Mapping[str, Mapping[str, Nic]]
    claims: Iterable[Claim]

    def __post_init__(self) -> None:
        self._answers: dict[object, Explanation | None] = {}
        self._selected: dict[Labels, list[Capacity]] = {}

    def pending(
        self,
        claims: Sequence[Claim],
        selector: Labels = frozenset(),
        *,
        budget: Budget | None = None,
    ) -> Explanation | None:
        """Says why the claims cannot be allocated together."""
        requests = tuple(request for claim in claims for request in claim.requests)
        configured = any(claim.configured for claim in claims)
        key = requests, configured, selector
        if key not in self._answers:
            missing = self._missing_class(requests, configured)
            budget = budget or Budget(math.inf)
            self._answers[key] = missing or self._shortage(requests, selector, budget)
        return self._answers[key]

    def is_ours(self, claims: Sequence[Claim]) -> bool:
        """Returns whether any request of the claims can be met only by this driver."""
        return bool(self._ours([request for claim in claims for request in claim.requests]))

    def bound(self, claims: Sequence[Claim], selector: Labels) -> str:
        """Gives the counts for claims that are not short, or "" if there is nothing to count."""
        requests = [request for claim in claims for request in claim.requests]
        asks = [request[0] for request in self._ours(requests) if len(request) == 1]
        if not asks or not (capacities := self._select(selector)):
            return ""
        wanted = supply.demands(asks)
        capacity = supply.best(capacities, wanted)
        if any(demand.lack(capacity) for demand in wanted):
            return ""
        has = _describe(capacity, wanted)
        return f"needs {_join(wanted)}; node {capacity.node} has {has}, which is enough by count"

    def blocked(self, claim: Claim) -> Explanation | None:
        """Says why the node refuses an allocated claim that lost a race to an extended resource."""
        for result in claim.results:
            nic = self.nics.get(result.node, {}).get(device_of(result.unit))
            if result.healthy or result.admin or not nic or not nic.holders:
                continue
            if self._taken[result.node][result.unit] > dict(nic.units).get(result.unit, 0):
                holders = supply.name_holders([str(holder) for holder in nic.holders])
                return Explanation(
                    HELD_OUTSIDE,
                    f"claim {claim.ref.name} was allocated {nic.label} on {result.node}, which is "
                    f"held by {holders}. The pod starts when that ends; or delete it, so that it "
                    "is scheduled again",
                )
        return None

    def _missing_class(self, requests: Sequence[Request], configured: bool) -> Explanation | None:
        for ask in (ask for request in requests for ask in request):
            if (name := ask.class_name) in self.classes:
                continue
            hint = did_you_mean(name, self.classes)
            ours = [other for other, found in self.classes.items() if found.scope.ours]
            named_as_ours = name.partition("-")[0] == _CLASS_PREFIX
            if (hint and hint == did_you_mean(name, ours)) or named_as_ours or configured:
                known = f". This driver's are {', '.join(sorted(ours))}" if ours else ""
                cure = hint or known or ". Install the chart with deviceClasses.create"
                return Explanation(MISSING_CLASS, f'DeviceClass "{name}" does not exist{cure}')
        return None

    def _ours(self, requests: Sequence[Request]) -> list[Request]:
        """Returns the requests that only this driver can meet, each narrowed to its class."""
        result = []
        for request in requests:
            if request and all(ask.class_name in self.classes for ask in request):
                scopes = [self.classes[ask.class_name].scope.within(ask.scope) for ask in request]
                if all(scope.ours for scope in scopes):
                    pairs = zip(request, scopes, strict=True)
                    result.append(tuple(ask._replace(scope=scope) for ask, scope in pairs))
        return result

    def _shortage(
        self, requests: Sequence[Request], selector: Labels, budget: Budget
    ) -> Explanation | None:
        if not (ours := self._ours(requests)):
            return None
        if not (capacities := self._select(selector)):
            return self._no_driver(ours)
        fixed = [request[0] for request in ours if len(request) == 1]
        if message := _short(capacities, fixed, selector):
            return Explanation(SHORTAGE, message)
        for request in (request for request in ours if len(request) > 1):
            budget.check()
            messages = [_short(capacities, [*fixed, ask], selector) for ask in request]
            if all(messages):
                return Explanation(SHORTAGE, f"no alternative fits: {'. Or it '.join(messages)}")
        return None

    def _no_driver(self, ours: Sequence[Request]) -> Explanation:
        wanted = _join(supply.demands([request[0] for request in ours]))
        if self._capacities:
            cause = (
                f"none of the nodes that the pod's nodeSelector allows runs the driver {DRIVER} "
                f"({len(self._capacities)} other"
                f"{' does' if len(self._capacities) == 1 else 's do'})"
            )
        else:
            cause = f"no node runs the driver {DRIVER}"
        cure = "check that the rdma-dra agent's pods are ready, in mode both or dra"
        return Explanation(NO_DRIVER, f"needs {wanted}; {cause}: {cure}")

    def _select(self, selector: Labels) -> list[Capacity]:
        """Returns the first by name of each set of nodes that have the same counts."""
        if selector not in self._selected:
            alike: dict[Hashable, Capacity] = {}
            for capacity in self._capacities:
                if self.nodes[capacity.node].labels.items() >= selector:
                    alike.setdefault(capacity.counts, capacity)
            self._selected[selector] = list(alike.values())
        return self._selected[selector]

    @cached_property
    def _taken(self) -> Mapping[str, Counter[str]]:
        taken: dict[str, Counter[str]] = {node: Counter() for node in self.nics}
        for claim in self.claims:
            for result in claim.results:
                if not result.admin and result.node in taken:
                    taken[result.node][result.unit] += 1
            for driver, node, unit in claim.whole:
                if driver == DRIVER and (nic := self.nics.get(node, {}).get(device_of(unit))):
                    taken[node][unit] = max(taken[node][unit], dict(nic.units).get(unit, 0))
        return taken

    @cached_property
    def _capacities(self) -> list[Capacity]:
        return [
            Capacity(name, nics.values(), self._taken[name], reachable=self.nodes[name].reachable)
            for name, nics in sorted(self.nics.items())
            if name in self.nodes
        ]


def near_miss(name: str, *, ours: Collection[str], served: Collection[str]) -> Explanation | None:
    """Suggests our name for a resource that nothing serves, comparing the two parts apart.

    As whole strings, nvidia.com/gpu would be close to nvidia.com/ib0.
    """
    if name in served or name in ours:
        return None
    domain, _, short = name.lower().partition("/")
    scores = {}
    for candidate in sorted(each for each in ours if each in served):
        their_domain, _, their_short = candidate.lower().partition("/")
        alike = _likeness(short, their_short), _likeness(domain, their_domain)
        if alike[0] == 1 or min(alike) >= _NEAR:
            scores[candidate] = alike
    if not scores:
        return None
    nearest = max(scores, key=scores.__getitem__)
    return Explanation(UNKNOWN_RESOURCE, f'no node has "{name}". Did you mean "{nearest}"?')


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


def _short(capacities: Sequence[Capacity], asks: Sequence[Ask], selector: Labels) -> str:
    """Returns the shortage in numbers, or "" if some node has enough."""
    wanted = supply.demands(asks)
    capacity = supply.best(capacities, wanted)
    if not (lacking := [demand for demand in wanted if demand.lack(capacity)]):
        return ""
    among = " that the pod's nodeSelector allows" if selector else ""
    for demand in lacking:
        group = demand.group
        if not any(each.total(group) for each in capacities):
            what = f"a device in group {group}" if group else "an RDMA device to offer"
            what = "a compute NIC" if group == COMPUTE_NICS else what
            cure = "run `rdma-dra devices` on a node that should"
            return f"needs {demand}; no node{among} has {what}: {cure}"
    has = _describe(capacity, wanted)
    message = f"needs {_join(wanted)}; the best node{among}, {capacity.node}, has {has}"
    holders = capacity.outside_holders(lacking[0].group)
    return f"{message}. Held outside claims by {holders}" if holders else message


def _join(wanted: Sequence[Demand]) -> str:
    return ", and ".join(map(str, wanted))


def _describe(capacity: Capacity, wanted: Sequence[Demand]) -> str:
    if len(wanted) == 1:
        return capacity.describe(wanted[0].group)
    return "; ".join(f"{capacity.describe(demand.group)} {demand.what}" for demand in wanted)
