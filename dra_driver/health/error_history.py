"""Faults that show only over hours: a link that drops now and then, and one that corrupts data.

The evidence is kept in the NIC's Record, by the wall clock, so that it outlasts a restart.
"""

from collections.abc import Iterator, Mapping

from dra_driver.host.nic_history import NicHistory, NodeHistory
from dra_driver.model import ERRORS_PER_HOUR, DeviceState, Fault, Reason

HOUR = 3600.0
FLAP_EPISODES = 3
FLAP_WINDOW_HOURS = 6
FLAP_RECOVERY_HOURS = 3
# Drops closer than this are one episode, such as the swap of a cable or the restart of a switch.
_EPISODE_SECONDS = 600.0
_BUCKET_SECONDS = 60.0
# A counter stops at its ceiling, where it would make a failing link look mended.
_CEILINGS = {
    "symbol_error": 0xFFFF,
    "link_error_recovery": 0xFF,
    "local_link_integrity_errors": 0xF,
    "excessive_buffer_overrun_errors": 0xF,
}


def note_drop(record: NicHistory, now: float) -> None:
    if not record.drops or abs(now - record.drops[-1]) >= _EPISODE_SECONDS:
        record.drops = [*record.drops, now][-FLAP_EPISODES:]


def note_errors(
    record: NicHistory, before: Mapping[str, int], after: Mapping[str, int], now: float
) -> None:
    """Takes two readings of the totals. A first total and a lower one count as no error."""
    for counter, total in after.items():
        rises = [each for each in record.errors.get(counter, ()) if _is_recent(each[0], now)]
        rise = total - before.get(counter, total)
        if rise > 0 and rises and now - rises[-1][0] < _BUCKET_SECONDS:
            rises[-1][1] += rise
        elif rise > 0:
            rises.append([now, rise])
        elif rises and total == _CEILINGS.get(counter) and now - rises[0][0] > HOUR / 2:
            rises = [[now, sum(count for _, count in rises)]]
        record.errors[counter] = rises
    record.errors = {counter: rises for counter, rises in record.errors.items() if rises}


def limits_of(state: DeviceState) -> Mapping[str, int]:
    return state.group.errors_per_hour if state.group else ERRORS_PER_HOUR


def worn(state: DeviceState, memory: NodeHistory, now: float) -> list[Fault]:
    """Returns the slow faults of the device's link, which for a VF is its PF's."""
    name = state.device.function_name
    record = memory.records.get(name)
    return list(faults(record, limits_of(state), name, now)) if record else []


def faults(record: NicHistory, limits: Mapping[str, int], name: str, now: float) -> Iterator[Fault]:
    forget = f"`rdma-dra forget {name}` in the agent's pod"
    drops = record.drops
    often = len(drops) == FLAP_EPISODES and drops[-1] - drops[0] <= FLAP_WINDOW_HOURS * HOUR
    if often and _is_recent(drops[-1], now, FLAP_RECOVERY_HOURS):
        yield Fault(
            Reason.FLAPPING,
            f"the link dropped {FLAP_EPISODES} times within {FLAP_WINDOW_HOURS} hours: replace "
            f"the cable. It returns after {FLAP_RECOVERY_HOURS} steady hours, or after {forget}",
        )
    for counter, rises in record.errors.items():
        total = sum(count for at, count in rises if _is_recent(at, now))
        if counter in limits and total > limits[counter]:
            yield Fault(
                Reason.ERROR_RATE,
                f"{counter} rose by more than {limits[counter]} in an hour: clean or replace the "
                f"cable and its transceivers. It returns after a quiet hour, or after {forget}",
            )


def _is_recent(at: float, now: float, hours: float = 1) -> bool:
    """A time far in the future comes from a clock that was wrong, and must not last for ever."""
    return abs(now - at) < hours * HOUR
