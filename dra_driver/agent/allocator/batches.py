"""Group commit: calls that arrive while a write is in progress share the next write."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

S = TypeVar("S")
T = TypeVar("T")

# This bounds the files that are open at once, and how long the ledger's lock is held.
_LARGEST_BATCH = 32


@dataclass
class Call(Generic[S, T]):
    """Call is one caller's work. `plan` gets the state that its whole batch is decided on."""

    plan: Callable[[S], T]
    outcome: T | Exception | None = None


class Batches(Generic[S, T]):
    """Batches has no thread. One of the callers runs `commit` for those that are waiting.

    `commit` must set the outcome of its first call. Any call that it leaves is in the next batch.
    If it raises an error, that is the outcome of each call that has none.
    """

    def __init__(self, commit: Callable[[Sequence[Call[S, T]]], None]) -> None:
        self._commit = commit
        self._changed = threading.Condition()
        self._waiting: list[Call[S, T]] = []
        self._committing = False

    def call(self, plan: Callable[[S], T]) -> T:
        call = Call(plan)
        with self._changed:
            self._waiting.append(call)
        while batch := self._take_turn(call):
            try:
                self._commit(batch)
            except Exception as error:
                for each in batch:
                    each.outcome = each.outcome or error
            finally:
                with self._changed:
                    self._waiting = [each for each in self._waiting if each.outcome is None]
                    self._committing = False
                    self._changed.notify_all()
        if isinstance(call.outcome, Exception):
            raise call.outcome
        assert call.outcome is not None
        return call.outcome

    def _take_turn(self, call: Call[S, T]) -> list[Call[S, T]]:
        """Returns the batch that this thread is to commit, or none once `call` has its outcome."""
        with self._changed:
            self._changed.wait_for(lambda: call.outcome is not None or not self._committing)
            if call.outcome is not None:
                return []
            self._committing = True
            return self._waiting[:_LARGEST_BATCH]
