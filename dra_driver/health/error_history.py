"""Faults that show only over hours: a link that drops now and then, and one that corrupts data.

The evidence is kept in the NIC's history, by the wall clock, so that it outlasts a restart.
"""

from collections.abc import Iterator, Mapping

from dra_driver.host.nic_history import NicHistory
from dra_driver.model import ERRORS_PER_HOUR, DeviceState

HOUR = 3600.0
FLAP_DROPS = 3
FLAP_WINDOW_HOURS = 6
FLAP_RECOVERY_HOURS = 3
# Drops closer together count as one, as in the swap of a cable or the restart of a switch.
_SAME_DROP_SECONDS = 600.0
_BUCKET_SECONDS = 60.0
# A counter stops at its ceiling, where it would make a failing link look repaired.
_CEILINGS = {
    "symbol_error": 0xFFFF,
    "link_error_recovery": 0xFF,
    "local_link_integrity_errors": 0xF,
    "excessive_buffer_overrun_errors": 0xF,
}


def note_drop(history: NicHistory, now: float) -> None:
    if not history.drops or abs(now - history.drops[-1]) >= _SAME_DROP_SECONDS:
        history.drops = [*history.drops, now][-FLAP_DROPS:]


def note_errors(
    history: NicHistory, before: Mapping[str, int], after: Mapping[str, int], now: float
) -> None:
    """Takes two readings of the totals. A first total and a lower one count as no error."""
    for counter, total in after.items():
        rises = [each for each in history.errors.get(counter, ()) if _is_recent(each[0], now)]
        rise = total - before.get(counter, total)
        if rise > 0 and rises and now - rises[-1][0] < _BUCKET_SECONDS:
            rises[-1][1] += rise
        elif rise > 0:
            rises.append([now, rise])
        elif rises and total == _CEILINGS.get(counter) and now - rises[0][0] > HOUR / 2:
            rises = [[now, sum(count for _, count in rises)]]
        history.errors[counter] = rises
    history.errors = {counter: rises for counter, rises in history.errors.items() if rises}


def limits_of(state: DeviceState) -> Mapping[str, int]:
    return state.group.errors_per_hour if state.group else ERRORS_PER_HOUR


def drops_often(history: NicHistory, now: float) -> bool:
    drops = history.drops
    often = len(drops) == FLAP_DROPS and drops[-1] - drops[0] <= FLAP_WINDOW_HOURS * HOUR
    return often and _is_recent(drops[-1], now, FLAP_RECOVERY_HOURS)


def over_limit(history: NicHistory, limits: Mapping[str, int], now: float) -> Iterator[str]:
    """Yields each counter that has risen by more than its limit in the last hour."""
    for counter, rises in history.errors.items():
        total = sum(count for at, count in rises if _is_recent(at, now))
        if counter in limits and total > limits[counter]:
            yield counter


def _is_recent(at: float, now: float, hours: float = 1) -> bool:
    """A time far in the future comes from a clock that was wrong, and must not last for ever."""
    return abs(now - at) < hours * HOUR
