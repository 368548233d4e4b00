"""Turns a held device not Ready while its node or agent is gone, and back afterwards."""

import logging
import threading
import time
from dataclasses import dataclass
from http import HTTPStatus

from dra_driver.controller.cache import claims
from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.nodes import AGENT_GONE, NODE_GONE, Node, Slice
from dra_driver.kube import device_status
from dra_driver.kube.client import CLAIMS, ApiError, Client
from dra_driver.kube.device_status import (
    CONTROLLER_MANAGER,
    HEALTHY,
    NODE_MANAGER,
    READY,
    Entries,
    ReadyStatus,
)
from dra_driver.kube.dra_objects import DeviceStatus
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 1.0


@dataclass
class Outages:
    """Outages writes only to a claim that it has just read, and only if that is still unchanged."""

    client: Client
    cache: Cache
    grace: float

    def __post_init__(self) -> None:
        self.queue = WorkQueue[Key]("outages")
        self._silent_since: dict[Key, float] = {}  # for each claim, so that it dies with the claim
        self.cache.claims.listen(self._on_claim)
        self.cache.slices.listen(self._on_slice)
        self.cache.nodes.listen(self._on_node)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._reconcile)

    def _on_claim(self, key: Key, old: Claim | None, new: Claim | None) -> None:
        # A write by the agent proves it alive, whatever its Node says: the grace starts again.
        if old and new and _agent_statuses(new) and _agent_statuses(new) != _agent_statuses(old):
            self._silent_since.pop(key, None)
        if (old and old.results) or (new and new.results):
            self.queue.add(key)

    def _on_slice(self, _: Key, old: Slice | None, new: Slice | None) -> None:
        if not (old and new) and (either := old or new):
            self._revisit(either.node)

    def _on_node(self, key: Key, old: Node | None, new: Node | None) -> None:
        if not (old and new) or old.reachable != new.reachable:
            self._revisit(key[1])

    def _revisit(self, node: str) -> None:
        for key in self.cache.claim_keys_on(node):
            self.queue.add(key)

    def _reconcile(self, key: Key) -> None:
        claim = self.cache.claims.get(key)
        absence = self.cache.absence(claim.node) if claim and claim.node else None
        if not absence or not self.cache.current:  # a stale cache does not count as absence
            self._silent_since.pop(key, None)
        lost = ReadyStatus(False, *absence) if absence else None
        if not claim or _settled(claim, lost):
            return
        if not self.cache.current:
            self.queue.add_after(key, _RECHECK_SECONDS)
        elif lost and (left := self._grace_left(key)) > 0:
            self.queue.add_after(key, left)
        else:
            self._write(key, claim, lost)

    def _grace_left(self, key: Key) -> float:
        now = time.monotonic()
        return self._silent_since.setdefault(key, now) + self.grace - now

    def _write(self, key: Key, claim: Claim, lost: ReadyStatus | None) -> None:
        item = self.client.find(CLAIMS, claim.ref.name, claim.ref.namespace)
        if not item or claims.read_claim(item) != claim:
            self.queue.add_after(key, _RECHECK_SECONDS)  # our copy is behind
            return
        manager, entries = _next_write(claim, device_status.entries(item), lost)
        version = item["metadata"]["resourceVersion"]
        try:
            device_status.apply(self.client, claim.ref, entries, manager, version)
        except ApiError as error:
            if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:  # Asking again cannot help.
                log.warning("cannot write the status of claim %s: %s", claim.ref, error)
                return
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            self.queue.add_after(key, _RECHECK_SECONDS)
        else:
            if manager == CONTROLLER_MANAGER:
                log.info("claim %s: %s", claim.ref, lost.message if lost else "its node is back")


def _next_write(
    claim: Claim, stored: Entries, lost: ReadyStatus | None
) -> tuple[str, list[DeviceStatus]]:
    """Recovery takes two writes: restore Ready as the node's field manager, then drop our fields.

    If the controller still co-owned the condition, the node could never remove its entry.
    """
    if lost:
        return CONTROLLER_MANAGER, _marks(claim, stored, lost)
    if any(result.healthy and result.healthy != result.ready for result in claim.results):
        return NODE_MANAGER, _restored(claim, stored)
    return CONTROLLER_MANAGER, []


def _agent_statuses(claim: Claim) -> list[ReadyStatus]:
    """Returns the Ready conditions that are not the controller's."""
    statuses = filter(None, (result.ready for result in claim.results))
    return [status for status in statuses if status.reason not in (NODE_GONE, AGENT_GONE)]


def _settled(claim: Claim, lost: ReadyStatus | None) -> bool:
    return all(result.ready == lost for result in claim.results) if lost else not claim.marked


def _marks(claim: Claim, stored: Entries, lost: ReadyStatus) -> list[DeviceStatus]:
    # By key, because adminAccess can list a device twice.
    keys = dict.fromkeys((result.unit, result.share_id) for result in claim.results)
    return [
        device_status.identity(claim.node, *key)
        | {"conditions": [lost.condition(READY, stored.get(key))]}
        for key in keys
    ]


def _restored(claim: Claim, stored: Entries) -> list[DeviceStatus]:
    """Returns the node's entries, each with Ready copied from Healthy."""
    statuses = {(each.unit, each.share_id): each.healthy for each in claim.results if each.healthy}
    return [
        stored[key] | {"conditions": [status.condition(k, stored[key]) for k in (READY, HEALTHY)]}
        for key, status in statuses.items()
    ]
