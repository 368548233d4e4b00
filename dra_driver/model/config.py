"""What the administrator and a claim's author have asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_driver.model.attributes import Value
from dra_driver.model.network import Network
from dra_driver.model.stored import Stored

# Only the link itself can raise these. InfiniBand allows 120 symbol errors an hour, and the last
# two rise only once the port's own threshold has been passed. A link that retrains stays up, so
# it may do so 5 times a minute, and the alert RdmaLinkErrors warns long before that.
ERRORS_PER_HOUR: Mapping[str, int] = {
    "symbol_error": 120,
    "link_error_recovery": 300,
    "local_link_integrity_errors": 0,
    "excessive_buffer_overrun_errors": 0,
}
_NO_RANGE = Network(type="macvlan")


@dataclass(frozen=True, kw_only=True, slots=True)
class VfSettings:
    """VfSettings is what each VF of a pool gets. InfiniBand has only the MTU."""

    trust: bool = False
    spoof_check: bool | None = None  # None turns it on where the NIC can do that.
    vlan: int = 0
    mtu: int = 0  # 0 is the PF's.


@dataclass(frozen=True, kw_only=True, slots=True)
class Vfs:
    """Vfs is the pool of VFs that a group wants on each of its PFs."""

    count: int
    settings: VfSettings = VfSettings()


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
    network: Network | None = None  # Every holder gets this interface, or does not start.
    # With `type: auto`, this is the interface for a NIC that cannot move. `network` outranks it.
    auto_network: Network | None = _NO_RANGE
    role: str = ""  # If empty, the role is inferred.
    tolerate: frozenset[str] = frozenset()
    errors_per_hour: Mapping[str, int] = field(default_factory=lambda: ERRORS_PER_HOUR)
    node_selector: Mapping[str, str] = field(default_factory=dict)
    traffic_class: int | None = None
    vfs: Vfs | None = None

    def nri_need(self, *, exclusive_netns: bool = False) -> str:
        """Returns the setting for which this group's pods need NRI, or "" if there is none."""
        needs = {
            "its group's `network`": self.network,
            "its group's `trafficClass`": self.traffic_class is not None,
            "exclusive RDMA netns mode": exclusive_netns,
        }
        return next(filter(needs.get, needs), "")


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
    labels: Mapping[str, str] | None = None  # The node's labels, or None if they are unknown.


@dataclass(frozen=True, kw_only=True, slots=True)
class Parameters(Stored):
    """Parameters holds the RdmaConfig of a claim and its class, merged for one request."""

    interface_name: str = ""
    attach_network: bool = True
    nccl_env: bool = True
    library_env: bool = True
