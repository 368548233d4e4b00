"""Receives the LLDP announcements of the switches of the node's Ethernet NICs."""

import contextlib
import logging
import select
import socket
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dra_driver.agent.fabric.neighbours import Neighbours
from dra_driver.fabric.topology import lldp
from dra_driver.host import lldp_socket
from dra_driver.model import Device
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.exhaustion import raise_if_ours

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
_PAUSE_SECONDS = 0.1  # Limits the CPU time that a flood of frames can cost.
_FRAME_BYTES = 9216


class _Socket(NamedTuple):
    identity: object
    handle: socket.socket | None  # None if the socket cannot be opened on this netdev.


@dataclass
class LldpListener:
    """LldpListener keeps a socket on each netdev, and opens it again when the netdev is new."""

    root: Path
    devices: Callable[[], Mapping[str, Device]]
    neighbours: Neighbours
    clock: Clock

    def __post_init__(self) -> None:
        self._sockets: dict[str, _Socket] = {}

    def run(self, stop: threading.Event) -> None:
        due = 0.0
        while not stop.is_set():
            if self.clock.now() >= due:
                self._follow_netdevs()
                due = self.clock.now() + _LOOK_SECONDS
            poller = select.poll()
            for _, handle in self._sockets.values():
                if handle:
                    poller.register(handle, select.POLLIN)
            if poller.poll(1000 * _LOOK_SECONDS):
                self._read()
                stop.wait(_PAUSE_SECONDS)
        for name in list(self._sockets):
            self._close(name)

    def _read(self) -> None:
        for name, (_, handle) in self._sockets.items():
            # A socket raises once when its netdev goes down, and receives again when it is up.
            with contextlib.suppress(OSError):
                if handle and (announcement := lldp.parse(handle.recv(_FRAME_BYTES))):
                    self.neighbours.announce(name, announcement, self.clock.now())

    def _follow_netdevs(self) -> None:
        wanted = {name: device.cabled_netdev for name, device in self.devices().items()}
        for name in self._sockets.keys() - wanted.keys():
            self._close(name)
        for name, netdev in wanted.items():
            identity = lldp_socket.identity(self.root, netdev) if netdev else None
            if name in self._sockets and self._sockets[name].identity == identity:
                continue
            self._close(name)
            try:
                handle = lldp_socket.listen(self.root, netdev) if identity else None
            except OSError as error:
                raise_if_ours(error)
                log.info("%s: cannot listen for LLDP on %s: %s", name, netdev, error.strerror)
                handle = None
            self._sockets[name] = _Socket(identity, handle)

    def _close(self, name: str) -> None:
        if (old := self._sockets.pop(name, None)) and old.handle:
            old.handle.close()
