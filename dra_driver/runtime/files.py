"""File writes that a crash cannot leave half done."""

import contextlib
import os

# Runtimes load only .json and .yaml from the CDI directory, so they never see a staged file.
STAGED_SUFFIX = ".tmp"


def replace(path: str, data: bytes, *, durable: bool, mode: int = 0o600) -> None:
    """With `durable`, the data is on disk before it has its name. Sync the directory after."""
    # Two agents overlap in a rolling update, and their process IDs can be the same.
    staged = f"{path}.{os.urandom(4).hex()}{STAGED_SUFFIX}"
    try:
        descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            if durable:
                os.fdatasync(descriptor)
        finally:
            os.close(descriptor)
        os.rename(staged, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(staged)
        raise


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
