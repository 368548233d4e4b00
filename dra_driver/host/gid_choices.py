"""The slot of a GID table that each library takes when it is given no index."""

import ipaddress
from collections.abc import Mapping, Sequence

from dra_driver.host.gids import ROCE_V2, Gid


def nccl(prefix: str, table: Sequence[Gid], environment: Mapping[str, str]) -> int:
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


def ucx(table: Sequence[Gid], environment: Mapping[str, str]) -> int | None:
    """UCX prefers RoCE v2, then IPv4, then an address that is not link-local."""
    listed = environment.get("UCX_IB_ROCE_SUBNETS", "all")
    subnets, excludes = _subnets(listed.removeprefix("^")), listed == "all" or listed[:1] == "^"
    allowed = (gid for gid in table if any(gid.address in each for each in subnets) != excludes)
    best = min(
        allowed, key=lambda g: (g.kind != ROCE_V2, g.address.version, g.automatic), default=None
    )
    return best.slot if best else None


def mooncake(table: Sequence[Gid], environment: Mapping[str, str]) -> int | None:
    """Mooncake takes RoCE v2 alone, and prefers IPv4, then a GID whose netdev it can read."""
    usable = (gid for gid in table if gid.kind == ROCE_V2)
    best = min(usable, key=lambda g: (g.address.version, g.automatic, not g.netdev), default=None)
    return best.slot if best else None


def _subnets(text: str) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    try:
        return [ipaddress.ip_network(each, strict=False) for each in text.split(",") if "/" in each]
    except ValueError:
        return []
