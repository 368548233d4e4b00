"""The node's cables, one for each physical function, and which of them may be touched now."""

import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dra_driver.fabric.reports import CORDONED
from dra_driver.model import COMPUTE, Device, Offer, Reason
from dra_driver.node.inventory.tracker import Snapshot
from dra_driver.node.ledger.store import Ledger

_TRANSPORTS = ("ib", "roce")


class Cable(NamedTuple):
    """Cable is a physical function with a device on offer. Its VFs share what is found of it."""

    offer: Offer  # This is the function's own device, or else its first VF.
    rail: str
    busy: str  # This says why we must have nothing open on it.

    @property
    def device(self) -> Device:
        return self.offer.device

    @property
    def down(self) -> bool:
        fault = self.offer.fault
        return bool(fault and fault.alarming and not (self.offer.link.active or self.busy))


def in_pods(ledger: Ledger, *, exclusive: bool) -> set[str]:
    """Returns the devices that leave for their pods, as all do in exclusive RDMA netns mode.

    A grant comes before its sandbox, so we let go before the move is asked for.
    """
    return {
        name
        for name, holds in ledger.held().items()
        for _, holding in holds
        if exclusive or (holding.network and holding.network.type == "move")
    }


def of(snapshot: Snapshot, away: Collection[str], *, reloading: bool) -> dict[str, Cable]:
    functions: dict[str, list[Offer]] = defaultdict(list)
    for offer in snapshot.offers.values():
        functions[offer.device.function_name].append(offer)
    found, rails = {}, 0
    for name, offers in functions.items():
        first = min(offers, key=lambda offer: offer.device.virtual)
        offered = [offer for offer in offers if offer.offered]
        if not offered:
            continue
        # A device with no room for the attribute still has its place among the compute NICs.
        compute = offered[0].role == COMPUTE
        rail = str(offered[0].device.attributes.get("rail", rails)) if compute else ""
        rails += compute
        busy = "its driver is being replaced" if reloading else _busy(first, away)
        found[name] = Cable(first, rail, busy)
    return found


def why_unprobed(cable: Cable, root: Path) -> str:
    device = cable.device
    if not cable.rail:
        return "it is a front-end port"
    if cable.busy:
        return cable.busy
    if not cable.offer.link.active:
        return "its link is down"
    if cable.offer.trouble and cable.offer.trouble.reason is Reason.UNRESPONSIVE:
        return "its driver does not answer"
    if device.attributes["transport"] not in _TRANSPORTS:
        return "only InfiniBand and RoCE have the datagrams that probes use"
    if not are_real(root, device, [device.uverbs.path] if device.uverbs else []):
        return "it is simulated, or its uverbs node is not a device"
    return ""


def are_real(root: Path, device: Device, paths: Sequence[str]) -> bool:
    """Keeps a sample host or a bundle from opening this machine's device of the same name."""
    try:
        modes: Iterable[int] = [Path(f"{root}{path}").stat().st_mode for path in paths]
    except OSError:
        return False
    return bool(paths) and not device.simulated and all(map(stat.S_ISCHR, modes))


def _busy(offer: Offer, away: Collection[str]) -> str:
    if offer.fault and offer.fault.reason is Reason.CORDONED:
        return CORDONED
    return "a pod has it in its own network namespace" if offer.device.name in away else ""
