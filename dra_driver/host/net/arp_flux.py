"""Finds the rails for which another rail answers ARP.

By default Linux answers for any of its addresses on any netdev. With two rails on one subnet a peer
can then learn the wrong MAC, and a NIC drops RoCE packets for an address that is not its own.
"""

import ipaddress
import itertools
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dra_driver.host import sysfs
from dra_driver.host.net import addresses, netns
from dra_driver.model import FRONTEND, Device
from dra_driver.runtime.exhaustion import raise_if_ours


class _Rail(NamedTuple):
    name: str
    netdev: str
    subnets: frozenset[ipaddress.IPv4Network]
    vrf: str
    answers_for_others: bool


def arp_flux(root: Path, devices: Iterable[Device]) -> set[str]:
    """Returns the compute NICs that share an IPv4 subnet with one whose `arp_ignore` is 0.

    It names none if the host's addresses cannot be read.
    """
    roce = [
        device
        for device in devices
        if device.netdev and not device.simulated and device.attributes["transport"] == "roce"
        if device.attributes.get("role") != FRONTEND
    ]
    if len(roce) < 2:
        return set()
    try:
        with netns.host(root):
            rails = _rails(root, roce)
    except OSError as error:
        raise_if_ours(error)
        return set()
    return {
        rail.name
        for rail, other in itertools.permutations(rails, 2)
        if other.answers_for_others and other.netdev != rail.netdev and other.vrf == rail.vrf
        if any(ours.overlaps(theirs) for ours in rail.subnets for theirs in other.subnets)
    }


def _rails(root: Path, devices: Iterable[Device]) -> list[_Rail]:
    names = dict(socket.if_nameindex())
    subnets: dict[str, set[ipaddress.IPv4Network]] = {}
    for address in addresses.read():
        if address.ip.version == 4 and (netdev := names.get(address.message.netdev_index)):
            subnets.setdefault(netdev, set()).add(ipaddress.IPv4Interface(str(address)).network)
    return [
        _Rail(
            device.name,
            device.netdev,
            frozenset(subnets[device.netdev]),
            sysfs.link_name(f"{root}/sys/class/net/{device.netdev}/master"),
            _answers_for_others(device.netdev),
        )
        for device in devices
        if device.netdev in subnets
    ]


def _answers_for_others(netdev: str) -> bool:
    """`arp_filter` with a routing table for each rail is the other way to stop it."""
    return not any(
        sysfs.number(f"/proc/sys/net/ipv4/conf/{scope}/{setting}")
        for scope in ("all", netdev)
        for setting in ("arp_ignore", "arp_filter")
    )
