"""Leaves in fabric.json what the monitor, doctor and the next agent need to know of the fabric."""

from collections.abc import Collection, Mapping

from dra_driver.agent.state_files import FabricCache, NeighbourEntry, SmallMtu, StateFiles
from dra_driver.fabric.api import Nic, ProbeFault, ProbeSpec, State
from dra_driver.fabric.probe import packets

_NO_PEERS = (
    "no NIC has been given peers: check that the controller runs, and another node's agent. "
    "The mode device-plugin has no controller, so use `kubectl rdma check` there"
)


class SavedResults:
    """SavedResults only sets the file's value. Another loop writes it to disk."""

    def __init__(self, files: StateFiles, boot: str) -> None:
        self.latest = FabricCache()  # What this agent saved last.
        self._files = files
        self._boot = boot
        self._small_mtus: dict[str, SmallMtu] = {}

    @property
    def stored(self) -> FabricCache:
        """Returns the file's value, which an earlier agent may have written."""
        return self._files.fabric_cache(self._boot)

    def load(self) -> FabricCache:
        self._files.fabric.load()
        return self.stored

    def compare_mtus(self, nics: Mapping[str, Nic], spec: ProbeSpec, *, off: bool) -> None:
        """Finds the NICs whose MTU is below their peers'. A prober's restart changes nothing."""
        before, self._small_mtus = self._small_mtus, {}
        for name, nic in nics.items():
            if own := packets.address(nic.address):
                if own.mtu < (usual := _usual_mtu(spec.peers.get(name, {}).values())):
                    self._small_mtus[name] = SmallMtu(own.mtu, usual)
            elif name in before and not off:
                self._small_mtus[name] = before[name]

    def save(
        self,
        nics: Mapping[str, Nic],
        spec: ProbeSpec,
        neighbours: Mapping[str, NeighbourEntry],
        faults: Mapping[str, ProbeFault],
        *,
        off: str,
        settled: bool,
    ) -> None:
        """`off` says why nothing is probed. Until `settled`, the RdmaNode has not been read."""
        lonely = any(nic.address for nic in nics.values()) and not spec.peers
        slow = {name: fault for name, nic in nics.items() if (fault := nic.bandwidth_fault)}
        self.latest = FabricCache(
            boot=self._boot,
            neighbours=neighbours,
            faults=faults,
            bandwidth_faults=slow if settled else self.stored.bandwidth_faults,
            off=off or _NO_PEERS * lonely,
            unprobed={
                name: _why_unprobed(nic, has_peers=bool(spec.peers.get(name)))
                for name, nic in nics.items()
                if nic.rail
            },
            arp_flux=tuple(name for name in faults if nics[name].arp_flux),
            small_mtus=self._small_mtus,
        )
        self._files.fabric.set(self.latest)


def _usual_mtu(addresses: Collection[str]) -> int:
    """Returns the largest MTU that over half of these peers have, or 0 if there are none."""
    mtus = sorted(peer.mtu for peer in map(packets.address, addresses) if peer)
    return mtus[(len(mtus) - 1) // 2] if mtus else 0


def _why_unprobed(nic: Nic, *, has_peers: bool) -> str:
    """A prober that is open, and has sent nothing, has shown nothing about its NIC."""
    if nic.unprobed or any(state is not State.IDLE for state in nic.paths.values()):
        return nic.unprobed
    if has_peers:
        return "no probe could be sent to any of its peers: see `kubectl rdma fabric -o wide`"
    return "it has no peer: it needs a probed NIC of another node, on its network"
