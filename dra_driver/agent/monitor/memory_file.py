"""The node's memory of its NICs, kept in step with its file."""

import logging
from pathlib import Path

from dra_driver.agent.ledger.store import Ledger
from dra_driver.host import nic_history
from dra_driver.host.nic_history import NodeHistory
from dra_driver.runtime import files
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)


class MemoryFile:
    """MemoryFile writes only what is new, and follows `rdma-dra forget` and a second agent."""

    def __init__(self, ledger: Ledger) -> None:
        self.memory = NodeHistory()
        self._ledger = ledger
        self._path: Path = ledger.directory / nic_history.FILE_NAME
        self._identity: object = self
        self._saved = b""
        self._condition = LastError(log, "the node's NICs can be recorded again")

    def reload(self, host: str) -> bool:
        """Returns whether someone else has changed the file."""
        if (identity := files.identity(self._path)) == self._identity:
            return False
        self.memory = nic_history.load(self._path, host)
        self._identity, self._saved = identity, self.memory.encode()
        return True

    def save(self) -> None:
        """Never raises, because a full disk must not keep a dead link in the slice."""
        if (data := self.memory.encode()) == self._saved:
            return
        try:
            with self._ledger.transaction():
                if files.identity(self._path) != self._identity:
                    return  # The next poll reads theirs, and learns our news again.
                files.replace(str(self._path), data, durable=True)
                self._identity, self._saved = files.identity(self._path), data
            self._condition.clear()
        except OSError as error:
            self._condition.set(f"cannot record the node's NICs in {self._path}: {error.strerror}")
