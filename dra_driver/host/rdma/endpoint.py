"""One NIC's datagram socket, on which nothing waits for a neighbour that may be dead."""

import contextlib
import ctypes
import errno
import ipaddress
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dra_driver.fabric.probe.packets import HEADER_BYTES, MAX_BYTES, MAX_KEY, Address
from dra_driver.host.rdma import addresses, structures
from dra_driver.host.rdma.verbs import RECEIVE_DEPTH, ROUTING_BYTES, QueuePair

_MAX_ROUTES = 192
_SILENT_SECONDS = 5.0  # A host that is silent for this long may have a new MAC or gateway.
_UNUSED_SECONDS = 30.0
_RETRY_SECONDS = 1.5
_HOPS = 64
_OUR_OWN = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EAGAIN, errno.EIO)


class Port(NamedTuple):
    """Port says what to open. Its two paths are directories of sysfs."""

    device: str
    number: int
    netdev: str
    directory: str
    uverbs: str
    traffic_class: int = 0
    netns: str = ""  # The path of a pod's network namespace. `netdev` is then the name in there.
    ip: str = ""  # The address to probe from, with its prefix length. Empty leaves the choice open.
    moved_device: bool = False  # The RDMA device is in `netns` too, so the two paths are unused.


@dataclass(slots=True)
class _Route:
    handle: int = 0
    unreachable: bool = False  # The kernel found no route to it, or no neighbour.
    resolver: threading.Thread | None = None
    outcome: int | OSError = 0
    due: float = 0
    used_at: float = 0
    held: deque[tuple[Address, bytes, int]] = field(default_factory=lambda: deque(maxlen=4))


class Endpoint:
    """Endpoint raises OSError once it can no longer be used. Opening and closing can block."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.overflowed = False  # Datagrams came so fast that the NIC may have dropped some.
        self._identity = self._uverbs_identity()
        self.source = source = addresses.source(port.directory, port.netdev)
        self._routes: dict[str, _Route] = {}
        self._retired: list[int] = []
        key = int.from_bytes(os.urandom(4)) & MAX_KEY
        self.pair = QueuePair(port.device, port.number, 0 if source.ip else source.slot, key)
        try:
            self._shape = lid, mtu = self.pair.port()
            if not (source.ip or lid):
                raise OSError(errno.EADDRNOTAVAIL, "the subnet manager has given it no LID")
        except OSError:
            self.pair.close()
            raise
        self.address = Address(source.ip or str(lid), self.pair.number, key, min(mtu, MAX_BYTES))

    def close(self) -> None:
        for route in self._routes.values():
            if route.resolver:
                route.resolver.join()
                self._adopt(route)
        for handle in filter(None, [*self._retired, *(r.handle for r in self._routes.values())]):
            self.pair.release(handle)
        self.pair.close()

    def check_present(self) -> None:
        """Raises if the uverbs node is gone: some drivers remove it, then wait for our close."""
        if self._uverbs_identity() != self._identity:
            raise OSError(errno.ENODEV, "the device has been removed")

    def check_address(self) -> None:
        current = addresses.is_current(self.port.directory, self.source)
        if not current or self.pair.port() != self._shape:
            raise OSError(errno.EADDRNOTAVAIL, "its address or its MTU has changed")

    def send(self, to: Address, header: bytes, size: int) -> bool:
        """Returns False while it is not yet known whether there is a route."""
        now = time.monotonic()
        if not (route := self._routes.get(to.host)):
            if len(self._routes) >= _MAX_ROUTES or not self._is_our_kind(to.host):
                return False
            route = self._routes[to.host] = _Route()
        route.used_at = now
        if now >= route.due and not route.resolver:
            route.resolver = threading.Thread(target=self._resolve, args=(to.host, route))
            route.resolver.start()
        if route.handle:
            self.pair.send(route.handle, to.queue, to.key, header, size)
        else:
            route.held.append((to, header, size))
        return bool(route.handle) or route.unreachable

    def receive(self) -> Iterator[tuple[str, int, bytes, int]]:
        """Yields the sender's host and queue pair, the header and the size of each datagram."""
        arrivals = self.pair.arrivals()
        self.overflowed |= len(arrivals) >= RECEIVE_DEPTH
        for lid, queue, start, size in arrivals:
            if not self.source.ip:
                host = str(lid)
            elif ":" in self.source.ip:
                host = str(ipaddress.IPv6Address(start[8:24]))
            else:  # An IPv4 header fills the second half of the routing header.
                host = socket.inet_ntoa(start[32:36])
            if (route := self._routes.get(host)) and route.handle:
                route.due = time.monotonic() + _SILENT_SECONDS
            if size >= HEADER_BYTES:
                yield host, queue, start[ROUTING_BYTES:], size

    def tidy(self) -> None:
        """Takes over what the resolvers have found, and frees what is no longer used."""
        now = time.monotonic()
        for host, route in list(self._routes.items()):
            if route.resolver and not route.resolver.is_alive():
                self._adopt(route)
                while route.handle and route.held:
                    self.send(*route.held.popleft())
                route.held.clear()
            elif not route.resolver and now - route.used_at > _UNUSED_SECONDS:
                self._retired.append(self._routes.pop(host).handle)
        if not self.pair.unsent():  # A handle must outlive the sends that use it.
            while self._retired:
                if handle := self._retired.pop():
                    self.pair.release(handle)

    def _adopt(self, route: _Route) -> None:
        route.resolver = None
        if isinstance(route.outcome, OSError):
            route.unreachable = route.outcome.errno not in _OUR_OWN
        else:
            self._retired.append(route.handle)
            route.handle = route.outcome
        route.due = time.monotonic() + (_SILENT_SECONDS if route.handle else _RETRY_SECONDS)

    def _resolve(self, host: str, route: _Route) -> None:
        wanted = structures.ibv_ah_attr()
        if self.source.ip:
            gid = ipaddress.IPv6Address(host if ":" in host else f"::ffff:{host}").packed
            ctypes.memmove(wanted.dgid, gid, len(gid))
            wanted.is_global, wanted.sgid_index, wanted.hop_limit = 1, self.source.slot, _HOPS
            wanted.traffic_class = self.port.traffic_class
        else:
            wanted.dlid = int(host)
        try:
            route.outcome = self.pair.resolve(wanted)
        except OSError as error:
            route.outcome = error

    def _is_our_kind(self, host: str) -> bool:
        own = self.address.host
        return (host.isdecimal(), ":" in host) == (own.isdecimal(), ":" in own)

    def _uverbs_identity(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return os.stat(self.port.uverbs).st_ino
        raise OSError(errno.ENODEV, "the device has been removed")
