"""Tells each prepared claim what it got and whether that works, in `status.devices`."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.health import holder_health
from dra_driver.kube import device_status
from dra_driver.kube.client import CLAIMS, ApiError, Client, Object, retry_forever
from dra_driver.kube.device_status import HEALTHY, NODE_MANAGER, READY, Entries, ReadyStatus
from dra_driver.kube.dra_objects import DeviceStatus
from dra_driver.model import DeviceState, Fault, Grant, GrantedDevice, Ref
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)

# A write competes with prepares for the interpreter and for the API server. So it waits for a
# burst of them to end, and if the burst goes on it leaves gaps between writes.
_QUIET_SECONDS = 0.2
_MAX_WAIT_SECONDS = 1.0
_GAP_SECONDS = 0.05
_RECHECK_SECONDS = 60.0
# The claim was deleted, replaced or deallocated, so asking again cannot help.
_FINAL = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)


class _Written(NamedTuple):
    claim: Ref
    granted_at: float  # deallocation erases the entries, so a new grant needs them anew
    entries: Entries


class ClaimStatus:
    """ClaimStatus writes once for each claim that changed. No prepare waits for it."""

    def __init__(self, client: Client, node_name: str, monitor: Monitor, ledger: Ledger) -> None:
        self._client = client
        self._node_name = node_name
        self._monitor = monitor
        self._ledger = ledger
        self.condition = LastError(log, "the API server takes claim status again")
        self._wake = threading.Event()
        self._states: Mapping[str, DeviceState] = {}
        self._grants: dict[str, Grant] = {}
        self._unknown: set[str] = set()  # grants whose status has to be read first
        self._written: dict[str, _Written] = {}
        self._stale: OrderedDict[str, None] = OrderedDict()

    def run(self, stop: threading.Event) -> None:
        self._monitor.changed.connect(self._wake)
        self._ledger.changed.connect(self._wake)
        self._unknown = {grant.id for grant in self._ledger.grants()}  # an earlier agent's
        for _ in wakeups(self._wake, stop, every=_RECHECK_SECONDS):
            self._wait_for_quiet(stop)
            retry_forever(partial(self._flush, stop), stop, self.condition)

    def _wait_for_quiet(self, stop: threading.Event) -> None:
        """A change of health does not wait."""
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while self._states == self._monitor.snapshot.states and time.monotonic() < deadline:
            self._wake.clear()
            if stop.wait(_QUIET_SECONDS) or not self._wake.is_set():
                return

    def _flush(self, stop: threading.Event) -> None:
        self._find_stale()
        while self._stale and not stop.is_set():
            grant_id = next(iter(self._stale))
            self._stale.move_to_end(grant_id)  # so that one refused claim cannot hold up the rest
            self._sync(grant_id)
            del self._stale[grant_id]
            if self._wake.is_set():
                stop.wait(_GAP_SECONDS)
                self._find_stale()

    def _find_stale(self) -> None:
        self._wake.clear()
        grants = {grant.id: grant for grant in self._ledger.grants() if grant.claim}
        before, self._grants = self._grants, grants
        changed = [name for name, grant in grants.items() if before.get(name) is not grant]
        self._stale.update(dict.fromkeys([*changed, *before.keys() - grants.keys()]))
        old, self._states = self._states, self._monitor.snapshot.states
        devices = {name for name, state in self._states.items() if old.get(name) != state}
        for grant_id, grant in grants.items() if devices else ():
            if any(granted.device.name in devices for granted in grant.holdings):
                self._stale[grant_id] = None
                self._stale.move_to_end(grant_id, last=False)

    def _sync(self, grant_id: str) -> None:
        grant = self._grants.get(grant_id)
        if grant and grant.claim:
            stored = self._stored(grant, grant.claim)
            wanted = self._entries(grant, stored)
            if wanted != stored:
                self._unknown.add(grant_id)  # a write that gets no answer may still have landed
                self._apply(grant.claim, wanted)
            self._written[grant_id] = _Written(grant.claim, grant.granted_at, wanted)
        elif written := self._written.get(grant_id):
            self._withdraw(written.claim)
            del self._written[grant_id]
        self._unknown.discard(grant_id)

    def _stored(self, grant: Grant, ref: Ref) -> Entries:
        if grant.id in self._unknown:
            claim = self._client.find(CLAIMS, ref.name, ref.namespace)
            entries = device_status.entries(claim) if claim else {}
            return {key: _ours(entry) for key, entry in entries.items()}
        written = self._written.get(grant.id)
        return written.entries if written and written.granted_at == grant.granted_at else {}

    def _entries(self, grant: Grant, stored: Entries) -> Entries:
        entries = {}
        # A device that is also held with adminAccess still has one entry: the real holding's.
        for granted in sorted(grant.holdings, key=lambda each: not each.admin):
            key, state = (granted.unit, granted.share_id), self._states.get(granted.device.name)
            fault = holder_health.fault(grant, granted, state, self._monitor.snapshot.boot)
            entry = device_status.identity(self._node_name, *key)
            entries[key] = _describe(entry, granted, state, fault, stored.get(key))
        return entries

    def _withdraw(self, ref: Ref) -> None:
        """All nodes write as one manager, so we must not erase those of a claim that has moved."""
        claim = self._client.find(CLAIMS, ref.name, ref.namespace)
        entries = device_status.entries(claim) if claim else {}
        if claim and any(entry["pool"] == self._node_name for entry in entries.values()):
            self._apply(ref, {}, claim["metadata"]["resourceVersion"])

    def _write(self, ref: Ref, devices: list[DeviceStatus], version: str) -> None:
        try:
            device_status.apply(self._client, ref, devices, NODE_MANAGER, version)
        except ApiError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY or "immutable" not in str(error):
                raise
            claim = self._client.get(CLAIMS, ref.name, ref.namespace)
            if claim["metadata"]["uid"] != ref.uid:
                raise
            try:
                device_status.merge(self._client, claim, devices)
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
    fault: Fault | None,
    stored: DeviceStatus | None,
) -> DeviceStatus:
    device = state.device if state else granted.device
    if fault:
        verdict = ReadyStatus(False, str(fault.reason), f"{device.label}: {fault.message}")
    else:
        verdict = ReadyStatus(True, "DeviceHealthy", f"{device.label} is healthy")
    conditions = [verdict.condition(kind, stored) for kind in (READY, HEALTHY)]
    data = {name: device.attributes[name] for name in ("rdmaDevice", "linkLayer", "rateGbps")}
    entry = {**entry, "conditions": conditions, "data": data}
    if network := {name: value for name, value in _network_data(granted).items() if value}:
        entry["networkData"] = network
    return entry


def _network_data(granted: GrantedDevice) -> Object:
    """Describes the pod's interface once it has one, or the host's where the group makes none."""
    attachment = granted.attachment
    if attachment and attachment.ready and attachment.interface:
        return {
            "interfaceName": attachment.interface,
            "hardwareAddress": attachment.mac,
            "ips": list(dict.fromkeys(attachment.addresses))[:16],  # the API's limit
        }
    if granted.network:
        return {"ips": [granted.address] if granted.address else []}
    return {"interfaceName": granted.device.netdev}


def _ours(entry: DeviceStatus) -> DeviceStatus:
    """Returns a stored entry without the conditions that others have added."""
    conditions = [device_status.find_condition(entry, kind) for kind in (READY, HEALTHY)]
    return entry | {"conditions": list(filter(None, conditions))}
