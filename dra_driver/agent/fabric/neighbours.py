"""Each port's switch. An entry is removed only when it expires or the cable moves."""

import logging
import threading
from collections.abc import Collection, Mapping

from dra_driver.agent.state_files import NeighbourEntry
from dra_driver.fabric.api import Neighbour
from dra_driver.fabric.topology.lldp import Announcement
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)


class Neighbours:
    """Neighbours is safe to share between threads. Times are by the monotonic clock."""

    def __init__(self) -> None:
        self.changed = Signal()
        self.known: Mapping[str, NeighbourEntry] = {}  # Replaced whole, never changed in place.
        self.pfc: Mapping[str, int] = {}  # Each switch port's lossless priorities. Also replaced.
        self._lock = threading.Lock()
        self._seen_at: dict[str, float] = {}
        self._confirmed: set[str] = set()  # Ports with an answer since start-up or a link drop.
        self._dropped: set[str] = set()

    def recall(self, known: Mapping[str, NeighbourEntry], now: float) -> None:
        """Restores saved entries with their full lifetime, since no agent listened meanwhile."""
        with self._lock:
            self.known, self._seen_at = known, dict.fromkeys(known, now)

    def link_dropped(self, name: str) -> None:
        with self._lock:
            self._confirmed.discard(name)
            self._dropped.add(name)
            self._set_pfc(name, None)  # A port in a pod hears no LLDP that would correct it.

    def announce(self, name: str, announcement: Announcement, now: float) -> None:
        """Records an announcement. While a port's entry is confirmed, ignores other senders."""
        neighbour, seconds, pfc = announcement
        with self._lock:
            old = self.known.get(name)
            same = old and (old.neighbour.id, old.neighbour.port) == (neighbour.id, neighbour.port)
            if same or (seconds and name not in self._confirmed):
                self._set(name, NeighbourEntry(*neighbour, seconds) if seconds else None, now)
                self._set_pfc(name, pfc if seconds else None)

    def answer(self, name: str, neighbour: Neighbour | None, now: float) -> None:
        """Records a query's result. No answer clears the entry only after a link drop."""
        with self._lock:
            if neighbour or name in self._dropped:
                self._set(name, neighbour and NeighbourEntry(*neighbour), now)

    def expire(self, paused: Collection[str], now: float) -> None:
        """Removes old entries, except of `paused` ports, so that a dead switch can be named."""
        with self._lock:
            for name, entry in self.known.items():
                if name in paused:
                    self._seen_at[name] = now
                elif entry.seconds and now - self._seen_at[name] > entry.seconds:
                    self._set(name, None, now)
                    self._set_pfc(name, None)

    def _set_pfc(self, name: str, mask: int | None) -> None:
        if mask != self.pfc.get(name):
            others = {key: value for key, value in self.pfc.items() if key != name}
            self.pfc = others if mask is None else others | {name: mask}
            self.changed.send()

    def _set(self, name: str, entry: NeighbourEntry | None, now: float) -> None:
        self._seen_at[name] = now
        self._dropped.discard(name)
        self._confirmed = self._confirmed | {name} if entry else self._confirmed - {name}
        if entry == self.known.get(name):
            return
        log.info("%s: its cable leads to %s", name, entry.neighbour if entry else "no known switch")
        others = {key: value for key, value in self.known.items() if key != name}
        self.known = others | {name: entry} if entry else others
        self.changed.send()
