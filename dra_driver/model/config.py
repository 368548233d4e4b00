"""What the administrator and a claim's author have asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_driver.model.attributes import Value
from dra_driver.model.network import Network
from dra_driver.model.stored import Stored


@dataclass(frozen=True, kw_only=True, slots=True)
class Group:
    """Group is a set of devices, and the terms on which they are offered."""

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
    """Pool is a k8s-rdma-shared-dev-plugin resource. Each of its units is good for all its NICs."""

    resource_name: str
    units: int = 0
    selectors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Config:
    """Config is a node's config. It has groups if it is native, and otherwise pools."""

    groups: tuple[Group, ...] = ()
    pools: tuple[Pool, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Parameters(Stored):
    """Parameters holds the RdmaConfig of a claim and its class, merged for one request."""

    interface_name: str = ""
    attach_network: bool = True
    nccl_env: bool = True
