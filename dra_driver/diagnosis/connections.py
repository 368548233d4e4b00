"""What the queue pairs of a job's ranks show, and what they cannot show."""

from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from dra_driver.diagnosis.evidence import Evidence, Held, Rank
from dra_driver.fabric.inspections import FAILED, QueuePair


class Activity(StrEnum):
    """Activity is what a rank does with its NICs."""

    FAILED = "failed"  # One of its queue pairs has.
    MOVING = "moving"
    IDLE = "idle"
    NONE = "none"  # It has no queue pair, and no registered memory.
    UNLISTED = "unlisted"  # It has registered memory and no listed queue pair, as with DEVX.
    SHARED = "shared"  # The queue pairs of its NIC may be another pod's.
    UNKNOWN = "unknown"


class End(NamedTuple):
    """End is a queue pair, with where it is."""

    rank: Rank
    held: Held
    queue_pair: QueuePair


def activity(rank: Rank) -> Activity:
    uses = rank.uses
    own = [pair for use in uses if use.attributed for pair in use.queue_pairs]
    if any(pair.state in FAILED for pair in own):
        return Activity.FAILED
    if any(pair.moved for pair in own):
        return Activity.MOVING
    if not uses or len(uses) < len(rank.devices) or any(use.problem for use in uses):
        return Activity.UNKNOWN
    if own:
        return Activity.IDLE
    if any(not u.attributed and (u.queue_pairs or u.omitted or u.memory_regions) for u in uses):
        return Activity.SHARED
    if any(use.memory_regions or use.omitted for use in uses):
        return Activity.UNLISTED
    return Activity.NONE


def ends(rank: Rank) -> Iterator[End]:
    for held in rank.devices:
        for pair in held.use.queue_pairs if held.use else ():
            yield End(rank, held, pair)


class Connections:
    """Connections joins the ends of queue pairs by their mirrored numbers."""

    def __init__(self, evidence: Evidence) -> None:
        self._ends: dict[tuple[int, int], list[End]] = defaultdict(list)
        for rank in evidence.ranks:
            for end in ends(rank):
                self._ends[end.queue_pair.number, end.queue_pair.peer].append(end)

    def peer(self, end: End) -> End | None:
        """Returns None unless just one end fits, since numbers repeat across NICs."""
        pair = end.queue_pair
        both = {(pair.number, pair.peer), (pair.peer, pair.number)}
        if sum(len(self._ends.get(key, ())) for key in both) != 2:
            return None
        mirrored = self._ends.get((pair.peer, pair.number), ())
        return next((each for each in mirrored if each.held is not end.held), None)

    def carrying(self) -> set[frozenset[str]]:
        """Returns the pairs of NICs between which a packet has just arrived."""
        return {
            frozenset((end.held.nic, other.held.nic))
            for same in self._ends.values()
            for end in same
            if end.queue_pair.received and (other := self.peer(end))
        }
