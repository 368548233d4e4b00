"""Runs a process's loops. It owns their threads, their back-off and their heartbeats."""

import logging
import math
import random
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from dra_driver.model import Error
from dra_driver.runtime import exhaustion
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

HUNG_SECONDS = 120.0
# A slow API server can stretch a pass of many requests, and restarting the agent would not help.
_API_HUNG_SECONDS = 600.0
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, _MAX_API_BACKOFF_SECONDS = 0.2, 1.0, 15.0
_RECOVERED_SECONDS = 3.0  # A retry that has run for this long without an error is working.


@dataclass(frozen=True)
class Reconciler:
    """Reconciler describes one loop.

    `reconcile` makes one idempotent pass. It raises to be retried with back-off, and may return
    a number of seconds to be called again sooner than `resync`.
    """

    name: str
    reconcile: Callable[[], float | None]
    resync: float  # The longest time between two passes.
    triggers: Sequence[Signal] = ()
    _: KW_ONLY
    # The wait after a trigger. It folds a burst into one pass, and keeps that pass from competing
    # for the interpreter with the call that caused it.
    debounce: float = 0
    # Triggers that start a pass at once. Two such passes are still `debounce` apart, so that a
    # burst of them is folded too.
    urgent: Sequence[Signal] = ()
    calls_api: bool = False  # Its passes may take longer, and it backs off further.
    last_error: LastError | None = None  # Given if another part reports this loop's failures.


class Task:
    """Task is one loop's state: when its next pass is due, and how its last one went."""

    def __init__(self, reconciler: Reconciler, clock: Clock, *, blocks: bool = False) -> None:
        """A task that `blocks` has one endless pass, as a watch does, so it never looks hung."""
        self.reconciler = reconciler
        self.wake = threading.Event()
        self.hurry = threading.Event()  # Set, with `wake`, by an urgent trigger.
        self.due = -math.inf
        self.failure: Exception | None = None
        self._clock = clock
        self._limit = _API_HUNG_SECONDS if reconciler.calls_api else HUNG_SECONDS
        self._blocks = blocks
        self._last_error = reconciler.last_error or LastError(log, f"{reconciler.name} works again")
        self._started: float | None = None  # The heartbeat: when the present pass began.
        self._failing_since = 0.0
        self._backoff = _FIRST_BACKOFF_SECONDS
        for trigger in reconciler.urgent:
            trigger.connect(self.hurry)
        for trigger in (*reconciler.triggers, *reconciler.urgent):
            trigger.connect(self.wake)

    def run_once(self) -> float:
        """Makes one pass, and returns the seconds until the next one is due."""
        self.hurry.clear()
        self.wake.clear()
        self._started = self._clock.now()
        try:
            sooner = self.reconciler.reconcile()
        except Exception as error:
            delay = self._note_failure(error)
        else:
            delay = self.reconciler.resync if sooner is None else sooner
            self.failure = None
            self._last_error.clear()
        self._started, self.due = None, self._clock.now() + delay
        return delay

    @property
    def hung(self) -> str:
        """Returns why only a restart of the process can help this loop, or ""."""
        started, now, name = self._started, self._clock.now(), self.reconciler.name
        if started is not None and not self._blocks and now - started > self._limit:
            return f"loop {name} has not finished a pass in {now - started:.0f} s"
        crashes = self._is_failing() and _is_bug(self.failure)
        return self.problem if crashes and now - self._failing_since > HUNG_SECONDS else ""

    @property
    def problem(self) -> str:
        """Returns the failure being retried, unless it is an Error, which its owner reports."""
        unexpected = self._is_failing() and not isinstance(self.failure, Error)
        return self._last_error.problem if unexpected else ""

    def _is_failing(self) -> bool:
        started = self._started
        recovered = started is not None and self._clock.now() - started > _RECOVERED_SECONDS
        return self.failure is not None and not (self._blocks and recovered)

    def _note_failure(self, error: Exception) -> float:
        """Logs the failure if it is new, and returns the back-off."""
        if not self._is_failing():
            self._failing_since, self._backoff = self._clock.now(), _FIRST_BACKOFF_SECONDS
        self.failure, name = error, self.reconciler.name
        if isinstance(error, Error):
            self._last_error.set(str(error))
        elif exhaustion.is_ours(error):
            self._last_error.set(f"{name} is held up by {error!r}: raise this process's limits")
        else:
            problem = f"{name} failed with {error!r}, and is retried"
            self._last_error.set(problem, traceback=_is_bug(error))
        ceiling = _MAX_API_BACKOFF_SECONDS if self.reconciler.calls_api else _MAX_BACKOFF_SECONDS
        # The jitter spreads out the nodes of a cluster that all lost the API server together.
        delay = random.uniform(_FIRST_BACKOFF_SECONDS / 4, self._backoff)
        self._backoff = min(2 * self._backoff, ceiling)
        return delay + (error.retry_after if isinstance(error, Error) else 0)


class Runner:
    """Runner gives each loop a thread, because any of them can block. No error ends a loop."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.stopping = threading.Event()
        self._tasks: set[Task] = set()

    def start(self, reconciler: Reconciler) -> None:
        self._launch(Task(reconciler, self.clock), self._repeat)

    def spawn(
        self, name: str, run: Callable[[], None], *, calls_api: bool = False
    ) -> threading.Thread:
        """Calls a function that blocks, such as a watch, until it returns without an error."""
        task = Task(Reconciler(name, run, 0, calls_api=calls_api), self.clock, blocks=True)
        return self._launch(task, self._finish)

    def retry(self, name: str, run: Callable[[], float | None]) -> None:
        """Calls a function in the caller's thread, until it returns without an error."""
        self._finish(Task(Reconciler(name, run, 0), self.clock))

    def hung(self) -> list[str]:
        """Returns what /healthz fails for: a pass that does not end, or a bug that persists."""
        return sorted(filter(None, (task.hung for task in self._tasks.copy())))

    def problems(self) -> list[str]:
        """Returns what /readyz fails for: each loop that is retrying an unexpected error."""
        return sorted(filter(None, (task.problem for task in self._tasks.copy())))

    def stop_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            # The handler may interrupt code that holds the event's lock, so a new thread sets it.
            signal.signal(number, lambda *_: threading.Thread(target=self.stopping.set).start())

    def _launch(self, task: Task, drive: Callable[[Task], None]) -> threading.Thread:
        self._tasks.add(task)
        name = task.reconciler.name
        # A thread that is blocked in the kernel or on a watch must not delay the exit.
        thread = threading.Thread(target=drive, args=[task], name=name, daemon=True)
        # At a pids limit, starting the thread is itself something to retry.
        self.retry(name, thread.start)
        return thread

    def _repeat(self, task: Task) -> None:
        debounce, hurried, hurry_from = task.reconciler.debounce, False, -math.inf
        while not self.stopping.is_set():
            delay = task.run_once()
            if hurried:
                hurried, hurry_from = False, self.clock.now() + debounce
            if task.failure:  # A trigger must not cut the back-off short.
                self.stopping.wait(delay)
            elif task.wake.wait(delay) and (hurried := task.hurry.wait(debounce)):
                self.stopping.wait(max(0, hurry_from - self.clock.now()))

    def _finish(self, task: Task) -> None:
        delay = task.run_once()
        while task.failure and not self.stopping.wait(delay):
            delay = task.run_once()
        self._tasks.discard(task)


def _is_bug(error: Exception | None) -> bool:
    """An Error or an OSError comes from outside the process, and so does a resource limit."""
    return not (error is None or isinstance(error, Error | OSError) or exhaustion.is_ours(error))
