"""Repairs what the kubelet will not: damaged grants of claims, and grants never unprepared."""

import contextlib
import logging
import threading
import time

from dra_driver.agent.allocator import gc
from dra_driver.agent.allocator.cdi import Specs
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.plugins.dra.prepare import Claims
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS, Client, retry_forever
from dra_driver.model import Error, claim_grant_id, unit_grant_id
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

_PASS_SECONDS = 5.0
_SWEEP_SECONDS = 60.0


def narrow_doubts(ledger: Ledger, specs: Specs, *, can_ask: bool) -> None:
    """Limits each damaged claim to the devices in its CDI spec, so that the rest stay in service.

    With no spec, no container can be using the claim. It may still be allocated, so it stays in
    doubt if the API server can be asked.
    """
    for grant_id in _claims_in_doubt(ledger):
        if devices := specs.devices_in(grant_id):
            ledger.narrow(grant_id, devices)
        elif not can_ask:
            ledger.narrow(grant_id, frozenset())


def release_leftovers(ledger: Ledger, kubelet: Kubelet, stop: threading.Event) -> None:
    """Frees the devices of earlier claims as their pods go, where claims are no longer served."""
    condition = LastError(log)
    while grants := [grant for grant in ledger.grants() if grant.claim]:
        for grant in grants:
            if gc.may_release(grant, kubelet) and not gc.has_unnamed_holder(grant, kubelet):
                try:
                    ledger.remove(grant.id)
                    log.info("released the devices of %s, which has left the node", grant.holder)
                except Error as error:
                    condition.set(str(error))
        if stop.wait(_PASS_SECONDS):
            return


class Recovery:
    """Recovery settles damaged grants of claims, and releases grants that were never unprepared."""

    def __init__(self, client: Client, ledger: Ledger, specs: Specs, claims: Claims) -> None:
        self._client = client
        self._ledger = ledger
        self._specs = specs
        self._claims = claims
        self._condition = LastError(log)

    def run(self, stop: threading.Event) -> None:
        asked_about: set[str] = set()
        swept_at = time.monotonic()
        while not stop.is_set():
            due = time.monotonic() - swept_at >= _SWEEP_SECONDS
            doubts = _claims_in_doubt(self._ledger) - self._ledger.unread()
            try:
                if due:
                    swept_at = time.monotonic()
                    self._sweep()
                if doubts and (due or doubts - asked_about):
                    asked_about = doubts
                    narrow_doubts(self._ledger, self._specs, can_ask=True)
                    retry_forever(self._settle, stop, self._condition)
            except Error as error:
                self._condition.set(f"cannot repair the ledger yet: {error}")
            stop.wait(_PASS_SECONDS)

    def _settle(self) -> None:
        doubts = _claims_in_doubt(self._ledger) - self._ledger.unread()
        # The file's name gives only a UID, and claims cannot be selected by one.
        claims = {
            grant_id: claim
            for claim in self._client.list(CLAIMS)
            if (grant_id := claim_grant_id(claim["metadata"]["uid"])) in doubts
            and self._claims.devices_of(claim)
        }
        for grant_id in doubts - claims.keys():
            self._ledger.remove(grant_id)
        for grant_id, claim in claims.items():
            self._ledger.narrow(grant_id, self._claims.devices_of(claim))
        for claim in claims.values():
            try:
                self._claims.restore(claim)
            except Error as error:  # Its devices stay in doubt, and the next sweep tries again.
                log.warning("cannot restore claim %s yet: %s", fields.ref(claim), error)

    def _sweep(self) -> None:
        for grant in self._ledger.grants():
            if abs(time.time() - grant.granted_at) > _SWEEP_SECONDS:
                with contextlib.suppress(Error):  # The ledger has logged why.
                    self._claims.release_if_orphaned(grant)


def _claims_in_doubt(ledger: Ledger) -> set[str]:
    return {each for each in ledger.doubts() if not each.startswith(unit_grant_id(""))}
