"""The host's processes, files and sockets, seen from the host itself or from the agent's pod."""

import glob
import os
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath

from dra_driver.host import sysfs

_MAX_LINKS = 40  # the kernel's own limit


@dataclass(frozen=True)
class Process:
    """Process is one process of the host, as its /proc shows it."""

    directory: Path
    arguments: tuple[str, ...]

    def flag(self, *names: str) -> str | None:
        """Returns the last value given, as `--name value` or `--name=value`."""
        value = None
        for argument, following in pairwise((*self.arguments, "")):
            name, equals, attached = argument.partition("=")
            if name.startswith("-") and name.lstrip("-") in names:
                value = attached if equals else following
        return value

    def memlock(self) -> str:
        """Returns the soft limit in bytes, "unlimited", or "" if unreadable."""
        found = re.search(r"Max locked memory +(\d+|unlimited)", read(self.directory / "limits"))
        return found[1] if found else ""

    def started_at(self) -> float | None:
        boot = re.search(r"^btime (\d+)", read(self.directory.parent / "stat"), re.MULTILINE)
        fields = read(self.directory / "stat").rpartition(")")[2].split()
        if not boot or len(fields) < 20 or not fields[19].isdecimal():
            return None
        return int(boot[1]) + int(fields[19]) / os.sysconf("SC_CLK_TCK")


class Machine:
    """Machine finds the host's files and processes, and gives nothing for what it cannot read."""

    def __init__(self, root: Path) -> None:
        self._proc = root / "proc"
        # The agent's pod mounts none of the host's own files, but PID 1's root leads to them.
        self.through_init = root != Path("/") and os.access(self._proc / "1/root", os.X_OK)
        self._top = self._proc / "1/root" if self.through_init else root

    @property
    def shows_files(self) -> bool:
        return os.access(self.path("/etc"), os.X_OK)

    def processes(self, program: str) -> list[Process]:
        """Leaves out processes in a container's PID namespace, such as a nested cluster's."""
        found = []
        for pid in sysfs.numbered(str(self._proc)):
            directory = self._proc / str(pid)
            first, *rest = read(directory / "cmdline").rstrip("\0").split("\0")
            if PurePosixPath(first.strip()).name == program and not re.search(
                r"^NSpid:\t\d+\t\d", read(directory / "status"), re.MULTILINE
            ):
                found.append(Process(directory, tuple(rest)))
        return found

    def path(self, name: str | Path) -> Path:
        """Returns where the host's file of that name is from here.

        The kernel would follow an absolute link, such as /var/run, from our root and not from
        the host's.
        """
        done: list[str] = []
        left, links = str(name).split("/"), 0
        while left:
            part = left.pop(0)
            if part == "..":
                del done[-1:]
            elif links < _MAX_LINKS and (target := _target(self._top.joinpath(*done), part)):
                done = [] if target.startswith("/") else done
                left, links = target.split("/") + left, links + 1
            elif part not in ("", "."):
                done.append(part)
        return self._top.joinpath(*done)

    def matches(self, pattern: str) -> list[str]:
        """Returns the host's names for the files that an absolute glob matches."""
        fixed = pattern.partition("*")[0].rpartition("/")[0]
        found = glob.glob(pattern[len(fixed) + 1 :], root_dir=self.path(fixed))  # noqa: PTH207
        return sorted(f"{fixed}/{name}" for name in found)

    def is_same(self, theirs: str, ours: Path) -> bool:
        """Returns whether a host path is what we know as `ours`, by name or by a mount."""
        try:
            return self.path(theirs).samefile(ours)
        except OSError:
            # In a pod, a mount of the same name may come from anywhere on the host.
            mounted = self.through_init and os.access(ours, os.F_OK)
            return not mounted and self.path(theirs) == self.path(ours)


def read(path: Path) -> str:
    """Returns all of a file in proc/, which can be longer than a sysfs file.

    Empty if unreadable.
    """
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _target(directory: Path, name: str) -> str:
    try:
        return "" if name in ("", ".") else str((directory / name).readlink())
    except (OSError, ValueError):
        return ""
