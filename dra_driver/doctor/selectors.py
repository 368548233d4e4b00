"""Whether each group or pool of the config gets a device on this host."""

from collections.abc import Iterable, Iterator, Sequence

from dra_driver import phrases
from dra_driver.config import matching, native, node_selector
from dra_driver.doctor.findings import Finding, ok, problem, unknown, warning
from dra_driver.model import Config, DeviceState, Group

_MAX_VALUES = 8
_CURE = "correct it with the values from `rdma-dra devices -o json`"
_UNDECIDED = unknown(
    "what it gets depends on this node's labels, which are not known",
    "run doctor in the agent's pod",
)


def check(config: Config, states: Sequence[DeviceState]) -> Iterator[Finding]:
    yield from (warning(text, "correct the config") for text in config.warnings)
    for group in config.groups:
        if node_selector.is_undecided(config, group):
            yield _UNDECIDED.about(group.name)
        elif members := sum(state.group is group for state in states):
            yield _matched(members).about(group.name)
        elif elsewhere := node_selector.mismatch(config, group):
            yield ok(f"is for other nodes: {elsewhere}").about(group.name)
        elif any(_may_be_left_for(group, state, config) for state in states):
            yield _UNDECIDED.about(group.name)
        # The default groups suit any host, so some are empty on most.
        elif group not in native.DEFAULT.groups and (group.match or group.exclude):
            reasons = (_why_not_in(group, state) for state in states)
            yield _unmatched(reasons, states).about(group.name)
    for pool in config.pools:
        if members := sum(pool in state.pools for state in states):
            yield _matched(members).about(pool.resource_name)
        else:
            reasons = (matching.pool_mismatch(state.device, pool) for state in states)
            yield _unmatched(reasons, states).about(pool.resource_name)


def _may_be_left_for(group: Group, state: DeviceState, config: Config) -> bool:
    undecided = state.group is not None and node_selector.is_undecided(config, state.group)
    return undecided and not matching.mismatch(state.device, group.match)


def _matched(members: int) -> Finding:
    return ok(f"matches {phrases.count(members, 'device')}")


def _why_not_in(group: Group, state: DeviceState) -> str:
    if mismatch := matching.mismatch(state.device, group.match):
        return mismatch
    if state.group and (not group.exclude or matching.mismatch(state.device, group.exclude)):
        return f"the earlier group {state.group.name} takes what it matches"
    return "its `exclude` removes what it matches"


def _unmatched(reasons: Iterable[str], states: Sequence[DeviceState]) -> Finding:
    if not states:
        return unknown("there is no device to match it against")
    if mute := [state.device.kernel_name for state in states if state.link.state is None]:
        return unknown(f"matches nothing so far, but {', '.join(mute)} cannot be read")
    found: dict[str, dict[str, None]] = {}
    for reason in reasons:
        wanted, _, value = reason.partition(", found ")
        found.setdefault(wanted, {})[value] = None
    summary = "; ".join(_with_values(wanted, list(values)) for wanted, values in found.items())
    return problem(f"matches nothing: {summary}", _CURE)


def _with_values(wanted: str, values: list[str]) -> str:
    if not any(values):
        return wanted
    return f"{wanted}, found {phrases.name_some(values, _MAX_VALUES)}"
