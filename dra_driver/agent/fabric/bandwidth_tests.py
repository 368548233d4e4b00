"""The node's side of bandwidth tests: which NICs are idle, which test runs now, and the results."""

import logging
from collections.abc import Mapping

from dra_driver.agent.fabric.endpoints import Endpoint
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.watches import Watches
from dra_driver.fabric.api import (
    CARD_HELD,
    HELD,
    MAX_TEXT,
    POD,
    Bandwidth,
    BandwidthResult,
    BandwidthTest,
    Nic,
    ProbeFault,
    plain,
)
from dra_driver.fabric.bandwidth import rates
from dra_driver.fabric.probe.pinger import ProbeResult
from dra_driver.model import DeviceState, Reason
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

_UNPROBED = "it is not probed"
_RESTARTED = "its prober has restarted"
# The monitor gives none of these for the bounce of a netdev that moves into or out of a pod.
_LINK_CHANGES = Reason.LINK_DOWN, Reason.RECOVERING, Reason.FLAPPING, Reason.GONE


class BandwidthTests:
    """BandwidthTests runs one test at a time, and stops it as soon as its NIC is wanted."""

    def __init__(self, ledger: Ledger, watches: Watches, boot: str, clock: Clock) -> None:
        self._ledger, self._watches, self._clock = ledger, watches, clock
        self._boot = boot[:8]
        self._nics: dict[str, Bandwidth] = {}
        self._busy: dict[str, str] = {}
        self._changing: set[str] = set()
        self._orders: Mapping[str, BandwidthTest] = {}
        self._ended: set[str] = set()
        self._running = ""

    def follow(
        self, orders: Mapping[str, BandwidthTest], found: Mapping[str, Endpoint], snapshot: Snapshot
    ) -> None:
        """Takes the tests that the RdmaNode asks for, and chooses the one to run."""
        held = [
            each.device for each in filter(None, map(snapshot.states.get, self._held(snapshot)))
        ]
        # The ports of a card share its PCIe link, so a test would slow the job and be slowed by it.
        cards = {device.card: CARD_HELD for device in held}
        wanted = {device.function_name: HELD for device in held}
        self._busy = {
            name: (each.unprobed and _UNPROBED)
            or wanted.get(name)
            or cards.get(each.device.card)
            or _why_unfit(each)
            for name, each in found.items()
            if not name.endswith(POD)
        }
        self._orders = orders
        self._ended &= orders.keys()
        for name, test in orders.items():
            if busy := self._busy.get(test.device, _UNPROBED):
                self._end(name, BandwidthResult(problem=busy))
        if self._running not in (waiting := orders.keys() - self._ended):
            self._running = min(waiting, default="")

    def running(self, device: str) -> dict[str, BandwidthTest]:
        test = self._orders.get(self._running)
        return {self._running: test} if test and test.device == device else {}

    def describe(
        self,
        name: str,
        endpoint: Endpoint,
        probed: ProbeResult,
        earlier: Nic,
        fault: ProbeFault | None,
    ) -> Bandwidth | None:
        """`earlier` is the stored status, which carries the results over a restart."""
        known = self._nics.get(name) or earlier.bandwidth
        if name not in self._busy or not (endpoint.port.rail and (known or probed.address)):
            return None
        self._nics[name] = self._follow_link(name, known or Bandwidth(), endpoint.port.state)
        for test, order in self.running(name).items():
            if result := probed.bandwidth.get(test):
                self._end(test, result)
            elif order.address != probed.address:
                self._end(test, BandwidthResult(problem=probed.problem or _RESTARTED))
        found, now = self._nics[name], self._clock.wall()
        accepted = fault if fault and rates.still_slow(fault, found, now) else None
        if bool(accepted) != bool(found.fault):
            log.info("%s: %s", name, "its bandwidth is low" if accepted else "no longer slow")
        self._nics[name] = found._replace(busy=self._busy[name], fault=accepted)
        return self._nics[name]

    def _follow_link(self, name: str, known: Bandwidth, state: DeviceState) -> Bandwidth:
        changing = bool(state.conditions.find(*_LINK_CHANGES))
        began = changing and name not in self._changing
        (self._changing.add if changing else self._changing.discard)(name)
        model = _model(state) if state.link.active else known.model
        if not began and (model, self._boot) == (known.model, known.boot):
            return known
        results = known.results if model == known.model else ()
        return Bandwidth(model, self._boot, int(self._clock.wall()), "", results, known.fault)

    def _end(self, name: str, result: BandwidthResult) -> None:
        test = self._orders[name]
        if name in self._ended or not (known := self._nics.get(test.device)):
            return
        self._ended.add(name)
        if any(each.test == name for each in known.results):  # An earlier agent has run it.
            return
        at = max(int(self._clock.wall()), known.changed)
        result = result._replace(
            test=name, peer=test.peer, at=at, problem=plain(result.problem, MAX_TEXT)
        )
        self._nics[test.device] = rates.with_result(known, result)
        found = f"sent {rates.text(result.sent)} and received {rates.text(result.received)}"
        found += ", with a host short of CPU" * result.starved
        news = f"ended early, as {result.problem}" if result.problem else found
        log.info("%s: its bandwidth test with %s %s", test.device, test.peer, news)

    def _held(self, snapshot: Snapshot) -> list[str]:
        """A shared-plugin pool writes no grants, so any pod that asks for it holds all its NICs."""
        pooled = [(n, p.resource_name) for n, each in snapshot.states.items() for p in each.pools]
        if pooled and (pods := self._watches.pods()) is not None:
            asked = {name for pod in pods.values() if not pod.finished for name in pod.resources}
            pooled = [(name, resource) for name, resource in pooled if resource in asked]
        return [*self._ledger.held(), *(name for name, _ in pooled)]


def _why_unfit(endpoint: Endpoint) -> str:
    """A NIC with another fault would be slow for a known cause, and a poor partner."""
    for each in endpoint.port.state.conditions:
        if each.reason is not Reason.LOW_BANDWIDTH and (each.withholds or each.rule.affects_pods):
            return f"it has the condition {each.reason}"
    return ""


def _model(state: DeviceState) -> str:
    attributes = state.device.attributes
    chip = ":".join(str(attributes[key]) for key in ("vendorID", "deviceID") if attributes.get(key))
    return plain(f"{chip or attributes.get('driver', '')} at {state.link.rate_gbps:g} Gb/s")
