"""What a node reports of its NICs, and what the cluster orders it to do, as frozen values.

Across the cluster a NIC is known by its ID, which is "node/device".
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from dra_driver.model import MAX_ATTRIBUTE_LENGTH
from dra_driver.runtime.logs import printable

OFF, REPORT, ENFORCE = "off", "report", "enforce"
CORDONED = "it is cordoned"  # Of the reasons why a NIC is not probed, this one is meant.

# Switches leave the factory with these names, so many can have the same one.
_FACTORY_NAMES = ("cumulus", "localhost", "localhost.localdomain", "sonic", "switch")
_FACTORY_SUFFIX = "mellanox technologies"


def nic_id(node: str, device: str) -> str:
    return f"{node}/{device}"


def node_of(nic: str) -> str:
    return nic.partition("/")[0]


def device_in(nic: str) -> str:
    return nic.partition("/")[2]


def plain(text: str | bytes, limit: int = MAX_ATTRIBUTE_LENGTH) -> str:
    """Makes a switch's or another node's words safe to show, and at most `limit` bytes long."""
    decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
    if not (decoded.isascii() and decoded.isprintable()):
        decoded = "".join(filter(str.isprintable, printable(decoded)))
    return decoded.strip().encode()[:limit].decode(errors="ignore").strip()


def switch_name(text: bytes) -> str:
    """Returns "" for a name that does not tell one switch from another."""
    name = plain(text)
    return "" if name.lower() in _FACTORY_NAMES or name.lower().endswith(_FACTORY_SUFFIX) else name


class Neighbour(NamedTuple):
    """Neighbour is the switch port at the far end of a NIC's cable."""

    id: str
    name: str = ""
    port: str = ""
    uplinks: tuple[str, ...] = ()  # These are the IDs of some switches that it is cabled to.

    @property
    def switch(self) -> str:
        return self.name or self.id

    def __str__(self) -> str:
        return f"{self.switch} port {self.port}" if self.port else self.switch


class State(StrEnum):
    """State is how the path from one NIC to one peer is doing."""

    OK = "ok"
    SMALL = "small"  # Small probes come back, and those of full size do not.
    LOST = "lost"
    NEVER = "never"  # It is lost, and is not known to have ever worked.
    IDLE = "idle"  # It has worked, and has no result now.


WORKING = frozenset({State.OK, State.SMALL})
BROKEN = frozenset({State.LOST, State.NEVER})
HAS_WORKED = frozenset(State) - {State.NEVER}


class Nic(NamedTuple):
    """Nic is what a node says of one physical function."""

    rdma_device: str = ""
    rail: str = ""  # A front-end NIC has none.
    neighbour: Neighbour | None = None
    down: bool = False  # Its link is down, and not because someone is working on it.
    network: str = ""  # This is an IP subnet, or an InfiniBand subnet and partition.
    address: str = ""  # Its prober answers here. It is empty while the NIC is not probed.
    unprobed: str = ""  # This says why not.
    paths: Mapping[str, State] = {}
    outage_id: str = ""  # This names the present spell in which no peer has answered it.
    confirmed_outage_id: str = ""  # The node has accepted the verdict on this episode.


class PathStats(NamedTuple):
    """PathStats is the result of one survey of one path. `sent` probes went out in each size."""

    sent: int
    small: int
    full: int
    microseconds: int = 0  # This is the shortest round trip.

    @property
    def answered(self) -> int:
        return self.small + self.full


StatsByPeer = Mapping[str, PathStats]  # by peer


class RdmaNodeStatus(NamedTuple):
    """RdmaNodeStatus is an RdmaNode's status."""

    mode: str = OFF
    nics: Mapping[str, Nic] = {}
    test_results: Mapping[str, Mapping[str, StatsByPeer]] = {}  # by survey, and then by device


class PathTest(NamedTuple):
    """PathTest asks one NIC to probe some peers now. Only the prober at `address` may answer it."""

    address: str
    peers: Mapping[str, str]
    rounds: int


class Unreachable(NamedTuple):
    """Unreachable says that a NIC was proven unreachable during one episode."""

    outage_id: str
    witnesses: tuple[str, ...]
    withhold: bool = False


PathTests = Mapping[str, Mapping[str, PathTest]]  # by survey, and then by device


class ProbeSpec(NamedTuple):
    """ProbeSpec is the controller's part of an RdmaNode's spec."""

    peers: Mapping[str, Mapping[str, str]] = {}  # For each device, its peers and their addresses.
    confirmation_tests: Mapping[str, Mapping[str, PathTest]] = {}
    unreachable: Mapping[str, Unreachable] = {}


def all_nics(statuses: Mapping[str, RdmaNodeStatus]) -> dict[str, Nic]:
    return {
        nic_id(node, device): nic
        for node, status in statuses.items()
        for device, nic in status.nics.items()
    }
