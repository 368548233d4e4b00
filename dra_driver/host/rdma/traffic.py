"""Whether a port carries more than probes.

Such traffic shows that the port works while probes get no answer, and forbids a bandwidth test.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import NamedTuple

from dra_driver.host import sysfs

_FIRST_SECONDS, _LATER_SECONDS, _FIRST_SAMPLES = 0.45, 2.0, 8
_SOME_BYTES_PER_SECOND = 16_000
# Below this rate one interval proves nothing, since a path test's burst can explain it.
_CERTAIN_BYTES_PER_SECOND = 1_000_000
_HEAVY_SHARE = 0.25
_PROBE_MARGIN = 2
_QUIET_SECONDS, _QUIET_BYTES_PER_SECOND = 0.4, 250_000  # Steady probes are a fifth of that.
_RECEIVED, _SENT = 0, 8  # The columns of /proc/net/dev that count bytes.


class Traffic(Enum):
    NONE = auto()
    SOME = auto()
    HEAVY = auto()


class Sample(NamedTuple):
    """Sample has totals of received bytes. A counter that cannot be read is None."""

    at: float
    counters: tuple[int | None, ...]
    probes: int
    link_bytes_per_second: float


class Meter:
    """Meter compares each sample with the one before."""

    def __init__(self) -> None:
        self.samples = 0
        self._last: Sample | None = None
        self._last_rate = 0.0

    def add(self, sample: Sample, allowance: float) -> Traffic:
        """`allowance` is in bytes a second, for probes that reach the port and no queue pair."""
        last, self._last = self._last, sample
        self.samples += 1
        if not last:
            return Traffic.NONE
        pairs = zip(last.counters, sample.counters, strict=True)
        grown = max((b - a for a, b in pairs if a is not None and b is not None), default=0)
        others = grown - _PROBE_MARGIN * max(0, sample.probes - last.probes)
        rate = others / (sample.at - last.at) - allowance
        steady, self._last_rate = min(rate, self._last_rate), rate
        if steady <= _SOME_BYTES_PER_SECOND and rate <= _CERTAIN_BYTES_PER_SECOND:
            return Traffic.NONE
        heavy = 0 < _HEAVY_SHARE * sample.link_bytes_per_second < rate
        return Traffic.HEAVY if heavy else Traffic.SOME


class Sampler:
    """Sampler reads in a thread and only on demand, because a port's counter asks the firmware."""

    def __init__(
        self,
        port: str,
        netdev: str,
        namespace: Callable[[], AbstractContextManager[None]],
        probe_bytes: Callable[[], int],
    ) -> None:
        """`port` is a sysfs directory, and `namespace` enters that of `netdev`."""
        self._port, self._netdev = port, netdev
        self._namespace, self._probe_bytes = namespace, probe_bytes
        self._counters = sysfs.Counters()
        self._link_gbps: int | None = None
        self._reader: threading.Thread | None = None
        self._due = -math.inf
        self._meter = Meter()
        self._read: list[Sample] = []

    def rest(self) -> None:
        """Forgets the samples, so that traffic from before a failure never speaks for the NIC."""
        self._meter, self._read, self._link_gbps = Meter(), [], None

    def poll(self, allowance: float) -> Traffic:
        """Returns what a new sample shows, if there is one, and starts the next when it is due."""
        found = self._meter.add(self._read.pop(), allowance) if self._read else Traffic.NONE
        now = time.monotonic()
        if now >= self._due and not (self._reader and self._reader.is_alive()):
            early = self._meter.samples < _FIRST_SAMPLES
            self._due = now + (_FIRST_SECONDS if early else _LATER_SECONDS)
            self._reader = threading.Thread(target=self._sample, args=(self._read,))
            self._reader.start()
        return found

    def _sample(self, into: list[Sample]) -> None:
        with contextlib.suppress(OSError):  # The namespace has ended, or descriptors have run out.
            if self._link_gbps is None:
                self._link_gbps = sysfs.number(f"{self._port}/rate") or 0
            link = self._link_gbps * 1e9 / 8
            words = self._counters.number(f"{self._port}/counters/port_rcv_data")
            with self._namespace():
                counters = (
                    None if words is None else 4 * words,
                    _netdev_bytes(self._netdev, _RECEIVED),
                )
            into.append(Sample(time.monotonic(), counters, self._probe_bytes(), link))


def is_quiet(port: str, netdev: str, pause: Callable[[float], None]) -> bool:
    """Watches a port for a moment. `port` is its sysfs directory, and `pause` sleeps."""
    counters = sysfs.Counters()

    def totals() -> list[int]:
        words = (counters.number(f"{port}/counters/port_{way}_data") for way in ("rcv", "xmit"))
        plain = (_netdev_bytes(netdev, column) for column in (_RECEIVED, _SENT))
        return [*(4 * (each or 0) for each in words), *(each or 0 for each in plain)]

    began, before = time.monotonic(), totals()
    pause(_QUIET_SECONDS)
    grown = max(b - a for a, b in zip(before, totals(), strict=True))
    return grown < _QUIET_BYTES_PER_SECOND * (time.monotonic() - began)


def _netdev_bytes(netdev: str, column: int) -> int | None:
    with open("/proc/thread-self/net/dev", errors="replace") as table:
        for name, colon, numbers in (row.partition(":") for row in table):
            if colon and name.strip() == netdev:
                return int(numbers.split()[column])
    return None
