"""Counts the drops of an Ethernet port's physical link.

mlx5 turns the carrier off and on whenever it swaps its queues, as for a new MTU or ring size. So
`carrier_down_count` rises while the link stays up, and only the port's own counter tells the truth.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dra_driver.host.net import ethtool
from dra_driver.model import Link
from dra_driver.runtime.exhaustion import raise_if_ours

_COUNTERS = ("link_down_events_phy", "link_down_events")  # mlx5's name, and bnxt_en's


class PhysicalDrops:
    """PhysicalDrops asks the firmware once at first, and then only after a loss of carrier."""

    def __init__(self, host_root: Path) -> None:
        self._root = host_root
        self._last: dict[str, tuple[int, int | None]] = {}  # The carrier's total, and the port's.

    def add_to(self, link: Link, netdev: str, read_again: Callable[[], Link]) -> Link:
        """Adds the total to a reading that has the carrier's, if the driver counts it."""
        if len(link.downs) < 2 or (carrier := link.downs[1]) is None:
            return link
        known_carrier, total = self._last.get(netdev, (None, None))
        if carrier != known_carrier:
            before, total = total, self._read(netdev)
            self._last[netdev] = carrier, total
            # The port reads as down during a swap, and the driver answers once that has ended.
            if not link.active and total is not None and total == before:
                link = read_again()
        return link if link.physical_downs == total else replace(link, physical_downs=total)

    def _read(self, netdev: str) -> int | None:
        try:
            counters = ethtool.statistics(self._root, netdev)
        except OSError as error:
            raise_if_ours(error)
            return None
        return next((counters[name] for name in _COUNTERS if name in counters), None)
