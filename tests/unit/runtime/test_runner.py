"""The runner's pacing, back-off and heartbeat, on a stepped clock."""

from unittest.mock import Mock

import pytest

from dra_driver.kube.client import ApiError
from dra_driver.runtime.runner import HUNG_SECONDS, Reconciler, Runner
from dra_driver.runtime.signals import Signal
from tests.support.agent import SteppedRunner
from tests.support.waiting import becomes, stays


def test_a_pass_runs_at_a_trigger_at_its_resync_and_when_it_asks_to():
    runner, trigger, reconcile = SteppedRunner(), Signal(), Mock(return_value=None)
    runner.start(Reconciler("loop", reconcile, 60, [trigger]))
    assert [bool(runner.step(seconds)) for seconds in (0, 59, 1)] == [True, False, True]
    reconcile.return_value = 2
    trigger.send()
    assert [bool(runner.step(seconds)) for seconds in (0, 1, 1)] == [True, False, True]


def test_an_api_error_backs_off_honours_retry_after_and_is_logged_once(caplog):
    runner, reconcile = SteppedRunner(), Mock(side_effect=ApiError(429, "slow down", 20))
    runner.start(Reconciler("loop", reconcile, 1, calls_api=True))
    for _ in range(1000):
        runner.step(1)
    assert 1000 / 36 < reconcile.call_count <= 1000 / 20
    assert caplog.text.count("slow down") == 1
    assert runner.hung() == runner.problems() == []


@pytest.mark.parametrize(("error", "restart_helps"), [(KeyError(), True), (MemoryError(), False)])
def test_an_unexpected_error_is_retried_and_only_a_lasting_bug_fails_liveness(error, restart_helps):
    runner, reconcile = SteppedRunner(), Mock(side_effect=error)
    runner.start(Reconciler("loop", reconcile, 1))
    runner.step()
    assert (len(runner.problems()), runner.hung()) == (1, [])
    runner.step(HUNG_SECONDS + 1)
    assert bool(runner.hung()) is restart_helps
    reconcile.side_effect, reconcile.return_value = None, None
    runner.step(1)
    assert runner.hung() == runner.problems() == []


def test_a_blocking_function_is_called_again_after_any_error_until_it_returns():
    run = Mock(side_effect=[KeyError(), BlockingIOError(), ImportError(), None])
    Runner().spawn("watch", run).join()
    assert run.call_count == 4


def test_an_urgent_trigger_skips_the_debounce_and_a_burst_of_them_is_still_folded():
    runner, urgent, reconcile = Runner(), Signal(), Mock(return_value=None)
    runner.start(Reconciler("loop", reconcile, 3600, debounce=3600, urgent=[urgent]))
    becomes(lambda: reconcile.call_count, 1)
    urgent.send()
    becomes(lambda: reconcile.call_count, 2)
    urgent.send()
    stays(lambda: reconcile.call_count, 2, 0.3)
    runner.stopping.set()
