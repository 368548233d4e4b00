"""Recovery delays and flap detection, on a stepped clock."""

import pytest

from dra_driver.health import checks
from dra_driver.health.link_history import LinkHistory
from dra_driver.model import Conditions, Link, PortState

UP, DOWN, INIT = PortState.ACTIVE, PortState.DOWN, PortState.INIT


def reasons_after(*readings):
    """The reason after each (time, state, link_downed)."""
    history, reasons = LinkHistory(), []
    for now, state, downs in readings:
        link = Link(state=state, downs=downs if isinstance(downs, tuple) else (downs,))
        fault = history.observe(link, Conditions(filter(None, [checks.why_inactive(link)])), now)
        reasons.append(fault and fault.reason)
    return reasons


def test_it_fails_at_once_and_returns_after_five_steady_seconds():
    assert reasons_after((0, UP, 0), (1, DOWN, 1), (2, UP, 1), (6.9, UP, 1), (7, UP, 1)) == [
        None, "LinkDown", "LinkDown", "LinkDown", None,
    ]  # fmt: skip


@pytest.mark.parametrize(
    "totals", [(255, 255, 255), (200, 0, 0), (None, 40, 40), ((1, 4), (0, 4), (0, 4))]
)
def test_an_old_saturated_or_reset_counter_is_no_flap(totals):
    assert reasons_after(*((now, UP, total) for now, total in enumerate(totals))) == [None] * 3


def test_a_drop_between_two_polls_counts():
    assert reasons_after((0, UP, 0), (1, UP, 1), (6, UP, 1)) == [None, "Recovering", None]


def test_three_drops_in_a_minute_keep_it_out_for_longer():
    readings = (0, UP, 0), (10, UP, 1), (20, UP, 2), (30, UP, 3), (59, UP, 3), (60, UP, 3)
    assert reasons_after(*readings)[3:] == ["Flapping", "Flapping", None]


def test_flaps_are_seen_with_a_saturated_counter():
    readings = [(now, DOWN if now % 2 else UP, 255) for now in range(7)]
    assert reasons_after(*readings)[-2:] == ["Flapping", "Flapping"]


def test_a_drop_that_both_the_state_and_a_lagging_counter_show_counts_once():
    readings = (0, UP, 0), (1, DOWN, 0), (2, DOWN, 1), (3, UP, 1), (4, DOWN, 1), (5, DOWN, 2)
    assert "Flapping" not in reasons_after(*readings)


def test_drops_far_apart_are_no_flap():
    assert "Flapping" not in reasons_after(*((n * 40, UP, n) for n in range(6)))


def test_a_flapping_link_that_stays_down_is_called_down():
    assert reasons_after((0, UP, 0), (1, DOWN, 5), (70, DOWN, 5))[1:] == ["Flapping", "LinkDown"]


def test_init_names_the_subnet_manager():
    assert "opensm" in checks.why_inactive(Link(state=INIT)).message
