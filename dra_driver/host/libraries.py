"""The RDMA libraries: which variables each reads, and what it chooses by them.

The agent sets a container's variables from this table, and `doctor --in-pod` judges them by it.
"""

import ipaddress
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from dra_driver.host import gid_choices
from dra_driver.host.gids import ROCE_V2, Address, Gid

Environment = Mapping[str, str]

MAX_NCCL_DEVICES = 32
_MAX_NVSHMEM_DEVICES = 16
_MAX_UCX_DEVICES = 64  # UCX aborts on a longer list.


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
    name: str = ""  # The kernel's name.
    ports: Sequence[int] = (1,)
    rail: int | None = None

    @property
    def gid_slot(self) -> int | None:
        own = (gid.slot for gid in self.gids if (gid.address, gid.kind) == (self.address, ROCE_V2))
        return next(own, None) if self.steady else None

    @property
    def entry(self) -> str:
        """A holder has every port, so one is named only if it is the only one."""
        return f"{self.name}:{self.ports[0]}" if len(self.ports) == 1 else self.name


@dataclass(frozen=True, kw_only=True)
class Library:
    """Library names a library's variable for each purpose, or "" where it has none."""

    name: str
    devices: str
    # Writes `devices` from the NICs and the pod's netdevs. It returns "" if no value is right.
    device_list: Callable[[Sequence[Nic], Sequence[str]], str]
    selects: Callable[[str, str], bool]  # Whether a value of `devices` lets it open a device.
    always_listed: bool = False  # It gets `devices` even where it can open no other NIC.
    device_mapping: str = ""  # The library ignores this variable once `devices` is set.
    gid_index: str
    borrowed_gid_index: str = ""  # It reads this one if `gid_index` is unset.
    address_range: str = ""  # One prefix.
    address_family: str = ""
    subnets: str = ""  # A list of prefixes.
    default_gid: Callable[[Sequence[Gid], Environment], int | None]  # Its choice with no index.
    uses_rdma_cm: bool = False  # Its connections follow the pod's addresses by themselves.
    traffic_class: str = ""
    pkey_index: str = ""
    pkey: str = ""

    @property
    def address_variables(self) -> set[str]:
        return {self.gid_index, self.address_range, self.address_family, self.subnets} - {""}

    def index_variable(self, environment: Environment) -> str:
        """Returns the variable that fixes its GID index, or "" if none does."""
        name = self.gid_index if self.gid_index in environment else self.borrowed_gid_index
        return name if environment.get(name, "").isdecimal() else ""

    def chosen_gid(self, table: Sequence[Gid], environment: Environment) -> Gid | None:
        name = self.index_variable(environment)
        slot = int(environment[name]) if name else self.default_gid(table, environment)
        return next((gid for gid in table if gid.slot == slot), None)

    def address_settings(self, nics: Sequence[Nic]) -> dict[str, str]:
        """Returns what makes it take the pod's address on every NIC, as far as anything does."""
        roce = [nic for nic in nics if nic.transport == "roce"]
        addresses = [nic.address for nic in roce if nic.address]
        if not addresses or len(addresses) < len(roce):
            return {}
        found = {}
        # An index would apply to InfiniBand ports too, where it names no GID.
        slots = {nic.gid_slot for nic in nics}
        if self.address_range and (subnet := _subnet_of_only(roce, addresses)):
            found[self.address_range] = subnet
        elif len(slots) == 1 and None not in slots:
            # UCX before 1.18 knows only the index, and later ones fail if a script exports an
            # index beside our subnets.
            found[self.gid_index] = str(slots.pop())
        elif self.subnets:
            found[self.subnets] = ",".join(str(ipaddress.ip_network(a)) for a in addresses)
        if self.address_family and all(address.version == 6 for address in addresses):
            found[self.address_family] = "AF_INET6"
        return found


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


def _nccl_list(nics: Sequence[Nic], netdevs: Sequence[str]) -> str:
    """An NCCL that knows no rails skips from an entry's port to the next comma."""
    railed = len(nics) > 1 and all(nic.rail is not None and len(nic.ports) == 1 for nic in nics)
    entries = [f"{nic.entry}:{nic.rail}" if railed else nic.entry for nic in nics]
    # Without the "=", mlx5_1 also matches mlx5_10.
    return "=" + ",".join(entries) if len(nics) <= MAX_NCCL_DEVICES else ""


def _nvshmem_list(nics: Sequence[Nic], netdevs: Sequence[str]) -> str:
    return ",".join(nic.entry for nic in nics) if len(nics) <= _MAX_NVSHMEM_DEVICES else ""


def _ucx_list(nics: Sequence[Nic], netdevs: Sequence[str]) -> str:
    """UCX has one list for verbs and TCP, so it would lose TCP without the netdevs."""
    ports = [f"{nic.name}:{port}" for nic in nics for port in nic.ports]
    fits = netdevs and len(ports) < _MAX_UCX_DEVICES
    return ",".join([*ports, *netdevs][:_MAX_UCX_DEVICES]) if fits else ""


def _libfabric_list(nics: Sequence[Nic], netdevs: Sequence[str]) -> str:
    """Older releases take the whole value as one prefix, so a list would select nothing."""
    return nics[0].name if len(nics) == 1 else ""


def _mooncake_list(nics: Sequence[Nic], netdevs: Sequence[str]) -> str:
    return ",".join(nic.name for nic in nics)


def _by_name(value: str, device: str) -> bool:
    names = {entry.partition(":")[0] for entry in value.removeprefix("^").split(",")}
    return value in ("", "all") or (device in names) != value.startswith("^")


def _by_prefix(value: str, device: str) -> bool:
    if value.removeprefix("^").startswith("="):
        return _by_name(value.replace("=", "", 1), device)
    prefixes = tuple(entry.partition(":")[0] for entry in value.removeprefix("^").split(","))
    return device.startswith(prefixes) != value.startswith("^")


NCCL = Library(
    name="NCCL",
    devices="NCCL_IB_HCA",
    device_list=_nccl_list,
    selects=_by_prefix,
    always_listed=True,
    gid_index="NCCL_IB_GID_INDEX",
    address_range="NCCL_IB_ADDR_RANGE",
    address_family="NCCL_IB_ADDR_FAMILY",
    default_gid=partial(gid_choices.nccl, "NCCL"),
    traffic_class="NCCL_IB_TC",
    pkey_index="NCCL_IB_PKEY",
)
LIBRARIES = (
    NCCL,
    Library(  # NVSHMEM always uses the partition at index 0.
        name="NVSHMEM",
        devices="NVSHMEM_HCA_LIST",
        device_list=_nvshmem_list,
        selects=_by_name,
        device_mapping="NVSHMEM_HCA_PE_MAPPING",
        gid_index="NVSHMEM_IB_GID_INDEX",
        address_range="NVSHMEM_IB_ADDR_RANGE",
        address_family="NVSHMEM_IB_ADDR_FAMILY",
        default_gid=partial(gid_choices.nccl, "NVSHMEM"),
        traffic_class="NVSHMEM_IB_TRAFFIC_CLASS",
    ),
    Library(  # NIXL runs on UCX, which finds a full membership by itself unless it is told one.
        name="UCX",
        devices="UCX_NET_DEVICES",
        device_list=_ucx_list,
        selects=_by_name,
        gid_index="UCX_IB_GID_INDEX",
        subnets="UCX_IB_ROCE_SUBNETS",
        default_gid=gid_choices.ucx,
        traffic_class="UCX_IB_TRAFFIC_CLASS",
        pkey="UCX_IB_PKEY",
    ),
    Library(  # Its connections take their class and partition from rdma_cm.
        name="libfabric's datagrams",
        devices="FI_VERBS_DEVICE_NAME",
        device_list=_libfabric_list,
        selects=_by_prefix,
        gid_index="FI_VERBS_GID_IDX",
        default_gid=lambda table, environment: 0,
        uses_rdma_cm=True,
    ),
    Library(
        name="Mooncake",
        devices="MC_TE_FILTERS",
        device_list=_mooncake_list,
        selects=_by_name,
        gid_index="MC_GID_INDEX",
        borrowed_gid_index="NCCL_IB_GID_INDEX",
        default_gid=gid_choices.mooncake,
        traffic_class="MC_IB_TC",
        pkey_index="MC_PKEY_INDEX",
    ),
)
