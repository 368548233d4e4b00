"""Which of two overlapping agents is the active one.

During a rolling update both prepare claims, under the ledger's lock. Only one may publish and
register extended resources, or each would undo the other's work.
"""

import fcntl
from pathlib import Path


class Turn:
    """Held until the process ends, however it ends."""

    def __init__(self, directory: Path) -> None:
        self._file = (directory / "active.lock").open("a")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.ours = True
        except BlockingIOError:
            self.ours = False

    def wait(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.ours = True
