"""Reads a port's lossless settings and the quality of its link. Every call here can block."""

import errno
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from dra_driver.host import optics
from dra_driver.host.net import dcb, devlink, ethtool, ethtool_netlink, netns, raw_rtnetlink
from dra_driver.host.net.ethtool_netlink import Fec, Pause
from dra_driver.host.optics import Optics
from dra_driver.runtime.exhaustion import raise_if_ours

log = logging.getLogger(__name__)

T = TypeVar("T")

# These are mlx5's names, in microseconds. It lists only the priorities that have PFC on.
_PAUSE_TIME = re.compile(r"(rx|tx)_(?:prio([0-7])|(global))_pause_duration")
_DIRECTIONS = {"rx": "receive", "tx": "send"}


@dataclass(frozen=True, kw_only=True)
class Quality:
    """Quality is one reading of an Ethernet port. None stands for what is unknown."""

    settings: dcb.Settings | None = None
    has_vlan: bool = False
    bus_address: str = ""
    pause: Pause | None = None
    # By the direction of the pause frames, and the priority or "global".
    pause_seconds: Mapping[tuple[str, str], float] = field(default_factory=dict)
    fec: Fec | None = None
    optics: Optics | None = None


class Calls:
    """Calls logs each call's failure once, and never repeats a call that the driver lacks."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._lacking: set[str] = set()
        self._logged: set[str] = set()

    def make(self, what: str, call: Callable[[], T]) -> T | None:
        if what in self._lacking:
            return None
        try:
            return call()
        except OSError as error:
            raise_if_ours(error)
            if error.errno == errno.EOPNOTSUPP:
                self._lacking.add(what)
            if what not in self._logged:
                self._logged.add(what)
                log.info("%s: %s unknown: %s", self._subject, what, error.strerror or error)
            return None


def read(root: Path, namespace: str, netdev: str, calls: Calls) -> Quality:
    """`namespace` is the path of a pod's, or "" for the host's."""

    def enter_and_read() -> Quality:
        with netns.entered(namespace) if namespace else netns.host(root):
            return _read(netdev, calls)

    return calls.make("link quality", enter_and_read) or Quality()


def reporters(root: Path, calls: Calls) -> dict[str, list[devlink.Reporter]]:
    """Returns the health reporters by the bus address of their NIC."""

    def dump() -> list[devlink.Reporter]:
        with netns.host(root):
            return devlink.reporters()

    found = defaultdict(list)
    for each in calls.make("firmware health", dump) or ():
        address = each.device
        if each.bus == "auxiliary":  # mlx5 has `tx` and `rx` on a child of the PCI function.
            address = (root / "sys/bus/auxiliary/devices" / each.device).resolve().parent.name
        found[address].append(each)
    return dict(found)


def pause_seconds(counters: Mapping[str, int]) -> dict[tuple[str, str], float]:
    return {
        (_DIRECTIONS[match[1]], match[2] or match[3]): value / 1e6
        for name, value in counters.items()
        if (match := _PAUSE_TIME.fullmatch(name))
    }


def _read(netdev: str, calls: Calls) -> Quality:
    links = raw_rtnetlink.links()
    if not (own := next((link for link in links if link.name == netdev), None)):
        return Quality()  # It is on its way into or out of a pod.
    lower = {own.ifindex, own.master} - {0}
    memory = partial(ethtool_netlink.module_bytes, netdev)
    counters = calls.make("pause times", partial(ethtool.statistics_here, netdev))
    return Quality(
        settings=calls.make("PFC settings", partial(dcb.read, netdev)),
        has_vlan=any(link.kind == "vlan" and link.parent in lower for link in links),
        bus_address=own.bus_address,
        pause=calls.make("pause frames", partial(ethtool_netlink.pause, netdev)),
        pause_seconds=pause_seconds(counters or {}),
        fec=calls.make("FEC counts", partial(ethtool_netlink.fec, netdev)),
        optics=calls.make("optics", partial(optics.read, memory)),
    )
