"""The series of tests that decides whether a slow result is one NIC's fault."""

from collections.abc import Generator, Sequence

from dra_driver.fabric.api import LOW_BANDWIDTH, BandwidthResult, ProbeFault
from dra_driver.fabric.bandwidth import rates
from dra_driver.fabric.bandwidth.rates import PARTNERS, SLOW_SHARE

# It yields each pair of NICs to test, is sent that test's result, and returns what it has found.
Series = Generator[tuple[str, str], BandwidthResult, ProbeFault | None]


def one_test(name: str, partner: str) -> Series:
    yield name, partner
    return None


def confirm(suspect: str, partners: Sequence[str], expected: int) -> Series:
    """Blames a NIC that is slow with three partners, if those are fast with each other.

    The two kinds of test take turns, so that a slow minute on the whole leaf shows in both.
    """
    own, controls = [], []
    for turn, partner in enumerate(partners):
        result = yield suspect, partner
        own.append(rates.slower_way(result))
        if result.starved or own[-1] >= SLOW_SHARE * expected or len(partners) < PARTNERS:
            return None
        result = yield partner, partners[(turn + 1) % len(partners)]
        controls.append(rates.slower_way(result))
        if controls[-1] < SLOW_SHARE * expected:
            return None
    usual = min(expected, *controls)
    if max(own) >= SLOW_SHARE * usual:
        return None
    percent = 100 * max(own) // usual
    return ProbeFault(result.test, tuple(partners), False, LOW_BANDWIDTH, "", percent, usual)
