"""File writes that a crash cannot leave half done."""

import contextlib
import os
import random
from collections.abc import Mapping, Sequence

# Runtimes load only .json and .yaml from the CDI directory, so they never see a staged file.
STAGED_SUFFIX = ".tmp"
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def replace(path: str, data: bytes, *, durable: bool, mode: int = 0o600) -> None:
    """With `durable`, the data is on disk before it has its name. Sync the directory after."""
    replace_all({path: data}, durable=durable, mode=mode)


def replace_all(contents: Mapping[str, bytes], *, durable: bool, mode: int = 0o600) -> None:
    """Replaces each path as `replace` does. If a write or a sync fails, no path is replaced."""
    # Two agents overlap in a rolling update, and their process IDs can be the same.
    suffix = f".{random.getrandbits(32):08x}{STAGED_SUFFIX}"
    descriptors: list[int] = []
    try:
        try:
            for path, data in contents.items():
                descriptors.append(os.open(path + suffix, _CREATE, mode))
                _write(descriptors[-1], data)
            if durable:
                _sync(descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        for path in contents:
            os.rename(path + suffix, path)
    except OSError:
        for path in contents:
            with contextlib.suppress(OSError):
                os.unlink(path + suffix)
        raise


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _sync(descriptors: Sequence[int]) -> None:
    # On Linux this advice starts to write a file out. The later files then share the journal
    # commit that the first sync waits for. Each is still synced, so nothing depends on that.
    for descriptor in descriptors[1:]:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    for descriptor in descriptors:
        os.fdatasync(descriptor)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def identity(path: str | os.PathLike[str]) -> tuple[int, int, int] | None:
    """Changes when the file is replaced or written, even if its inode number is reused."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
