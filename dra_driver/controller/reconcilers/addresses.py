"""Deletes the IPAddress objects whose holder has ended and whose node did not release them."""

import logging
import re
import threading
import time
from dataclasses import dataclass
from http import HTTPStatus

from dra_driver.controller.cache.informers import Cache
from dra_driver.kube import fields, reservations
from dra_driver.kube.client import CLAIMS, IP_ADDRESSES, NODES, PODS, ApiError, Client
from dra_driver.kube.reservations import Reservation
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

_MIRROR = "kubernetes.io/config.mirror"  # A mirror pod has its static pod's UID here.
_STATIC_UID = re.compile("[0-9a-f]{32}")  # The kubelet makes a hash, and the API server a UUID.


@dataclass
class Sweeper:
    """Sweeper deletes an address once its holder has been dead for the whole quarantine.

    A pod that was force-deleted from an unreachable node may still be using it until then. The
    quarantine is kept in memory, so a new leader starts it again: that only delays a sweep.
    """

    client: Client
    cache: Cache
    quarantine: float

    def __post_init__(self) -> None:
        self._dead_since: dict[str, float] = {}  # by the object's UID

    def run(self, stop: threading.Event) -> None:
        last_error = LastError(log, "sweeping addresses again")
        while not stop.wait(self.quarantine / 2):
            try:
                self._sweep(time.monotonic())
                last_error.clear()
            except ApiError as error:
                last_error.set(f"cannot sweep addresses: {error}")

    def _sweep(self, now: float) -> None:
        listed = self.client.list(IP_ADDRESSES, labelSelector=reservations.OURS)
        items = [Reservation.read(item) for item in listed]
        alive: dict[object, bool] = {}  # one request a holder, however many addresses it has
        dead_since = {}
        for item in items:
            if (key := (item.holder, item.node)) not in alive:
                alive[key] = self._alive(item)
            if not alive[key]:
                dead_since[item.uid] = self._dead_since.get(item.uid, now)
                if now - dead_since[item.uid] >= self.quarantine:
                    self._delete(item)
        self._dead_since = dead_since

    def _alive(self, item: Reservation) -> bool:
        if not (item.holder.name and item.holder.namespace):
            return True  # The object was edited. Keep an address whose holder is unknown.
        # The cache may lag, so only the API server can show that a holder is gone.
        cached = item.by_claim and self.cache.claims.get((item.holder.namespace, item.holder.name))
        if cached and (cached.ref.uid, cached.node) == (item.holder.uid, item.node):
            return True
        name, namespace, uid = item.holder.name, item.holder.namespace, item.holder.uid
        if item.by_claim:
            claim = self.client.find(CLAIMS, name, namespace)
            results = fields.results(claim) if claim and claim["metadata"]["uid"] == uid else ()
            return any(result["pool"] == item.node for result in results)
        if not (pod := self.client.find(PODS, name, namespace)):
            # A static pod runs on when its mirror is deleted or refused, so only its node can tell.
            return bool(_STATIC_UID.fullmatch(uid) and self.client.find(NODES, item.node))
        uids = pod["metadata"]["uid"], pod["metadata"].get("annotations", {}).get(_MIRROR)
        return uid in uids and not fields.finished(pod)

    def _delete(self, item: Reservation) -> None:
        try:
            self.client.delete(IP_ADDRESSES, item.address, uid=item.uid)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:  # a conflict: it has a new holder already
                raise
        else:
            log.info("swept address %s, which %s held on %s", item.address, item.holder, item.node)
