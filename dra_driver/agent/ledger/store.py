"""Who holds which device, through either API: one synced file for each grant."""

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from dra_driver.agent.ledger import format as grant_format
from dra_driver.model import Error, Grant, GrantedDevice, claim_grant_id, device_of, unit_grant_id
from dra_driver.runtime import exhaustion, files
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import Signal

log = logging.getLogger(__name__)

_STAMP_BYTES = 16
UNREADABLE_SECONDS = 60.0  # A file that fails to read for this long counts as damaged.
_FOLLOW_SECONDS = 2.0  # Neither the disk nor the other agent of a rolling update sends a signal.


class Holder(NamedTuple):
    """Holder is a holding together with its grant. It counts against the device's shares."""

    grant: Grant
    granted: GrantedDevice


class Ledger:
    """Ledger keeps every grant on disk. Reads take no lock, and changes go in a `transaction`.

    A file that cannot be read becomes a *doubt*: it is renamed to `<id>.damaged`, and the devices
    that it may have held are refused to others until `put` or `remove` of that id settles it.
    """

    def __init__(self, directory: Path) -> None:
        self.changed = Signal()
        self.disk = LastError(log, "the ledger can be written again")
        self.directory = directory
        self._folder = str(directory / "grants")
        self._grants: dict[str, Grant] = {}
        self._holders: dict[str, tuple[Holder, ...]] = {}
        self._doubts: dict[str, frozenset[str] | None] = {}
        self._unread_since: dict[str, float] = {}
        self._mutex = threading.RLock()
        self._depth = 0
        self._owner = 0
        self._stamp: bytes | None = None
        try:
            Path(self._folder).mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(directory / "serialize.lock", os.O_RDWR | os.O_CREAT, 0o600)
            for created in (directory, directory.parent):
                files.sync_directory(str(created))
        except OSError as error:
            raise Error(
                f"cannot open the ledger in {directory} ({error.strerror}): check that "
                "--kubelet-dir is the kubelet's root directory and is mounted read-write"
            ) from error
        self.refresh()

    def close(self) -> None:
        os.close(self._lock)

    def get(self, grant_id: str) -> Grant | None:
        return self._grants.get(grant_id)

    def grants(self) -> list[Grant]:
        return list(self._grants.values())

    def holders(self, device: str) -> tuple[Holder, ...]:
        """Returns what counts against a device's limit, which adminAccess does not."""
        return self._holders.get(device, ())

    def held(self) -> Mapping[str, tuple[Holder, ...]]:
        return self._holders.copy()

    def doubts(self) -> Mapping[str, frozenset[str] | None]:
        """Returns each damaged grant's id, and the devices that it may hold. None means any."""
        return self._doubts.copy()

    def unread(self) -> set[str]:
        """Returns the doubts whose file may be whole, and is still being tried. None is settled."""
        return set(self._unread_since)

    def doubt(self, device: str, *, besides: str = "") -> str:
        """Returns why it is unsafe to hand out `device`, or ""."""
        for grant_id, devices in self.doubts().items():
            if grant_id != besides and (devices is None or device in devices):
                return (
                    f"{device} may be held by {grant_id}, whose ledger file is damaged. "
                    "It is handed out again once the agent has found that holder or seen it end"
                )
        return ""

    def narrow(self, grant_id: str, devices: frozenset[str]) -> None:
        with self.transaction():
            if self._doubts.get(grant_id, devices) != devices:
                self._doubts[grant_id] = devices
                self.changed.send()

    @property
    def in_transaction(self) -> bool:
        """Returns whether the calling thread holds the ledger's lock."""
        return self._owner == threading.get_ident()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Shuts out other threads, and the other agent of a rolling update. It can be nested."""
        with self._mutex:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._owner = threading.get_ident()
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
                    # Every writer changes the stamp first, so one small read shows whether our
                    # copy is current, however many grants there are.
                    if (stamp := os.pread(self._lock, _STAMP_BYTES, 0)) != self._stamp:
                        self._load()
                        self._stamp = stamp
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self._owner = 0
                    fcntl.flock(self._lock, fcntl.LOCK_UN)

    def put(self, grant: Grant) -> None:
        """Returns once the grant would survive a power cut. It is for callers to check limits."""
        with self._writing(grant.id):
            files.replace(self._path(grant.id), grant_format.encode(grant), durable=True)
            files.sync_directory(self._folder)
            self._index(grant.id, grant)
            self._settle(grant.id)

    def remove(self, grant_id: str) -> None:
        with self.transaction():
            if grant_id not in self._grants and grant_id not in self._doubts:
                return
            with self._writing(grant_id):
                files.remove(self._path(grant_id))
                self._settle(grant_id)
                files.sync_directory(self._folder)
                self._index(grant_id, None)

    def refresh(self) -> None:
        """Takes in another agent's changes, and notices the disk fail or recover."""
        with self.transaction():
            if self._unread_since:
                self._load()
            if self.disk.problem or not _looks_writable(self._folder):
                self._try_disk()

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(_FOLLOW_SECONDS):
            self.refresh()

    def _try_disk(self) -> None:
        before = self.disk.problem
        probe = f"{self._folder}/probe{files.STAGED_SUFFIX}"
        try:
            files.replace(probe, bytes(4096), durable=True)
            files.remove(probe)
            self.disk.clear()
        except OSError as error:
            exhaustion.raise_if_ours(error)
            self.disk.set(self._cannot_write(error))
        if self.disk.problem != before:
            self.changed.send()

    def _cannot_write(self, error: OSError) -> str:
        return (
            f"cannot write the ledger in {self._folder} ({error.strerror}): "
            "free some space on that disk, or remount it read-write"
        )

    @contextlib.contextmanager
    def _writing(self, grant_id: str) -> Iterator[None]:
        with self.transaction():
            if grant_id in self._unread_since:
                raise Error(
                    f"the ledger file of {grant_id} cannot be read just now: check the disk"
                )
            try:
                self._stamp = os.urandom(_STAMP_BYTES)
                os.pwrite(self._lock, self._stamp, 0)
                yield
            except OSError as error:
                self._stamp = None  # the change may be half made, so read the truth next time
                if exhaustion.is_ours(error):
                    raise exhaustion.refusal(error) from error
                self.disk.set(self._cannot_write(error))
                raise Error(self.disk.problem) from error
            finally:
                self.changed.send()

    def _path(self, grant_id: str) -> str:
        return f"{self._folder}/{grant_id}.json"

    def _index(self, grant_id: str, new: Grant | None) -> None:
        old = self._grants.get(grant_id)
        if new:
            self._grants[grant_id] = new
        else:
            self._grants.pop(grant_id, None)
        added = _holders_of(new) if new else []
        for device in {holder.granted.device.name for holder in [*added, *_holders_of(old)]}:
            # One assignment a device, so that a reader never sees it free in between.
            holders = [holder for holder in self.holders(device) if holder.grant is not old]
            holders += [holder for holder in added if holder.granted.device.name == device]
            if holders:
                self._holders[device] = tuple(holders)
            else:
                del self._holders[device]

    def _load(self) -> None:
        grants: dict[str, Grant] = {}
        doubts: dict[str, frozenset[str] | None] = {}
        for path in sorted(Path(self._folder).iterdir()):
            if path.suffix == files.STAGED_SUFFIX:  # writers hold the lock, so its writer is dead
                with contextlib.suppress(OSError):
                    path.unlink()
            elif path.suffix == ".json" and (grant := self._read(path)):
                grants[grant.id] = grant
            elif path.suffix in (".json", ".damaged"):
                doubts[path.stem] = self._doubts.get(path.stem, _suspects(path.stem))
        holders: dict[str, list[Holder]] = {}
        for grant in grants.values():
            for holder in _holders_of(grant):
                holders.setdefault(holder.granted.device.name, []).append(holder)
        self._grants, self._doubts = grants, doubts
        self._unread_since = {i: at for i, at in self._unread_since.items() if i in doubts}
        self._holders = {device: tuple(each) for device, each in holders.items()}
        self.changed.send()

    def _read(self, path: Path) -> Grant | None:
        try:
            grant = grant_format.decode(path.read_bytes())
            if grant.id != path.stem:
                raise ValueError(f"it holds the grant {grant.id}")
        except (OSError, ValueError) as error:
            exhaustion.raise_if_ours(error)
            if isinstance(error, OSError) and self._may_yet_be_read(path, error):
                return None
            self._unread_since.pop(path.stem, None)
            log.error("the ledger file %s is damaged, and is set aside: %s", path, error)
            with contextlib.suppress(OSError):  # on a read-only disk it stays, and stays in doubt
                self._archive(path.with_suffix(".damaged"))
                path.rename(path.with_suffix(".damaged"))
            return None
        return grant

    def _may_yet_be_read(self, path: Path, error: OSError) -> bool:
        if path.stem not in self._unread_since:
            log.warning("cannot read %s (%s), so it is tried again", path, error.strerror)
        since = self._unread_since.setdefault(path.stem, time.monotonic())
        return time.monotonic() - since < UNREADABLE_SECONDS

    def _settle(self, grant_id: str) -> None:
        if grant_id in self._doubts:
            self._archive(Path(self._folder, f"{grant_id}.damaged"))
            del self._doubts[grant_id]
            log.info("%s is settled. Its damaged file is in %s", grant_id, self._archive_folder)

    @property
    def _archive_folder(self) -> Path:
        return self.directory / "damaged"

    def _archive(self, path: Path) -> None:
        if path.exists():
            self._archive_folder.mkdir(mode=0o700, exist_ok=True)
            path.rename(self._archive_folder / f"{path.stem}.{time.time_ns()}.damaged")


def _looks_writable(folder: str) -> bool:
    try:
        status = os.statvfs(folder)
    except OSError:
        return False
    free = status.f_bavail if os.geteuid() else status.f_bfree
    return free > 0 and not status.f_flag & os.ST_RDONLY


def _holders_of(grant: Grant | None) -> list[Holder]:
    return [Holder(grant, each) for each in grant.holdings if not each.admin] if grant else []


def _suspects(grant_id: str) -> frozenset[str] | None:
    unit = grant_id.removeprefix(unit_grant_id(""))
    if unit != grant_id:
        return frozenset([device_of(unit)])
    return None if grant_id.startswith(claim_grant_id("")) else frozenset()
