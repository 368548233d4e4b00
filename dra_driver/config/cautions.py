"""What a group's config asks of a device that the device cannot give."""

from collections.abc import Iterator
from typing import NamedTuple

from dra_driver.model import Device, Network, Offer

_ON_ETHERNET = ("macvlan", "ipvlan")


class Caution(NamedTuple):
    """Caution is a "cause: cure" message. If it is `fatal`, no pod gets the network."""

    message: str
    fatal: bool


def unfit(device: Device, network: Network, *, shared: bool) -> str:
    """Returns why the device can never have this network, to follow its name, or ""."""
    if not device.netdev:
        return "has no netdev for its group's `network`: load ib_ipoib, or drop that"
    if network.type in _ON_ETHERNET and device.attributes["linkLayer"] == "InfiniBand":
        return f"is InfiniBand, and a {network.type} needs Ethernet: use `type: move`"
    reasons = {
        "is shared": shared,
        "is a bond or in one": device.bonded,
        "carries the host's default route": device.attributes.get("defaultRoute"),
    }
    if network.type == "move" and (reason := next(filter(reasons.get, reasons), "")):
        return f"{reason}, so it is never moved: use a macvlan or ipvlan network"
    return ""


def of(offer: Offer) -> Iterator[Caution]:
    if not (offer.offered and offer.group and (network := offer.group.network)):
        return
    device = offer.device
    if reason := unfit(device, network, shared=offer.shares > 1):
        yield Caution(f"it {reason}", fatal=True)
    elif network.type in _ON_ETHERNET and device.attributes["transport"] == "roce":
        # Each netdev, the host's too, has a link-local and one other address. NVIDIA's NICs
        # enter each for both versions of RoCE. The kernel only logs a warning when it runs out.
        each = 4 if device.attributes["vendorID"] == "15b3" else 2
        if device.pci_path and offer.shares > (room := max(0, device.gid_slots // each - 1)):
            yield Caution(
                f"its {device.gid_slots} GID slots hold about {room} pods, and its group has "
                f"{offer.shares} shares, so later pods get no GID: lower `shares`",
                fatal=False,
            )
