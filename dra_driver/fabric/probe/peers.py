"""Chooses which NICs probe each other. Each gets a few peers, however large the cluster is.

The NICs of a rail form two rings. The near one keeps each subnet's and each leaf's NICs together.
The far one is shuffled, so that it crosses spines and routers. Both follow a hash of the node's
name, so a new node disturbs only its neighbours. A NIC probes its neighbours in both rings, and
beyond a neighbour that cannot answer, the next NIC that can. A pod's own address takes a place
of its own in the rings.
"""

import bisect
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from dra_driver.fabric.api import POD, Nic, node_of

INFINIBAND = "ib:"  # The prefix of an InfiniBand network's name. Other names are IP subnets.

Rail = tuple[str, str]  # A family and a rail.
_Entry = tuple[str, str, int, str]  # A sort key, which ends in the NIC's ID.


def family(network: str) -> str:
    """Returns what two NICs must have in common to exchange a datagram at all."""
    return network if network.startswith(INFINIBAND) else "IPv6" if ":" in network else "IPv4"


def rail_of(nic: Nic) -> Rail | None:
    """Returns the set of NICs among which this one gets its peers."""
    return (family(nic.network), nic.rail) if nic.network and nic.rail else None


def leaf_of(nic: Nic) -> str:
    return nic.neighbour.id if nic.neighbour else ""


def shuffle_key(text: str) -> int:
    """Mixes the CRC, which alone would keep names that differ in one digit in a pattern."""
    value = zlib.crc32(text.encode()) * 0x9E3779B97F4A7C15 % 2**64
    return (value ^ value >> 32) * 0xD6E8FEB86659FD93 % 2**64


class _Ring:
    def __init__(self) -> None:
        self.everyone: list[_Entry] = []
        self.live: list[_Entry] = []

    def add(self, entry: _Entry, live: bool) -> None:
        for entries in (self.everyone, self.live)[: 1 + live]:
            bisect.insort(entries, entry)

    def remove(self, entry: _Entry, live: bool) -> None:
        for entries in (self.everyone, self.live)[: 1 + live]:
            del entries[bisect.bisect_left(entries, entry)]

    def neighbours(self, entry: _Entry) -> Iterator[str]:
        """Steps over another address of the entry's own node."""
        node = node_of(entry[-1])
        for entries in filter(None, (self.everyone, self.live)):
            before, after = bisect.bisect_left(entries, entry), bisect.bisect_right(entries, entry)
            for index, step in ((before - 1, -1), (after, 1)):
                name = entries[index % len(entries)][-1]
                yield entries[(index + step) % len(entries)][-1] if node_of(name) == node else name

    def outwards(self, entry: _Entry, step: int) -> Iterator[str]:
        everyone = self.everyone
        start = (
            bisect.bisect_right(everyone, entry)
            if step > 0
            else bisect.bisect_left(everyone, entry) - 1
        )
        return (everyone[(start + step * n) % len(everyone)][-1] for n in range(len(everyone)))


class _Place(NamedTuple):
    rail: Rail
    entries: tuple[_Entry, _Entry]
    live: bool


class Mesh:
    """Mesh keeps the rings. A change costs about as much as the number of NICs that it affects."""

    def __init__(self) -> None:
        self._rings: dict[Rail, tuple[_Ring, _Ring]] = defaultdict(lambda: (_Ring(), _Ring()))
        self._places: dict[str, _Place] = {}
        self._disturbed: list[_Place] = []

    def put(self, name: str, nic: Nic, live: bool) -> None:
        """Call this when a NIC's address, network, leaf or liveness changes, or it has gone."""
        if old := self._places.pop(name, None):
            for ring, entry in zip(self._rings[old.rail], old.entries, strict=True):
                ring.remove(entry, old.live)
            self._disturbed.append(old)
        if rail := rail_of(nic):
            owner = node_of(name) + POD * name.endswith(POD)
            near = nic.network, leaf_of(nic), shuffle_key(f"near {owner}"), name
            far = "", "", shuffle_key(f"far {owner}"), name
            place = self._places[name] = _Place(rail, (near, far), live)
            for ring, entry in zip(self._rings[rail], place.entries, strict=True):
                ring.add(entry, live)
            self._disturbed.append(place)

    def is_live(self, name: str) -> bool:
        return name in self._places and self._places[name].live

    def live(self, rail: Rail) -> list[str]:
        """Returns the rail's live NICs, shuffled."""
        return [entry[-1] for entry in self._rings[rail][1].live]

    def peers(self, name: str) -> set[str]:
        if not (place := self._places.get(name)):
            return set()
        (near, far), node = self._rings[place.rail], node_of(name)
        found = {*near.neighbours(place.entries[0]), *far.neighbours(place.entries[1])}
        return {each for each in found if node_of(each) != node}

    def take_disturbed(self) -> Collection[str]:
        """Returns the NICs whose peers may have changed since the last call."""
        disturbed, self._disturbed = self._disturbed, []
        if 4 * len(disturbed) > len(self._places):
            return list(self._places)
        found = {place.entries[0][-1] for place in disturbed}
        for side, step in ((0, 1), (0, -1), (1, 1), (1, -1)):
            passed: set[tuple[Rail, str]] = set()
            for place in disturbed:
                live = 0  # The second live NIC may have stepped over the first.
                for name in self._rings[place.rail][side].outwards(place.entries[side], step):
                    found.add(name)
                    live += self.is_live(name)
                    if live == 2 or (not live and (place.rail, name) in passed):
                        break
                    if not live:
                        passed.add((place.rail, name))
        return found
