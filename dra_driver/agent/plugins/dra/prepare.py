"""Fetches a ResourceClaim and has the allocator grant it, or release it."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tenacity

from dra_driver.agent.allocator import claim_request, grants
from dra_driver.agent.allocator.admission import HeldError
from dra_driver.agent.allocator.allocator import Allocator
from dra_driver.agent.allocator.claim_gc import ClaimCollector
from dra_driver.agent.allocator.claim_request import ClaimRequest
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.network.attachments import Attachments
from dra_driver.kube.client import CLAIMS, ApiError, Client, backoff
from dra_driver.model import Error, Grant, Ref, claim_grant_id
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

_UID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,126}[A-Za-z0-9])?")  # It becomes a file name.
# The kubelet waits a minute or more after a failed prepare, so a short outage is retried here.
_RETRY = tenacity.Retrying(
    retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.transient),
    wait=backoff(1),
    stop=tenacity.stop_before_delay(4),
    reraise=True,
)
_API_AWAY_SECONDS = 2.0  # A batch of known claims then waits for one time-out, not one each.


@dataclass
class Claims:
    """Claims serves prepare and unprepare, from any thread. Both raise Error to refuse.

    `still_wanted` turns false once the kubelet has given up on the call, and may have moved on.
    """

    client: Client
    ledger: Ledger
    allocator: Allocator
    collector: ClaimCollector
    attachments: Attachments
    clock: Clock
    _api_away_until: float = 0

    def prepare(self, ref: Ref, still_wanted: Callable[[], bool] = lambda: True) -> Grant:
        if not _UID.fullmatch(ref.uid):
            raise Error(f"claim {ref} has the malformed UID {ref.uid[:64]!r}")
        request = self._fetch(ref)
        if request and not request.results:
            return Grant(claim=ref, holdings=())
        reserve = partial(self.attachments.reserved_addresses, owner=ref)
        try:
            return self.allocator.allocate_claim(ref, request, reserve, still_wanted)
        except HeldError as error:
            if not any(map(self.collector.release_if_orphaned, error.grants)):
                raise
            return self.allocator.allocate_claim(ref, request, reserve, still_wanted)

    def unprepare(self, uid: str, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Works from the ledger alone, since the claim may be gone, and so may the API server."""
        if not _UID.fullmatch(uid):
            return
        grant_id = claim_grant_id(uid)
        last_prepared = self.allocator.last_prepared(grant_id)

        def wanted() -> bool:
            """A prepare that was answered after this call began outranks it."""
            return still_wanted() and self.allocator.last_prepared(grant_id) <= last_prepared

        while wanted():  # It repeats if a sandbox got the grant between the two steps.
            self.attachments.detach(grant_id, wanted=wanted)
            seen = self.allocator.current(grant_id)
            grant = seen if isinstance(seen, Grant) else None
            if not (grant and grant.attached) and self.allocator.release(grant_id, seen, wanted):
                if grant:
                    log.info("unprepared %s: released %s", grant.holder, grants.labels(grant))
                return
        raise Error("the kubelet stopped waiting, or has prepared the claim again")

    def _fetch(self, ref: Ref) -> ClaimRequest | None:
        """Returns None if the API server is away, but the ledger already has this claim."""
        known = self.ledger.get(claim_grant_id(ref.uid)) is not None
        if not known and (request := self.allocator.reservations.recently_read(ref)):
            return request
        if known and self.clock.now() < self._api_away_until:
            return None
        try:
            find = partial(self.client.find, CLAIMS, ref.name, ref.namespace)
            claim = find() if known else _RETRY(find)
        except ApiError as error:
            if known:
                self._api_away_until = self.clock.now() + _API_AWAY_SECONDS
                return None
            raise Error(f"cannot read claim {ref}: {error}. The kubelet will try again") from error
        if claim is None:
            raise Error(f"claim {ref} does not exist: delete the pod, so that it gets a new one")
        if claim["metadata"]["uid"] != ref.uid:
            raise Error(
                f"claim {ref} was replaced: its UID is {claim['metadata']['uid']}, not {ref.uid}. "
                "Delete the pod, so that it is scheduled with the new claim"
            )
        if not claim.get("status", {}).get("allocation"):
            raise Error(
                f"claim {ref} is not allocated: let the scheduler place the pod (no nodeName)"
            )
        return claim_request.read(claim)
