"""Names the clause, taint or constraint that keeps some claims from fitting on any node."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from dra_driver import phrases
from dra_driver.controller.cache import placement, syntax
from dra_driver.controller.cache.claims import Ask
from dra_driver.controller.cache.devices import REPLICA, Device
from dra_driver.controller.explain import cel
from dra_driver.controller.explain.search import MAX_RESULTS
from dra_driver.controller.explain.trial import Trial
from dra_driver.model import DRIVER, device_of

BEST_NODE = "the best node"  # A cause with these words has counted the free devices.
_NAMED = 4
_NO_REPLICAS = (
    ". This cluster now publishes shared NICs with consumable capacity, so no device has "
    "`replica`: leave it out, and ask for distinct NICs with distinctAttribute"
)

_Found = Mapping[str, Sequence[Device]]  # The devices that are left on each node.


def name(trial: Trial, nodes: Sequence[str]) -> str:
    """The claims must be known to fit on none of `nodes`."""
    for request in trial.requests:
        causes = []
        for option in request:
            causes.append(_of_ask(trial, trial.asks[option.number], nodes))
            if not causes[-1]:
                break
        else:
            return ("no alternative fits: " if len(causes) > 1 else "") + ". And ".join(causes)
    numbers = range(len(trial.constraints))
    for without in [*([n] for n in numbers), numbers]:
        if without and (node := next((n for n in nodes if trial.fits(n, without)), "")):
            return ". And ".join(_of_constraint(trial, number, node) for number in without)
    names = dict.fromkeys(ask.name.partition("/")[0] for ask in trial.asks)
    return (
        f"the requests {phrases.name_some(names, _NAMED)} can each be met, but on no node "
        f"together, with at most {MAX_RESULTS} devices a claim"
    )


def _of_ask(trial: Trial, ask: Ask, nodes: Sequence[str]) -> str:
    """Narrows the devices step by step, and names the step after which no node has enough."""
    if ask.amount > MAX_RESULTS:
        return f"request {ask.name} needs {ask.amount} devices, and a claim can have {MAX_RESULTS}"
    found: _Found = {node: trial.view.devices(node) for node in nodes}
    for clause in _clauses(trial.view.classes[ask.class_name].expressions):
        found = _matching(trial, clause, found)
    if (most := _most(found)) < ask.amount:
        has = f"no node has more than {most}" if most else "no node that the pod allows has any"
        return f"request {ask.name} needs {ask.amount} of {ask.class_name}, and {has}"
    for clause in _clauses(ask.expressions):
        before, found = found, _matching(trial, clause, found)
        if _most(found) < ask.amount:
            return _of_clause(trial, ask, clause, before, found)
    return _of_supply(trial, ask, found)


def _of_clause(trial: Trial, ask: Ask, clause: cel.Selector, before: _Found, after: _Found) -> str:
    kept = {device[:3] for device in _all(after)}
    lost = [device for device in _all(before) if device[:3] not in kept]
    total, count = _count(_all(before)), _count(lost)
    share = f"{count} of {total}" if kept else f"all {total}" if total > 1 else "the only one"
    message = f"{clause.text} excludes {share}"
    facts = []
    for n, (_, full) in enumerate(clause.reads[:_NAMED]):
        short, values = full.partition("/")[2], {clause.values(device)[n] for device in lost}
        label = f"{short} " if len(clause.reads) > 1 else ""
        facts.append(f"no {short}" if values == {None} else label + _values(values))
    if facts:
        message += f": {'they have' if count > 1 else 'it has'} {'; '.join(facts)}"
    if isinstance(outcome := clause.evaluate(lost[0], trial.budget), cel.Failure):
        message += f", so it fails with an error [{outcome.message}]"
    if kept:
        message += f". That leaves at most {_most(after)} on a node, of {ask.amount} needed"
    message += f" (in the CEL selectors of request {ask.name})"
    stale = ("attributes", REPLICA) in clause.reads and _has_capacity(lost)
    return message + _NO_REPLICAS * stale


def _of_supply(trial: Trial, ask: Ask, found: _Found) -> str:
    """Says how the devices that match are held or tainted, on the node that comes closest."""
    states: dict[str, Counter[str]] = {}
    for node, devices in found.items():
        trial.budget.check()
        states[node] = counts = Counter({"free": 0})
        for device in devices:
            taints = trial.view.taints(device, trial.budget)
            # Even adminAccess needs a free share of a device with consumable capacity.
            room = 1 if ask.admin and not device.shared else trial.view.room(device)
            if taint := placement.untolerated(taints, ask.tolerations):
                counts[f"tainted {taint}"] += 1
            else:
                counts["free" if room else "held"] += room or 1
    some = [node for node in states if found[node]]
    if ask.every:
        node = min(some, key=lambda each: states[each].total() - states[each]["free"])
        enough = len(states[node]) == 1
    else:
        node = max(some, key=lambda each: states[each]["free"])
        enough = states[node]["free"] >= ask.amount
    has = phrases.name_some([f"{n} {state}" for state, n in states[node].items()], _NAMED)
    amount = "all" if ask.every else ask.amount
    cause = f"request {ask.name} needs {amount} of the devices that it selects"
    return "" if enough else f"{cause}; {BEST_NODE}, {node}, has {has}"


def _of_constraint(trial: Trial, number: int, node: str) -> str:
    constraint, prospect = trial.constraints[number], trial.prospect(node)
    options = [o for request in trial.requests for o in request if number in o.constraints]
    facts = []
    for option in options[:_NAMED]:
        values = {c.values[number] for c in prospect.candidates if c.usable >> option.number & 1}
        needs = "" if option.amount == 1 else f" needs {option.amount or 'all'} and"
        facts.append(f"{trial.asks[option.number].name}{needs} can have {_values(values)}")
    verb = "differs in" if constraint.distinct else "shares"
    what = "pair" if sum(option.amount or MAX_RESULTS for option in options) == 2 else "set"
    message = (
        f"no {what} of free devices {verb} {constraint.attribute}: on {node}, "
        f"{', and '.join(facts)} (in the claim's constraints)"
    )
    stale = constraint.attribute == REPLICA and _has_capacity(prospect.devices)
    return message + _NO_REPLICAS * stale


def _clauses(expressions: Iterable[str]) -> Iterable[cel.Selector]:
    return (cel.selector(clause) for each in expressions for clause in syntax.clauses(each))


def _matching(trial: Trial, clause: cel.Selector, found: _Found) -> _Found:
    def matches(device: Device) -> bool:
        outcome = clause.evaluate(device, trial.budget)
        return outcome is True or isinstance(outcome, cel.Unknown)

    trial.budget.check()
    return {node: list(filter(matches, devices)) for node, devices in found.items()}


def _most(found: _Found) -> int:
    return max(sum(each.shares or MAX_RESULTS for each in devices) for devices in found.values())


def _all(found: _Found) -> list[Device]:
    return [device for devices in found.values() for device in devices]


def _count(devices: Iterable[Device]) -> int:
    """Counts a NIC once, however many replicas it has."""
    return len(
        {(d.pool, d.name if d.replica is None else device_of(d.name), d.driver) for d in devices}
    )


def _has_capacity(devices: Iterable[Device]) -> bool:
    return any(device.shared and device.driver == DRIVER for device in devices)


def _values(values: Iterable[object]) -> str:
    return (
        phrases.name_some(sorted(map(_show, values), key=lambda s: (len(s), s)), _NAMED) or "none"
    )


def _show(value: object) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float):
        return f"{value / 2**30:g}Gi" if value >= 2**30 else f"{value:g}"
    return str(value).lower()
