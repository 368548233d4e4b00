"""An RdmaNode's status and probe spec, as frozen values.

Across the cluster a NIC is known by its ID, which is "node/device". Where a pod has an address of
its own on the NIC, that address is probed too, under the ID "node/device@pod".
"""

from collections.abc import Mapping
from enum import StrEnum
from sys import intern
from typing import Annotated, NamedTuple

from dra_driver.fabric.codec import Convert, json_object
from dra_driver.model import MAX_ATTRIBUTE_LENGTH
from dra_driver.runtime.logs import printable

OFF, REPORT, ENFORCE = "off", "report", "enforce"
POD = "@pod"
UNREACHABLE, PACKET_LOSS, LOW_BANDWIDTH = "Unreachable", "PacketLoss", "LowBandwidth"
PROBE_REASONS = frozenset({UNREACHABLE, PACKET_LOSS, LOW_BANDWIDTH})
CORDONED = "it is cordoned"  # A cordon is deliberate, so `check` does not fail on it.

# Switches leave the factory with these names, so many can have the same one.
_FACTORY_NAMES = ("cumulus", "localhost", "localhost.localdomain", "sonic", "switch")
_FACTORY_SUFFIX = "mellanox technologies"
# These two reasons why a NIC is busy are no fault, so `check` does not fail on them either.
HELD, CARD_HELD = "a pod holds it", "a pod holds another port of its card"
MAX_TEXT = 320  # Enough for a NIC's ID, or for the reason why it is not probed.


def nic_id(node: str, device: str) -> str:
    return f"{node}/{device}"


def node_of(nic: str) -> str:
    return nic.partition("/")[0]


def device_in(nic: str) -> str:
    return nic.partition("/")[2]


def without_pod(name: str) -> str:
    """Returns the NIC, or the device, that a pod's address is on."""
    return name.removesuffix(POD)


def plain(text: str | bytes, limit: int = MAX_ATTRIBUTE_LENGTH) -> str:
    """Makes text from a switch or another node safe to show, and at most `limit` bytes long."""
    decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
    if not (decoded.isascii() and decoded.isprintable()):
        decoded = "".join(filter(str.isprintable, printable(decoded)))
    return decoded.strip().encode()[:limit].decode(errors="ignore").strip()


def switch_name(text: bytes) -> str:
    """Returns "" for a name that does not tell one switch from another."""
    name = plain(text)
    return "" if name.lower() in _FACTORY_NAMES or name.lower().endswith(_FACTORY_SUFFIX) else name


def _cleaned(limit: int) -> Convert:
    def clean(text: str) -> str:
        is_plain = text.isascii() and text.isprintable() and len(text) <= limit
        return intern(text.strip() if is_plain else plain(text, limit))

    return Convert(clean)


# Any node may have written an RdmaNode, so its text is cleaned when read. Interning saves memory.
Text = Annotated[str, _cleaned(MAX_TEXT)]
ShortText = Annotated[str, _cleaned(MAX_ATTRIBUTE_LENGTH)]


@json_object()
class Neighbour(NamedTuple):
    """Neighbour is the switch port at the far end of a NIC's cable."""

    id: ShortText = ""
    name: ShortText = ""
    port: ShortText = ""
    uplinks: tuple[ShortText, ...] = ()  # IDs of some switches that this switch is cabled to.

    @property
    def switch(self) -> str:
        return self.name or self.id

    def __str__(self) -> str:
        return f"{self.switch} port {self.port}" if self.port else self.switch


class State(StrEnum):
    """State is how the path from one NIC to one peer is doing."""

    OK = "ok"
    SMALL = "small"  # Small probes come back, and those of full size do not.
    LOSSY = "lossy"  # A steady share of the probes is lost, whatever their flow label.
    PARTIAL = "partial"  # All probes of some flow labels are lost, and the others come back.
    LOST = "lost"
    NEVER = "never"  # Lost, and not known to have ever worked.
    IDLE = "idle"  # Has worked before, and has no result now.


WORKING = frozenset({State.OK, State.SMALL, State.LOSSY, State.PARTIAL})
BROKEN = frozenset({State.LOST, State.NEVER})
_LOSING = frozenset({State.LOSSY, State.PARTIAL})


def agreed(state: State, back: State | None) -> State | None:
    """Returns a path's state if both of its ends report it, since one end's prober may be dead."""
    if state in BROKEN and back in BROKEN:
        return State.LOST
    if state is back is not State.IDLE:
        return state
    return State.LOSSY if state in _LOSING and back in _LOSING else None


HAS_WORKED = frozenset(State) - {State.NEVER}
_STATES = frozenset(State)


def _known_states(paths: object) -> object:
    """Drops the states that a later release may add."""
    if not isinstance(paths, dict) or _STATES.issuperset(paths.values()):
        return paths
    return {peer: state for peer, state in paths.items() if state in _STATES}


KnownNeighbour = Annotated[Neighbour | None, Convert(lambda end: end if end and end.id else None)]


@json_object(outage_id="episode")
class ProbeFault(NamedTuple):
    """ProbeFault is what witnesses have confirmed of one NIC, during one outage or loss."""

    outage_id: Text = ""
    witnesses: tuple[Text, ...] = ()
    withhold: bool = False
    reason: ShortText = UNREACHABLE
    host: ShortText = ""  # The IP address or the LID that was probed.
    percent: int = 0  # The share of the probes that was lost, or of `expected` that was reached.
    expected: int = 0  # With LOW_BANDWIDTH, the bits a second that NICs like this one move.


@json_object(omit_empty=True)
class BandwidthResult(NamedTuple):
    """BandwidthResult is one NIC's side of a bandwidth test. Rates are in bits a second."""

    test: ShortText = ""
    peer: Text = ""
    at: int = 0  # A Unix time.
    sent: int = 0
    received: int = 0
    starved: bool = False  # One of the two hosts was short of CPU, so the rates may be too low.
    problem: Text = ""  # Why nothing was measured.


@json_object(omit_empty=True)
class Bandwidth(NamedTuple):
    """Bandwidth is a NIC's latest bandwidth tests, and whether it can have another now."""

    model: ShortText = ""  # Only NICs with the same text are compared. It includes the link's rate.
    boot: ShortText = ""
    changed: int = 0  # The Unix time of the last boot or link change.
    busy: Text = ""  # Why it cannot be tested now.
    results: tuple[BandwidthResult, ...] = ()  # The newest comes first.
    fault: ProbeFault | None = None  # The controller's finding, while the node accepts it.


@json_object(
    omit_empty=True,
    rdma_device="rdmaDevice",
    outage_id="episode",
    confirmed_outage_id="verdict",
    loss_id="lossEpisode",
    lost_flows="lostFlows",
    arp_flux="arpFlux",
)
class Nic(NamedTuple):
    """Nic is the status of one physical function."""

    rdma_device: Text = ""
    rail: Text = ""  # Empty for a front-end NIC.
    neighbour: KnownNeighbour = None
    down: bool = False  # The link is down, and not for maintenance.
    network: Text = ""  # An IP subnet, or an InfiniBand subnet and partition.
    address: Text = ""  # Where its prober answers. Empty while the NIC is not probed.
    unprobed: Text = ""  # Why the NIC is not probed.
    paths: Annotated[Mapping[Text, State], Convert(_known_states, "before")] = {}
    outage_id: Text = ""  # Set while no peer answers. Each outage gets a new ID.
    confirmed_outage_id: Text = ""  # The outage, or the loss, whose ProbeFault the node accepted.
    loss_id: Text = ""  # Set while most paths are lossy and none is clean. Each time has a new ID.
    lost_flows: Mapping[Text, tuple[int, ...]] = {}  # The flow labels that a PARTIAL path loses.
    tolerates: tuple[ShortText, ...] = ()  # Its group accepts these of the probes' reasons.
    arp_flux: bool = False  # Another of the node's NICs may answer ARP for this one's address.
    bandwidth: Bandwidth | None = None
    qos: Text = ""  # Which traffic is lossless. Empty if that is unknown.

    @property
    def bandwidth_fault(self) -> ProbeFault | None:
        return self.bandwidth.fault if self.bandwidth else None

    @property
    def episodes(self) -> set[str]:
        """Returns the IDs that a ProbeFault may have, if it is to be about the present."""
        return {self.outage_id, self.loss_id, self.confirmed_outage_id} - {""}


@json_object()
class PathStats(NamedTuple):
    """PathStats is the result of one test of one path. `sent` probes went out in each size."""

    sent: int = 0
    small: int = 0
    full: int = 0
    microseconds: int = 0  # The shortest round trip.

    @property
    def answered(self) -> int:
        return self.small + self.full


StatsByPeer = Mapping[Text, PathStats]


@json_object(mode="probes", test_results="surveys", pod_nics="podNics")
class RdmaNodeStatus(NamedTuple):
    """RdmaNodeStatus is an RdmaNode's status."""

    mode: Text = OFF
    nics: Mapping[Text, Nic] = {}
    test_results: Mapping[str, Mapping[str, StatsByPeer]] = {}  # by test name, and then by device
    pod_nics: Mapping[Text, Nic] = {}  # The pods' own addresses, each named "device@pod".

    @property
    def endpoints(self) -> Mapping[str, Nic]:
        """Returns all that can have a prober: the NICs, and the pods' addresses on them."""
        return {**self.nics, **self.pod_nics} if self.pod_nics else self.nics


@json_object()
class PathTest(NamedTuple):
    """PathTest asks one NIC to probe some peers now. Only the prober at `address` may run it."""

    address: str = ""
    peers: Mapping[Text, Text] = {}
    rounds: int = 1


PathTests = Mapping[str, Mapping[str, PathTest]]  # by test name, and then by device


@json_object(peer_address="peerAddress")
class BandwidthTest(NamedTuple):
    """BandwidthTest asks one NIC for its side of a test. The peer gets the mirror image."""

    device: Text = ""
    address: str = ""  # Only the prober at this address may run it.
    peer: Text = ""
    peer_address: str = ""
    secret: str = ""  # Both ends prove with it that they were asked.
    first: bool = False  # This end sends first.


@json_object(
    confirmation_tests="inquiries",
    faults="verdicts",
    bandwidth_tests="bandwidthTests",
    bandwidth_faults="bandwidthFaults",
    usual_qos="usualQos",
)
class ProbeSpec(NamedTuple):
    """ProbeSpec is the controller's part of an RdmaNode's spec."""

    peers: Mapping[Text, Mapping[Text, Text]] = {}  # For each device, the address of each peer.
    confirmation_tests: Mapping[str, Mapping[str, PathTest]] = {}
    faults: Mapping[str, ProbeFault] = {}
    bandwidth_tests: Mapping[str, BandwidthTest] = {}  # by test name
    bandwidth_faults: Mapping[str, ProbeFault] = {}
    usual_qos: Mapping[Text, Text] = {}  # For each device that differs, what its fabric has.


def all_nics(statuses: Mapping[str, RdmaNodeStatus]) -> dict[str, Nic]:
    return {
        nic_id(node, device): nic
        for node, status in statuses.items()
        for device, nic in status.nics.items()
    }


def all_endpoints(statuses: Mapping[str, RdmaNodeStatus]) -> dict[str, Nic]:
    return {
        nic_id(node, name): nic
        for node, status in statuses.items()
        for name, nic in status.endpoints.items()
    }
