"""Reads of sysfs. Any file may be absent, fail on read or hold nonsense, and then reads as empty.

Reads raise only if this process lacks descriptors or memory, which is not a device's fault.
Paths are plain strings here, because pathlib would double the cost of a poll.
"""

import math
import os
import re
import time

from dra_driver.runtime.exhaustion import raise_if_ours

_PAGE = 4096  # A sysfs file holds no more than this.
_LEADING_NUMBER = re.compile(r"-?\d{1,20}(?!\d)")
_DIGITS = re.compile(r"([0-9]+)")
_RETRY_SECONDS = 600.0


class Counters:
    """Counters reads files that ask the firmware, and stops reading one that it refuses.

    Each refusal can put a line in the kernel's log, which health tools take for a failing NIC. A
    file that has worked before is tried again after a while, since a reset also refuses reads.
    """

    def __init__(self) -> None:
        self._worked: set[str] = set()
        self._refused_until: dict[str, float] = {}

    def number(self, path: str) -> int | None:
        if path in self._refused_until and time.monotonic() < self._refused_until[path]:
            return None
        try:
            value = _leading_number(_read(path))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise_if_ours(error)
            pause = _RETRY_SECONDS if path in self._worked else math.inf
            self._refused_until[path] = time.monotonic() + pause
            return None
        self._worked.add(path)
        return value

    def forget(self, directory: str) -> None:
        """Forgets the failed reads of a removed device, since its replacement may answer."""
        for path in [*self._worked, *self._refused_until]:
            if path.startswith(f"{directory}/"):
                self._worked.discard(path)
                self._refused_until.pop(path, None)


def text(path: str) -> str:
    try:
        return _read(path)
    except (OSError, ValueError) as error:  # A name that was read from a file can hold a NUL.
        raise_if_ours(error)
        return ""


def number(path: str) -> int | None:
    """Returns the decimal number that a file starts with, as in "4: ACTIVE"."""
    return _leading_number(text(path))


def modified(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError as error:
        raise_if_ours(error)
        return None


def _read(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _PAGE).decode(errors="replace").strip()
    finally:
        os.close(descriptor)


def _leading_number(content: str) -> int | None:
    found = _LEADING_NUMBER.match(content)
    return int(found[0]) if found else None


def hexadecimal(path: str) -> int | None:
    try:
        return int(text(path), 16)
    except ValueError:
        return None


def names(path: str) -> list[str]:
    """Returns the names in a directory, in no order."""
    try:
        return os.listdir(path)
    except (OSError, ValueError) as error:
        raise_if_ours(error)
        return []


def entries(path: str) -> list[str]:
    """Returns the names in a directory, with mlx5_2 before mlx5_10."""
    return sorted(names(path), key=natural)


def numbered(path: str) -> list[int]:
    """Returns the entries that are numbers, such as ports or table slots."""
    return sorted(int(name) for name in names(path) if name.isdecimal())


def link_name(path: str) -> str:
    """Returns the last part of a link's target, which need not exist."""
    try:
        return os.path.basename(os.readlink(path).rstrip("/"))
    except (OSError, ValueError):
        return ""


def natural(name: str) -> list[str | int]:
    return [int(part) if n % 2 else part for n, part in enumerate(_DIGITS.split(name))]
