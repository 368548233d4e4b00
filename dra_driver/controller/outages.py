"""Turns a held device not Ready while its node or agent is gone, and back afterwards."""

import logging
import threading
import time
from http import HTTPStatus

from dra_driver.controller import claims
from dra_driver.controller.cache import Cache
from dra_driver.controller.claims import Claim, Result
from dra_driver.controller.nodes import AGENT_GONE, NODE_GONE, Node, Slice
from dra_driver.kube import device_status
from dra_driver.kube.client import CLAIMS, ApiError, Client, Object
from dra_driver.kube.device_status import CONTROLLER_MANAGER, READY, Verdict
from dra_driver.kube.events import timestamp
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue

log = logging.getLogger(__name__)

_BLIND_RECHECK_SECONDS = 1.0


class Outages:
    """It writes only to a claim that it has just read, and only if that is still unchanged."""

    def __init__(self, client: Client, cache: Cache, grace: float) -> None:
        self.queue = WorkQueue[Key]("outages")
        self._client = client
        self._cache = cache
        self._grace = grace
        self._silent_since: dict[Key, float] = {}  # for each claim, so that it dies with the claim
        cache.claims.listen(self._on_claim)
        cache.slices.listen(self._on_slice)
        cache.nodes.listen(self._on_node)

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._reconcile)

    def _on_claim(self, key: Key, old: Claim | None, new: Claim | None) -> None:
        # A write by the agent proves it alive, whatever its Node says: the grace starts again.
        if old and new and _agents_word(new) and _agents_word(new) != _agents_word(old):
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
        for key in self._cache.claims_on(node):
            self.queue.add(key)

    def _reconcile(self, key: Key) -> None:
        claim = self._cache.claims.get(key)
        absence = self._cache.absence(claim.node) if claim and claim.node else None
        if not absence or not self._cache.current:  # time that we spent blind is no evidence
            self._silent_since.pop(key, None)
        if not claim or _wanted(claim, absence) is None:
            return
        if not self._cache.current:
            self.queue.add_after(key, _BLIND_RECHECK_SECONDS)
        elif absence and (left := self._grace_left(key)) > 0:
            self.queue.add_after(key, left)
        else:
            self._write(key, claim, absence)

    def _grace_left(self, key: Key) -> float:
        now = time.monotonic()
        return self._silent_since.setdefault(key, now) + self._grace - now

    def _write(self, key: Key, cached: Claim, absence: tuple[str, str] | None) -> None:
        item = self._client.find(CLAIMS, cached.ref.name, cached.ref.namespace)
        if not item or claims.read_claim(item) != cached:
            self.queue.add_after(key, _BLIND_RECHECK_SECONDS)  # our copy is behind
            return
        stored = device_status.entries(item)
        entries = [
            _entry(result, verdict, stored.get((result.unit, result.share_id), {}))
            for result, verdict in _wanted(cached, absence) or ()
        ]
        version = item["metadata"]["resourceVersion"]
        try:
            device_status.apply(self._client, cached.ref, entries, CONTROLLER_MANAGER, version)
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            self.queue.add_after(key, _BLIND_RECHECK_SECONDS)
        else:
            log.info("claim %s: %s", cached.ref, absence[1] if absence else "its node is back")


def _agents_word(claim: Claim) -> list[Verdict]:
    """The Ready conditions that are not the controller's."""
    verdicts = filter(None, (result.ready for result in claim.results))
    return [verdict for verdict in verdicts if verdict.reason not in (NODE_GONE, AGENT_GONE)]


def _wanted(claim: Claim, absence: tuple[str, str] | None) -> list[tuple[Result, Verdict]] | None:
    """The Ready conditions to apply, or None if all is as it should be."""
    if not absence and not claim.marked:
        return None
    verdicts = [Verdict(False, *absence) if absence else each.healthy for each in claim.results]
    if verdicts == [result.ready for result in claim.results]:
        return None
    pairs = zip(claim.results, verdicts, strict=True)
    # adminAccess can list a device twice. One that was never prepared gets no entry back.
    return list({(r.unit, r.share_id): (r, verdict) for r, verdict in pairs if verdict}.values())


def _entry(result: Result, verdict: Verdict, stored: Object) -> Object:
    old = device_status.condition(stored, READY)
    since = old["lastTransitionTime"] if old.get("status") == str(verdict.ok) else timestamp()
    identity = device_status.identity(result.node, result.unit, result.share_id)
    return identity | {"conditions": [verdict.condition(READY, since)]}
