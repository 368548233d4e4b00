"""The ledger on disk: one synced file for each grant. Only the allocator may import this module."""

import contextlib
import fcntl
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from dra_driver.agent.ledger import format as grant_format
from dra_driver.agent.ledger.ledger import DamagedGrant, Holder, Ledger
from dra_driver.model import Error, Grant, claim_grant_id, device_of, unit_grant_id
from dra_driver.runtime import exhaustion, files
from dra_driver.runtime.clock import Clock

log = logging.getLogger(__name__)

_STAMP_BYTES = 16
UNREADABLE_SECONDS = 60.0  # A file that fails to read for this long counts as damaged.


class LedgerStore(Ledger):
    """LedgerStore adds the writes, each of which runs in a `transaction`.

    A file that cannot be read is renamed to `<id>.damaged`. Its grant counts as damaged until a
    `put` or `remove` of that ID repairs it. A grant with a moved netdev is also kept in `copies`,
    since nothing else could tell what that netdev had on the host.
    """

    def __init__(self, directory: Path, clock: Clock) -> None:
        super().__init__(clock)
        self._folder = str(directory / "grants")
        self._copy_folder = directory / "copies"
        self._archive_folder = directory / "damaged"
        self._unread_since: dict[str, float] = {}
        self._mutex = threading.Lock()
        self._owner = 0
        self._stamp: bytes | None = None
        try:
            Path(self._folder).mkdir(mode=0o700, parents=True, exist_ok=True)
            self._copy_folder.mkdir(mode=0o700, exist_ok=True)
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

    def restrict(self, grant_id: str, devices: frozenset[str]) -> None:
        """Notes that a damaged grant can hold only these devices."""
        with self.transaction():
            if damaged := self._damaged.get(grant_id):
                self._damaged[grant_id] = damaged._replace(devices=devices)

    @property
    def in_transaction(self) -> bool:
        """Returns whether the calling thread holds the ledger's lock."""
        return self._owner == threading.get_ident()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Shuts out other threads, and the other agent of a rolling update. It can be nested."""
        if self.in_transaction:
            yield
            return
        with self._mutex:
            self._owner, self._busy_since = threading.get_ident(), self._clock.now()
            health = self._disk.problem, self.damaged()
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                self._busy_since = self._clock.now()
                # Every writer changes the stamp first, so one small read shows whether our copy
                # is current, however many grants there are.
                if (stamp := os.pread(self._lock, _STAMP_BYTES, 0)) != self._stamp:
                    self._load()
                    self._stamp = stamp
                yield
            finally:
                self._owner, self._busy_since = 0, None
                fcntl.flock(self._lock, fcntl.LOCK_UN)
                if health != (self._disk.problem, self._damaged):
                    self.health_changed.send()

    def check_writable(self, grant_id: str) -> None:
        """Raises Error while the grant's file fails to read, since it may still be whole."""
        if grant_id in self._unread_since:
            raise Error(f"the ledger file of {grant_id} cannot be read just now: check the disk")

    def put(self, *grants: Grant) -> None:
        """Returns once the grants would survive a power cut. They share one directory sync."""
        with self._writing(*(grant.id for grant in grants)):
            encoded = {grant.id: grant_format.encode(grant) for grant in grants}
            copied = [grant.id for grant in grants if _needs_copy(grant)]
            try:
                files.replace_all({self._copy_path(i): encoded[i] for i in copied}, durable=True)
                files.replace_all({self._path(i): encoded[i] for i in encoded}, durable=True)
                files.sync_directory(self._folder)
            except OSError:
                # A new file that stayed would pass for a synced grant when the kubelet asks again.
                for grant_id in encoded.keys() - self._grants.keys() - self._damaged.keys():
                    with contextlib.suppress(OSError):
                        files.remove(self._path(grant_id))
                raise
            for grant in grants:
                if grant.id not in copied:
                    files.remove(self._copy_path(grant.id))
                self._index(grant.id, grant)
                self._repair(grant.id)

    def remove(self, grant_id: str) -> None:
        with self.transaction():
            if grant_id not in self._grants and grant_id not in self._damaged:
                return
            with self._writing(grant_id):
                files.remove(self._copy_path(grant_id))
                files.remove(self._path(grant_id))
                self._repair(grant_id)
                files.sync_directory(self._folder)
                self._index(grant_id, None)

    def refresh(self) -> None:
        """Takes in another agent's changes, and notices the disk fail or recover."""
        with self.transaction():
            if self._unread_since:
                self._load()
            if self._disk.problem or not _looks_writable(self._folder):
                self._test_disk()

    def _test_disk(self) -> None:
        path = f"{self._folder}/test{files.STAGED_SUFFIX}"
        try:
            files.replace(path, bytes(4096), durable=True)
            files.remove(path)
            self._disk.clear()
        except OSError as error:
            exhaustion.raise_if_ours(error)
            self._disk.set(self._cannot_write(error))

    def _cannot_write(self, error: OSError) -> str:
        return (
            f"cannot write the ledger in {self._folder} ({error.strerror}): "
            "free some space on that disk, or remount it read-write"
        )

    @contextlib.contextmanager
    def _writing(self, *grant_ids: str) -> Iterator[None]:
        with self.transaction():
            for grant_id in grant_ids:
                self.check_writable(grant_id)
            try:
                self._stamp = os.urandom(_STAMP_BYTES)
                os.pwrite(self._lock, self._stamp, 0)
                yield
            except OSError as error:
                self._stamp = None  # The change may be half made, so the files are read again.
                if exhaustion.is_ours(error):
                    raise exhaustion.refusal(error) from error
                self._disk.set(self._cannot_write(error))
                raise Error(self._disk.problem) from error
            finally:
                self._busy_since = self._clock.now()
                self.changed.send()

    def _path(self, grant_id: str) -> str:
        return f"{self._folder}/{grant_id}.json"

    def _copy_path(self, grant_id: str) -> str:
        return f"{self._copy_folder}/{grant_id}.json"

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
        damaged: dict[str, DamagedGrant] = {}
        for path in sorted(Path(self._folder).iterdir()):
            if path.suffix == files.STAGED_SUFFIX:  # Its writer has died, as we hold the lock.
                with contextlib.suppress(OSError):
                    path.unlink()
            elif path.suffix == ".json" and (grant := self._read(path)):
                grants[grant.id] = grant
            elif path.suffix in (".json", ".damaged"):
                known = self._damaged.get(path.stem)
                devices = known.devices if known else _devices_by_name(path.stem)
                damaged[path.stem] = DamagedGrant(devices, path.stem in self._unread_since)
        wanted = {*damaged, *(grant.id for grant in grants.values() if _needs_copy(grant))}
        with contextlib.suppress(OSError):  # A crash or a rollback can leave a copy behind.
            for path in self._copy_folder.iterdir():
                if path.stem not in wanted:
                    path.unlink()
        with contextlib.suppress(OSError):  # A writer may have died between its rename and sync.
            files.sync_directory(self._folder)
        holders: dict[str, list[Holder]] = {}
        for grant in grants.values():
            for holder in _holders_of(grant):
                holders.setdefault(holder.granted.device.name, []).append(holder)
        self._grants, self._damaged = grants, damaged
        self._unread_since = {i: at for i, at in self._unread_since.items() if i in damaged}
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
            with contextlib.suppress(OSError):  # On a read-only disk the file keeps its name.
                self._archive(path.with_suffix(".damaged"))
                if copy := self._from_copy(path):
                    return copy
                path.rename(path.with_suffix(".damaged"))
            return None
        return grant

    def _from_copy(self, path: Path) -> Grant | None:
        """Puts the grant's copy in place of its damaged file, if there is a whole one."""
        try:
            data = Path(self._copy_path(path.stem)).read_bytes()
            grant = grant_format.decode(data)
            self._archive_folder.mkdir(mode=0o700, exist_ok=True)
            os.link(path, self._archive_folder / f"{path.stem}.{time.time_ns()}.damaged")
            files.replace(str(path), data, durable=True)
        except (OSError, ValueError):
            return None
        log.info("%s is repaired from its copy", grant.id)
        return grant

    def _may_yet_be_read(self, path: Path, error: OSError) -> bool:
        if path.stem not in self._unread_since:
            log.warning("cannot read %s (%s), so it is tried again", path, error.strerror)
        since = self._unread_since.setdefault(path.stem, self._clock.now())
        return self._clock.now() - since < UNREADABLE_SECONDS

    def _repair(self, grant_id: str) -> None:
        if grant_id in self._damaged:
            self._archive(Path(self._folder, f"{grant_id}.damaged"))
            del self._damaged[grant_id]
            log.info("%s is repaired. Its damaged file is in %s", grant_id, self._archive_folder)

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


def _needs_copy(grant: Grant) -> bool:
    attachments = (each.attachment for each in grant.holdings)
    return any(each and (each.saved or each.ipoib) for each in attachments)


def _holders_of(grant: Grant | None) -> list[Holder]:
    return [Holder(grant, each) for each in grant.holdings if not each.admin] if grant else []


def _devices_by_name(grant_id: str) -> frozenset[str] | None:
    """Returns the devices that a grant may hold, going by its file's name alone."""
    unit = grant_id.removeprefix(unit_grant_id(""))
    if unit != grant_id:
        return frozenset([device_of(unit)])
    return None if grant_id.startswith(claim_grant_id("")) else frozenset()
