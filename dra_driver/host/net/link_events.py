"""Receives the kernel's netlink events for netdevs, such as the loss of a carrier."""

import logging
import socket
from collections.abc import Callable
from pathlib import Path

from dra_driver.host.net import netlink, netns
from dra_driver.runtime.exhaustion import raise_if_ours

log = logging.getLogger(__name__)

_RTMGRP_LINK = 1
_IFINFOMSG_BYTES = 16
_IFLA_IFNAME = 3


def listen(host_root: Path, on_event: Callable[[str], None]) -> None:
    """Calls `on_event` with each netdev's name, or with "" if events were lost.

    Returns only if events are unavailable. It avoids pyroute2, which most nodes never load.
    """
    try:
        with netns.host(host_root):
            handle = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        handle.bind((0, _RTMGRP_LINK))
    except OSError as error:
        raise_if_ours(error)
        log.info("no link events (%s), so a dead link is noticed by polling alone", error)
        return
    while True:
        try:
            data = handle.recv(65536)
        except OSError:  # The socket overflowed.
            on_event("")
            continue
        for _, body in netlink.records(data, netlink.HEADER):
            attributes = dict(netlink.records(body[_IFINFOMSG_BYTES:], netlink.ATTRIBUTE))
            if name := attributes.get(_IFLA_IFNAME):
                on_event(name.rstrip(b"\0").decode(errors="replace"))
