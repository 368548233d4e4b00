"""The work queue's order, deduplication and retries."""

import threading

from dra_driver.kube.client import ApiError
from dra_driver.kube.work_queue import WorkQueue


def drain(queue, last, failing=()):
    """The keys reconciled until `last` succeeds. Each item of `failing` fails once."""
    stop, seen, failures = threading.Event(), [], list(failing)

    def reconcile(key):
        seen.append(key)
        if key in failures:
            failures.remove(key)
            raise ApiError(500, "injected")
        if key == last:
            stop.set()

    queue.run(stop, reconcile)
    return seen


def test_a_key_waits_once_and_an_urgent_one_goes_first():
    queue = WorkQueue("test")
    for key in "abab":
        queue.add(key)
    queue.add("c", first=True)
    assert drain(queue, "b") == ["c", "a", "b"]


def test_a_failing_key_comes_back_without_holding_up_the_others():
    queue = WorkQueue("test")
    for key in "ab":
        queue.add(key)
    assert drain(queue, "a", failing="aa") == ["a", "b", "a", "a"]
    assert queue.retries == 2


def test_the_earliest_delay_wins():
    queue = WorkQueue("test")
    for key, seconds in (("never", 3600), ("a", 3600), ("a", 0.01), ("a", 3600)):
        queue.add_after(key, seconds)
    assert drain(queue, "a") == ["a"]


def test_failures_go_first_and_tenants_take_turns():
    queue, stop, seen = WorkQueue("test", lambda key: key[:2]), threading.Event(), []
    for key in [(1, "noisy", 1), (1, "noisy", 2), (1, "noisy", 3), (1, "quiet", 4), (0, "z", 5)]:
        queue.add(key)
    queue.run(stop, lambda key: seen.append(key[2]) or len(seen) < 5 or stop.set())
    assert seen == [5, 1, 4, 2, 3]
