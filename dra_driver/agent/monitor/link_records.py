"""Records each link's drops and errors, and keeps its faults until it has been steady."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

from dra_driver.health import error_history
from dra_driver.health.link_history import LinkHistory
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.discovery import Host
from dra_driver.host.nic_history import NodeHistory
from dra_driver.model import DeviceState, Reason
from dra_driver.runtime.clock import Clock

_MOVE_SECONDS = 60.0  # By then a moved link is back on the host, and its drops have been counted.


class LinkRecords:
    """LinkRecords holds the state that the pure checks cannot: what each link did before."""

    def __init__(self, host: Host, clock: Clock) -> None:
        self._host = host
        self._clock = clock
        self._histories: dict[str, LinkHistory] = defaultdict(LinkHistory)
        self._reads = BlockingReads[dict[str, int]]()
        self._totals: dict[str, Mapping[str, int]] = {}
        self._moved_until: dict[str, float] = {}

    def note_moved(self, names: Iterable[str]) -> None:
        """A move into a pod or out of it takes the link down, and so can the pod."""
        self._moved_until.update(dict.fromkeys(names, self._clock.now() + _MOVE_SECONDS))

    def forget(self, name: str) -> None:
        self._moved_until.pop(name, None)
        self._histories.pop(name, None)
        self._totals.pop(name, None)

    def count_errors(self, states: Iterable[DeviceState], history: NodeHistory, due: bool) -> None:
        """Notes each rise of an error counter. Unless `due`, reads only new or retrained links."""
        jobs = {
            name: partial(self._host.read_errors, state.device, error_history.limits_of(state))
            for state in states
            if state.link.active and (name := state.device.name) in history.records
            if due or name not in self._totals
        }
        for name, totals in self._reads.run(jobs).items():
            if record := history.records.get(name):
                before = self._totals.get(name, {})
                error_history.note_errors(record, before, totals, self._clock.wall())
                self._totals[name] = totals

    def observe(self, state: DeviceState, history: NodeHistory, *, moving: bool) -> DeviceState:
        """Takes a checked device, and adds Flapping or the fault that it is recovering from."""
        name, now = state.device.name, self._clock.now()
        link = self._histories[name]
        if moving:
            link.excuse_drops()
        lasting = link.observe(state.link, state.conditions, now)
        cordoned = state.conditions.find(Reason.CORDONED)
        if link.dropped or cordoned or not state.link.active:
            self._totals.pop(name, None)  # A link counts errors while it trains, which is no fault.
        deliberate = cordoned or state.link.switched_off or now < self._moved_until.get(name, 0)
        certain = link.dropped and not link.carrier_only
        if certain and not deliberate and (record := history.records.get(name)):
            error_history.note_drop(record, self._clock.wall())
        return state.with_conditions([*state.conditions, lasting]) if lasting else state
