"""Clears the controller's Unreachable finding when a peer answers, or after 60 s with no outage."""

from collections.abc import Iterable, Mapping

from dra_driver.fabric.api import HAS_WORKED, WORKING, ProbeFault, State
from dra_driver.fabric.probe.pinger import ProbeResult

LAPSE_SECONDS = 60.0  # Longer than a restart of the agent or of its prober.


class ReachabilityState:
    """ReachabilityState is one NIC's accepted finding, and the peers that it has ever reached."""

    def __init__(self, now: float, finding: ProbeFault | None = None) -> None:
        """`finding` is the one that an earlier agent had accepted."""
        self.finding = finding
        self._cut_off_at = now
        self._worked: set[str] = set()

    def recall(self, paths: Mapping[str, State]) -> None:
        self._worked |= {peer for peer, state in paths.items() if state in HAS_WORKED}

    def update(self, result: ProbeResult, proposed: ProbeFault | None, now: float) -> None:
        """`result` is empty while the NIC is not probed, or its prober sends nothing."""
        if result.outage_id:
            self._cut_off_at = now
        # A finding about an outage that has ended is stale, and is ignored.
        current = {result.outage_id, self.finding.outage_id if self.finding else ""} - {""}
        self.finding = proposed if proposed and proposed.outage_id in current else None
        if result.reached or now - self._cut_off_at > LAPSE_SECONDS:
            self.finding = None

    def paths(self, result: ProbeResult, peers: Iterable[str]) -> dict[str, State]:
        states, found = result.states, {}
        self._worked |= {peer for peer, state in states.items() if state in WORKING}
        for peer in peers:
            if peer in self._worked:
                found[peer] = states.get(peer, State.IDLE)
            elif peer in states:
                found[peer] = State.NEVER
        self._worked &= found.keys()
        return found
