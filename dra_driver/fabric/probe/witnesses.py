"""Chooses the NICs against which a suspect is tested, and weighs what the test shows.

The suspect's own peers prove little, since a split fabric can put them all on its far side. So the
witnesses are other NICs, and the suspect also probes a member of every other component.
"""

import itertools
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dra_driver.fabric.api import (
    HAS_WORKED,
    PACKET_LOSS,
    POD,
    WORKING,
    Nic,
    PathStats,
    StatsByPeer,
    node_of,
)
from dra_driver.fabric.probe import peers
from dra_driver.fabric.probe.components import Components

_WITNESSES, _CANDIDATES = 4, 32
_SAMPLED = 8  # Statuses lag, so a sample also looks for a split that they do not show yet.
_ENOUGH_LEAF_MATES = 4
_MOST_COMPONENTS = 64
# A path is clean if it loses under 3% of a test's probes, and lossy if it loses 8% or more.
_CLEAN_LOSS, _LOSSY_LOSS, _ENOUGH_ROUNDS = 0.03, 0.08, 20

Results = Mapping[str, StatsByPeer]  # by the NIC that sent the probes


class Proof(NamedTuple):
    witnesses: tuple[str, str]
    percent: int = 0


@dataclass(frozen=True)
class Suspect:
    """Suspect is one NIC, seen against its rail. `seed` varies the choices between attempts."""

    name: str
    nics: Mapping[str, Nic]
    components: Components
    seed: int

    def witnesses(self, siblings: Iterable[Nic], busy: Collection[str]) -> list[str]:
        """Returns working NICs that it should reach, on different nodes. Its peers come last."""
        nic, home = self.nics[self.name], max(self._expected(siblings), key=len, default=[])
        by_node = {node_of(self.name): self.name}
        for name in sorted(self._sample(home, _CANDIDATES), key=nic.paths.__contains__):
            if len(home) > 1 and node_of(name) not in busy:
                by_node.setdefault(node_of(name), name)
        return list(by_node.values())[1 : 1 + _WITNESSES]

    def first_targets(self) -> list[str]:
        """Returns some more NICs for it to probe. They need only answer."""
        if mates := self._leaf_mates():
            return self._sample(mates, _SAMPLED)
        return self._sample(self.components.all[0], _SAMPLED)

    def untried(
        self, tried: Collection[str], exempt: Callable[[str], bool] = lambda _: False
    ) -> list[str] | None:
        """Returns members of the components that it has not probed, or None if they are too many.

        Where its leaf is known, the NICs beside it stand for all: no split can come between them.
        """
        if self._leaf_mates():
            return []
        if len(self.components.all) > _MOST_COMPONENTS:
            return None
        covered = {id(self.components.of.get(name)) for name in (self.name, *tried)}
        others = (each for each in self.components.all if id(each) not in covered)
        # Two members, since one may have a frozen prober.
        return [name for each in others for name in self._sample(each, 2) if not exempt(name)]

    def _leaf_mates(self) -> list[str]:
        mates = self._beside()
        return mates if len(mates) >= _ENOUGH_LEAF_MATES else []

    def _beside(self) -> list[str]:
        nic = self.nics[self.name]
        routed = any(self.nics[peer].network != nic.network for peer in self._past_peers())
        return [
            name
            for name in (
                self.components.on_leaf.get(peers.leaf_of(nic), ()) if nic.neighbour else ()
            )
            if self._is_elsewhere(name)
            if routed or self.nics[name].network == nic.network
        ]

    def _past_peers(self) -> list[str]:
        paths = self.nics[self.name].paths
        return [peer for peer in paths if paths[peer] in HAS_WORKED and peer in self.nics]

    def _expected(self, siblings: Iterable[Nic]) -> Iterable[list[str]]:
        """Yields the components that it should reach. Two separate fabrics can look alike."""
        nic, components, past = self.nics[self.name], self.components, self._past_peers()
        ties = [*past, *self._beside()]
        for sibling in () if self.name.endswith(POD) else siblings:
            ties += self._on_nodes_reached_by(sibling)
        yield from filter(None, map(components.of.get, ties))
        if not past and not nic.network.startswith(peers.INFINIBAND):  # IB names often repeat.
            yield components.largest_in.get(nic.network, [])

    def _on_nodes_reached_by(self, sibling: Nic) -> Iterator[str]:
        """A sibling vouches for a route to another subnet only if its own path is routed too."""
        for peer, state in sibling.paths.items():
            twin = self.components.on_node.get(node_of(peer), "")
            if state in WORKING and peer in self.nics and twin in self.nics:
                routed = self.nics[peer].network != sibling.network
                if routed or self.nics[twin].network == self.nics[self.name].network:
                    yield twin

    def _is_elsewhere(self, name: str) -> bool:
        """A pod's address on the same NIC would answer without the cable."""
        return name in self.nics and node_of(name) != node_of(self.name)

    def _sample(self, names: Sequence[str], count: int) -> list[str]:
        """The names are in a shuffled order, so those that follow each other are a fair sample."""
        chosen = (names[(self.seed + n) % len(names)] for n in range(min(count, len(names))))
        return list(filter(self._is_elsewhere, chosen))


def alibi(suspect: str, results: Results, reason: str) -> str:
    """Returns a NIC to which the suspect's path is good, or ""."""
    own = results.get(suspect, {}).items()
    theirs = ((name, each[suspect]) for name, each in results.items() if suspect in each)
    for name, stats in itertools.chain(own, theirs):
        long_enough = stats.sent >= _ENOUGH_ROUNDS
        if (
            (long_enough and _loss(stats) < _CLEAN_LOSS)
            if reason == PACKET_LOSS
            else stats.answered
        ):
            return name
    return ""


def proof(suspect: str, results: Results, reason: str, rounds: int) -> Proof | None:
    """Finds two witnesses with a good path to each other, and a bad one to the suspect.

    Both ends must have measured each path, since a busy host also loses probes.
    """

    def losses(one: str, other: str) -> list[float]:
        both = results.get(one, {}).get(other), results.get(other, {}).get(one)
        found = [_loss(stats) for stats in both if stats and stats.sent >= rounds]
        return found if len(found) == 2 else []

    least, most = (_LOSSY_LOSS, _CLEAN_LOSS) if reason == PACKET_LOSS else (1, 1)
    failed = [name for name in results if min(losses(name, suspect), default=0) >= least]
    for pair in itertools.combinations(failed, 2):
        if max(losses(*pair), default=1) < most:
            lost = statistics.median(loss for name in failed for loss in losses(name, suspect))
            return Proof(pair, round(100 * lost) if reason == PACKET_LOSS else 0)
    return None


def _loss(stats: PathStats) -> float:
    """Leaves out probes of full size if none came back, since that is a small MTU and not loss."""
    return 1 - stats.answered / (stats.sent * (2 if stats.full else 1)) if stats.sent else 1
