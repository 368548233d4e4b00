"""All that a health check may look at. The caller has done the I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from dra_driver.health.holder_health import Openers
from dra_driver.health.qos import PortQos
from dra_driver.host.classification import Baseline
from dra_driver.host.nic_history import NicHistory
from dra_driver.host.vf_pools import VfPool
from dra_driver.model import Condition, DeviceState, Link


class Presence(Enum):
    PRESENT = auto()
    BLOCKED = auto()  # It is in sysfs, but reads of it do not return.
    GONE = auto()  # It left sysfs lately, or while a pod holds it.
    MISSING = auto()  # Only the node's history knows it.


@dataclass(frozen=True, kw_only=True)
class AgentStatus:
    """AgentStatus has what keeps the agent from serving a pod, however healthy the NIC is."""

    ledger_problem: str = ""
    # The ID of each damaged grant, and the devices that it may hold. None means any device.
    damaged: Mapping[str, frozenset[str] | None] = field(default_factory=dict)
    nri_problem: str = ""
    nri_required: bool = False  # NRI has served this boot, so every container waits for it.
    exclusive_netns: bool = False


@dataclass(frozen=True, kw_only=True)
class NodeFacts:
    """NodeFacts has what the agent knows from outside sysfs. Its keys are device names."""

    cordons: Mapping[str, str] = field(default_factory=dict)
    driver_loading: bool = False  # NVIDIA's Network Operator is replacing the RDMA driver.
    driver_upgrading: bool = False  # It is about to, and an open NIC would block the unload.
    faults: Mapping[str, tuple[Condition, ...]] = field(default_factory=dict)
    # The RDMA MTU of a NIC's prober, and the larger one of most of its peers.
    small_mtus: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    qos: Mapping[str, PortQos] = field(default_factory=dict)
    link_errors: Mapping[str, Condition] = field(default_factory=dict)
    leaves: Mapping[str, str] = field(default_factory=dict)
    vf_pools: Mapping[str, VfPool] = field(default_factory=dict)
    taint_rules: Mapping[str, str] = field(default_factory=dict)  # The key "" means every device.
    agent: AgentStatus = AgentStatus()


@dataclass(frozen=True, kw_only=True)
class Observation:
    """Observation is one device at one moment."""

    state: DeviceState
    baseline: Baseline = Baseline()
    presence: Presence = Presence.PRESENT
    held: bool = False
    pf_link: Link | None = None  # For a VF, the link of its PF, if that has an RDMA device.
    history: NicHistory = field(default_factory=NicHistory)  # A VF has the history of its PF.
    openers: Openers = field(default_factory=dict)
    rail_mtus: Mapping[str, int] = field(default_factory=dict)  # As `mtu.of_rails` returns them.
    node: NodeFacts = NodeFacts()
    now: float = 0  # A Unix time.
