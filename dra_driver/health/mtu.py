"""Finds a NIC whose RDMA MTU is below that of its node's other rails, or of its peers."""

from collections.abc import Iterable, Mapping

from dra_driver.model import COMPUTE, Condition, DeviceState, Reason

_RDMA_MTUS = (4096, 2048, 1024, 512, 256)
_ROCE_HEADER_BYTES = 96  # The kernel's iboe_get_mtu leaves this much room in a netdev's MTU.


def of_rails(states: Iterable[DeviceState]) -> dict[str, int]:
    """Returns the RDMA MTU of each RoCE rail. An IPoIB netdev's MTU does not limit RDMA."""
    mtus = {
        state.device.name: _fitting(int(state.device.attributes["mtu"]))
        for state in states
        if _is_compared(state) and state.device.attributes["transport"] == "roce"
    }
    return {name: mtu for name, mtu in mtus.items() if mtu}


def mismatch(
    state: DeviceState, rails: Mapping[str, int], probed: tuple[int, int] | None
) -> Condition | None:
    """`probed` is its prober's MTU and that of most of its peers, if theirs is larger."""
    device = state.device
    own = rails.get(device.name)
    larger = [mtu for mtu in rails.values() if own and mtu > own]
    if larger and 2 * len(larger) >= len(rails) - 1:
        wanted = min(larger)
        others = f"{len(larger)} of this node's {len(rails)} rails have"
    elif probed and _is_compared(state):
        own, wanted = probed
        others = "most of its peers have"
    else:
        return None
    if device.attributes["transport"] == "roce":
        least = wanted + _ROCE_HEADER_BYTES
        cure = f"raise the MTU of {device.netdev} to {least} or more, and that of its switch port"
    else:
        cure = "check the MTU of its switch port, and the subnet manager's settings"
    message = f"its RDMA MTU is {own}, and {others} at least {wanted}: {cure}"
    return Condition(Reason.MTU_MISMATCH, message)


def _is_compared(state: DeviceState) -> bool:
    """A VF's MTU is its holder's business, and `network.mtu` replaces the host's in each pod."""
    network = state.group and (state.group.network or state.group.auto_network)
    chosen = state.device.virtual or (network and network.mtu)
    return state.offered and state.role == COMPUTE and not chosen


def _fitting(netdev_mtu: int) -> int:
    return next((mtu for mtu in _RDMA_MTUS if mtu + _ROCE_HEADER_BYTES <= netdev_mtu), 0)
