"""Where the lab keeps its files, and the locks and stamps that guard them."""

import fcntl
import hashlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dra_driver.demo import binaries

DIRECTORY = binaries.cache_directory() / "lab"
PROJECT = Path(__file__).resolve().parents[3]
GUEST_FILES = Path(__file__).resolve().with_name("guest")


def say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


@contextmanager
def step(what: str) -> Iterator[None]:
    say(f"{what} ...")
    start = time.monotonic()
    yield
    say(f"{what}: {time.monotonic() - start:.0f} s")


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Waits for a lock, which the kernel releases however its holder ends."""
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (DIRECTORY / f"{name}.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for the holder of {file.name}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_locked(name: str) -> bool:
    try:
        with (DIRECTORY / f"{name}.lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def cached(name: str, inputs: list[str | Path], fill: Callable[[Path], None]) -> Path:
    """A directory that `fill` makes anew when `inputs` change. A path stands for its content."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
    directory = DIRECTORY / name
    stamp = directory / "stamp"
    if not stamp.exists() or stamp.read_text() != digest.hexdigest():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        with step(f"building {name}"):
            fill(directory)
        stamp.write_text(digest.hexdigest())
    return directory
