"""Gathers what the health checks need from outside sysfs. It answers from memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.cordons import CordonKeeper
from dra_driver.agent.monitor.link_audit import LinkAudit
from dra_driver.agent.nri_status import NriStatus
from dra_driver.agent.state_files import FabricCache, Labels, StateFiles
from dra_driver.agent.watches import Watches
from dra_driver.fabric.api import ENFORCE, OFF, PROBE_REASONS, UNREACHABLE, without_pod
from dra_driver.health.checks import DRIVER_LABEL
from dra_driver.health.observation import AgentStatus, NodeFacts
from dra_driver.model import Condition, Config, Reason
from dra_driver.runtime.signals import Signal

# The Network Operator's old driver pod can unload the driver as it stops, while DRIVER_LABEL is
# still false. These states of an upgrade lead up to that. Waiting for jobs can take days, and
# another of these states always follows it, so it is not among them.
UPGRADE_LABEL = "nvidia.com/ofed-driver-upgrade-state"
_BEFORE_UNLOAD = (
    "pod-deletion-required",
    "drain-required",
    "node-maintenance-required",
    "post-maintenance-required",
    "pod-restart-required",
)


@dataclass(frozen=True, kw_only=True)
class Sources:
    """Sources uses the state files until the API server has answered, and then updates them."""

    config_file: ConfigFile
    files: StateFiles
    ledger: Ledger
    audit: LinkAudit
    nri: NriStatus
    watches: Watches | None
    is_netns_exclusive: Callable[[], bool]
    probes: str
    boot: str

    @property
    def triggers(self) -> list[Signal]:
        own = [
            self.config_file.changed,
            self.ledger.health_changed,
            self.audit.changed,
            self.nri.changed,
            self.files.nri.changed,
            self.files.vfs.changed,
        ]
        return [*own, *([self.watches.changed] if self.watches else [])]

    def config(self) -> Config:
        config, node = self.config_file.config, self.watches and self.watches.node
        if node and any(group.node_selector for group in config.groups):
            self.files.labels.set(Labels(node.labels))
        return self.files.with_labels(config)

    def facts(self) -> NodeFacts:
        node, fabric = self.watches and self.watches.node, self.files.fabric_cache(self.boot)
        small_mtus = {name: (each.own, each.peers) for name, each in fabric.small_mtus.items()}
        return NodeFacts(
            cordons=self._cordons.in_force() if self._cordons else {},
            driver_loading=bool(node and node.labels.get(DRIVER_LABEL) == "true"),
            driver_upgrading=bool(node and node.labels.get(UPGRADE_LABEL) in _BEFORE_UNLOAD),
            faults={} if self.probes == OFF else self._probe_conditions(fabric),
            small_mtus={} if self.probes == OFF else small_mtus,
            qos=self.audit.findings.qos,
            link_errors=self.audit.findings.link_errors,
            leaves={name: entry.neighbour.switch for name, entry in fabric.neighbours.items()},
            vf_pools=self.files.vf_pools(self.boot),
            taint_rules=self.watches.taint_rules() if self.watches else {},
            agent=self.agent_status(self.nri.lasting_problem),
        )

    def agent_status(self, nri_problem: str) -> AgentStatus:
        return AgentStatus(
            ledger_problem=self.ledger.problem,
            damaged={name: each.devices for name, each in self.ledger.damaged().items()},
            nri_problem=nri_problem,
            nri_required=self.nri.required,
            exclusive_netns=self.is_netns_exclusive(),
        )

    @cached_property
    def _cordons(self) -> CordonKeeper | None:
        return CordonKeeper(self.files.cordons, self.watches) if self.watches else None

    def _probe_conditions(self, fabric: FabricCache) -> dict[str, tuple[Condition, ...]]:
        """In `report` mode, and past the cluster's limit, a NIC is reported but stays on offer.

        A NIC has one condition for each reason, even if its pod's address has the same fault.
        """
        found: dict[str, dict[Reason, Condition]] = defaultdict(dict)
        for name, fault in sorted(fabric.all_faults, key=lambda e: (not e[1].withhold, e[0])):
            reason = Reason(fault.reason if fault.reason in PROBE_REASONS else UNREACHABLE)
            withheld = self.probes == ENFORCE and fault.withhold
            condition = Condition(reason, fabric.why_faulty(name, fault), report_only=not withheld)
            found[without_pod(name)].setdefault(reason, condition)
        return {name: tuple(each.values()) for name, each in found.items()}
