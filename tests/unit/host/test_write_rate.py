"""The sender of a bandwidth test, on a stand-in link and a clock that only its pauses move."""

from collections import deque

import pytest

from dra_driver.host.rdma import write_rate
from dra_driver.host.rdma.writer import CHAIN


class Link:
    """A Writer whose chains drain in turn. Like a token bucket, it passes the first one at once."""

    def __init__(self, rate, stall=0):
        self.rate, self.stall = rate, stall
        self.now, self.longest_wait, self.free_at = 0.0, 0.0, None
        self.queued = deque()

    def monotonic(self):
        return self.now

    def pause(self, seconds):
        self.now, self.stall = self.now + seconds + self.stall, 0

    def post(self, index, size):
        first = self.free_at is None
        self.free_at = 0 if first else max(self.free_at, self.now) + 8 * CHAIN * size / self.rate
        self.longest_wait = max(self.longest_wait, self.free_at - self.now)
        self.queued.append((self.free_at, size, index))

    def completed(self):
        count = sum(at <= self.now for at, *_ in self.queued)
        return [self.queued.popleft()[1:] for _ in range(count)]


def measure(monkeypatch, link):
    monkeypatch.setattr(write_rate, "time", link)
    return write_rate.measure(link, link.pause)


@pytest.mark.parametrize("rate", [1e5, 2e5, 3e5, 4e5, 1.5e6, 1e9, 4e11])
def test_any_link_is_measured_and_no_write_waits_long_enough_to_crash_soft_roce(monkeypatch, rate):
    found, starved = measure(monkeypatch, link := Link(rate))
    assert link.longest_wait < 7
    assert found == pytest.approx(rate, rel=0.1) and not starved


def test_a_stalled_host_is_not_taken_for_a_slow_link(monkeypatch):
    assert measure(monkeypatch, Link(4e11, stall=5))[1]


def test_a_link_that_pauses_once_is_not_taken_for_a_slow_one(monkeypatch):
    link = Link(4e11)
    link.free_at = 2
    assert measure(monkeypatch, link) == (pytest.approx(4e11, rel=0.1), False)
