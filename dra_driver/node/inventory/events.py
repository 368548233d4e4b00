"""Tells the operator of each change in a device's health, in the log and as a Node Event."""

import logging
import threading

from dra_driver.kube.events import Recorder
from dra_driver.model import Offer, Reason
from dra_driver.node.inventory.config_file import ConfigFile
from dra_driver.node.inventory.tracker import Inventory
from dra_driver.node.ledger.store import Ledger
from dra_driver.service.threads import wakeups

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5.0


class NodeEvents:
    """NodeEvents reports each change of a device's reason once, and never a state that lasts."""

    def __init__(
        self,
        *,
        recorder: Recorder | None,
        node_name: str,
        inventory: Inventory,
        ledger: Ledger,
        config_file: ConfigFile,
    ) -> None:
        self._recorder = recorder
        # `kubectl describe node` looks for the Node's name in `uid`, where the kubelet puts it.
        self._subject = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_name}
        self._inventory = inventory
        self._ledger = ledger
        self._config_file = config_file
        self._reasons: dict[str, Reason] = {}
        self._problems: set[tuple[str, str]] = set()

    def run(self, stop: threading.Event) -> None:
        wake = threading.Event()
        self._inventory.changed.connect(wake)
        for _ in wakeups(wake, stop, every=_RECHECK_SECONDS):
            for offer in self._inventory.snapshot.offers.values():
                if offer.offered or offer.device.name in self._reasons:
                    self._announce_health(offer)
            self.announce_problems()

    def announce_problems(self) -> None:
        """Records an Event for each new problem of the config or the ledger."""
        problems = {
            ("InvalidConfig", self._config_file.condition.problem),
            ("LedgerUnwritable", self._ledger.disk.problem),
            *(
                ("LedgerDamaged", f"the ledger file of {grant_id} is damaged, and was set aside")
                for grant_id in self._ledger.doubts()
            ),
        }
        for reason, message in problems - self._problems:
            if message and self._recorder:
                self._recorder.record(self._subject, reason, f"rdma-dra: {message}")
        self._problems = problems

    def _announce_health(self, offer: Offer) -> None:
        name, fault = offer.device.name, offer.fault
        if self._reasons.get(name) == (fault.reason if fault else None):
            return
        if fault:
            self._reasons[name] = fault.reason
            reason, message = str(fault.reason), f"{offer.device.label}: {fault.message}"
        else:
            del self._reasons[name]
            reason, message = "DeviceHealthy", f"{offer.device.label} is healthy again"
        log.log(logging.WARNING if fault else logging.INFO, "%s", message)
        if self._recorder:
            self._recorder.record(self._subject, reason, message, warning=bool(fault))
