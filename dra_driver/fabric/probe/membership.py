"""The cluster's probed NICs as the controller knows them, and which of them can answer."""

import math
from collections import Counter
from collections.abc import Collection

from dra_driver.fabric.api import BROKEN, WORKING, Nic, RdmaNodeStatus, nic_id, node_of
from dra_driver.fabric.probe import peers
from dra_driver.fabric.probe.components import Components
from dra_driver.fabric.probe.peers import Mesh, Rail

_SILENT_SECONDS = 5.0  # By then a NIC whose agent runs has reported a lost path from its own end.
_SECONDS_PER_NIC = 4e-5  # A large rail's components are found less often, to bound the CPU time.


class Membership:
    """Membership keeps the mesh current. A NIC is live unless it is known to give no answers."""

    def __init__(self, faulty: Collection[str]) -> None:
        self.statuses: dict[str, RdmaNodeStatus] = {}
        self.nics: dict[str, Nic] = {}
        self.absent: set[str] = set()  # The nodes whose kubelet has stopped reporting.
        self.mesh = Mesh()
        self.versions: Counter[Rail] = Counter()  # Counts the changes to each rail.
        self.compute_nics = 0
        self._faulty = faulty
        self._silent: set[str] = set()
        self._disputed: dict[str, float] = {}  # When each will count as silent.
        self._recheck: set[str] = set()
        self._components: dict[tuple[Rail, str], tuple[Components, int, float]] = {}

    @property
    def due(self) -> float:
        return min(self._disputed.values(), default=math.inf)

    def observe(self, node: str, status: RdmaNodeStatus | None, present: bool) -> list[str]:
        """Returns the NICs that have changed."""
        before = self.statuses.pop(node, RdmaNodeStatus())
        if status:
            self.statuses[node] = status
        after, moved = status or RdmaNodeStatus(), present == (node in self.absent)
        (self.absent.discard if present or not status else self.absent.add)(node)
        self.compute_nics += _rails(after) - _rails(before)
        old, new, changed = before.endpoints, after.endpoints, []
        for device in sorted(old.keys() | new.keys()):
            if moved or old.get(device) != new.get(device):
                changed.append(name := nic_id(node, device))
                self._update(name, old.get(device, Nic()), new.get(device))
        return changed

    def step(self, now: float) -> None:
        recheck, self._recheck = self._recheck, set()
        for name in sorted(recheck):
            if not self._is_disputed(name):
                self._disputed.pop(name, None)
                self._silent.discard(name)
                self.refresh(name)
            elif name not in self._silent:
                self._disputed.setdefault(name, now + _SILENT_SECONDS)
        for name in [name for name, due in self._disputed.items() if now >= due]:
            del self._disputed[name]
            self._silent.add(name)
            self.refresh(name)

    def refresh(self, name: str, *, moved: bool = False) -> None:
        """Call this when a NIC has become faulty, or is no longer."""
        nic = self.nics.get(name, Nic())
        dead = name in self._faulty or name in self._silent or node_of(name) in self.absent
        live = bool(nic.address) and not dead
        if moved or live != self.mesh.is_live(name):
            self.mesh.put(name, nic, live)
            self._touch(nic)

    def components(self, rail: Rail, reason: str, now: float) -> Components | None:
        """Returns None if they are out of date, and it is too soon to find them again."""
        found, version, at = self._components.get((rail, reason), (None, -1, -math.inf))
        if version != self.versions[rail] and now != at:  # No status changes within one step.
            if found and now < at + _SECONDS_PER_NIC * len(found.of):
                return None
            found = Components(self.mesh.live(rail), self.nics, reason)
            self._components[rail, reason] = found, self.versions[rail], now
        return found

    def forget_components(self) -> None:
        self._components.clear()

    def _update(self, name: str, old: Nic, new: Nic | None) -> None:
        if new:
            self.nics[name] = new
        else:
            del self.nics[name]
            new = Nic()
        if old.address != new.address:
            self._silent.discard(name)
            self._disputed.pop(name, None)
        self._touch(old)
        self._touch(new)
        self.refresh(name, moved=_place(old) != _place(new))
        broken = [p for each in (old, new) for p, state in each.paths.items() if state in BROKEN]
        if broken or name in self._silent or name in self._disputed:
            self._recheck.update(broken, [name])

    def _touch(self, nic: Nic) -> None:
        if rail := peers.rail_of(nic):
            self.versions[rail] += 1

    def _is_disputed(self, name: str) -> bool:
        """Returns whether its peers report paths as lost that it does not, as if its agent died."""
        nic, against, vouching = self.nics.get(name, Nic()), 0, 0
        for peer in self.mesh.peers(name):
            other = self.nics[peer]
            state = None if other.outage_id else other.paths.get(name)
            against += state in BROKEN and nic.paths.get(peer) not in BROKEN
            vouching += state in WORKING
        return against >= max(1, vouching) and not nic.outage_id


def _place(nic: Nic) -> tuple[str, ...]:
    return nic.address, nic.network, nic.rail, peers.leaf_of(nic)


def _rails(status: RdmaNodeStatus) -> int:
    return sum(bool(nic.rail) for nic in status.nics.values())
