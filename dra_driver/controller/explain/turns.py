"""Shares the controller's time for explanations evenly among namespaces."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from dra_driver.controller.explain.answers import Answer, Question

_PASS_SECONDS = 0.5
_COSTLY_REST_SECONDS = 60.0


class _Kept(NamedTuple):
    answer: Answer
    version: int
    at: float


class Answers:
    """Answers keeps the last answer to each question, and renews as many as one pass has time for.

    The namespace that has cost least goes next, so one with costly claims delays only itself.
    """

    def __init__(self) -> None:
        self.behind = False  # Some question still needs an answer, now or after a rest.
        self._kept: dict[Question, _Kept] = {}
        self._spent: dict[str, float] = {}

    def get(self, question: Question) -> Answer | None:
        kept = self._kept.get(question)
        return kept.answer if kept else None

    def renew(
        self,
        asked: Mapping[str, Iterable[Question]],
        version: int,
        work: Callable[[Question], Answer],
    ) -> None:
        """`asked` has each namespace's questions, and `version` changes with the cluster."""
        self._kept = {q: self._kept[q] for each in asked.values() for q in each if q in self._kept}
        due = {
            namespace: deque(
                sorted((q for q in questions if self._is_due(q, version)), key=self._age)
            )
            for namespace, questions in asked.items()
        }
        due = {namespace: questions for namespace, questions in due.items() if questions}
        least = min((self._spent[name] for name in due if name in self._spent), default=0)
        # A new namespace starts just ahead of the others, so that it cannot starve them.
        self._spent = {name: self._spent.get(name, least - _PASS_SECONDS) for name in due}
        end = time.thread_time() + _PASS_SECONDS
        while due and (started := time.thread_time()) < end:
            namespace = min(due, key=self._spent.__getitem__)
            if self._is_due(question := due[namespace].popleft(), version):
                self._kept[question] = _Kept(work(question), version, time.monotonic())
            self._spent[namespace] += time.thread_time() - started
            if not due[namespace]:
                del due[namespace]
        self.behind = bool(due) or any(kept.version != version for kept in self._kept.values())

    def _is_due(self, question: Question, version: int) -> bool:
        if not (kept := self._kept.get(question)):
            return True
        resting = kept.answer.costly and time.monotonic() < kept.at + _COSTLY_REST_SECONDS
        return kept.version != version and not resting

    def _age(self, question: Question) -> float:
        return self._kept[question].at if question in self._kept else 0
