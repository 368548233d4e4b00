"""The variables that make NCCL, NVSHMEM, UCX and libfabric use a container's own address.

Every sharer's address and the host's are in one GID table, and each library takes the first that
suits it. A variable applies to all of a container's NICs, so it is set only if it is right for all.
"""

import ipaddress
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from dra_driver.host.gids import ROCE_V2, Address, Gid

# The pod's own value for any of a set turns off the whole set, as a mix could select nothing.
_RELATED = (
    {"NCCL_IB_GID_INDEX", "NCCL_IB_ADDR_RANGE", "NCCL_IB_ADDR_FAMILY"},
    {"NVSHMEM_IB_GID_INDEX", "NVSHMEM_IB_ADDR_RANGE", "NVSHMEM_IB_ADDR_FAMILY"},
    {"UCX_IB_GID_INDEX", "UCX_IB_ROCE_SUBNETS"},
)


class Nic(NamedTuple):
    """Nic is what is known of one device of a container."""

    transport: str
    address: Address | None = None  # The pod's address on that device.
    gids: Sequence[Gid] = ()
    steady: bool = True  # A slot stays with its address, as it need not on a bond.
    shared: bool = False
    traffic_class: int | None = None
    pkey: int = 0  # The partition that its group names.
    pkey_slot: int | None = 0  # The slot of a full membership, in `pkey` if that is set.

    @property
    def gid_slot(self) -> int | None:
        own = (gid.slot for gid in self.gids if (gid.address, gid.kind) == (self.address, ROCE_V2))
        return next(own, None) if self.steady else None


def variables(nics: Sequence[Nic], own: Collection[str]) -> dict[str, str]:
    """Returns what to add for a container that has these NICs, and the variables in `own`."""
    found = dict([*_addresses(nics), *_traffic_class(nics), *_partition(nics)])
    taken = set(own).union(*(names for names in _RELATED if not names.isdisjoint(own)))
    return {name: value for name, value in found.items() if name not in taken}


def _addresses(nics: Sequence[Nic]) -> Iterator[tuple[str, str]]:
    roce = [nic for nic in nics if nic.transport == "roce"]
    addresses = [nic.address for nic in roce if nic.address]
    if not addresses or len(addresses) < len(roce):
        return
    # An index would apply to InfiniBand ports too, where it names no GID.
    slots = {nic.gid_slot for nic in nics}
    slot = slots.pop() if len(slots) == 1 else None
    subnet = _subnet_of_only(roce, addresses)
    for prefix in ("NCCL", "NVSHMEM"):
        if subnet:
            yield f"{prefix}_IB_ADDR_RANGE", subnet
        elif slot is not None:
            yield f"{prefix}_IB_GID_INDEX", str(slot)
        if all(address.version == 6 for address in addresses):
            yield f"{prefix}_IB_ADDR_FAMILY", "AF_INET6"
    if slot is None:
        yield "UCX_IB_ROCE_SUBNETS", ",".join(str(ipaddress.ip_network(a)) for a in addresses)
    else:
        # UCX before 1.18 knows only the index, and later ones fail if a script exports one beside
        # our subnets. libfabric needs it for datagrams, as it connects through the pod's addresses.
        yield "UCX_IB_GID_INDEX", str(slot)
        yield "FI_VERBS_GID_IDX", str(slot)


def _subnet_of_only(roce: Sequence[Nic], addresses: Sequence[Address]) -> str:
    """Returns a subnet that has these addresses and can have no other in their NICs' tables."""
    if len({address.version for address in addresses}) > 1:
        return ""
    subnet = ipaddress.ip_network(addresses[0])
    while not all(address in subnet for address in addresses):
        subnet = subnet.supernet()

    def is_alone(nic: Nic) -> bool:
        rivals = [gid for gid in nic.gids if gid.address in subnet and gid.address != nic.address]
        return bool(nic.gids) and not nic.shared and not rivals

    return str(subnet) if subnet.num_addresses == 1 or all(map(is_alone, roce)) else ""


def _traffic_class(nics: Sequence[Nic]) -> Iterator[tuple[str, str]]:
    values = {nic.traffic_class for nic in nics}
    if len(values) == 1 and (value := values.pop()) is not None:
        for name in ("NCCL_IB_TC", "NVSHMEM_IB_TRAFFIC_CLASS", "UCX_IB_TRAFFIC_CLASS"):
            yield name, str(value)


def _partition(nics: Sequence[Nic]) -> Iterator[tuple[str, str]]:
    """NVSHMEM always uses slot 0, and UCX finds a full membership by itself."""
    slots = {nic.pkey_slot for nic in nics}
    if len(slots) == 1 and (slot := slots.pop()):
        yield "NCCL_IB_PKEY", str(slot)
    pkeys = {nic.pkey for nic in nics if nic.transport == "ib"}
    if len(pkeys) == 1 and (pkey := pkeys.pop()):
        yield "UCX_IB_PKEY", f"{pkey:#x}"
