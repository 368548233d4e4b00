"""Tells the operator of each change in a device's health, in the log and as a Node Event."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from dra_driver import phrases
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.kube.events import Recorder
from dra_driver.model import FRONTEND, DeviceState, Fault, Reason, Ref
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)

MIXED_ROLES = "RdmaMixedRoles"
_RECHECK_SECONDS = 5.0
_SETTLE_SECONDS = 0.1
_NAMED = 4


class NodeEvents:
    """NodeEvents reports each change of a device's reason once, and never a state that lasts."""

    def __init__(
        self,
        *,
        recorder: Recorder | None,
        node_name: str,
        monitor: Monitor,
        ledger: Ledger,
        config_file: ConfigFile,
    ) -> None:
        self._recorder = recorder
        # `kubectl describe node` looks for the Node's name in `uid`, where the kubelet puts it.
        self._subject = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_name}
        self._monitor = monitor
        self._ledger = ledger
        self._config_file = config_file
        self._reasons: dict[str, Reason | None] = {}
        self._problems: set[tuple[str, str]] = set()
        self._mixed: set[Ref] = set()

    def run(self, stop: threading.Event) -> None:
        wake, started = threading.Event(), time.time()
        self._monitor.changed.connect(wake)
        self._ledger.changed.connect(wake)
        snapshot = None
        for _ in wakeups(wake, stop, every=_RECHECK_SECONDS, settle=_SETTLE_SECONDS):
            if snapshot is not (snapshot := self._monitor.snapshot):
                self._announce_health(list(snapshot.states.values()))
            self._announce_mixed_roles(started)
            self.announce_problems()

    def announce_problems(self) -> None:
        """Records an Event for each new problem of the config or the ledger."""
        problems = {
            ("InvalidConfig", self._config_file.condition.problem),
            ("LedgerUnwritable", self._ledger.disk.problem),
            *(
                ("LedgerDamaged", f"the ledger file of {grant_id} is damaged, and was set aside")
                for grant_id in self._ledger.doubts().keys() - self._ledger.unread()
            ),
        }
        for reason, message in problems - self._problems:
            if message and self._recorder:
                self._recorder.record(self._subject, reason, f"rdma-dra: {message}")
        self._problems = problems

    def _announce_health(self, states: Sequence[DeviceState]) -> None:
        """Writes one Event for one cause: a PF's cable speaks for its VFs, and a driver for all."""
        news: dict[tuple[str, Reason | None], list[DeviceState]] = defaultdict(list)
        for state in states:
            name, fault = state.device.name, state.alarm
            before, reason = self._reasons.get(name), fault.reason if fault else None
            watched = state.offered or self._ledger.holders(name) or before
            # A device has not recovered while pods have no node by which to open it.
            if watched and before != reason and (reason or state.device.uverbs):
                whole_node = (reason or before) is Reason.DRIVER_NOT_READY
                if reason or not state.fault:  # A VF that has gone idle has not recovered.
                    news["" if whole_node else state.device.function, reason].append(state)
                self._reasons[name] = reason
        self._reasons = {
            o.device.name: r for o in states if (r := self._reasons.get(o.device.name))
        }
        for (function, _), alike in news.items():
            self._tell(function, alike, alike[0].alarm)

    def _tell(self, function: str, alike: Sequence[DeviceState], fault: Fault | None) -> None:
        labels = phrases.name_some([state.device.label for state in alike], _NAMED)
        if not fault:
            verb = "is" if len(alike) == 1 else "are"
            reason, message = "DeviceHealthy", f"{labels} {verb} healthy again"
        else:
            note = "" if fault is alike[0].fault else " (tolerated, so it stays on offer)"
            reason, message = str(fault.reason), f"{labels}: {fault.message}{note}"
        log.log(logging.WARNING if fault else logging.INFO, "%s", message)
        if self._recorder:
            # The operator's own reloads are routine, and so is every boot on such a node.
            warning = fault is not None and fault.reason is not Reason.DRIVER_NOT_READY
            self._recorder.record(self._subject, reason, message, warning=warning, topic=function)

    def _announce_mixed_roles(self, started: float) -> None:
        """Warns a pod that got a front-end port among its rails, since NCCL would use them all."""
        states = self._monitor.snapshot.states
        if not self._recorder or all(state.role != FRONTEND for state in states.values()):
            return
        held: dict[Ref, dict[str, DeviceState]] = defaultdict(dict)
        fresh = set()  # The pods of older grants have heard from an earlier agent.
        for name, holders in self._ledger.held().items():
            for grant, _ in holders if name in states else ():
                for pod in (pod for pod in grant.pods if pod.uid and pod.name):
                    held[pod][name] = states[name]
                    fresh |= {pod} if grant.granted_at >= started else set()
        mixed = {pod for pod in fresh if len({state.role for state in held[pod].values()}) > 1}
        for pod in mixed - self._mixed:
            ports = [state.device.label for state in held[pod].values() if state.role == FRONTEND]
            subject = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
            message = (
                f"it holds compute NICs and also the front-end {phrases.name_some(ports, _NAMED)}, "
                "which would slow or hang a collective: ask for the class rdma-compute, or give "
                "the resource's group `match: {role: compute}`"
            )
            self._recorder.record({**subject, "namespace": pod.namespace}, MIXED_ROLES, message)
        self._mixed = mixed
