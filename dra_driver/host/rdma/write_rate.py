"""Keeps a Writer's link full for a moment, and measures how fast it drains."""

import time
from collections.abc import Callable

from dra_driver.fabric.bandwidth.messages import QUEUE_PAIRS
from dra_driver.host.rdma.writer import CHAIN, CHAINS, MAX_WRITE_BYTES, Writer

_FASTEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.001, 0.03
_MIN_WRITE_BYTES = 1024
_QUEUED_SECONDS = 0.03  # Writes are sized so that this much work waits in the NIC.
_WARM_UP_SECONDS, _WARM_UP_STEPS = 0.0125, 4
_WINDOW_SECONDS, _WINDOWS = 0.1, 3
_WINDOW_CHAINS = 2 * CHAINS  # Chains end in bunches, so a slow link needs a longer window.
_MOST_SECONDS = 4.0
_DRY_SHARE = 0.2
# Each trial is a quarter of the next load, so what is posted drains within about 6 s. Soft-RoCE
# can crash the kernel if a queue pair is destroyed while its packets stay queued for over 10 s.
_TRIAL_CHAINS, _TRIAL_SECONDS = (CHAINS // 16, CHAINS // 4), 1.5


def measure(writer: Writer, pause: Callable[[float], None]) -> tuple[int, bool]:
    """Returns the best of three windows in bits a second, and whether the NIC often lacked work.

    `pause` sleeps between two polls, and raises to stop the test. The queues are empty on return,
    unless the link is so slow that time has run out.
    """
    deadline = time.monotonic() + _MOST_SECONDS
    for chains in _TRIAL_CHAINS:
        slow = _trial(writer, pause, chains, deadline)
        # One retransmission can make a fast link's trial slow, so a second has to agree.
        if slow and (time.monotonic() >= deadline or _trial(writer, pause, chains, deadline)):
            return slow
    return _fill(writer, pause)


def _trial(
    writer: Writer, pause: Callable[[float], None], chains: int, deadline: float
) -> tuple[int, bool] | None:
    """Sends a few small chains. Returns the result if the link is too slow to be given more."""
    began = now = time.monotonic()
    for chain in range(chains):
        writer.post(chain % QUEUE_PAIRS, _MIN_WRITE_BYTES)
    done, longest_poll = 0, 0.0
    while True:
        pause(min(max((now - began) / 10, _FASTEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS))
        done += len(writer.completed())
        polled, now = now, time.monotonic()
        longest_poll = max(longest_poll, now - polled)
        if done == chains or now >= deadline:
            break
    if (seconds := now - began) < _TRIAL_SECONDS and done == chains:
        return None
    return round(8 * done * CHAIN * _MIN_WRITE_BYTES / seconds), longest_poll > _DRY_SHARE * seconds


def _fill(writer: Writer, pause: Callable[[float], None]) -> tuple[int, bool]:
    size, deadline = _MIN_WRITE_BYTES, time.monotonic() + _MOST_SECONDS
    poll = _FASTEST_POLL_SECONDS
    dry = 0.0  # The time before each poll that found all work done.

    def run(seconds: float, chains: int) -> float:
        nonlocal dry
        began = now = time.monotonic()
        moved = 0
        while (now - began < seconds or chains > 0) and now < deadline:
            pause(poll)
            done = writer.completed()
            polled, now = now, time.monotonic()
            dry += (now - polled) * (len(done) == CHAINS)
            for written, index in done:
                writer.post(index, size)
                moved, chains = moved + CHAIN * written, chains - 1
        return moved / (now - began) if moved else 0

    for chain in range(CHAINS):
        writer.post(chain % QUEUE_PAIRS, size)
    rate = 1.0
    for _ in range(_WARM_UP_STEPS):
        rate = run(_WARM_UP_SECONDS, QUEUE_PAIRS) or rate
        wanted = int(rate * _QUEUED_SECONDS / CHAINS / CHAIN)
        size = min(max(1 << wanted.bit_length(), _MIN_WRITE_BYTES), MAX_WRITE_BYTES)
        poll = min(max(CHAIN * size / rate, _FASTEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS)
    dry, began = 0.0, time.monotonic()
    found = [run(_WINDOW_SECONDS, _WINDOW_CHAINS) or rate]  # The warm-up may have used the time.
    while len(found) < _WINDOWS and _has_room(began, len(found), deadline):
        found.append(run(_WINDOW_SECONDS, _WINDOW_CHAINS))
    starved, waiting = dry > _DRY_SHARE * (time.monotonic() - began), CHAINS
    while waiting and time.monotonic() < deadline:
        pause(poll)
        waiting -= len(writer.completed())
    return round(8 * max(found)), starved


def _has_room(began: float, windows: int, deadline: float) -> bool:
    """A window that the deadline cuts short has too few chains, and could read too high."""
    now = time.monotonic()
    return now + 2 * (now - began) / windows < deadline
