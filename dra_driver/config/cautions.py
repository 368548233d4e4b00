"""What a group's config asks of a device that the device cannot give."""

from collections.abc import Iterator
from dataclasses import replace

from dra_driver.model import FRONTEND, MAX_ATTRIBUTE_LENGTH, Device, DeviceState, Network

# This is the one setting that gives a pod an interface on a RoCE NIC that `type: auto` cannot move.
NEEDS_RANGE = (
    "give the group a range of free addresses, such as `network: {type: auto, subnet: host, "
    "rangeStart: 128, rangeEnd: 250}`, and each pod gets a macvlan"
)
_ON_ETHERNET = ("macvlan", "ipvlan")


def unfit(device: Device, network: Network, *, shared: bool) -> str:
    """Returns why the device can never have this network, to follow its name, or ""."""
    if not device.netdev:
        return "has no netdev for its group's `network`: load ib_ipoib, or drop that"
    if network.type in _ON_ETHERNET and device.attributes["linkLayer"] == "InfiniBand":
        return f"is InfiniBand, and a {network.type} needs Ethernet: use `type: ipoib`"
    if network.type == "ipoib" and device.attributes["linkLayer"] != "InfiniBand":
        return "is not InfiniBand, which `type: ipoib` needs: use `type: macvlan`"
    reasons = _obstacles_to_a_move(device, shared=shared)
    if network.type == "move" and (reason := next(filter(reasons.get, reasons), "")):
        infiniband = device.attributes["linkLayer"] == "InfiniBand"
        other = "an ipoib" if infiniband else "a macvlan or ipvlan"
        return f"{reason}, so it is never moved: use {other} network"
    return ""


def why_never_moved(device: Device, *, shared: bool, role: str) -> str:
    """Returns why `type: auto` leaves the netdev on the host, whatever runs there, or ""."""
    reasons = {
        **_obstacles_to_a_move(device, shared=shared),
        "is a front-end port": role == FRONTEND,
    }
    return next(filter(reasons.get, reasons), "")


def _obstacles_to_a_move(device: Device, *, shared: bool) -> dict[str, bool]:
    return {
        "is shared": shared,
        "is a bond or in one": device.bonded,
        "carries the host's default route": bool(device.attributes.get("defaultRoute")),
    }


def of(state: DeviceState) -> Iterator[str]:
    """Yields a "cause: cure" message for each risk that does not withhold the device."""
    if not (state.offered and state.group):
        return
    if network := state.group.network:
        yield from _of_network(state, network)
    elif (network := state.group.auto_network) and (network.subnet or network.pkey):
        infiniband = state.device.attributes["linkLayer"] == "InfiniBand"
        chosen = replace(network, type="ipoib") if infiniband else replace(network, pkey=0)
        yield from _of_network(state, chosen)


def _of_network(state: DeviceState, network: Network) -> Iterator[str]:
    device = state.device
    if unfit(device, network, shared=state.shares > 1):
        return  # The health checks report it as Misconfigured.
    if network.pkey and _lacks_partition(device, network.pkey):
        yield (
            f"it is not in partition {network.pkey:#06x}, so a pod's interface gets no link: have "
            "the subnet manager add it"
        )
    elif network.type in _ON_ETHERNET and device.attributes["transport"] == "roce":
        # Each netdev, the host's too, has a link-local and one other address. NVIDIA's NICs
        # enter each for both versions of RoCE. The kernel only logs a warning when it runs out.
        each = 4 if device.attributes["vendorID"] == "15b3" else 2
        if device.pci_path and state.shares > (room := max(0, device.gid_slots // each - 1)):
            yield (
                f"its {device.gid_slots} GID slots hold about {room} pods, and its group has "
                f"`shares: {state.shares}`, so later pods get no GID: lower that"
            )


def _lacks_partition(device: Device, pkey: int) -> bool:
    """A list that is empty or fills the attribute may not be whole, and so proves nothing."""
    listed = str(device.attributes["pkeys"])
    if not 0 < len(listed) <= MAX_ATTRIBUTE_LENGTH - len(",0xffff"):
        return False
    return all(int(key, 16) & 0x7FFF != pkey for key in listed.split(","))
