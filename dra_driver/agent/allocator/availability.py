"""May this device be given out? Both kubelet APIs, and what each advertises, ask `availability`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dra_driver import phrases
from dra_driver.agent.ledger.ledger import Holder
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.kube import cordons
from dra_driver.model import DeviceState, Effect, Reason, Scope

CLAIMS = ""  # The resource name that stands for the DRA API.
_NAMED_HOLDERS = 4


class Availability(NamedTuple):
    """Availability is what one API may do with one device now."""

    unavailable_reason: str = ""  # Why this API gets none of it, whoever holds it.
    room: int = 0  # How many more holders it can take.
    # The units to advertise: the free ones, and those that this API itself has given out. The
    # scheduler and the kubelet each subtract their own holders, but cannot see the other's.
    units: frozenset[str] = frozenset()


def availability(
    snapshot: Snapshot,
    state: DeviceState,
    holders: Sequence[Holder],
    resource_name: str,
    tolerates: Callable[[Reason], bool] = lambda _: False,
) -> Availability:
    """`tolerates` says whether the request accepts a taint with that reason."""
    if reason := _not_offered(snapshot, state, resource_name) or _unhealthy(state, tolerates):
        return Availability(f"{state.device.label} {reason}")
    room = _room(state, holders)
    return Availability("", room, _units(state, holders, resource_name, room))


def describe_holders(state: DeviceState, holders: Sequence[Holder]) -> str:
    """Says who is in the way."""
    named = phrases.name_some(dict.fromkeys(each.grant.holder for each in holders), _NAMED_HOLDERS)
    shares = f"has {len(holders)} of {state.shares} shares" if state.shares > 1 else "is"
    return f"{state.device.label} {shares} held by {named}"


def _not_offered(snapshot: Snapshot, state: DeviceState, resource_name: str) -> str:
    if resource_name == CLAIMS:
        cause = state.unavailable_reason or "the config keeps it for an extended resource"
        return "" if state.for_claims else f"is no longer offered to claims, as {cause}"
    if not state.is_offered_as(resource_name):
        return f"is not offered as {resource_name}"
    # The scheduler applies a DeviceTaintRule to claims. For extended resources the agent has to.
    rules = snapshot.node.taint_rules
    rule = rules.get(state.device.name) or rules.get("")
    return f"is tainted by the DeviceTaintRule {rule}" if rule else ""


def _unhealthy(state: DeviceState, tolerates: Callable[[Reason], bool]) -> str:
    """A device has one taint, for its first condition. No toleration covers a withdrawal."""
    found = state.conditions.blocking
    if found and tolerates(found.reason):
        found = next((each for each in state.conditions if each.effect is Effect.WITHDRAW), None)
    if not found:
        return ""
    if found.reason is Reason.CORDONED:
        return f"is out of service: {cordons.REFUSAL}"
    failed = found.rule.alerts and found.rule.scope is not Scope.AGENT
    return f"is {'unhealthy' if failed else 'out of service'}: {found.message}"


def _room(state: DeviceState, holders: Sequence[Holder]) -> int:
    """A holder that was granted the device alone keeps it alone, even if `shares` has risen."""
    if any(each.granted.exclusive for each in holders):
        return 0
    return max(0, state.shares - len(holders))


def _units(
    state: DeviceState, holders: Sequence[Holder], resource_name: str, room: int
) -> frozenset[str]:
    own = {each.granted.unit for each in holders if each.grant.resource_name == resource_name}
    taken = {each.granted.unit: each.grant.resource_name for each in holders}
    spare = [unit for unit in state.units if unit not in own]
    if resource_name != CLAIMS:  # A unit has one ledger file, so it serves one resource name.
        spare = [unit for unit in spare if not taken.get(unit)]
    spare.sort(key=lambda unit: unit in taken)
    # A device is over its limit after `shares` is lowered. Then no unit may pass to a new holder.
    in_limit = len(holders) < 2 or (_room(state, holders[1:]) and not holders[0].granted.exclusive)
    kept = own.intersection(state.units) if in_limit else ()
    return frozenset([*kept, *spare[:room]])
