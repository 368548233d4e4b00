"""Hysteresis: a link fault counts at once, and ends only after the link has been steady."""

from collections import deque

from dra_driver.model import Condition, Conditions, Link, Reason, Scope

RECOVERY_SECONDS = 5.0
FLAP_DROPS = 3
FLAP_WINDOW_SECONDS = 60.0
FLAP_RECOVERY_SECONDS = 30.0

_FLAPPING = Condition(
    Reason.FLAPPING,
    f"the link is flapping, with {FLAP_DROPS} or more drops in {FLAP_WINDOW_SECONDS:g} s: reseat "
    f"or replace the cable. It returns after {FLAP_RECOVERY_SECONDS:g} steady seconds",
)
_BOUNCED = Condition(
    Reason.RECOVERING,
    f"the link dropped and came back. It returns after {RECOVERY_SECONDS:g} steady seconds",
)


class LinkHistory:
    """LinkHistory remembers the last minute of one link."""

    def __init__(self) -> None:
        self._link: Link | None = None
        # A poll misses short drops and the counter saturates, so both kinds are kept. They are
        # not added up, because most drops show in both.
        self._seen: deque[float] = deque(maxlen=FLAP_DROPS)
        self._counted: deque[float] = deque(maxlen=FLAP_DROPS)
        self._lasting: Condition | None = None
        self._steady_since: float | None = None
        self._flapping = False
        self.dropped = False  # Whether the last reading showed a drop.
        self.carrier_only = False  # Nothing else showed that drop, so it may have been a retuning.

    def observe(self, link: Link, found: Conditions, now: float) -> Condition | None:
        """Takes a reading and what the checks found in it, and returns the condition to add."""
        fault = next((c for c in found if c.withholds and c.rule.scope is Scope.LINK), None)
        self.dropped = dropped = self._count_drops(link, now)
        if dropped:
            self._flapping |= any(
                len(drops) == FLAP_DROPS and now - drops[0] <= FLAP_WINDOW_SECONDS
                for drops in (self._seen, self._counted)
            )
        if fault or dropped:
            self._steady_since = None if fault else now
            # Between two drops the reason stays Flapping, so that a bad cable is one transition.
            flapping = self._flapping and not found.find(Reason.GONE, Reason.SPARE)
            self._lasting = _FLAPPING if flapping else fault or self._lasting or _BOUNCED
            if fault and not dropped and self._down_for_good(now):
                self._lasting = fault
        elif self._steady_since is None:
            self._steady_since = now
        elif now - self._steady_since >= (
            FLAP_RECOVERY_SECONDS if self._flapping else RECOVERY_SECONDS
        ):
            self._lasting, self._flapping = None, False
        return self._lasting

    def excuse_drops(self) -> None:
        """Has the next reading count no drop, since the agent itself took the link down."""
        self._link = None

    def _down_for_good(self, now: float) -> bool:
        return now - max([*self._seen, *self._counted], default=now) > FLAP_WINDOW_SECONDS

    def _count_drops(self, link: Link, now: float) -> bool:
        before, self._link = self._link, link
        if before is None:  # Drops from before the first reading do not count.
            return False
        seen = before.active and not link.active and link.state is not None
        same_port = before.port == link.port
        pairs = zip(before.downs, link.downs, strict=False) if same_port else ()
        rises = [rise_of(old, new) or 0 for old, new in pairs]
        physical = rise_of(before.physical_downs, link.physical_downs)
        if any(rises[1:]) and physical is not None:  # The carrier's other drops were retunings.
            seen, rises = seen and physical > 0, [physical]
        counted = max(rises, default=0)
        self.carrier_only = not seen and not any(rises[:1])
        self._seen.extend([now] * seen)
        self._counted.extend([now] * min(counted, FLAP_DROPS))
        return seen or counted > 0


def rise_of(old: int | None, new: int | None) -> int | None:
    """Returns None if it is unknown. A lower total means that the counter was reset."""
    return None if old is None or new is None or new < old else new - old
