"""Finds the NICs whose lossless settings differ from those of most of their fabric."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from dra_driver.fabric.api import WORKING, Nic, device_in, nic_id, node_of, without_pod
from dra_driver.fabric.probe.peers import Rail, rail_of

SEPARATOR = ", "  # A NIC's `qos` has its PFC, and then its DSCP map if that is known.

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
            with_maps = {qos: qos for qos in groups if SEPARATOR in qos}
            for compared in (with_maps, {qos: qos.partition(SEPARATOR)[0] for qos in groups}):
                for name, usual in self._minority(groups, compared):
                    odd[node_of(name)][device_in(name)] = usual
        self._odd = dict(odd)
        return {node for node in before.keys() | odd.keys() if before.get(node) != odd.get(node)}

    def _minority(
        self, groups: Mapping[str, set[str]], compared: Mapping[str, str]
    ) -> Iterator[tuple[str, str]]:
        """`compared` has the part that counts of each group's settings."""
        counts = Counter[str]()
        for qos, part in compared.items():
            counts[part] += len(groups[qos])
        usual, most = max(counts.items(), key=lambda each: each[1], default=("", 0))
        if most < max(_LEAST_NICS, _CLEAR_SHARE * counts.total()):
            return
        for name in (n for qos, part in compared.items() if part != usual for n in groups[qos]):
            # A cluster can have two fabrics that are not connected, each with its own design.
            reached = (peer for peer, s in self._nic(name).paths.items() if s in WORKING)
            if any(compared.get(self._nic(without_pod(peer)).qos) == usual for peer in reached):
                yield name, usual

    def _nic(self, name: str) -> Nic:
        return self._nodes.get(node_of(name), {}).get(device_in(name), Nic())
