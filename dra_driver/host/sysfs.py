"""Reads of sysfs that never raise. Any file may be absent, fail on read, or hold nonsense.

Paths are plain strings here: pathlib would double the cost of a poll.
"""

import os
import re

_PAGE = 4096  # the most that a sysfs file holds
_LEADING_NUMBER = re.compile(r"-?\d{1,20}(?!\d)")


def text(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _PAGE).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except (OSError, ValueError):  # ValueError: a NUL in a name that was itself read from a file
        return ""


def number(path: str) -> int | None:
    """Returns the decimal number that a file starts with, as in "4: ACTIVE"."""
    found = _LEADING_NUMBER.match(text(path))
    return int(found[0]) if found else None


def hexadecimal(path: str) -> int | None:
    try:
        return int(text(path), 16)
    except ValueError:
        return None


def entries(path: str) -> list[str]:
    """Returns the names in a directory, with mlx5_2 before mlx5_10."""
    try:
        return sorted(os.listdir(path), key=natural)
    except (OSError, ValueError):
        return []


def numbered(path: str) -> list[int]:
    """Returns the entries that are numbers, such as ports or table slots."""
    try:
        return sorted(int(name) for name in os.listdir(path) if name.isdecimal())
    except OSError:
        return []


def link_name(path: str) -> str:
    """Returns the last part of a link's target, which need not exist."""
    try:
        return os.path.basename(os.readlink(path).rstrip("/"))
    except (OSError, ValueError):
        return ""


def natural(name: str) -> list[str | int]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]
