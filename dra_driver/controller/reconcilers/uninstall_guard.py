"""Keeps a Lease in being while pods hold claims, which makes `helm uninstall` refuse.

The kubelet cannot finish terminating a pod whose driver is gone. A pod with an extended resource
counts too if it may have the host's netdev, since only the agent gives that its addresses back.

The chart's pre-delete hook deletes this Lease, and an admission policy denies that while the Lease
has our label. So the refusal needs no pod, and works where the image cannot be pulled.
"""

import logging
import threading
from dataclasses import dataclass

from dra_driver.controller.cache.informers import Cache
from dra_driver.kube import leases
from dra_driver.kube.client import LEASES, ApiError, Client
from dra_driver.model import DRIVER
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

NAME = "rdma-dra-claims-held"
_LABELS = {f"{DRIVER}/claims-held": "true"}
_POLL_SECONDS, _RETRY_SECONDS = 1.0, 30.0


@dataclass
class UninstallGuard:
    """UninstallGuard writes only when the cluster's first such holder comes, or its last goes."""

    client: Client
    cache: Cache
    namespace: str

    def run(self, stop: threading.Event) -> None:
        last_error = LastError(log, "guarding against an uninstall again")
        written, pause = None, 0.0
        while not stop.wait(pause):
            held, pause = self._is_needed(), _POLL_SECONDS
            if held == written:
                continue
            try:
                self._write(held=held)
                written = held
                last_error.clear()
            except ApiError as error:
                written, pause = None, _POLL_SECONDS if error.transient else _RETRY_SECONDS
                last_error.set(f"cannot write the Lease {NAME}: {error}")

    def _is_needed(self) -> bool:
        claims = self.cache.claims.items().values()
        nics = (nic for each in self.cache.slices.items().values() for nic in each.nics)
        return any(claim.results and (claim.pods or claim.for_group) for claim in claims) or any(
            nic.holders and nic.link_layer == "Ethernet" and nic.shares == 1 and not nic.simulated
            for nic in nics
        )

    def _write(self, *, held: bool) -> None:
        found = self.client.find(LEASES, NAME, self.namespace)
        if found and not (held and _LABELS.items() <= found["metadata"].get("labels", {}).items()):
            self.client.delete(LEASES, NAME, self.namespace)
            found = None
        if held and not found:
            metadata = {"namespace": self.namespace, "name": NAME, "labels": _LABELS}
            owner = leases.owned_by_account(self.client, self.namespace)
            self.client.create(LEASES, {"metadata": metadata | owner})
