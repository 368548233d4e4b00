"""Which of two overlapping agents is the active one.

During a rolling update both prepare claims, under the ledger's lock. Only one may publish and
register extended resources, or each would undo the other's work.
"""

import contextlib
import fcntl
from pathlib import Path


class ActiveLock:
    """ActiveLock makes its holder the active agent until that process ends, however it ends."""

    def __init__(self, directory: Path) -> None:
        self.held = False
        self._file = (directory / "active.lock").open("a")

    def try_acquire(self) -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.held = True

    def wait(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.held = True
