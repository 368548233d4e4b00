"""Divides a rail into its connected components: the sets of NICs that reach each other.

A sound rail is one component. A split fabric has several, and a NIC that reaches none of its peers
is one by itself. Such a NIC may only have lost the component that its peers are in.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from dra_driver.fabric.api import PACKET_LOSS, POD, WORKING, Nic, State, node_of
from dra_driver.fabric.probe import peers

_CLEAN = WORKING - {State.LOSSY}


class Components:
    """Components is one rail at one moment. For packet loss, only clean paths connect NICs."""

    def __init__(self, names: Sequence[str], nics: Mapping[str, Nic], reason: str) -> None:
        lossless = reason == PACKET_LOSS
        good = _CLEAN if lossless else WORKING
        agreeing = good | {None, State.IDLE}
        parents = {
            name: name
            for name in names
            if not (nics[name].outage_id or (lossless and nics[name].loss_id))
        }

        def root(name: str) -> str:
            while (parent := parents[name]) != name:
                parents[name] = name = parents[parent]
            return name

        for name in parents:
            for peer, state in nics[name].paths.items():
                if state in good and peer in parents and nics[peer].paths.get(name) in agreeing:
                    parents[root(peer)] = root(name)
        members: dict[str, list[str]] = defaultdict(list)
        self.on_leaf: dict[str, list[str]] = defaultdict(list)
        self.of: dict[str, list[str]] = {}
        for name in names:
            self.of[name] = own = members[root(name) if name in parents else name]
            own.append(name)
            self.on_leaf[peers.leaf_of(nics[name])].append(name)
        self.all = sorted(members.values(), key=len, reverse=True)
        self.on_node = {node_of(name): name for name in names if not name.endswith(POD)}
        self.largest_in = {nics[n].network: each for each in reversed(self.all) for n in each}
