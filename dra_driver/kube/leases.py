"""Leader election through a Lease, by client-go's rules."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus

from dra_driver.kube.client import LEASES, ApiError, Client, Object
from dra_driver.kube.objects import Lease, LeaseSpec
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

# As parts of the Lease's duration. A leader gives up well before anyone else may take over.
_ATTEMPT_EVERY, _GIVE_UP_AFTER = 1 / 5, 2 / 3


def owned_by_account(client: Client, namespace: str) -> Object:
    """Returns the metadata that has a Lease deleted along with the caller's ServiceAccount.

    The chart owns that account, and a caller can learn its UID with no permission. The result is
    empty for any other user, and for another namespace's account, which cannot be an owner.
    """
    user = client.user()
    prefix, _, name = user.get("username", "").rpartition(":")
    if prefix != f"system:serviceaccount:{namespace}" or not user.get("uid"):
        return {}
    owner = {"apiVersion": "v1", "kind": "ServiceAccount", "name": name, "uid": user["uid"]}
    return {"ownerReferences": [owner]}


class Elector:
    """Elector lets one replica lead. It times a Lease by its own clock, so skew does no harm."""

    def __init__(
        self, client: Client, *, namespace: str, name: str, identity: str, seconds: int
    ) -> None:
        self.last_error = LastError(
            log, "the Lease can be reached again", initially="the Lease has not been read yet"
        )
        self._client = client
        self._metadata = {"namespace": namespace, "name": name}
        self._identity = identity
        self._seconds = seconds
        self._seen: Lease | None = None
        self._seen_at = 0.0
        self._owner: Object | None = None

    def run(self, stop: threading.Event, lead: Callable[[threading.Event], None]) -> None:
        """Calls `lead(ended)` at the start of each term. It must return, and obey `ended`."""
        while not stop.is_set():
            if left := self._attempt():
                log.info("leading, as %s", self._identity)
                ended = threading.Event()
                lead(ended)
                self._hold(stop, ended, left)
            else:
                stop.wait(self._seconds * _ATTEMPT_EVERY)
        self._release()

    def _hold(self, stop: threading.Event, ended: threading.Event, left: float) -> None:
        # A timer ends the term, because a renewal can hang for longer than the Lease lasts.
        timer = _start_timer(left, ended)
        while not stop.wait(self._seconds * _ATTEMPT_EVERY) and not ended.is_set():
            if left := self._attempt():
                timer.cancel()
                timer = _start_timer(left, ended)
            elif self._holder() != self._identity:
                break
        timer.cancel()
        ended.set()
        if not stop.is_set():
            log.warning("no longer leading: the Lease could not be renewed")

    def _attempt(self) -> float:
        """Takes or renews the Lease. Returns for how long we may now act, which may be 0."""
        started = time.monotonic()
        try:
            held = self._take()
            self.last_error.clear()
        except ApiError as error:
            held = False
            if error.status != HTTPStatus.CONFLICT:  # which only means that a rival was quicker
                cure = "" if error.transient else ". Check --namespace and the controller's Role"
                self.last_error.set(f"cannot use the Lease: {error}{cure}")
        return max(0, started + self._seconds * _GIVE_UP_AFTER - time.monotonic()) if held else 0

    def _take(self) -> bool:
        self._observe(self._client.find(LEASES, **self._metadata))
        spec, now = self._spec(), _now()
        if self._holder() != self._identity:
            age = time.monotonic() - self._seen_at
            if self._holder() and age < spec.get("leaseDurationSeconds", self._seconds):
                return False
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        ours = {"holderIdentity": self._identity, "leaseDurationSeconds": self._seconds}
        self._write({**spec, **ours, "renewTime": now})
        return True

    def _release(self) -> None:
        """Spares the successor its wait."""
        if self._holder() == self._identity:
            try:
                self._write({**self._spec(), "holderIdentity": ""})
            except ApiError as error:
                log.warning("cannot release the Lease, so it has to expire: %s", error)

    def _write(self, spec: Object) -> None:
        if self._owner is None:
            self._owner = owned_by_account(self._client, self._metadata["namespace"])
        metadata = {**(self._seen["metadata"] if self._seen else self._metadata), **self._owner}
        # The resourceVersion of a Lease that we have seen makes all but one of several rivals fail.
        write = self._client.replace if self._seen else self._client.create
        self._observe(write(LEASES, {"metadata": metadata, "spec": spec}))

    def _observe(self, lease: Lease | None) -> None:
        holder, spec = self._holder(), self._spec()
        self._seen = lease
        if self._spec() != spec:
            self._seen_at = time.monotonic()
        if self._holder() not in (holder, self._identity, ""):
            log.info("standing by: %s leads", self._holder())

    def _spec(self) -> LeaseSpec:
        return self._seen.get("spec", {}) if self._seen else {}

    def _holder(self) -> str:
        return self._spec().get("holderIdentity", "")


def _start_timer(seconds: float, ended: threading.Event) -> threading.Timer:
    timer = threading.Timer(seconds, ended.set)
    timer.daemon = True
    timer.start()
    return timer


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
