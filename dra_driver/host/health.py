"""Whether a link is fit for work, now and given its recent past."""

from collections import deque

from dra_driver.model import Fault, Link, PortState, Reason

RECOVERY_SECONDS = 5.0
FLAP_DROPS = 3
FLAP_WINDOW_SECONDS = 60.0
FLAP_RECOVERY_SECONDS = 30.0
UNRESPONSIVE_SECONDS = 5.0

GONE = Fault(
    Reason.GONE,
    "the device is gone from /sys/class/infiniband: check dmesg for a driver or PCI error",
)
UNRESPONSIVE = Fault(
    Reason.UNRESPONSIVE,
    "the port's state cannot be read from sysfs: check dmesg for a firmware fault",
)
_FLAPPING = Fault(
    Reason.FLAPPING,
    f"the link is flapping, with {FLAP_DROPS} or more drops in {FLAP_WINDOW_SECONDS:g} s: reseat "
    f"or replace the cable. It returns after {FLAP_RECOVERY_SECONDS:g} steady seconds",
)
_BOUNCED = Fault(
    Reason.RECOVERING,
    f"the link dropped and came back. It returns after {RECOVERY_SECONDS:g} steady seconds",
)


def judge(link: Link, min_rate_gbps: float = 0) -> Fault | None:
    """Returns what one reading shows."""
    if link.state is None:
        return UNRESPONSIVE
    if link.state in (PortState.INIT, PortState.ARMED):
        return Fault(
            Reason.NO_SUBNET_MANAGER,
            f"port {link.port} is in {PortState(link.state).name}, so no subnet manager has "
            "configured it: start one (opensm) or check the fabric's",
        )
    if not link.active:
        detail = f", physical state {link.physical_state}" if link.physical_state else ""
        return Fault(
            Reason.LINK_DOWN,
            f"link down on port {link.port}{detail}: "
            "check the cable, the switch port and that the interface is up",
        )
    if link.rate_gbps < min_rate_gbps:
        return Fault(
            Reason.SLOW_LINK,
            f"the link runs at {link.rate_gbps:g} Gb/s, below minRateGbps {min_rate_gbps:g}: "
            "check the cable and the switch port's speed",
        )
    return None


class History:
    """History gives one device's verdicts.

    A fault counts at once, and recovery after a steady spell.
    """

    def __init__(self) -> None:
        self._link: Link | None = None
        # A poll misses short drops and the counter saturates, so both are kept. They are not
        # added up, because most drops show in both.
        self._seen: deque[float] = deque(maxlen=FLAP_DROPS)
        self._counted: deque[float] = deque(maxlen=FLAP_DROPS)
        self._fault: Fault | None = None
        self._steady_since: float | None = None
        self._flapping = False

    def observe(self, link: Link, fault: Fault | None, now: float) -> Fault | None:
        """`fault` is what is wrong at this moment, if anything."""
        dropped = self._count_drops(link, now)
        if dropped:
            self._flapping |= any(
                len(drops) == FLAP_DROPS and now - drops[0] <= FLAP_WINDOW_SECONDS
                for drops in (self._seen, self._counted)
            )
        if fault or dropped:
            self._steady_since = None if fault else now
            # Between two drops the reason stays as it was, so that a bad cable is one transition.
            flapping = self._flapping and fault is not GONE
            self._fault = _FLAPPING if flapping else fault or self._fault or _BOUNCED
            if fault and not dropped and self._down_for_good(now):
                self._fault = fault
        elif self._steady_since is None:
            self._steady_since = now
        elif now - self._steady_since >= (
            FLAP_RECOVERY_SECONDS if self._flapping else RECOVERY_SECONDS
        ):
            self._fault, self._flapping = None, False
        return self._fault

    def _down_for_good(self, now: float) -> bool:
        return now - max([*self._seen, *self._counted], default=now) > FLAP_WINDOW_SECONDS

    def _count_drops(self, link: Link, now: float) -> bool:
        before, self._link = self._link, link
        if before is None:  # an old total is no flap
            return False
        seen = before.active and not link.active and link.state is not None
        pairs = zip(before.downs, link.downs, strict=False) if before.port == link.port else ()
        rises = [new - old for old, new in pairs if old is not None and new is not None]
        counted = max([0, *rises])  # a lower total is a reset
        self._seen.extend([now] * seen)
        self._counted.extend([now] * min(counted, FLAP_DROPS))
        return seen or counted > 0
