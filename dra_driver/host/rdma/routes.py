"""A queue pair's address handles. Threads make them, since that waits for ARP on RoCE."""

import errno
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dra_driver.fabric.probe.packets import FLOW_LABELS, Address
from dra_driver.fabric.probe.pinger import Sent
from dra_driver.host.rdma.verbs import QueuePair

_MAX_ROUTES = 192
_SILENT_SECONDS = 5.0  # A host that is silent for this long may have a new MAC or gateway.
_UNUSED_SECONDS = 30.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.5, 10.0
# The kernel gives the first when ARP gets no answer. A provider that asks by itself gives the
# second. Any other error is about this host, such as a missing route or a lack of memory.
_SILENT_NEIGHBOUR = (errno.ETIMEDOUT, errno.EHOSTUNREACH)

# Yields one new handle for each flow label, or a single one for all of them.
Resolve = Callable[[Address], Iterator[int]]


@dataclass(slots=True)
class _Route:
    handles: list[int] = field(default_factory=list)
    failure: Sent = Sent.WAIT  # What becomes of a datagram while there are no handles.
    resolver: threading.Thread | None = None
    outcome: list[int] | OSError = field(default_factory=list)
    due: float = 0
    pause: float = _FIRST_RETRY_SECONDS
    used_at: float = 0
    held: deque[tuple[Address, bytes, int, int]] = field(default_factory=lambda: deque(maxlen=8))


class Routes:
    """Routes tells hosts apart by GID too, since the VFs of an InfiniBand port share a LID."""

    def __init__(self, pair: QueuePair, resolve: Resolve) -> None:
        self.refusal = ""  # Why the last refused datagram could not be sent.
        self._pair = pair
        self._resolve = resolve
        self._routes: dict[tuple[str, str], _Route] = {}
        self._retired: list[int] = []

    def close(self) -> None:
        for route in self._routes.values():
            if route.resolver:
                route.resolver.join()
                self._adopt(route)
            self._retired += route.handles
        self._release(self._retired)

    def send(self, to: Address, header: bytes, size: int, label: int) -> Sent:
        now = time.monotonic()
        if not (route := self._routes.get((to.host, to.gid))):
            if len(self._routes) >= _MAX_ROUTES:
                self.refusal = f"it already has routes to {_MAX_ROUTES} hosts"
                return Sent.REFUSED
            route = self._routes[to.host, to.gid] = _Route()
        route.used_at = now
        if now >= route.due and not route.resolver:
            route.resolver = threading.Thread(target=self._make_handles, args=(to, route))
            route.resolver.start()
        if not route.handles:
            if route.resolver:
                route.held.append((to, header, size, label))
            return route.failure
        turn = FLOW_LABELS.index(label) if label in FLOW_LABELS else 0
        self._pair.send(route.handles[turn % len(route.handles)], to.queue, to.key, header, size)
        return Sent.YES

    def note_heard(self, sender: Address) -> None:
        if not (route := self._routes.get((sender.host, sender.gid))):
            return
        if route.handles:
            route.due = time.monotonic() + _SILENT_SECONDS
        elif route.failure is Sent.NO_NEIGHBOUR:
            route.due, route.pause = 0, _FIRST_RETRY_SECONDS

    def tidy(self) -> None:
        """Takes over what the resolvers have found, and frees what is no longer used."""
        now = time.monotonic()
        for key, route in list(self._routes.items()):
            if route.resolver and not route.resolver.is_alive():
                self._adopt(route)
                while route.handles and route.held:
                    self.send(*route.held.popleft())
                route.held.clear()
            elif not route.resolver and now - route.used_at > _UNUSED_SECONDS:
                self._retired += self._routes.pop(key).handles
        if not self._pair.unsent():  # A handle must outlive the sends that use it.
            self._release(self._retired)

    def _adopt(self, route: _Route) -> None:
        route.resolver, now = None, time.monotonic()
        if not isinstance(route.outcome, OSError):
            self._retired += route.handles
            route.handles = route.outcome
        elif route.outcome.errno in _SILENT_NEIGHBOUR:
            route.failure = Sent.NO_NEIGHBOUR
        else:
            route.failure, self.refusal = Sent.REFUSED, str(route.outcome.strerror)
        route.due = now + (_SILENT_SECONDS if route.handles else route.pause)
        route.pause = min(2 * route.pause, _LAST_RETRY_SECONDS)

    def _make_handles(self, to: Address, route: _Route) -> None:
        made: list[int] = []
        try:
            made.extend(self._resolve(to))
            route.outcome = made
        except OSError as error:
            self._release(made)
            route.outcome = error

    def _release(self, handles: list[int]) -> None:
        while handles:
            self._pair.release(handles.pop())
