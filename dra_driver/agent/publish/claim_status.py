"""Tells each prepared claim what it got and whether that works, in `status.devices`."""

import logging
import math
from collections import OrderedDict
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.health import holder_health
from dra_driver.kube import device_status
from dra_driver.kube.client import CLAIMS, ApiError, Client
from dra_driver.kube.device_status import HEALTHY, NODE_MANAGER, READY, Entries, ReadyStatus
from dra_driver.kube.dra_objects import DeviceStatus
from dra_driver.model import Condition, DeviceState, Grant, GrantedDevice, Ref
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

# A write competes with prepares for the interpreter and for the API server, so it waits for a
# burst of them to end.
_QUIET_SECONDS = 0.2
_MAX_WAIT_SECONDS = 1.0
# The claim was deleted, replaced or deallocated, so asking again cannot help.
_FINAL = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)


class _Written(NamedTuple):
    claim: Ref
    granted_at: float  # Deallocation erases the entries, so a new grant needs them again.
    entries: Entries


@dataclass
class ClaimStatus:
    """ClaimStatus writes once for each claim that changed. No prepare waits for it."""

    client: Client
    node_name: str
    monitor: Monitor
    ledger: Ledger
    clock: Clock

    def __post_init__(self) -> None:
        self.last_error = LastError(log, "the API server takes claim status again")
        self._snapshot: Snapshot | None = None
        self._grants: dict[str, Grant] = {}
        self._unknown: set[str] = set()  # Grants whose status has to be read before it is written.
        self._written: dict[str, _Written] = {}
        self._stale: OrderedDict[str, None] = OrderedDict()
        self._deadline = math.inf  # Writing starts by this time, even if prepares go on.

    def reconcile(self) -> float | None:
        """Writes at most one claim, so that a change of health can overtake a long backlog."""
        now, snapshot = self.clock.now(), self.monitor.snapshot
        if self._snapshot is None:  # An earlier agent may have written the status of these.
            self._unknown = {grant.id for grant in self.ledger.grants()}
        more_grants = self._find_changed_grants()
        if self._find_changed_devices(snapshot):
            self._deadline = now
        if not self._stale:
            self._deadline = math.inf
            return None
        self._deadline = min(self._deadline, now + _MAX_WAIT_SECONDS)
        if more_grants and now < self._deadline:
            return _QUIET_SECONDS
        grant_id = next(iter(self._stale))
        self._stale.move_to_end(grant_id)  # One refused claim must not hold up the others.
        self._sync(grant_id, snapshot)
        del self._stale[grant_id]
        return 0

    def _find_changed_grants(self) -> bool:
        grants = {grant.id: grant for grant in self.ledger.grants() if grant.claim}
        before, self._grants = self._grants, grants
        changed = [name for name, grant in grants.items() if before.get(name) is not grant]
        changed += before.keys() - grants.keys()
        self._stale.update(dict.fromkeys(changed))
        return bool(changed)

    def _find_changed_devices(self, snapshot: Snapshot) -> bool:
        before, self._snapshot = self._snapshot or Snapshot(), snapshot
        if before is snapshot:
            return False
        old, new = before.states, snapshot.states
        devices = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
        for grant_id, grant in self._grants.items():
            if any(granted.device.name in devices for granted in grant.holdings):
                self._stale[grant_id] = None
                self._stale.move_to_end(grant_id, last=False)
        return bool(devices)

    def _sync(self, grant_id: str, snapshot: Snapshot) -> None:
        grant = self._grants.get(grant_id)
        if grant and grant.claim:
            stored = self._stored(grant, grant.claim)
            wanted = self._entries(grant, stored, snapshot)
            if wanted != stored:
                self._unknown.add(grant_id)  # A write that gets no answer may still have landed.
                self._apply(grant.claim, wanted)
            self._written[grant_id] = _Written(grant.claim, grant.granted_at, wanted)
        elif written := self._written.get(grant_id):
            self._withdraw(written.claim)
            del self._written[grant_id]
        self._unknown.discard(grant_id)

    def _stored(self, grant: Grant, ref: Ref) -> Entries:
        if grant.id in self._unknown:
            claim = self.client.find(CLAIMS, ref.name, ref.namespace)
            entries = device_status.entries(claim) if claim else {}
            return {key: _ours(entry) for key, entry in entries.items()}
        written = self._written.get(grant.id)
        return written.entries if written and written.granted_at == grant.granted_at else {}

    def _entries(self, grant: Grant, stored: Entries, snapshot: Snapshot) -> Entries:
        entries = {}
        # A device that is also held with adminAccess still has one entry: the real holder's.
        for granted in sorted(grant.holdings, key=lambda each: not each.admin):
            key, state = (granted.unit, granted.share_id), snapshot.states.get(granted.device.name)
            failure = holder_health.failure(grant, granted, state, snapshot.boot)
            entry = device_status.identity(self.node_name, *key)
            entries[key] = _describe(entry, granted, state, failure, stored.get(key))
        return entries

    def _withdraw(self, ref: Ref) -> None:
        """All nodes write as one manager, so we must not erase those of a claim that has moved."""
        claim = self.client.find(CLAIMS, ref.name, ref.namespace)
        entries = device_status.entries(claim) if claim else {}
        if claim and any(entry["pool"] == self.node_name for entry in entries.values()):
            self._apply(ref, {}, claim["metadata"]["resourceVersion"])

    def _write(self, ref: Ref, devices: list[DeviceStatus], version: str) -> None:
        try:
            device_status.apply(self.client, ref, devices, NODE_MANAGER, version)
        except ApiError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY or "immutable" not in str(error):
                raise
            claim = self.client.get(CLAIMS, ref.name, ref.namespace)
            if claim["metadata"]["uid"] != ref.uid:
                raise
            try:
                device_status.merge(self.client, claim, devices)
            except ApiError as again:  # This conflict means only that we have to read it anew.
                raise (
                    ApiError(0, str(again)) if again.status == HTTPStatus.CONFLICT else again
                ) from None

    def _apply(self, claim: Ref, entries: Entries, version: str = "") -> None:
        try:
            self._write(claim, list(entries.values()), version)
        except ApiError as error:
            if error.status not in _FINAL or (version and error.status == HTTPStatus.CONFLICT):
                raise
            level = logging.WARNING if entries else logging.DEBUG
            log.log(level, "cannot write the status of claim %s: %s", claim, error)


def _describe(
    entry: DeviceStatus,
    granted: GrantedDevice,
    state: DeviceState | None,
    failure: Condition | None,
    stored: DeviceStatus | None,
) -> DeviceStatus:
    device = state.device if state else granted.device
    if failure:
        status = ReadyStatus(False, str(failure.reason), f"{device.label}: {failure.description}")
    elif state and (noted := next((c for c in state.conditions.alerting if not c.withholds), None)):
        status = ReadyStatus(True, str(noted.reason), f"{device.label}: {noted.description}")
    else:
        status = ReadyStatus(True, "DeviceHealthy", f"{device.label} is healthy")
    conditions = [status.condition(kind, stored) for kind in (READY, HEALTHY)]
    data = {name: device.attributes[name] for name in ("rdmaDevice", "linkLayer", "rateGbps")}
    entry = {**entry, "conditions": conditions, "data": data}
    reserved = {"ips": [granted.address] if granted.address else []}
    known = device_status.network_data(granted.attachment) or reserved
    if network := {name: value for name, value in known.items() if value}:
        entry["networkData"] = network
    return entry


def _ours(entry: DeviceStatus) -> DeviceStatus:
    """Returns a stored entry without the conditions that others have added."""
    conditions = [device_status.find_condition(entry, kind) for kind in (READY, HEALTHY)]
    return entry | {"conditions": list(filter(None, conditions))}
