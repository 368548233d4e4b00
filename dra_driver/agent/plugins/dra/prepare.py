"""Prepares and unprepares ResourceClaims."""

import dataclasses
import logging
import re
import time
from collections.abc import Callable, Sequence
from functools import partial

import tenacity

from dra_driver.agent.allocator import availability, gc
from dra_driver.agent.allocator.cdi import Specs
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.store import Holder, Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.network import attachments
from dra_driver.agent.network.attachments import Attachments
from dra_driver.agent.plugins.dra import allocation
from dra_driver.agent.plugins.dra.allocation import Allocation, Result
from dra_driver.health import holder_health
from dra_driver.kube.client import CLAIMS, ApiError, Client, backoff
from dra_driver.kube.dra_objects import ResourceClaim
from dra_driver.model import (
    DeviceState,
    Error,
    Grant,
    GrantedDevice,
    Ref,
    claim_grant_id,
    device_of,
)

log = logging.getLogger(__name__)

_UID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,126}[A-Za-z0-9])?")  # it becomes a file name
# The kubelet waits a minute or more after a failed prepare, so a blip is worth riding out.
_RETRY = tenacity.Retrying(
    retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.transient),
    wait=backoff(1),
    stop=tenacity.stop_before_delay(4),
    reraise=True,
)
_API_AWAY_SECONDS = 2.0  # so that a batch of known claims waits for one time-out, not one each


class HeldError(Error):
    """A device has no room for the claim. `holders` are the grants that are in the way."""

    def __init__(self, state: DeviceState, holders: Sequence[Holder]) -> None:
        super().__init__(
            f"{availability.describe(state, holders)}. The pod starts when that ends; "
            "or delete this pod, so that it is scheduled again"
        )
        self.holders = {holder.grant.id: holder.grant for holder in holders}.values()


class Claims:
    """Claims turns an allocated claim into a grant and a CDI spec, and back, from any thread."""

    def __init__(
        self,
        *,
        client: Client,
        node_name: str,
        monitor: Monitor,
        ledger: Ledger,
        specs: Specs,
        kubelet: Kubelet,
        attachments: Attachments,
    ) -> None:
        self._client = client
        self._node_name = node_name
        self._monitor = monitor
        self._ledger = ledger
        self._specs = specs
        self._kubelet = kubelet
        self._attachments = attachments
        self._api_away_until = 0.0
        self._acknowledged: dict[str, object] = {}  # Each grant has a token of its latest prepare.

    def prepare(self, ref: Ref, still_wanted: Callable[[], bool] = lambda: True) -> Grant:
        """Raises Error to refuse. It is idempotent, because a restarted kubelet asks again.

        Nothing is ever rolled back: addresses are reserved first, and the grant is then written
        whole. So a call that fails late cannot undo what another call has acknowledged.
        `still_wanted` turns false once the kubelet has given up, and may have moved on.
        """
        if not _UID.fullmatch(ref.uid):
            raise Error(f"claim {ref} has the malformed UID {ref.uid[:64]!r}")
        claim = self._fetch(ref)
        if claim and not claim.results:
            return Grant(claim=ref, holdings=())
        try:
            return self._grant(ref, claim, still_wanted)
        except HeldError as error:
            if not any(self.release_if_orphaned(holder) for holder in error.holders):
                raise
            return self._grant(ref, claim, still_wanted)

    def unprepare(self, uid: str, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Works from the ledger alone, since the claim may be gone, and so may the API server."""
        if not _UID.fullmatch(uid):
            return
        grant_id = claim_grant_id(uid)
        acknowledged = self._acknowledged.get(grant_id)

        def current() -> bool:
            """A prepare that was answered after this call began outranks it."""
            return still_wanted() and self._acknowledged.get(grant_id) in (None, acknowledged)

        while True:
            self._attachments.detach(grant_id, wanted=current)
            with self._ledger.transaction():
                if not current():
                    raise Error("the kubelet stopped waiting, or has prepared the claim again")
                grant = self._ledger.get(grant_id)
                if not (grant and grant.attached):  # Otherwise a sandbox came in between.
                    self._release(grant_id)
                    return

    def release_if_orphaned(self, grant: Grant) -> bool:
        """Releases a grant whose unprepare never came, once its claim has left this node."""
        if not grant.claim or not gc.may_release(grant, self._kubelet):
            return False
        try:
            claim = self._client.find(CLAIMS, grant.claim.name, grant.claim.namespace)
        except ApiError:
            return False
        if claim and self.devices_of(claim):
            # The kubelet lists claims by name, so it cannot tell a replacement's pods from ours.
            if claim["metadata"]["uid"] == grant.claim.uid:
                return False
        elif gc.has_unnamed_holder(grant, self._kubelet):
            return False
        with self._ledger.transaction():
            if self._ledger.get(grant.id) != grant:
                return False
            log.warning("claim %s is gone or deallocated, but was never unprepared", grant.claim)
            self._release(grant.id)
        return True

    def restore(self, claim: ResourceClaim) -> None:
        """Writes a damaged grant anew. Its pod may be running, so nothing is refused."""
        grant = self._build(allocation.read(claim))
        with self._ledger.transaction():
            if grant.id in self._ledger.doubts():
                self._ledger.put(grant)

    def devices_of(self, claim: ResourceClaim) -> frozenset[str]:
        """Returns the devices that the claim was allocated on this node."""
        return allocation.read(claim).devices_on(self._node_name)

    def _release(self, grant_id: str) -> None:
        with self._ledger.transaction():
            grant = self._ledger.get(grant_id)
            # The spec goes first, so that no container can start with a device that is free.
            self._specs.remove(grant_id)
            self._ledger.remove(grant_id)
            self._acknowledged.pop(grant_id, None)
        if grant:
            log.info("unprepared %s: released %s", grant.holder, _labels(grant))

    def _fetch(self, ref: Ref) -> Allocation | None:
        """Returns None if the API server is away, but the ledger already has this claim."""
        known = self._ledger.get(claim_grant_id(ref.uid)) is not None
        if known and time.monotonic() < self._api_away_until:
            return None
        try:
            find = partial(self._client.find, CLAIMS, ref.name, ref.namespace)
            claim = find() if known else _RETRY(find)
        except ApiError as error:
            if known:
                self._api_away_until = time.monotonic() + _API_AWAY_SECONDS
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
        return allocation.read(claim)

    def _grant(self, ref: Ref, claim: Allocation | None, still_wanted: Callable[[], bool]) -> Grant:
        if claim and not self._ledger.get(claim_grant_id(ref.uid)):
            _ = claim.parameters  # A tenant's config is parsed before the lock is taken.
        with self._ledger.transaction():
            grant = self._plan(ref, claim, still_wanted)
            if not attachments.lacks_address(grant, ref):
                return self._commit(grant)
        with (
            self._attachments.addresses_for(grant, ref) as with_addresses,
            self._ledger.transaction(),
        ):
            return self._commit(with_addresses(self._plan(ref, claim, still_wanted)))

    def _plan(self, ref: Ref, claim: Allocation | None, still_wanted: Callable[[], bool]) -> Grant:
        """Returns the grant that the claim is to have now, and changes nothing."""
        old, snapshot = self._ledger.get(claim_grant_id(ref.uid)), self._monitor.snapshot
        if not still_wanted():
            raise Error("the kubelet stopped waiting")
        if old and (claim is None or claim.is_granted_by(old)):
            grant = dataclasses.replace(old, pods=claim.pods) if claim and claim.pods else old
            self._attachments.check(grant, old)
            return holder_health.in_boot(grant, snapshot.boot, snapshot.devices())
        if not claim:
            raise Error(f"claim {ref} was unprepared meanwhile. The kubelet will try again")
        grant = self._build(claim)
        self._admit(grant, claim)
        self._attachments.check(grant, old)
        return grant

    def _commit(self, grant: Grant) -> Grant:
        old = self._ledger.get(grant.id)
        # The spec goes first here too: nothing uses it before our reply, and if the grant then
        # fails there is only a derived file to take back.
        self._specs.write(grant)
        try:
            if grant != old:
                self._ledger.put(grant)
        except Error:
            if not old and grant.id not in self._ledger.doubts():
                self._specs.remove(grant.id)
            raise
        self._acknowledged[grant.id] = object()
        log.info("prepared %s: %s", grant.holder, _labels(grant))
        return grant

    def _build(self, claim: Allocation) -> Grant:
        holdings = []
        for result in claim.results:
            state, wishes = self._state(result), claim.parameters[result.request]
            attaches = wishes.attach_network and not result.admin
            holdings.append(
                GrantedDevice(
                    unit=result.unit,
                    device=state.device,
                    exclusive=state.shares == 1,
                    management=state.management,
                    request=result.request,
                    share_id=result.share_id,
                    admin=result.admin,
                    parameters=wishes,
                    network=state.group.network if state.group and attaches else None,
                    traffic_class=state.group.traffic_class if state.group else None,
                    limits=state.group.limits if state.group else None,
                )
            )
        return Grant(
            claim=claim.claim,
            holdings=tuple(holdings),
            pods=claim.pods,
            granted_at=time.time(),
            boot=self._monitor.snapshot.boot,
        )

    def _state(self, result: Result) -> DeviceState:
        if result.node != self._node_name:
            raise Error(
                f"{result.unit} was allocated on {result.node}, not {self._node_name}: "
                "pods that share a claim must run on one node. Give each its own"
            )
        state = self._monitor.snapshot.states.get(device_of(result.unit))
        if not state:
            raise Error(
                f"{result.unit} is not on this node any more: delete the pod to get another "
                "device, and run `rdma-dra doctor` on the node"
            )
        return state

    def _admit(self, grant: Grant, claim: Allocation) -> None:
        taken: list[Holder] = []  # The claim's earlier results count against its later ones.
        for granted, result in zip(grant.holdings, claim.results, strict=True):
            state = self._state(result)
            _check_fit(state, result)
            if granted.admin:
                continue
            name = state.device.name
            if doubt := self._ledger.doubt(name, besides=grant.id):
                raise Error(doubt)
            holders = [
                holder for holder in self._ledger.holders(name) if holder.grant.claim != grant.claim
            ]
            holders += [holder for holder in taken if holder.granted.device.name == name]
            if not availability.room(state, holders):
                raise HeldError(state, holders)
            if granted.unit != name:
                rivals = [h for h in holders if h.granted.unit == granted.unit and h.grant.claim]
                if rivals:
                    raise HeldError(state, rivals)
            taken.append(Holder(grant, granted))


def _check_fit(state: DeviceState, result: Result) -> None:
    if not state.for_claims:
        raise Error(
            f"{state.device.label} is no longer offered to claims, as "
            f"{state.refusal or 'the config keeps it for an extended resource'}. "
            "Delete the pod to get another device"
        )
    if state.fault and not result.admin and (state.exposed or not result.tolerates(state.fault)):
        raise Error(
            f"{state.device.label} is {state.fault.adjective}: {state.fault.message}. "
            "The pod starts when it recovers; or delete the pod to get another device"
        )


def _labels(grant: Grant) -> str:
    return ", ".join(granted.device.label for granted in grant.holdings)
