"""The host's VLAN netdevs. Pods share them, as a NIC can have only one for each VLAN ID."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from dra_driver.host.net import netns, rtnetlink
from dra_driver.model import Error

_PREFIX = "rdmav"  # Marks the VLAN netdevs that the agent made, and so may delete.


def find(handle: rtnetlink.Socket, parent: str, vlan: int) -> rtnetlink.Interface | None:
    index = handle.interface(parent).index
    return next((i for i in handle.interfaces() if (i.parent, i.vlan) == (index, vlan)), None)


def ensure(handle: rtnetlink.Socket, parent: str, vlan: int) -> int:
    """Returns the index of the host's own netdev for this VLAN, or else of a new one."""
    if not (found := find(handle, parent, vlan)):
        index = handle.interface(parent).index
        name = f"{_PREFIX}{index:x}.{vlan}"
        try:
            handle.ask("link", "add", ifname=name, kind="vlan", link=index, vlan_id=vlan)
        except OSError as error:
            raise Error(
                f"cannot add VLAN {vlan} to {parent} ({error.strerror}): load the 8021q module"
            ) from error
        found = handle.interface(name)
    if found.name.startswith(_PREFIX) and not found.up:
        # The host is to take no address and no route from a router on the pods' VLAN.
        with contextlib.suppress(FileNotFoundError):
            Path(f"/proc/sys/net/ipv6/conf/{found.name}/disable_ipv6").write_text("1")
    if not found.up:
        handle.set(found.index, state="up")
    return found.index


@contextlib.contextmanager
def borrowed(parent: str, vlan: int) -> Iterator[str]:
    """Yields the name of the VLAN's netdev. One that it had to make lasts only for the block."""
    with rtnetlink.connect() as handle:
        found = find(handle, parent, vlan)
        index = found.index if found else ensure(handle, parent, vlan)
        try:
            yield handle.interface(index).name
        finally:
            if not found:
                handle.ask("link", "del", index=index)


def remove(host_root: Path, parent: str, vlan: int) -> None:
    """Deletes the VLAN if the agent made it. Call it only when no pod's interface is on it."""
    with netns.host(host_root), rtnetlink.connect() as handle:
        found = handle.find(parent) and find(handle, parent, vlan)
        if found and found.name.startswith(_PREFIX):
            handle.ask("link", "del", index=found.index)
