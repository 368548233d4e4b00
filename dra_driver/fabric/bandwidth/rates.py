"""What a NIC's bandwidth results mean. Rates are in bits a second."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from dra_driver.fabric.api import Bandwidth, BandwidthResult, Nic, ProbeFault

PARTNERS = 3
SLOW_SHARE = 0.7
MENDED_SHARE = 0.8  # It is above SLOW_SHARE, so that a NIC near that line does not come and go.
_SERIES_SECONDS = 600
# A NIC may have been repaired while no partner is idle to show it. So a finding ends when no test
# has followed a boot or a link change within the first time, or no test at all within the second.
_RETEST_SECONDS, _LAPSE_SECONDS = 300, 24 * 3600
_SENT, _RECEIVED = attrgetter("sent"), attrgetter("received")


class Rates(NamedTuple):
    """Rates is the best that a NIC has done in each direction, in its latest tests."""

    sent: int
    received: int

    @property
    def slower(self) -> int:
        return min(self)


def slower_way(result: BandwidthResult) -> int:
    return min(result.sent, result.received)


def measured(bandwidth: Bandwidth | None) -> list[BandwidthResult]:
    return [each for each in bandwidth.results if not each.problem] if bandwidth else []


def best(bandwidth: Bandwidth | None) -> Rates | None:
    """A test shows the slower of its two NICs, so only a NIC's best results are its own."""
    if not (results := measured(bandwidth)):
        return None
    return Rates(max(map(_SENT, results)), max(map(_RECEIVED, results)))


def with_result(bandwidth: Bandwidth, new: BandwidthResult) -> Bandwidth:
    """Keeps the last few minutes' results with other partners. A failed test replaces none."""
    kept = measured(bandwidth)
    if not new.problem:
        since = max(bandwidth.changed, new.at - _SERIES_SECONDS)
        kept = [each for each in kept if each.peer != new.peer and each.at >= since][: PARTNERS - 1]
    return bandwidth._replace(results=(new, *kept))


def expected(nics: Iterable[Nic]) -> dict[str, int]:
    """Returns the median rate of each model. One slow NIC slows two, so it is the upper median."""
    found = defaultdict(list)
    for nic in nics:
        if nic.bandwidth and (rates := best(nic.bandwidth)):
            found[nic.bandwidth.model].append(rates.slower)
    return {model: statistics.median_high(each) for model, each in found.items()}


def still_slow(fault: ProbeFault, bandwidth: Bandwidth | None, now: float) -> bool:
    """The node asks this too, so a finding ends even if the controller has gone."""
    if not (bandwidth and (rates := best(bandwidth))):
        return False
    tested = measured(bandwidth)[0].at
    overdue = tested < bandwidth.changed < now - _RETEST_SECONDS or now - tested > _LAPSE_SECONDS
    return not overdue and rates.slower < MENDED_SHARE * fault.expected


def text(rate: float) -> str:
    value, unit = (rate / 1e9, "Gb/s") if rate >= 1e9 else (rate / 1e6, "Mb/s")
    return f"{value:.{0 if value >= 100 else 1}f} {unit}"
