"""Finds the NICs whose lossless settings differ from those of most of their fabric."""

from collections import defaultdict
from collections.abc import Mapping

from dra_driver.fabric.api import WORKING, Nic, nic_id, without_pod
from dra_driver.fabric.probe.peers import Rail, rail_of

_STEP_SECONDS = 10.0
_LEAST_NICS, _CLEAR_SHARE = 3, 0.75


class UsualQos:
    """UsualQos counts each rail's settings as statuses arrive, and visits only the minority."""

    def __init__(self) -> None:
        self._nodes: dict[str, Mapping[str, Nic]] = {}
        self._groups: dict[Rail, dict[str, set[str]]] = defaultdict(dict)  # NIC IDs by settings
        self._odd: dict[str, dict[str, str]] = {}
        self._changed, self._due = False, 0.0

    def of(self, node: str) -> Mapping[str, str]:
        """Returns what the fabric has, for each of the node's devices that differs from it."""
        return self._odd.get(node, {})

    def observe(self, node: str, nics: Mapping[str, Nic]) -> None:
        for device, nic in self._nodes.pop(node, {}).items():
            if nic.qos and (rail := rail_of(nic)):
                groups, self._changed = self._groups[rail], True
                groups[nic.qos].remove(nic_id(node, device))
                if not groups[nic.qos]:
                    del groups[nic.qos]
                if not groups:
                    del self._groups[rail]
        for device, nic in nics.items():
            if nic.qos and (rail := rail_of(nic)):
                self._nodes[node], self._changed = nics, True
                self._groups[rail].setdefault(nic.qos, set()).add(nic_id(node, device))

    def step(self, now: float) -> set[str]:
        """Returns the nodes for which `of` has changed."""
        if not self._changed or now < self._due:
            return set()
        self._changed, self._due = False, now + _STEP_SECONDS
        before, odd = self._odd, defaultdict[str, dict[str, str]](dict)
        for groups in self._groups.values():
            usual, most = max(groups.items(), key=lambda group: len(group[1]))
            if len(most) < max(_LEAST_NICS, _CLEAR_SHARE * sum(map(len, groups.values()))):
                continue
            for name in (name for qos, names in groups.items() if qos != usual for name in names):
                node, _, device = name.partition("/")
                if self._reaches(self._nodes[node][device], most):
                    odd[node][device] = usual
        self._odd = dict(odd)
        return {node for node in before.keys() | odd.keys() if before.get(node) != odd.get(node)}

    @staticmethod
    def _reaches(nic: Nic, others: set[str]) -> bool:
        """A cluster can have two fabrics that are not connected, each with its own design."""
        return any(s in WORKING and without_pod(peer) in others for peer, s in nic.paths.items())
