"""The ledger's only writer. Each change reads, decides and writes under the ledger's lock."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from dra_driver.agent.allocator import grants
from dra_driver.agent.allocator.admission import Admission
from dra_driver.agent.allocator.batches import Batches, Call
from dra_driver.agent.allocator.cdi import Specs
from dra_driver.agent.allocator.claim_request import ClaimRequest
from dra_driver.agent.allocator.reservations import Reservations
from dra_driver.agent.ledger.ledger import DamagedGrant
from dra_driver.agent.ledger.store import LedgerStore
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.monitor.sources import Sources
from dra_driver.agent.vfs.pools import Pools
from dra_driver.model import (
    Error,
    Grant,
    GrantedDevice,
    Pool,
    Ref,
    claim_grant_id,
    unit_grant_id,
)
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

# Reserves the addresses that a planned grant lacks, and releases any that the block leaves unused.
Reserve = Callable[[Grant], AbstractContextManager[grants.Addresses]]


@dataclass
class Allocator:
    """Allocator grants, changes and releases devices for both APIs. Any thread may call it.

    It also keeps the CDI specs in step: a spec is written before its grant and removed before it,
    so no container can start with a device that the ledger calls free.
    """

    node_name: str
    store: LedgerStore
    monitor: Monitor
    sources: Sources
    specs: Specs
    reservations: Reservations
    vfs: Pools
    clock: Clock

    def __post_init__(self) -> None:
        self._serials = itertools.count(1)
        self._last_prepared: dict[str, int] = {}
        self._claims = Batches(self._commit_claims)

    @property
    def in_transaction(self) -> bool:
        return self.store.in_transaction

    def allocate_claim(
        self,
        ref: Ref,
        request: ClaimRequest | None,
        reserve: Reserve,
        still_wanted: Callable[[], bool],
    ) -> Grant:
        """Raises Error to refuse. Asking again succeeds, because a restarted kubelet does.

        Nothing is ever rolled back: addresses are reserved first, outside the lock, and the grant
        is then written whole. So a call that fails late cannot undo another call's grant.
        """
        old = self.store.get(claim_grant_id(ref.uid))
        if request and not old:
            request.parameters  # noqa: B018  # Parsing a tenant's config must not hold the lock.
        units = [each.unit for each in (request.results if request else ())]

        def plan(admission: Admission) -> Grant:
            if not still_wanted():
                raise Error("the kubelet stopped waiting")
            return admission.claim(ref, request)

        with self.vfs.granting(units):
            self.monitor.check_links(units)
            grant = self._claims.call(plan)
            if not _lacks_address(grant):
                return grant
            with reserve(grant) as addresses:
                return self._claims.call(
                    lambda admission: grants.with_addresses(plan(admission), ref, addresses)
                )

    def allocate_units(self, resource_name: str, units: Sequence[str]) -> list[Grant]:
        """Grants all of these device-plugin units, or raises Error and grants none."""
        with self.vfs.granting(units):
            return self._allocate_units(resource_name, units)

    def _allocate_units(self, resource_name: str, units: Sequence[str]) -> list[Grant]:
        self.monitor.check_links(units)
        reserved = self.reservations.look()
        with self.store.transaction():
            admission, granted = self._admission(), []
            new = [name for name in map(unit_grant_id, units) if not self.store.get(name)]
            try:
                for unit in dict.fromkeys(units):
                    granted.append(admission.unit(resource_name, unit, reserved))
                    self.store.put(granted[-1])
            except Error:
                for grant_id in filter(self.store.get, new):
                    self.store.remove(grant_id)
                raise
        log.info("allocated %s: %s", resource_name, grants.labels(*granted))
        return granted

    def last_prepared(self, grant_id: str) -> int:
        """Returns a number that rises with each prepare of the claim, or 0 if there was none."""
        return self._last_prepared.get(grant_id, 0)

    def current(self, grant_id: str) -> Grant | DamagedGrant | None:
        """Unlike the ledger's readers, this sees what the other agent of a rolling update wrote."""
        with self.store.transaction():
            return self.store.get(grant_id) or self.store.damaged().get(grant_id)

    def release(
        self,
        grant_id: str,
        expected: Grant | DamagedGrant | None,
        still_wanted: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Deletes the grant only if it is still what the caller saw. Returns whether it did."""
        # A holder on the host's network, or with Multus, can change a VF that we never moved.
        for granted in expected.holdings if isinstance(expected, Grant) else ():
            if not granted.admin:
                self.vfs.note_use(granted.device)
        with self.store.transaction():
            if self.current(grant_id) != expected or not still_wanted():
                return False
            if grant_id.startswith(claim_grant_id("")):
                self.specs.remove(grant_id)
            self.store.remove(grant_id)
            self._last_prepared.pop(grant_id, None)
        return True

    def update(self, grant_id: str, change: Callable[[Grant], Grant]) -> Grant | None:
        """Applies `change` to the stored grant, if there is one. `change` must not block."""
        with self.store.transaction():
            old = self.store.get(grant_id)
            if old and (new := change(old)) != old:
                self.store.put(new)
                if new.claim:
                    with suppress(Error):  # The next `sync_specs` tries again, and logs why not.
                        self.specs.metadata.write(new, self.monitor.snapshot)
            return self.store.get(grant_id)

    def update_device(
        self, grant_id: str, n: int, unit: str, change: Callable[[GrantedDevice], GrantedDevice]
    ) -> GrantedDevice:
        """Applies `change` to the grant's device number `n`. Raises Error unless that is `unit`."""

        def change_one(grant: Grant) -> Grant:
            holdings = (
                change(d) if (i, d.unit) == (n, unit) else d for i, d in enumerate(grant.holdings)
            )
            return dataclasses.replace(grant, holdings=tuple(holdings))

        grant = self.update(grant_id, change_one)
        if not grant or [each.unit for each in grant.holdings[n : n + 1]] != [unit]:
            raise Error(f"{unit} was released meanwhile")
        return grant.holdings[n]

    def restore_claim(self, request: ClaimRequest) -> None:
        """Writes a damaged grant again. Its pod may be running, so no condition refuses it."""
        request.parameters  # noqa: B018  # Parsing a tenant's config must not hold the lock.
        with self.store.transaction():
            if claim_grant_id(request.claim.uid) in self.store.damaged():
                self.store.put(self._admission().build(request))

    def restore_unit(self, grant: Grant) -> None:
        """Records a unit that the kubelet has given out and that the ledger lacks."""
        with self.store.transaction():
            if not self.store.get(grant.id):
                self.store.put(grant)

    def restrict(self, grant_id: str, devices: frozenset[str]) -> None:
        self.store.restrict(grant_id, devices)

    def sync_specs(self) -> None:
        with self.store.transaction():
            self.specs.sync(self.monitor.snapshot, self.store)

    def write_pool_spec(self, pool: Pool, snapshot: Snapshot) -> None:
        with self.store.transaction():  # `sync_specs` would delete the staged file.
            self.specs.write_pool(pool, snapshot)

    def _admission(self) -> Admission:
        if self.store.problem:  # The disk may have recovered since its last test write.
            self.store.refresh()
        # Where NRI is required, a container waits for it, so its call need not be refused.
        nri = self.sources.nri
        return Admission(
            node_name=self.node_name,
            snapshot=self.monitor.snapshot,
            ledger=self.store,
            agent=self.sources.agent_status("" if nri.required else nri.problem),
            now=self.clock.wall(),
        )

    def _commit_claims(self, calls: Sequence[Call[Admission, Grant]]) -> None:
        """Writes the grants of these prepares together. One that lacks an address is only planned.

        Admission sees only what is on disk, so two claims of one device are never in one write.
        """
        with self.store.transaction():
            admission, changed = self._admission(), []
            taken: set[str] = set()  # The IDs and the device names of the grants in `changed`.
            for call in calls:
                try:
                    grant = call.plan(admission)
                    names = {grant.id, *(each.device.name for each in grant.holdings)}
                    if _lacks_address(grant):
                        call.outcome = grant
                    elif taken.isdisjoint(names):
                        self.store.check_writable(grant.id)
                        self.specs.write(grant, admission.snapshot)
                        if grant == self.store.get(grant.id):
                            call.outcome = self._note_prepared(grant)
                        else:
                            taken |= names
                            changed.append((call, grant))
                except Exception as error:  # One bad claim must not fail the others.
                    call.outcome = error
            if changed:
                self._put_claims([grant for _, grant in changed])
            for call, grant in changed:
                call.outcome = self._note_prepared(grant)

    def _put_claims(self, changed: Sequence[Grant]) -> None:
        try:
            self.store.put(*changed)
        except Error:
            for grant in changed:
                if not self.store.get(grant.id) and grant.id not in self.store.damaged():
                    self.specs.remove(grant.id)
            raise

    def _note_prepared(self, grant: Grant) -> Grant:
        self._last_prepared[grant.id] = next(self._serials)
        log.info("prepared %s: %s", grant.holder, grants.labels(grant))
        return grant


def _lacks_address(grant: Grant) -> bool:
    assert grant.claim
    return any(granted.lacks_address(grant.claim) for granted in grant.holdings)
