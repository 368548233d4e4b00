"""An RDMA device's ports. Each read here asks the NIC's driver, and so may block."""

import re

from dra_driver.host import sysfs
from dra_driver.model import MAX_ATTRIBUTE_LENGTH, Link, PortState

_RATE = re.compile(r"\d{1,6}(\.\d+)?(?= Gb)")
_GID = re.compile(r"((?:[0-9a-f]{4}:){3}[0-9a-f]{4})(?::[0-9a-f]{4}){4}")
_MAX_PKEYS = (MAX_ATTRIBUTE_LENGTH + 1) // len("0xffff,")


def link(device: str, ports: list[int], netdev: str = "") -> Link:
    """Reads the lowest-numbered active port, or else the first.

    `device` and `netdev` are sysfs directories. Give an Ethernet port's netdev, since such a port
    often counts no drops of its own.
    """
    states = {}
    for port in ports:
        states[port] = state = sysfs.number(f"{device}/ports/{port}/state")
        if state in (PortState.ACTIVE, PortState.ACTIVE_DEFER):
            physical = ""
            break
    else:
        port = ports[0] if ports else 1
        physical = sysfs.text(f"{device}/ports/{port}/phys_state").partition(": ")[2][:32]
    rate = _RATE.match(sysfs.text(f"{device}/ports/{port}/rate"))
    totals = [f"{device}/ports/{port}/counters/link_downed"]
    totals += [f"{netdev}/carrier_down_count"] if netdev else []
    return Link(
        port=port,
        state=states.get(port),
        physical_state=physical,
        rate_gbps=float(rate[0]) if rate else 0,
        downs=tuple(map(sysfs.number, totals)),
    )


def link_layer(port: str) -> str:
    layer = sysfs.text(f"{port}/link_layer")
    return layer if layer in ("InfiniBand", "Ethernet") else "Unknown"


def subnet_prefix(port: str) -> str:
    gid = _GID.fullmatch(sysfs.text(f"{port}/gids/0"))
    return gid[1] if gid and gid[1].strip("0:") else ""


def pkeys(port: str) -> str:
    """Returns the partition keys in use, as many as fit in an attribute."""
    keys: dict[str, None] = {}
    for slot in sysfs.numbered(f"{port}/pkeys"):
        key = sysfs.hexadecimal(f"{port}/pkeys/{slot}") or 0
        if 0 < key <= 0xFFFF and key & 0x7FFF:  # the top bit is only the membership type
            keys[f"0x{key:04x}"] = None
            if len(keys) == _MAX_PKEYS:
                break
    return ",".join(keys)


def counters(device: str) -> dict[tuple[int, str], int]:
    """Returns every readable counter, by port and name."""
    found = {}
    for port in sysfs.numbered(f"{device}/ports"):
        for kind in ("counters", "hw_counters"):
            directory = f"{device}/ports/{port}/{kind}"
            for name in sysfs.entries(directory):
                value = sysfs.number(f"{directory}/{name}")
                if value is not None and name != "lifespan":  # a setting, not a counter
                    found[port, name] = value
    return found
