"""Keeps the controller's ProbeFault only for as long as the node's own probes agree with it."""

from collections.abc import Mapping

from dra_driver.fabric.api import HAS_WORKED, PACKET_LOSS, WORKING, ProbeFault, State
from dra_driver.fabric.probe import packets
from dra_driver.fabric.probe.pinger import ProbeResult

LAPSE_SECONDS = 60.0  # Longer than a restart of the agent or of its prober.


class ReachabilityState:
    """ReachabilityState is one NIC's accepted finding, and the peers that it has ever reached."""

    def __init__(self, now: float, finding: ProbeFault | None = None) -> None:
        """`finding` is the one that an earlier agent had accepted."""
        self.finding = finding
        self._failing_at = now
        self._worked: set[str] = set()
        self._recalled = False
        self._own_host = ""
        self._hosts: dict[str, str] = {}

    def recall(self, paths: Mapping[str, State]) -> None:
        """Takes over what an earlier agent reported. Only the first paths that it gets count."""
        if paths and not self._recalled:
            self._worked |= {peer for peer, state in paths.items() if state in HAS_WORKED}
            self._recalled = True

    def forget_paths(self) -> None:
        """A path that worked from another switch, or another address, is not this one."""
        self._worked, self._recalled = set(), True

    def update(self, result: ProbeResult, proposed: ProbeFault | None, now: float) -> None:
        """`result` is empty while the NIC is not probed, or its prober sends nothing."""
        if result.outage_id or result.loss_id:
            self._failing_at = now
        # A finding about an outage or a loss that has ended is stale, and is ignored.
        accepted = self.finding.outage_id if self.finding else ""
        current = {result.outage_id, result.loss_id, accepted} - {""}
        found = proposed if proposed and proposed.outage_id in current else None
        works = result.clean if found and found.reason == PACKET_LOSS else result.reached
        self.finding = None if works or now - self._failing_at > LAPSE_SECONDS else found

    def paths(self, result: ProbeResult, peers: Mapping[str, str]) -> dict[str, State]:
        self._follow_hosts(result.address, peers)
        states, found = result.states, {}
        self._worked |= {peer for peer, state in states.items() if state in WORKING}
        for peer in peers:
            if peer in self._worked:
                found[peer] = states.get(peer, State.IDLE)
            elif peer in states:
                found[peer] = State.NEVER
        self._worked &= found.keys()
        return found

    def _follow_hosts(self, address: str, peers: Mapping[str, str]) -> None:
        own = packets.host_of(address) or self._own_host
        if self._own_host not in ("", own):
            self.forget_paths()
        hosts = {
            peer: packets.host_of(text) or self._hosts.get(peer, "") for peer, text in peers.items()
        }
        self._worked -= {
            n for n, host in hosts.items() if self._hosts.get(n) not in (None, "", host)
        }
        self._own_host, self._hosts = own, hosts
