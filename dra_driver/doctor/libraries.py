"""Repeats each RDMA library's choice of a GID, and objects when it is not this pod's address."""

import ipaddress
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from dra_driver.doctor.findings import Finding, ok, problem, warning
from dra_driver.host.gids import ROCE_V2, Address, Gid

Environment = Mapping[str, str]


def check(
    table: Sequence[Gid], local: Collection[Address], environment: Environment
) -> Iterator[Finding]:
    """Says nothing of a NIC on which the pod has no address, as the `gid` check covers that."""
    own = [gid for gid in table if gid.address in local and gid.kind == ROCE_V2]
    if not (routable := [gid for gid in own if not gid.automatic]):
        return
    right, by_slot = routable[0], {gid.slot: gid for gid in table}
    choices = (
        ("NCCL", "NCCL_IB_GID_INDEX", partial(_nccl, "NCCL")),
        ("NVSHMEM", "NVSHMEM_IB_GID_INDEX", partial(_nccl, "NVSHMEM")),
        ("UCX", "UCX_IB_GID_INDEX", _ucx),
        ("libfabric's datagrams", "FI_VERBS_GID_IDX", lambda *_: 0),
    )
    for library, variable, choose in choices:
        named = environment.get(variable, "")
        slot = int(named) if named.isdecimal() else choose(table, environment)
        gid = None if slot is None else by_slot.get(slot)
        if gid in routable:
            yield ok(f"{library}: GID index {slot}, this pod's {gid.address}")
        # Its connections follow the pod's addresses by themselves, and few programs use the rest.
        elif variable.startswith("FI_"):
            yield warning(f"{library}: {_wrong(gid, local)}", f"set {variable}={right.slot}")
        else:
            yield problem(f"{library}: {_wrong(gid, local)}", f"set {variable}={right.slot}")


def _wrong(gid: Gid | None, local: Collection[Address]) -> str:
    if not gid:
        return "its settings select no GID of this NIC"
    if gid.address not in local:
        return f"GID index {gid.slot} is {gid.address}, the address of the host or of another pod"
    return f"GID index {gid.slot} is {gid.address} ({gid.kind}), which no router forwards"


def _nccl(prefix: str, table: Sequence[Gid], environment: Environment) -> int:
    """NCCL and NVSHMEM take the first address of the family and range, and prefer RoCE v2."""
    version = 6 if environment.get(f"{prefix}_IB_ADDR_FAMILY") == "AF_INET6" else 4
    subnets = [
        s for s in _subnets(environment.get(f"{prefix}_IB_ADDR_RANGE", "")) if s.version == version
    ]
    suitable = [
        gid
        for gid in table
        if gid.slot
        and gid.address.version == version
        and not gid.automatic
        and all(gid.address in subnet for subnet in subnets)
    ]
    wants_v2 = environment.get(f"{prefix}_IB_ROCE_VERSION_NUM", "2") != "1"
    best = min(suitable, key=lambda gid: (gid.kind == ROCE_V2) != wants_v2, default=None)
    return best.slot if best else 0


def _ucx(table: Sequence[Gid], environment: Environment) -> int | None:
    """UCX prefers RoCE v2, then IPv4, then an address that is not link-local."""
    listed = environment.get("UCX_IB_ROCE_SUBNETS", "all")
    subnets, excludes = _subnets(listed.removeprefix("^")), listed == "all" or listed[:1] == "^"
    allowed = (gid for gid in table if any(gid.address in each for each in subnets) != excludes)
    best = min(
        allowed, key=lambda g: (g.kind != ROCE_V2, g.address.version, g.automatic), default=None
    )
    return best.slot if best else None


def _subnets(text: str) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    try:
        return [ipaddress.ip_network(each, strict=False) for each in text.split(",") if "/" in each]
    except ValueError:
        return []
