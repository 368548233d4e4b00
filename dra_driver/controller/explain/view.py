"""The cluster at one moment, as the scheduler's allocator would find it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dra_driver.controller.cache.claims import Claim, DeviceClass
from dra_driver.controller.cache.devices import Device, Listing, TaintRule
from dra_driver.controller.cache.nodes import Nic, Node, Slice, nics_of
from dra_driver.controller.cache.placement import Taint
from dra_driver.controller.explain import cel
from dra_driver.controller.explain.budget import Budget
from dra_driver.controller.explain.explanations import Explainer

UNLIMITED = 1 << 20


@dataclass(frozen=True, kw_only=True)
class View:
    """View holds the digests of the cluster, and works out each index at its first use."""

    classes: Mapping[str, DeviceClass]
    nodes: Mapping[str, Node]
    slices: Collection[Slice]
    others: Iterable[Listing]  # Every listing that is not in one of `slices`.
    claims: Collection[Claim]
    taint_rules: Collection[TaintRule]
    release: tuple[int, int] = (0, 0)  # The version of Kubernetes, where it is known.

    @cached_property
    def nics(self) -> Mapping[str, Mapping[str, Nic]]:
        by_node = defaultdict(list)
        for each in self.slices:
            by_node[each.node].append(each)
        return {node: nics_of(slices) for node, slices in by_node.items()}

    @cached_property
    def explainer(self) -> Explainer:
        return Explainer(classes=self.classes, nodes=self.nodes, nics=self.nics, claims=self.claims)

    def devices(self, node: str) -> Sequence[Device]:
        """Returns the devices that this node may be able to reach."""
        return self._devices.get(node, []) + self._devices.get("", [])

    def room(self, device: Device) -> int:
        """Returns how many more requests can have the device."""
        if device[:3] in self._whole:
            return 0
        shares = device.shares
        return UNLIMITED if shares is None else max(0, shares - self._taken.get(device[:3], 0))

    def taints(self, device: Device, budget: Budget) -> tuple[Taint, ...]:
        if not self.taint_rules:
            return device.taints
        rules = (*self._rules.get(device.pool, ()), *self._rules.get("", ()))
        selecting = (rule for rule in rules if selects(rule, device, self.classes, budget))
        return (*device.taints, *(rule.taint for rule in selecting))

    @cached_property
    def _rules(self) -> Mapping[str, list[TaintRule]]:
        by_pool = defaultdict(list)
        for rule in self.taint_rules:
            by_pool[rule.pool].append(rule)
        return by_pool

    @cached_property
    def _taken(self) -> Counter[tuple[str, str, str]]:
        return Counter(key for claim in self.claims for key in claim.taken)

    @cached_property
    def _whole(self) -> set[tuple[str, str, str]]:
        return {key for claim in self.claims for key in claim.whole}

    @cached_property
    def _devices(self) -> Mapping[str, list[Device]]:
        pools = defaultdict(list)
        for listing in (*filter(None, (each.listing for each in self.slices)), *self.others):
            pools[listing.driver, listing.pool].append(listing)
        by_node: dict[str, list[Device]] = defaultdict(list)
        for listings in pools.values():
            newest = max(each.generation for each in listings)
            current = [each for each in listings if each.generation == newest]
            for listing in current:
                by_node[listing.node] += _marked(listing, complete=len(current) == listing.slices)
        return by_node


def selects(
    rule: TaintRule, device: Device, classes: Mapping[str, DeviceClass], budget: Budget
) -> bool:
    if not rule.names(*device[:3]) or (rule.class_name and rule.class_name not in classes):
        return False
    inherited = classes[rule.class_name].expressions if rule.class_name else ()
    expressions = (*inherited, *rule.expressions)
    return all(cel.selector(each).evaluate(device, budget) is True for each in expressions)


def _marked(listing: Listing, *, complete: bool) -> Iterable[Device]:
    if listing.node and complete:
        return listing.devices
    unread = "a pool that is being rewritten" if listing.node else "a pool that spans nodes"
    return [device._replace(unread=unread) for device in listing.devices]
