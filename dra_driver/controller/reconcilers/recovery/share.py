"""Bounds the share of the cluster that one wide fault evicts.

When a subnet manager or a spine fails, no replacement would fare better, and a job that is left
alone may outlast the fault.
"""

from collections.abc import Callable

from dra_driver.runtime.clock import Clock

DEFAULT_PERCENT = 10
WINDOW_SECONDS = 600.0
_LEAST_NODES = 2  # One fault can show at both ends of a path, however small the cluster is.


class Share:
    """Share counts nodes. It holds nothing back until more than `limit` of them have failed."""

    def __init__(self, percent: int, cluster_size: Callable[[], int], clock: Clock) -> None:
        self.percent = percent
        self._cluster_size = cluster_size
        self._clock = clock
        self._failing: set[str] = set()  # A pod there waits to be evicted.
        self._failed: dict[str, float] = {}  # When a pod there was evicted for its own NIC.
        self._evicted: dict[str, float] = {}  # The same, with the other pods of its Job.

    def set_failing(self, node: str, failing: bool) -> None:
        self._expire()
        if failing:
            self._failing.add(node)
        else:
            self._failing.discard(node)

    def record(self, node: str, *, own_fault: bool) -> None:
        self._evicted[node] = self._clock.now()
        if own_fault:
            self._failed[node] = self._clock.now()

    def allows(self, node: str) -> bool:
        self._expire()
        limit = self._limit()
        wide = len(self._failing | self._failed.keys()) > limit
        return not wide or node in self._evicted or len(self._evicted) < limit

    def _limit(self) -> int:
        return max(_LEAST_NODES, self._cluster_size() * self.percent // 100)

    def _expire(self) -> None:
        """Nothing expires while the fault is wide, or a long one would evict share after share."""
        since = self._clock.now() - WINDOW_SECONDS
        if min(self._evicted.values(), default=since) < since and (
            len(self._failing) <= self._limit()
        ):
            self._failed = {node: at for node, at in self._failed.items() if at >= since}
            self._evicted = {node: at for node, at in self._evicted.items() if at >= since}
