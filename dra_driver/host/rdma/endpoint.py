"""One NIC's datagram socket, on which nothing waits for a neighbour that may be dead."""

import ctypes
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import NamedTuple

from dra_driver.fabric.probe.packets import FLOW_LABELS, HEADER_BYTES, MAX_BYTES, MAX_KEY, Address
from dra_driver.fabric.probe.pinger import Sent
from dra_driver.host import sysfs
from dra_driver.host.net import address_conflicts, netns, netns_sysfs
from dra_driver.host.rdma import addresses, structures
from dra_driver.host.rdma.routes import Routes
from dra_driver.host.rdma.verbs import RECEIVE_DEPTH, ROUTING_BYTES, Arrival, QueuePair

_HOPS = 64
_WIRE_HEADER_BYTES = 100
_CONFLICT_SECONDS = 0.6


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


class Endpoint:
    """Endpoint raises OSError once it can no longer be used. Opening and closing can block."""

    def __init__(self, port: Port, *, check_conflict: bool = False) -> None:
        self.port = port
        self.overflowed = False  # Datagrams came so fast that the NIC may have dropped some.
        self.received_bytes = 0
        if port.netns and not netns.is_namespace(port.netns):
            raise OSError(errno.ENOENT, "its pod's network namespace has ended")
        with ExitStack() as self._resources:
            self.directory, self._uverbs = self._find_in_sysfs()
            self._identity = identity(self._uverbs)
            self.check_present()
            with self.namespace():
                self.source = addresses.source(
                    self.directory, port.netdev, port.ip, in_pod=bool(port.netns)
                )
            if check_conflict and (conflict := self.conflict()):
                raise OSError(errno.EADDRINUSE, conflict)
            self._open()
            self._resources = self._resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def namespace(self) -> AbstractContextManager[None]:
        """Puts the calling thread where the netdev is. Nothing stays open there afterwards."""
        return netns.entered(self.port.netns) if self.port.netns else nullcontext()

    def check_present(self) -> None:
        """Raises if the uverbs node is gone: some drivers remove it, then wait for our close."""
        if not self._identity or identity(self._uverbs) != self._identity:
            raise OSError(errno.ENODEV, "the device has been removed")

    def check_address(self) -> None:
        current = addresses.is_current(self.directory, self.source)
        if not current or self.pair.port() != self._attributes:
            raise OSError(errno.EADDRNOTAVAIL, "its address or its MTU has changed")

    def conflict(self) -> str:
        """Says which other machine has our IP address, if one does. It waits for an answer."""
        ip, owner = self.source.ip, ""
        if ip:
            with suppress(OSError), self.namespace():  # A netdev that cannot ask shows no conflict.
                owner = address_conflicts.other_owner(self.source.netdev, ip, _CONFLICT_SECONDS)
        return owner and f"the machine with MAC {owner} also has its address {ip}: change one"

    def send(self, to: Address, header: bytes, size: int, label: int) -> Sent:
        if not self._is_our_kind(to.host):
            self.routes.refusal = f"{to.host} is another kind of address than {self.address.host}"
            return Sent.REFUSED
        if not (to.grh or self.address.grh):
            to = to._replace(gid="")
        elif not to.gid:
            self.routes.refusal = "its port needs a peer's GID, which an older agent does not give"
            return Sent.REFUSED
        return self.routes.send(to, header, size, label)

    def receive(self) -> Iterator[tuple[Address, bytes, int]]:
        """Yields the sender, the header and the size of each datagram."""
        arrivals = self.pair.arrivals()
        self.overflowed |= len(arrivals) >= RECEIVE_DEPTH
        for arrival in arrivals:
            self.received_bytes += arrival.size + _WIRE_HEADER_BYTES
            self.routes.note_heard(sender := self._sender(arrival))
            if arrival.size >= HEADER_BYTES:
                yield sender, arrival.start[ROUTING_BYTES:], arrival.size

    def route(self, to: Address) -> structures.ibv_ah_attr:
        wanted = structures.ibv_ah_attr()
        if self.source.ip:
            ip = ipaddress.IPv6Address(to.host if ":" in to.host else f"::ffff:{to.host}")
            _add_grh(wanted, ip.packed, self.source.slot)
            wanted.traffic_class = self.port.traffic_class
        else:
            wanted.dlid = int(to.host)
            if to.gid and (to.grh or self.address.grh):
                _add_grh(wanted, bytes.fromhex(to.gid), 0)
        return wanted

    @property
    def partition(self) -> int:
        return 0 if self.source.ip else self.source.slot

    def _find_in_sysfs(self) -> tuple[str, str]:
        """Returns the directories of the port and of the uverbs node."""
        port = self.port
        if not port.moved_device:
            return port.directory, port.uverbs
        classes = f"{self._resources.enter_context(netns_sysfs.mounted(port.netns))}/class"
        directory = f"{classes}/infiniband/{port.device}/ports/{port.number}"
        for name in sysfs.names(f"{classes}/infiniband_verbs"):  # A move can renumber the node.
            uverbs = f"{classes}/infiniband_verbs/{name}"
            if sysfs.text(f"{uverbs}/ibdev") == port.device and os.path.isdir(directory):
                return directory, uverbs
        raise OSError(errno.ENODEV, "the device is not in its pod's network namespace")

    def _open(self) -> None:
        port, ip = self.port, self.source.ip
        key = int.from_bytes(os.urandom(4)) & MAX_KEY
        with self.namespace() if port.moved_device else nullcontext():
            self.pair = QueuePair(port.device, port.number, self.partition, key)
        self._resources.callback(self.pair.close)
        self.routes = Routes(self.pair, self._handles)
        self._resources.callback(self.routes.close)
        self._attributes = lid, mtu, grh_required = self.pair.port()
        if not (ip or lid):
            raise OSError(errno.EADDRNOTAVAIL, "the subnet manager has given it no LID")
        self.address = Address(ip or str(lid), self.pair.number, key, min(mtu, MAX_BYTES))
        if not ip:
            self.address = self.address._replace(gid=self.pair.gid(), grh=grh_required)

    def _sender(self, arrival: Arrival) -> Address:
        source_gid = arrival.start[8:24]
        if not self.source.ip:
            gid = source_gid.hex() if arrival.has_grh else ""
            return Address(str(arrival.lid), arrival.queue, 0, 0, gid, arrival.has_grh)
        if ":" in self.source.ip:
            return Address(str(ipaddress.IPv6Address(source_gid)), arrival.queue, 0, 0)
        # An IPv4 header fills the second half of the routing header.
        return Address(socket.inet_ntoa(arrival.start[32:36]), arrival.queue, 0, 0)

    def _handles(self, to: Address) -> Iterator[int]:
        wanted = self.route(to)
        with self.namespace():  # Some providers look for the neighbour from the calling thread.
            for wanted.flow_label in FLOW_LABELS if self.source.ip else [0]:
                yield self.pair.resolve(wanted)

    def _is_our_kind(self, host: str) -> bool:
        own = self.address.host
        return (host.isdecimal(), ":" in host) == (own.isdecimal(), ":" in own)


def identity(uverbs: str) -> int:
    """Returns a number that changes when the device is registered again, or 0 if it is gone."""
    with suppress(FileNotFoundError):
        return os.stat(uverbs).st_ino
    return 0


def _add_grh(route: structures.ibv_ah_attr, gid: bytes, own_slot: int) -> None:
    ctypes.memmove(route.dgid, gid, len(gid))
    route.is_global, route.sgid_index, route.hop_limit = 1, own_slot, _HOPS
