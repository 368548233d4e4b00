"""Chooses which NICs probe each other. Each gets a few peers, however large the cluster is."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dra_driver.fabric.api import Nic, node_of

Mesh = dict[str, set[str]]  # Every path is probed from both of its ends.

INFINIBAND = "ib:"  # The prefix of an InfiniBand network's name. Other names are IP subnets.


def family(network: str) -> str:
    """Returns what two NICs must have in common to exchange a datagram at all."""
    return network if network.startswith(INFINIBAND) else "IPv6" if ":" in network else "IPv4"


def place(nic: Nic) -> tuple[str, str, str]:
    """Returns the fields of a NIC that `mesh` depends on."""
    return nic.network, nic.rail, nic.neighbour.id if nic.neighbour else ""


def mesh(nics: Mapping[str, Nic]) -> Mesh:
    """Joins the NICs of each rail and network in two rings.

    One ring keeps each leaf's NICs together, and the other is shuffled so that it crosses the
    spines. Both follow a hash of the node's name, so a new node disturbs only its neighbours.
    """
    found: Mesh = defaultdict(set)
    for members in _groups(nics):
        near = sorted(members, key=lambda each: (place(nics[each])[2], _hash(each, "near"), each))
        join(found, near, [1])
        join(found, sorted(members, key=lambda each: (_hash(each, "far"), each)), [1])
    return dict(found)


def join(found: Mesh, ring: Sequence[str], strides: Iterable[int]) -> None:
    for stride in strides:
        for index, one in enumerate(ring):
            other = ring[(index + stride) % len(ring)]
            if node_of(one) != node_of(other):
                found[one].add(other)
                found[other].add(one)


def _groups(nics: Mapping[str, Nic]) -> Iterable[list[str]]:
    probed = {name: nic for name, nic in nics.items() if nic.network and nic.rail}
    users = defaultdict(set)
    for name, nic in probed.items():
        users[nic.network].add(node_of(name))
    groups = defaultdict(list)
    for name, nic in probed.items():
        # A subnet that only one node has, such as a /31, is meant to be routed to the others.
        network = nic.network if len(users[nic.network]) > 1 else family(nic.network)
        groups[network, nic.rail].append(name)
    return groups.values()


def _hash(nic: str, ring: str) -> int:
    """Mixes the CRC, which alone would keep names that differ in one digit in a pattern."""
    value = zlib.crc32(f"{ring} {node_of(nic)}".encode()) * 0x9E3779B97F4A7C15 % 2**64
    return (value ^ value >> 32) * 0xD6E8FEB86659FD93 % 2**64
