"""Tells the operator of each change in a device's health, in the log and as a Node Event."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dra_driver import phrases
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.nri_status import NriStatus
from dra_driver.kube.events import Recorder, node_subject, pod_subject
from dra_driver.model import FRONTEND, DeviceState, Reason, Ref, Scope

log = logging.getLogger(__name__)

MIXED_ROLES = "RdmaMixedRoles"
NO_NRI = "RdmaNriOff"
_NAMED = 4
# The controller writes the Node's Events for these, and for the recovery from them.
_ONLY_LOGGED = (Reason.UNREACHABLE, Reason.PACKET_LOSS, Reason.LOW_BANDWIDTH)


@dataclass
class NodeEvents:
    """NodeEvents reports each change of a device's reason once, and never a state that lasts."""

    recorder: Recorder | None
    node_name: str
    monitor: Monitor
    ledger: Ledger
    config_file: ConfigFile
    nri: NriStatus
    started: float  # The Unix time at which this agent started.

    def __post_init__(self) -> None:
        self._subject = node_subject(self.node_name)
        self._snapshot: Snapshot | None = None
        self._reasons: dict[str, Reason | None] = {}
        self._problems: set[tuple[str, str]] = set()
        self._mixed: set[Ref] = set()
        self._without_nri: set[Ref] = set()

    def reconcile(self) -> None:
        if self._snapshot is not (snapshot := self.monitor.snapshot):
            self._snapshot = snapshot
            self._announce_health(list(snapshot.states.values()))
        self._announce_mixed_roles()
        self._announce_missing_nri()
        self.announce_problems()

    def announce_problems(self) -> None:
        """Records an Event for a bad config edit, and for each grant file that was set aside."""
        damaged = (name for name, each in self.ledger.damaged().items() if not each.retrying)
        problems = {
            ("InvalidConfig", self.config_file.last_error.problem),
            *(
                (Reason.LEDGER_DAMAGED, f"the ledger file of {name} is damaged, and was set aside")
                for name in damaged
            ),
        }
        for reason, message in problems - self._problems:
            if message and self.recorder:
                self.recorder.record(self._subject, reason, f"rdma-dra: {message}")
        self._problems = problems

    def _announce_health(self, states: Sequence[DeviceState]) -> None:
        """Writes one Event for one cause: one for a PF and its VFs, and one for the whole node."""
        news: dict[tuple[str, Reason | None, bool], list[DeviceState]] = defaultdict(list)
        for state in states:
            name, alerting = state.device.name, state.conditions.alerting
            before, reason = self._reasons.get(name), alerting[0].reason if alerting else None
            watched = state.offered or self.ledger.holders(name) or before
            # A device has not recovered while pods have no node by which to open it.
            if watched and before != reason and (reason or state.device.uverbs):
                cause = reason or before
                whole_node = cause and cause.rule.scope in (Scope.NODE, Scope.AGENT)
                if reason or not state.conditions:  # A VF that has gone idle has not recovered.
                    function = "" if whole_node else state.device.function
                    news[function, reason, cause in _ONLY_LOGGED].append(state)
                self._reasons[name] = reason
        names = (state.device.name for state in states)
        self._reasons = {name: reason for name in names if (reason := self._reasons.get(name))}
        for (function, _, only_logged), alike in news.items():
            self._record(function, alike, only_logged=only_logged)

    def _record(self, function: str, alike: Sequence[DeviceState], *, only_logged: bool) -> None:
        labels = phrases.name_some([state.device.label for state in alike], _NAMED)
        found = next(iter(alike[0].conditions.alerting), None)
        if found:
            reason, message = str(found.reason), f"{labels}: {found.description}"
        else:
            verb = "is" if len(alike) == 1 else "are"
            reason, message = "DeviceHealthy", f"{labels} {verb} healthy again"
        log.log(logging.WARNING if found else logging.INFO, "%s", message)
        if self.recorder and not only_logged:
            # The Network Operator's reloads are routine, and so is every boot on such a node.
            warning = found is not None and found.reason is not Reason.DRIVER_NOT_READY
            self.recorder.record(self._subject, reason, message, warning=warning, topic=function)

    def _announce_missing_nri(self) -> None:
        """On a node where NRI is off, a pod starts with its device nodes alone, and is told so."""
        if not self.recorder or self.nri.required or not (problem := self.nri.lasting_problem):
            return
        fresh = (grant for grant in self.ledger.grants() if grant.granted_at >= self.started)
        pods = {pod for grant in fresh for pod in grant.pods if pod.uid and pod.name}
        message = (
            "this pod gets its RDMA device nodes, but no interface on the NIC, no variables for "
            f"NCCL or UCX, and only the runtime's memlock limit, as {problem}"
        )
        for pod in pods - self._without_nri:
            self.recorder.record(pod_subject(pod), NO_NRI, message)
        self._without_nri = pods

    def _announce_mixed_roles(self) -> None:
        """Warns a pod that got a front-end port among its rails, since NCCL would use them all."""
        states = self.monitor.snapshot.states
        if not self.recorder or all(state.role != FRONTEND for state in states.values()):
            return
        held: dict[Ref, dict[str, DeviceState]] = defaultdict(dict)
        fresh = set()  # The pods of older grants got their Event from an earlier agent.
        for name, holders in self.ledger.held().items():
            for grant, _ in holders if name in states else ():
                for pod in (pod for pod in grant.pods if pod.uid and pod.name):
                    held[pod][name] = states[name]
                    fresh |= {pod} if grant.granted_at >= self.started else set()
        mixed = {pod for pod in fresh if len({state.role for state in held[pod].values()}) > 1}
        for pod in mixed - self._mixed:
            ports = [state.device.label for state in held[pod].values() if state.role == FRONTEND]
            message = (
                f"it holds compute NICs and also the front-end {phrases.name_some(ports, _NAMED)}, "
                "which would slow or hang a collective: ask for the class rdma-compute, or give "
                "the resource's group `match: {role: compute}`"
            )
            self.recorder.record(pod_subject(pod), MIXED_ROLES, message)
        self._mixed = mixed
