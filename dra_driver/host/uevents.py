"""Hears the kernel add, remove and rename devices."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from dra_driver.host.net import netns
from dra_driver.runtime.exhaustion import raise_if_ours

log = logging.getLogger(__name__)

_SUBSYSTEMS = ("infiniband", "infiniband_verbs", "infiniband_mad", "misc", "net")


def follow(host_root: Path, on_event: Callable[[], None], stop: threading.Event) -> None:
    """Listens, and tries ever less often if it cannot. pyudev hides whether a failure will pass."""
    seconds = 0.0
    while not stop.wait(seconds):
        listen(host_root, on_event)
        seconds = 4 * seconds or 1


def listen(host_root: Path, on_event: Callable[[], None]) -> None:
    """Calls `on_event` whenever a rescan is due. Returns only if uevents are not to be had."""
    try:
        import pyudev

        # "kernel", because the default source is silent on a host without udevd.
        with netns.host(host_root):
            monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
            for subsystem in _SUBSYSTEMS:
                monitor.filter_by(subsystem)
            monitor.start()
    except (ImportError, OSError) as error:
        raise_if_ours(error)
        log.info("no uevents (%s), so devices are noticed by polling until the next try", error)
        return
    while True:
        try:
            event = monitor.poll()
        except OSError:  # the socket overflowed, so anything may have happened
            on_event()
            continue
        # Every pod start makes a veth, which is no reason to rescan.
        virtual_netdev = event is not None and "/virtual/net/" in event.device_path
        if event is not None and (not virtual_netdev or event.action == "move"):
            on_event()
