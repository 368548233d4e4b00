"""Writes Events that say why a claim or a pod stays Pending."""

import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from dra_driver.controller.agent_config import AgentConfig
from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.cache.informers import Cache
from dra_driver.controller.cache.placement import Placement
from dra_driver.controller.cache.pods import Pod
from dra_driver.controller.events import DesiredEvent, EventWriter, Topic
from dra_driver.controller.explain import answers, explanations, extended_resources
from dra_driver.controller.explain.answers import Question
from dra_driver.controller.explain.explanations import Explanation
from dra_driver.controller.explain.turns import Answers
from dra_driver.controller.explain.view import View
from dra_driver.kube.informer import Key
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import Ref

_PASS = "all"
_SETTLE_SECONDS = 0.25
_REST = 10  # A rest is this many times as long as the pass before it, up to the limit below.
_LONGEST_REST_SECONDS = 2.0
_ANSWER_SECONDS = 1.0


class _Waiting(NamedTuple):
    kind: str
    subject: Ref
    question: Question
    refused: bool


@dataclass
class Pending:
    """Pending checks all waiting objects in one pass, since new supply can change any answer.

    A cause is reported after `patience` seconds. That skips the scheduler's own delay
    and the moment for which a restarting kubelet wipes its slices.
    """

    cache: Cache
    events: EventWriter
    patience: float
    config: AgentConfig

    def __post_init__(self) -> None:
        self.queue = WorkQueue[str]("pending")
        self._since: dict[tuple[Topic, str], float] = {}
        self._delay = _SETTLE_SECONDS
        self._version = 0
        self._answers = Answers()
        for kind in (
            self.cache.claims,
            self.cache.classes,
            self.cache.slices,
            self.cache.others,
            self.cache.nodes,
        ):
            kind.listen(self._on_supply)
        self.cache.on_taint_rule = self._on_supply
        self.cache.pods.listen(lambda *_: self.queue.add_after(_PASS, self._delay))

    def run(self, stop: threading.Event) -> None:
        self.queue.run(stop, self._reconcile)

    def _on_supply(self, *_: object) -> None:
        self._version += 1
        self.queue.add_after(_PASS, self._delay)

    def _reconcile(self, _: str) -> None:
        if not self.cache.current:
            self.queue.add_after(_PASS, 1)
            return
        started, since, due = time.monotonic(), {}, []
        for event in self._causes():
            key = event.topic, event.reason
            since[key] = self._since.get(key, started)
            if started - since[key] >= self.patience:
                due.append(event)
        self._since = since
        self.events.set(_PASS, due)
        rest = _REST * (time.monotonic() - started)
        self._delay = min(max(_SETTLE_SECONDS, rest), _LONGEST_REST_SECONDS)
        if waits := [left for at in since.values() if (left := at + self.patience - started) > 0]:
            self.queue.add_after(_PASS, max(min(waits), self._delay))
        if self._answers.behind:
            self.queue.add_after(_PASS, _LONGEST_REST_SECONDS)

    def _causes(self) -> Iterator[DesiredEvent]:
        cache, version = self.cache, self._version
        claims, pods = cache.claims.items(), list(cache.pods.items().values())
        view = View(
            classes={name: each for (_, name), each in cache.classes.items().items()},
            nodes={name: each for (_, name), each in cache.nodes.items().items()},
            slices=cache.slices.items().values(),
            others=cache.others.items().values(),
            claims=claims.values(),
            taint_rules=cache.taint_rules.items().values(),
            release=cache.release() if pods else (0, 0),
        )
        waiting = list(_waiting(view, claims, pods))
        asked: dict[str, dict[Question, None]] = {}
        for each in waiting:
            asked.setdefault(each.subject.namespace, {})[each.question] = None
        self._answers.renew(asked, version, partial(answers.answer, view, seconds=_ANSWER_SECONDS))
        for kind, subject, question, refused in waiting:
            found = self._answers.get(question)
            # Report an uncertain answer only after the scheduler has refused the claims.
            if found and found.reason and (found.placeable is False or refused):
                yield DesiredEvent(kind, subject, "pending", found.reason, found.message)
        for claim in claims.values():
            if cause := view.explainer.blocked(claim):
                yield from _events("Pod", list(claim.pods), f"held/{claim.ref.name}", cause)
        yield from self._near_misses([pod for pod in pods if pod.resource_names])

    def _near_misses(self, pods: list[Pod]) -> Iterator[DesiredEvent]:
        if not pods:
            return
        classes = self.cache.classes.items().values()
        served = {n for node in self.cache.nodes.items().values() for n in node.resource_names}
        served.update(each.resource_name for each in classes)
        if not (unknown := {name for pod in pods for name in pod.resource_names} - served):
            return
        # A Node does not say which plugin serves a name, so ours come from the agents' config.
        ours = {*self.config.resources(), *(c.resource_name for c in classes if c.scope.ours)}
        hints = {name: explanations.near_miss(name, ours=ours, served=served) for name in unknown}
        for pod in pods:
            for name in pod.resource_names & unknown:
                yield from _events("Pod", [pod.ref], f"resource/{name}", hints[name])


def _waiting(view: View, claims: Mapping[Key, Claim], pods: list[Pod]) -> Iterator[_Waiting]:
    def ask(kind: str, subject: Ref, together: list[Claim], users: list[Pod]) -> _Waiting:
        placements = {pod.placement for pod in users}
        agreed = len(placements) == 1
        thorough = agreed and any(pod.tried for pod in users) and view.explainer.is_ours(together)
        selectors = [pod.placement.selector for pod in users] or [frozenset()]
        where = placements.pop() if agreed else Placement(frozenset.intersection(*selectors))
        question = answers.question(together, where, thorough=thorough)
        return _Waiting(kind, subject, question, thorough and any(pod.refused for pod in users))

    users: dict[Key, list[Pod]] = {}
    served = extended_resources.served_by_class(view.classes, view.nodes)
    for pod in pods:
        keys = [(pod.ref.namespace, name) for name in pod.claim_names]
        for key in keys:
            users.setdefault(key, []).append(pod)
        # A pod's claims must fit on one node, so they can be too much together.
        together = [claims[key] for key in keys if key in claims]
        together += extended_resources.implied_claims(pod, served)
        if together:
            yield ask("Pod", pod.ref, together, [pod])
    for key, claim in claims.items():
        if claim.requests:
            yield ask("ResourceClaim", claim.ref, [claim], users.get(key, []))


def _events(
    kind: str, subjects: list[Ref], about: str, cause: Explanation | None
) -> list[DesiredEvent]:
    return [DesiredEvent(kind, subject, about, *cause) for subject in subjects] if cause else []
