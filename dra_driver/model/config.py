"""What the administrator and a claim's author have asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_driver.model.attributes import Value
from dra_driver.model.network import Network
from dra_driver.model.stored import Stored


@dataclass(frozen=True, kw_only=True, slots=True)
class Group:
    """A set of devices and the terms on which they are offered."""

    name: str
    match: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    exclude: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    resource_name: str = ""
    dra: bool = True
    shares: int = 1
    min_rate_gbps: float = 0
    management: bool = False
    attributes: Mapping[str, Value] = field(default_factory=dict)
    network: Network | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Pool:
    """A k8s-rdma-shared-dev-plugin resource: `units` tickets, each good for all of its NICs."""

    resource_name: str
    units: int = 0
    selectors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Config:
    """A node's config: groups if it is native, pools if it is the shared plugin's."""

    groups: tuple[Group, ...] = ()
    pools: tuple[Pool, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Parameters(Stored):
    """A claim's or class's RdmaConfig."""

    interface_name: str = ""
    attach_network: bool = True
    nccl_env: bool = True
