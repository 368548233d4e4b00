"""Which of the host's processes belong to a pod, and which have an RDMA device open."""

import os
from pathlib import Path
from typing import NamedTuple

from dra_driver.host.net import netns

_GONE = (FileNotFoundError, ProcessLookupError)
_STOPPED = ("T", "t")  # by a signal, and by a debugger


class Process(NamedTuple):
    """Process is one process of the host, other than the agent and its children."""

    directory: str
    cgroups: str
    uverbs: frozenset[str] = frozenset()  # The names of the uverbs nodes that it has open.
    stopped: bool = False  # Read only if it has one open.
    readable: bool = True  # False if its open files may not be listed.


def is_in_pod(cgroups: str, uid: str) -> bool:
    """The kubelet names a pod's cgroup after its UID. systemd's names have "_" for "-"."""
    return f"pod{uid}" in cgroups.replace("_", "-")


def cgroups_of(pid: int) -> str | None:
    """Takes an ID in this process's own PID namespace, as netlink gives. None if it has ended."""
    try:
        return _read(f"/proc/{pid}/cgroup")
    except _GONE:
        return None


def scan(host_root: Path) -> list[Process]:
    """Needs the host's /proc to be mounted, but not the host's PID namespace."""
    proc, own, found = host_root / "proc", cgroups_of(os.getpid()), []
    for pid in filter(str.isdecimal, os.listdir(proc)):
        try:
            if (cgroups := _read(f"{proc}/{pid}/cgroup")) != own:
                found.append(_process(f"{proc}/{pid}", cgroups))
        except _GONE:
            continue
    return found


def is_on_host_network(host_root: Path, process: Process) -> bool:
    return netns.is_host(host_root, f"{process.directory}/ns/net")


def _process(directory: str, cgroups: str) -> Process:
    try:
        names = {_file_name(f"{directory}/fd/{fd}") for fd in os.listdir(f"{directory}/fd")}
    except PermissionError:
        return Process(directory, cgroups, readable=False)
    if not (uverbs := frozenset(name for name in names if name.startswith("uverbs"))):
        return Process(directory, cgroups)
    # The state follows the program's name, which may itself contain a parenthesis.
    state = _read(f"{directory}/stat").rpartition(")")[2].strip()[:1]
    return Process(directory, cgroups, uverbs, state in _STOPPED)


def _file_name(link: str) -> str:
    """Returns the name of a file in /dev/infiniband, or "".

    It reads only the link, since a stat of the file could hang on a network file system.
    """
    try:
        target = os.readlink(link)
    except _GONE:
        return ""
    return target.partition("/dev/infiniband/")[2].removesuffix(" (deleted)")


def _read(path: str) -> str:
    return Path(path).read_text(errors="replace")
