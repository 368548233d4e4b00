"""Repairs claims' damaged grants, and releases grants whose unprepare never came."""

import contextlib
import logging
from dataclasses import dataclass

from dra_driver.agent.allocator import claim_request, gc, grants
from dra_driver.agent.allocator.allocator import Allocator
from dra_driver.agent.allocator.cdi import Specs
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.ledger import DamagedGrant, Ledger
from dra_driver.kube.client import CLAIMS, ApiError, Client
from dra_driver.model import Error, Grant, claim_grant_id, unit_grant_id
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 60.0


@dataclass
class ClaimCollector:
    """ClaimCollector has its own loop, so that a slow API server never delays a unit's release.

    `client` is None where claims are no longer served. Earlier claims then end with their pods.
    """

    client: Client | None
    node_name: str
    allocator: Allocator
    ledger: Ledger
    specs: Specs
    kubelet: Kubelet
    clock: Clock

    def __post_init__(self) -> None:
        self._sweep_at = self.clock.now() + _SWEEP_SECONDS
        self._asked_about: set[str] = set()

    def reconcile(self) -> None:
        if self.clock.now() >= self._sweep_at or not self.client:
            self._sweep_at, self._asked_about = self.clock.now() + _SWEEP_SECONDS, set()
            self._sweep()
        if self.client and self._damaged().keys() - self._asked_about:
            self.restrict_damaged()
            self._repair(self.client)

    def restrict_damaged(self) -> None:
        """Limits each damaged claim to the devices in its CDI spec, so the rest stay in service.

        With no spec, no container can be using the claim. It may still be allocated, so it keeps
        every device if the API server can be asked about it.
        """
        for grant_id in filter(_is_claim, self.ledger.damaged()):
            if (devices := self.specs.devices_in(grant_id)) or not self.client:
                self.allocator.restrict(grant_id, devices or frozenset())

    def release_if_orphaned(self, grant: Grant) -> bool:
        """Releases a claim's grant once the claim and its pods have left this node."""
        if not (grant.claim and gc.may_release(grant, self.kubelet)):
            return False
        try:
            claim = self.client and self.client.find(
                CLAIMS, grant.claim.name, grant.claim.namespace
            )
        except ApiError:
            return False
        if claim and claim_request.read(claim).devices_on(self.node_name):
            # The kubelet lists claims by name, so it cannot tell a replacement's pods from ours.
            if claim["metadata"]["uid"] == grant.claim.uid:
                return False
        elif gc.has_unnamed_holder(grant, self.kubelet):
            return False
        if released := self.allocator.release(grant.id, grant):
            log.warning(
                "%s has left the node, but was never unprepared: released %s",
                grant.holder,
                grants.labels(grant),
            )
        return released

    def _sweep(self) -> None:
        for grant in self.ledger.grants():
            if not self.client or abs(self.clock.wall() - grant.granted_at) > _SWEEP_SECONDS:
                with contextlib.suppress(Error):  # The ledger has logged why it cannot write.
                    self.release_if_orphaned(grant)

    def _damaged(self) -> dict[str, DamagedGrant]:
        damaged = self.ledger.damaged().items()
        return {name: each for name, each in damaged if _is_claim(name) and not each.retrying}

    def _repair(self, client: Client) -> None:
        damaged, requests = self._damaged(), {}
        # The file's name gives only a UID, and claims cannot be selected by UID.
        for claim in client.list(CLAIMS):
            grant_id = claim_grant_id(claim["metadata"]["uid"])
            if grant_id in damaged and (request := claim_request.read(claim)).devices_on(
                self.node_name
            ):
                requests[grant_id] = request
        for grant_id in damaged.keys() - requests.keys():
            self.allocator.release(grant_id, damaged[grant_id])
        for grant_id, request in requests.items():
            self.allocator.restrict(grant_id, request.devices_on(self.node_name))
        for request in requests.values():
            try:
                self.allocator.restore_claim(request)
            except Error as error:  # Its devices stay withheld, and the next sweep tries again.
                log.warning("cannot restore claim %s yet: %s", request.claim, error)
        self._asked_about = set(damaged)


def _is_claim(grant_id: str) -> bool:
    return not grant_id.startswith(unit_grant_id(""))
