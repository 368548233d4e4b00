"""Limits how often a node writes its RdmaNode, so that a sick fabric cannot flood the API server.

It is a token bucket. News that can withhold a NIC, or bring one back, may empty it. The states of
single paths and the results of tests use only the first few tokens, so they never delay that news.
No write waits for more than one interval, however many went before it.
"""

import math

from dra_driver.fabric.api import RdmaNodeStatus

_INTERVAL_SECONDS = 6.0
_BURST, _MINOR_BURST = 30, 6


class WriteBudget:
    """WriteBudget allows a burst of writes, and then one in 6 s."""

    def __init__(self) -> None:
        self._full_at = self._written_at = -math.inf

    def wait(self, stored: RdmaNodeStatus, new: RdmaNodeStatus, now: float) -> float:
        """Returns the seconds until `new` may be written. A test's result never waits."""
        for name, results in new.test_results.items():
            if results.keys() - stored.test_results.get(name, {}).keys():
                return 0
        if _bandwidth_tests(new) - _bandwidth_tests(stored):
            return 0
        due = self._full_at - (_burst(stored, new) - 1) * _INTERVAL_SECONDS
        return max(0, min(due, self._written_at + _INTERVAL_SECONDS) - now)

    def spend(self, stored: RdmaNodeStatus, new: RdmaNodeStatus, now: float) -> None:
        most = now + _burst(stored, new) * _INTERVAL_SECONDS
        self._full_at = max(self._full_at, min(max(self._full_at, now) + _INTERVAL_SECONDS, most))
        self._written_at = now


def _burst(stored: RdmaNodeStatus, new: RdmaNodeStatus) -> int:
    return _MINOR_BURST if _major(stored) == _major(new) else _BURST


def _major(status: RdmaNodeStatus) -> object:
    return status.mode, {
        name: (nic._replace(paths={}, lost_flows={}, bandwidth=None), nic.bandwidth_fault)
        for name, nic in status.endpoints.items()
    }


def _bandwidth_tests(status: RdmaNodeStatus) -> set[str]:
    tested = (nic.bandwidth for nic in status.nics.values() if nic.bandwidth)
    return {result.test for each in tested for result in each.results}
