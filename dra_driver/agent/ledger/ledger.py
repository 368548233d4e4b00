"""Who holds which device, as every part of the agent may read it. Only the allocator writes."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from dra_driver.model import Grant, GrantedDevice, Netdev
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

STALL_SECONDS = 20.0  # The kubelet gives a prepare 45 s, so a longer stall would fail pods.


class Holder(NamedTuple):
    """Holder is a grant, seen from one of its devices. It takes one of that device's shares."""

    grant: Grant
    granted: GrantedDevice


class DamagedGrant(NamedTuple):
    """DamagedGrant is a grant whose file cannot be read. No one else gets its devices."""

    devices: frozenset[str] | None  # The devices that it may hold. None means any device.
    retrying: bool = False  # The read failed and is being retried, so the file must stay as it is.


class Ledger:
    """Ledger answers from memory and takes no lock, so a stalled disk never blocks a reader."""

    def __init__(self, clock: Clock) -> None:
        self.changed = Signal()
        self.health_changed = Signal()  # Sent only when `problem` or `damaged` has changed.
        self._clock = clock
        self._disk = LastError(log, "the ledger can be written again")
        self._busy_since: float | None = None
        self._grants: dict[str, Grant] = {}
        self._holders: dict[str, tuple[Holder, ...]] = {}
        self._damaged: dict[str, DamagedGrant] = {}

    def get(self, grant_id: str) -> Grant | None:
        return self._grants.get(grant_id)

    def grants(self) -> list[Grant]:
        return list(self._grants.values())

    def holdings(self) -> list[GrantedDevice]:
        return [each for grant in self.grants() for each in grant.holdings]

    def netdevs_in_pods(self) -> list[Netdev]:
        """Returns each moved netdev as it was on the host, and as it will be again."""
        return [h.attachment.saved for h in self.holdings() if h.attachment and h.attachment.saved]

    def addresses_in_pods(self) -> list[str]:
        """Returns the host's addresses that have gone into pods with their netdevs."""
        return [a for each in self.netdevs_in_pods() for a in (*each.addresses, *each.leased)]

    def holders(self, device: str) -> tuple[Holder, ...]:
        """Returns the holders that count against a device's shares. adminAccess does not."""
        return self._holders.get(device, ())

    def held(self) -> Mapping[str, tuple[Holder, ...]]:
        return self._holders.copy()

    def damaged(self) -> Mapping[str, DamagedGrant]:
        return self._damaged.copy()

    @property
    def problem(self) -> str:
        """Returns why no grant can be written now, or ""."""
        since = self._busy_since
        if since is not None and self._clock.now() - since > STALL_SECONDS:
            return (
                f"a write of the ledger has taken over {STALL_SECONDS:g} s: check the node's disk"
            )
        return self._disk.problem
