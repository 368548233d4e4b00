"""The limit on what one tenant's question may cost."""

import time


class OverBudgetError(Exception):
    """The work on a question has used all of its time, or is too large to begin."""


class Budget:
    """Budget counts this thread's processor time, so that a busy machine changes no answer."""

    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds

    def check(self) -> None:
        if time.thread_time() > self._end:
            raise OverBudgetError
