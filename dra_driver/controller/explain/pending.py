"""Tells the claims and pods that keep waiting why."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from dra_driver.config import loader
from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.pods import Pod
from dra_driver.controller.events import Notice, Notices, Topic
from dra_driver.controller.explain import explanations
from dra_driver.controller.explain.explanations import Explainer, Explanation
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import Error, Ref
from dra_driver.service.logs import Condition

log = logging.getLogger(__name__)

_PASS = "all"
_SETTLE_SECONDS = 0.25
_REST = 10  # times the length of a pass, which so takes under a tenth of a core at any size


class Pending:
    """Pending looks at all that wait in one pass, since a change of supply can change any answer.

    A cause must last `patience` seconds to be told, which passes over the scheduler's own delay
    and the moment for which a restarting kubelet wipes its slices.
    """

    def __init__(
        self, cache: Cache, notices: Notices, patience: float, config: Path | None
    ) -> None:
        self.queue = WorkQueue[str]("pending")
        self._cache = cache
        self._notices = notices
        self._patience = patience
        self._config = config
        self._config_condition = Condition(log, "the config can be read again")
        self._configured: set[str] = set()
        self._since: dict[tuple[Topic, str], float] = {}
        self._delay = _SETTLE_SECONDS
        for kind in (cache.claims, cache.classes, cache.slices, cache.nodes, cache.pods):
            kind.listen(lambda *_: self.queue.add_after(_PASS, self._delay))

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._reconcile)

    def _reconcile(self, _: str) -> None:
        if not self._cache.current:
            self.queue.add_after(_PASS, 1)
            return
        started, since, due = time.monotonic(), {}, []
        for notice in self._causes():
            key = notice.topic, notice.reason
            since[key] = self._since.get(key, started)
            if started - since[key] >= self._patience:
                due.append(notice)
        self._since = since
        self._notices.declare(_PASS, due)
        self._delay = max(_SETTLE_SECONDS, _REST * (time.monotonic() - started))
        if waits := [left for at in since.values() if (left := at + self._patience - started) > 0]:
            self.queue.add_after(_PASS, max(min(waits), self._delay))

    def _causes(self) -> Iterator[Notice]:
        cache = self._cache
        claims, pods = cache.claims.items(), list(cache.pods.items().values())
        explainer = Explainer(
            classes={name: each for (_, name), each in cache.classes.items().items()},
            nodes={name: each for (_, name), each in cache.nodes.items().items()},
            nics={node: cache.nics(node) for node in cache.publishers()},
            claims=claims.values(),
        )
        yield from _of_claims(explainer, claims, pods)
        yield from self._near_misses([pod for pod in pods if pod.resource_names])

    def _near_misses(self, pods: list[Pod]) -> Iterator[Notice]:
        if not pods:
            return
        classes = self._cache.classes.items().values()
        served = {n for node in self._cache.nodes.items().values() for n in node.resource_names}
        served.update(each.resource_name for each in classes)
        if not (unknown := {name for pod in pods for name in pod.resource_names} - served):
            return
        ours = self._resource_names() | {each.resource_name for each in classes if each.scope.ours}
        hints = {name: explanations.near_miss(name, ours=ours, served=served) for name in unknown}
        for pod in pods:
            for name in pod.resource_names & unknown:
                yield from _notices("Pod", [pod.ref], f"resource/{name}", hints[name])

    def _resource_names(self) -> set[str]:
        """A Node does not say which plugin serves a name, so ours come from the agents' config."""
        try:
            config = loader.load(self._config)
        except Error as error:
            self._config_condition.set(f"keeping the last good config: {error}")
        else:
            self._config_condition.clear()
            self._configured = {group.resource_name for group in config.groups}
            self._configured.update(pool.resource_name for pool in config.pools)
        return self._configured


def _of_claims(
    explainer: Explainer, claims: Mapping[Key, Claim], pods: list[Pod]
) -> Iterator[Notice]:
    users: dict[Key, list[Pod]] = {}
    for pod in pods:
        keys = [(pod.ref.namespace, name) for name in pod.claim_names]
        for key in keys:
            users.setdefault(key, []).append(pod)
        # A pod's claims must fit on one node, so they can be too much together.
        together = [claims[key] for key in keys if key in claims]
        cause = explainer.pending(together, pod.node_selector, refused=pod.refused)
        yield from _notices("Pod", [pod.ref], "pending", cause)
    for key, claim in claims.items():
        if claim.requests:
            cause = _of_claim(explainer, claim, users.get(key, []))
            yield from _notices("ResourceClaim", [claim.ref], "pending", cause)
        elif cause := explainer.blocked(claim):
            yield from _notices("Pod", list(claim.pods), f"held/{claim.ref.name}", cause)


def _of_claim(explainer: Explainer, claim: Claim, users: list[Pod]) -> Explanation | None:
    selectors = {pod.node_selector for pod in users}
    selector = selectors.pop() if len(selectors) == 1 else frozenset()
    return explainer.pending([claim], selector, refused=any(pod.refused for pod in users))


def _notices(kind: str, subjects: list[Ref], about: str, cause: Explanation | None) -> list[Notice]:
    return [Notice(kind, subject, about, *cause) for subject in subjects] if cause else []
