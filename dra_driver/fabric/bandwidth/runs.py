"""The bandwidth tests that are under way, and the orders that they put in each node's spec."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dra_driver.fabric.api import (
    BandwidthResult,
    BandwidthTest,
    Nic,
    ProbeFault,
    device_in,
    node_of,
)
from dra_driver.fabric.bandwidth.confirmation import Series

_SILENT = "its node or its partner's did not answer in time: check the agents there"


@dataclass
class Run:
    """Run is one series of tests, which has its leaf and its NICs' nodes to itself."""

    nics: Sequence[str]  # The NIC that it is about, and then the partners.
    series: Series
    test: str = ""
    orders: dict[str, BandwidthTest] = field(default_factory=dict)  # by NIC
    deadline: float = 0
    fault: ProbeFault | None = None
    problem: str = ""


class Runs:
    """Runs adds to `changed` each node whose orders have changed."""

    def __init__(self, term: str, nics: Mapping[str, Nic], seconds: float) -> None:
        """Each test's name starts with `term`, and it may take `seconds`."""
        self.by_leaf: dict[str, Run] = {}
        self.changed: set[str] = set()
        self._nics, self._seconds = nics, seconds
        self._names = (f"{term}-{number}" for number in itertools.count(1))

    @property
    def nodes(self) -> set[str]:
        return {node_of(name) for run in self.by_leaf.values() for name in run.nics}

    def orders(self, node: str) -> dict[str, BandwidthTest]:
        return {
            run.test: order
            for run in self.by_leaf.values()
            for name, order in run.orders.items()
            if node_of(name) == node
        }

    def start(self, leaf: str, run: Run, now: float) -> None:
        self.by_leaf[leaf] = run
        self._order(run, next(run.series), now)

    def advance(self, now: float) -> list[Run]:
        """Returns the runs that have ended."""
        ended = [leaf for leaf, run in self.by_leaf.items() if not self._goes_on(run, now)]
        for leaf in ended:
            self.changed.update(map(node_of, self.by_leaf[leaf].orders))
        return [self.by_leaf.pop(leaf) for leaf in ended]

    def _goes_on(self, run: Run, now: float) -> bool:
        results = {name: self._result(name, run.test) for name in run.orders}
        for name, each in results.items():
            if each and each.problem:
                run.problem = f"on {name}, {each.problem}"
                return False
        one, other = results.values()
        if not (one and other):
            run.problem = _SILENT * (now >= run.deadline)
            return not run.problem
        # Each direction is taken from the node that measured it, which is the sender.
        result = one._replace(received=other.sent, starved=one.starved or other.starved)
        try:
            self._order(run, run.series.send(result), now)
        except StopIteration as end:
            run.fault = end.value
            return False
        return True

    def _result(self, name: str, test: str) -> BandwidthResult | None:
        bandwidth = self._nics.get(name, Nic()).bandwidth
        return next((r for r in (bandwidth.results if bandwidth else ()) if r.test == test), None)

    def _order(self, run: Run, pair: tuple[str, str], now: float) -> None:
        self.changed.update(map(node_of, [*run.orders, *pair]))
        run.test, run.deadline, secret = (
            next(self._names),
            now + self._seconds,
            secrets.token_hex(8),
        )
        at = {name: self._nics.get(name, Nic()).address for name in pair}
        run.orders = {
            own: BandwidthTest(device_in(own), at[own], peer, at[peer], secret, own == pair[0])
            for own, peer in (pair, pair[::-1])
        }
