"""A small JSON file that keeps one value across restarts. docs/ledger.md lists these files."""

import contextlib
import fcntl
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from dra_driver.model import Error
from dra_driver.runtime import files
from dra_driver.runtime.exhaustion import raise_if_ours
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

T = TypeVar("T")


class StateFile(Generic[T]):
    """StateFile holds a value in memory. `set` never blocks, and leaves the disk to `sync`.

    `value` is None while the file is absent, damaged or of another version.
    """

    def __init__(self, path: Path, kind: type[T], *, version: int, durable: bool = True) -> None:
        self.path = path
        self.value: T | None = None
        self.unreadable = False  # The file exists, and `value` is None all the same.
        self.changed = Signal()
        self._adapter = TypeAdapter(kind)
        self._version = version
        self._durable = durable
        self._lock = threading.Lock()
        self._wanted = self._stored = b""
        self._identity: object = None

    def set(self, value: T, *, replacing: T | None = None) -> None:
        """With `replacing`, drops the value if `sync` has since loaded another process's."""
        data = self.encode(value)
        with self._lock:
            if replacing is not None and replacing is not self.value:
                return
            self.value, before, self._wanted = value, self._wanted, data
            self.unreadable = False
        if data != before:
            self.changed.send()

    def load(self) -> T | None:
        """Reads the file if another process has written it, and returns the current value."""
        if (identity := files.identity(self.path)) != self._identity:
            value = self._read()
            with self._lock:
                self.value, self._identity = value, identity
                self.unreadable = value is None and identity is not None
                self._wanted = self._stored = b"" if value is None else self.encode(value)
            self.changed.send()
        return self.value

    def sync(self) -> None:
        """Writes the value if it is new. If another process wrote first, its value wins."""
        self.load()
        if self._wanted != self._stored:
            self.update(lambda value: value)

    def update(self, change: Callable[[T | None], T | None]) -> None:
        """Changes the value and writes it at once, with no other process's write in between."""
        try:
            with self._locked():
                old = self.load()
                if (new := change(old)) is not None and new is not old:
                    self.set(new)
                if (data := self._wanted) != self._stored:
                    for leftover in self.path.parent.glob(
                        f"{self.path.name}*{files.STAGED_SUFFIX}"
                    ):
                        leftover.unlink()
                    files.replace(str(self.path), data, durable=self._durable)
                    self._identity, self._stored = files.identity(self.path), data
        except OSError as error:
            raise_if_ours(error)
            raise Error(
                f"cannot write {self.path} ({error.strerror}): check that its disk has space, and "
                "that this user may write there"
            ) from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Shuts out the other agent of a rolling update, and `rdma-dra forget`."""
        directory = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            yield
        finally:
            os.close(directory)

    def encode(self, value: T) -> bytes:
        document = self._adapter.dump_python(value, mode="json", by_alias=True)
        return json.dumps({"version": self._version, **document}, sort_keys=True).encode()

    def _read(self) -> T | None:
        try:
            document = json.loads(self.path.read_bytes())
            if (version := document["version"]) != self._version:
                raise ValueError(f"it has format version {version}, not {self._version}")
            return self._adapter.validate_python(document)
        except (FileNotFoundError, PermissionError):
            return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as e:
            raise_if_ours(e)
            log.warning("cannot read %s, so its content is learned again: %s", self.path, e)
            return None
