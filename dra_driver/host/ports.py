"""An RDMA device's ports. Each read here asks the NIC's driver, and so may block."""

import dataclasses
import re
from collections.abc import Callable, Collection

from dra_driver.host import netdevs, sysfs
from dra_driver.model import MAX_ATTRIBUTE_LENGTH, Link, PortState

_RATE = re.compile(r"\d{1,6}(\.\d+)?(?= Gb)")
_GID = re.compile(r"((?:[0-9a-f]{4}:){3}[0-9a-f]{4})(?::[0-9a-f]{4}){4}")
_MAX_PKEYS = (MAX_ATTRIBUTE_LENGTH + 1) // len("0xffff,")
_ACTIVE = (PortState.ACTIVE, PortState.ACTIVE_DEFER)

Read = Callable[[str], int | None]


def link(
    device: str,
    ports: list[int],
    netdev: str = "",
    used: Collection[int] = (),
    count: Read | None = sysfs.number,
    last: Link | None = None,
) -> Link:
    """Reads the lowest-numbered active port, or else the first of those in use.

    `device` and `netdev` are sysfs directories. An Ethernet port needs its netdev, since it often
    counts no drops of its own. `used` has the ports that were once active. The lowest of them fixes
    the link layer, so that a device never changes groups because a port died. `count` reads the
    totals of drops, and None leaves them unread. While nothing shows that the link has changed
    since `last`, only the states are asked of the firmware.
    """
    states = {port: sysfs.number(f"{device}/ports/{port}/state") for port in ports}
    active = [port for port in ports if states[port] in _ACTIVE]
    in_use = [port for port in ports if port in used or port in active]
    port = (in_use or ports or [1])[0]
    if port not in active and active:
        layer = link_layer(f"{device}/ports/{port}")
        port = next((n for n in active if link_layer(f"{device}/ports/{n}") == layer), port)
    directory = f"{device}/ports/{port}"
    lost = tuple(f"port {n}" for n in in_use if n not in active and n != port)
    carrier = (count(f"{netdev}/carrier_down_count"),) if netdev and count else ()
    if last and (last.port, last.state, last.downs[1:]) == (port, states.get(port), carrier):
        return last if last.lost == lost else dataclasses.replace(last, lost=lost)
    physical = "" if port in active else sysfs.text(f"{directory}/phys_state").partition(": ")[2]
    return Link(
        port=port,
        state=states.get(port),
        physical_state=physical[:32],
        rate_gbps=_rate(directory),
        downs=(count(f"{directory}/counters/link_downed"), *carrier) if count else (),
        lost=lost,
    )


def is_active(device: str, port: int) -> bool:
    return sysfs.number(f"{device}/ports/{port}/state") in _ACTIVE


def own(device: str) -> list[int]:
    """Leaves out the port that a PF in switchdev mode has for each VF. Its uplink is the last."""
    numbers = sysfs.numbered(f"{device}/ports")
    if len(numbers) < 2 or link_layer(f"{device}/ports/{numbers[-1]}") != "Ethernet":
        return numbers
    with_gids = [n for n in numbers if gid_slots(f"{device}/ports/{n}")]
    if netdevs.has_representors(device) or not with_gids:
        return (with_gids or numbers)[-1:]
    return with_gids


def has_dropped(device: str, port: int, ports: list[int], netdev: str, count: Read) -> bool:
    """Returns whether the kernel shows that a port that is not active once was.

    A multi-plane NIC has ports that are off by design, and its other ports' past is not theirs.
    """
    directory = f"{device}/ports/{port}"
    if len(ports) > 1 and link_layer(directory) == "Ethernet":
        # Such ports can share one counter, and a netdev that is up belongs to another port.
        is_own = netdev and sysfs.text(f"{netdev}/operstate") != "up"
        return bool(is_own and netdevs.has_been_up(netdev))
    was_up = netdev and netdevs.has_been_up(netdev)
    return bool(was_up or count(f"{directory}/counters/link_downed"))


def dead_planes(sub_device: str) -> tuple[str, ...]:
    """Names the planes that are slower than the fastest. One whose rate is unknown is not named.

    mlx5 gives every plane the state of the whole port, and asks by plane only for width and speed.
    """
    rates = {n: _rate(f"{sub_device}/ports/{n}") for n in sysfs.numbered(f"{sub_device}/ports")}
    return tuple(f"plane {n}" for n, rate in rates.items() if 0 < rate < max(rates.values()))


def _rate(port: str) -> float:
    rate = _RATE.match(sysfs.text(f"{port}/rate"))
    return float(rate[0]) if rate else 0


def gid_slots(port: str) -> int:
    return len(sysfs.names(f"{port}/gids"))


def link_layer(port: str) -> str:
    layer = sysfs.text(f"{port}/link_layer")
    return layer if layer in ("InfiniBand", "Ethernet") else "Unknown"


def subnet_prefix(port: str) -> str:
    gid = _GID.fullmatch(sysfs.text(f"{port}/gids/0"))
    return gid[1] if gid and gid[1].strip("0:") else ""


def pkeys(port: str, expected: int = _MAX_PKEYS) -> str:
    """Returns the partition keys in use, as many as fit in an attribute.

    Each of 128 slots is a firmware command, and a subnet manager fills the first that is free. So
    with `expected` keys found, the search ends at an empty slot.
    """
    keys: dict[str, None] = {}
    for slot in sysfs.numbered(f"{port}/pkeys"):
        key = sysfs.hexadecimal(f"{port}/pkeys/{slot}") or 0
        if 0 < key <= 0xFFFF and key & 0x7FFF:  # the top bit is only the membership type
            keys[f"0x{key:04x}"] = None
            if len(keys) == _MAX_PKEYS:
                break
        elif len(keys) >= expected:
            break
    return ",".join(keys)


def full_member_slot(port: str, partition: int = 0) -> int | None:
    """Returns the first slot that lets this port talk to all of `partition`, or else of any one."""
    for slot in sysfs.numbered(f"{port}/pkeys"):
        key = sysfs.hexadecimal(f"{port}/pkeys/{slot}") or 0
        if 0x8000 < key <= 0xFFFF and partition in (0, key & 0x7FFF):
            return slot
    return None


def counters(device: str, count: Read = sysfs.number) -> dict[tuple[int, str], int]:
    """Returns every readable counter, by port and name."""
    found = {}
    for port in sysfs.numbered(f"{device}/ports"):
        for kind in ("counters", "hw_counters"):
            directory = f"{device}/ports/{port}/{kind}"
            for name in sysfs.entries(directory):
                value = count(f"{directory}/{name}")
                if value is not None and name != "lifespan":  # a setting, not a counter
                    found[port, name] = value
    return found
