"""Cases in which the scheduler may decide differently from its documented rules."""

import operator
from collections import defaultdict
from collections.abc import Sequence

from dra_driver.controller.cache import placement
from dra_driver.controller.cache.devices import Device
from dra_driver.controller.explain.search import MAX_RESULTS, Option
from dra_driver.controller.explain.trial import Requests, Trial

MISCOUNTED = "Kubernetes 1.34 and 1.35 miscount a later choice of firstAvailable that asks for All"


def overreach(trial: Trial, node: str) -> str:
    """Says why allocationMode All could be a scheduler error here, and not only a failed fit."""
    for n, request in enumerate(trial.requests):
        for option in (each for each in request if each.amount is None):
            name, candidates = trial.asks[option.number].name, trial.prospect(node).candidates
            selected = sum(each.selected >> option.number & 1 for each in candidates)
            others = sum(r[0].amount or 1 for r in trial.requests if r[0].claim == option.claim) - 1
            if selected + others > MAX_RESULTS:
                return f"request {name} takes its claim past {MAX_RESULTS} devices on {node}"
            # The first request's later choices are tried only if its first leads to no fit.
            bound = [request[:1], *trial.requests[1:]]
            spared = n == 0 and option != request[0] and trial.fits(node, instead=bound)
            if not spared and _could_break(trial, node, option, trial.requests[:n]):
                return f"request {name} takes all devices of {node}, which may break a constraint"
    return ""


def misjudged(trial: Trial, node: str) -> str:
    """For the nth device of a request, 1.34 checks the capacity of the nth device of the slice."""
    prospect = trial.prospect(node)
    usable = {d[:3]: c.usable for d, c in zip(prospect.devices, prospect.candidates, strict=True)}
    pools: dict[tuple[str, str], list[Device]] = defaultdict(list)
    for device in trial.view.devices(node):
        pools[device[:2]].append(device)
    for devices in pools.values():
        options = [usable.get(device[:3], 0) for device in devices]
        if any(device.shared for device in devices) and _could_fill(trial, devices, options):
            return (
                f"its claims fit on {node}, but with consumable capacity Kubernetes 1.34 can "
                "refuse a free device when one of the first in its slice is full"
            )
    return ""


def needs_one_twice(trial: Trial, node: str) -> str:
    """From 1.36 the allocator does not give one request two shares of a device.

    The API does not promise that, so the failure is not certain.
    """
    if trial.view.release < (1, 36) or trial.fits(node, repeats=False):
        return ""
    return (
        f"its claims fit on {node} only if one request gets a device twice, which Kubernetes does "
        "not do from 1.36: lower the count, or ask for each share in a request of its own"
    )


def tainted_by_default(trial: Trial) -> str:
    """The API says that a rule with no selector taints nothing. The scheduler taints everything."""
    for rule in (each for each in trial.view.taint_rules if each.unselective):
        if any(placement.untolerated([rule.taint], ask.tolerations) for ask in trial.asks):
            return (
                f"the DeviceTaintRule {rule.taint.rule} has no deviceSelector, so the scheduler "
                "may taint every device: give it one, or delete it"
            )
    return ""


def loosely_checked(trial: Trial) -> list[int]:
    """Returns the distinctAttribute constraints on several devices of one request."""
    several = (option for each in trial.requests for option in each if option.amount != 1)
    return sorted({n for o in several for n in o.constraints if trial.constraints[n].distinct})


def derailed(trial: Trial, node: str) -> str:
    """After the first device of a later choice of All, the scheduler goes on with the first choice.

    That cannot spoil a fit if the first choice is for one device, since it is then complete.
    """
    safe = [
        [first, *(each for each in later if each.amount or first.amount == 1)]
        for first, *later in trial.requests
    ]
    if safe == trial.requests or trial.fits(node, instead=safe):
        return ""
    return f"its claims fit on {node}, but {MISCOUNTED}"


def cut_short(trial: Trial) -> Requests:
    """Returns the smallest requests that the bug in `derailed` allows, or () if none has it."""
    least = [
        [first, *(each._replace(amount=each.amount or 1) for each in later)]
        for first, *later in trial.requests
    ]
    return () if least == trial.requests else least


def _could_break(trial: Trial, node: str, option: Option, earlier: Requests) -> bool:
    """The scheduler passes over a device that is held or tainted before it tries a constraint."""
    candidates = trial.prospect(node).candidates
    for number in option.constraints:
        bits = sum(1 << o.number for each in earlier for o in each if number in o.constraints)
        own = [each.values[number] for each in candidates if each.usable >> option.number & 1]
        before = {each.values[number] for each in candidates if each.usable & bits} - {None}
        allowed = len(own) + len(before) if trial.constraints[number].distinct else 1
        if own and (None in own or len({*own, *before}) != allowed):
            return True
    return False


def _could_fill(trial: Trial, devices: Sequence[Device], options: Sequence[int]) -> bool:
    """`options` has, for each device of a pool, the bits of the options that could have it."""
    taken = [0] * len(devices)  # The most that earlier requests can take of each device.
    for request in trial.requests:
        shares = [0] * len(devices)
        for option in request:
            wanted = [bits >> option.number & 1 for bits in options]
            if not any(wanted):
                continue
            amount, of_each = option.amount or sum(wanted), option.amount or 1
            if amount > len(devices):
                return True
            for n, device in enumerate(devices):
                most = taken[n] + wanted[n] * min(device.place, of_each)
                if device.shared and device.place < amount and trial.view.room(device) <= most:
                    return True
                shares[n] = max(shares[n], wanted[n] * of_each)
        taken = list(map(operator.add, taken, shares))
    return False
