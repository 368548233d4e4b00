"""Network namespaces, entered one thread at a time.

A socket stays in the namespace that it was opened in, and a new thread starts in its parent's.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from dra_driver.runtime.exhaustion import raise_if_ours

_CLONE_NEWNET = 0x40000000
_CURRENT = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def host(host_root: Path) -> AbstractContextManager[None]:
    """Puts the calling thread in the host's namespace, if `host_root` shows one."""
    path = _host_path(host_root)
    return entered(path) if path else nullcontext()


@contextmanager
def host_if_allowed(host_root: Path) -> Iterator[None]:
    """Does as `host` does, but stays where it is if this process lacks the privilege."""
    with ExitStack() as stack:
        with suppress(PermissionError):
            stack.enter_context(host(host_root))
        yield


@contextmanager
def entered(path: str) -> Iterator[None]:
    """Puts the calling thread in the namespace at `path`."""
    if os.path.samefile(path, _CURRENT):  # already there, so no privilege is needed
        yield
        return
    with opened(_CURRENT) as home:
        with opened(path) as target:
            _setns(target, path)
        try:
            yield
        finally:
            _setns(home, _CURRENT)


@contextmanager
def opened(path: str) -> Iterator[int]:
    """Returns a descriptor, which is how netlink names a namespace.

    It keeps the namespace alive.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def opened_host(host_root: Path) -> AbstractContextManager[int]:
    """Returns a descriptor of the host's namespace. Call it from outside any pod's."""
    return opened(_host_path(host_root) or _CURRENT)


def has_host(host_root: Path) -> bool:
    """Returns False for a sample or a captured tree, whose netdevs are not this machine's."""
    return host_root == Path("/") or _host_path(host_root) is not None


def is_host(host_root: Path, path: str) -> bool:
    try:
        return os.path.samefile(path, _host_path(host_root) or _CURRENT)
    except OSError:  # the namespace has just ended, so it is not the host's
        return False


def find(host_root: Path, path: str) -> str | None:
    """Returns where this process can open the host's namespace at `path`, unless it is gone."""
    if path.startswith("/proc/"):
        candidates = [f"{host_root}{path}"]
    else:  # the second serves runtimes that keep their namespaces outside /var/run/netns
        candidates = [path, f"{host_root}/proc/1/root{path}"]
    return next(filter(is_namespace, candidates), None)


def others(host_root: Path) -> list[str]:
    """Returns a path to each namespace but the host's that a process or a mount keeps alive."""
    proc = str(host_root / "proc")
    paths = [*_mounted("/proc/self"), *(f"{proc}/1/root{path}" for path in _mounted(f"{proc}/1"))]
    paths += [f"{proc}/{name}/ns/net" for name in os.listdir(proc) if name.isdecimal()]
    found: dict[int, str] = {}
    for path in filter(is_namespace, paths):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # It has just ended.
            found.setdefault(os.stat(path).st_ino, path)
    found.pop(os.stat(_host_path(host_root) or _CURRENT).st_ino, None)
    return list(found.values())


def _mounted(process: str) -> list[str]:
    try:
        rows = Path(process, "mountinfo").read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return []
    return [row[4] for row in map(str.split, rows) if row[3].startswith("net:[")]


def is_namespace(path: str) -> bool:
    # An unmounted namespace can leave an ordinary file behind.
    try:
        return os.stat(path).st_dev == os.stat(_CURRENT).st_dev
    except OSError as error:
        raise_if_ours(error)
        return False


def _host_path(host_root: Path) -> str | None:
    path = f"{host_root}/proc/1/ns/net"
    return path if host_root != Path("/") and is_namespace(path) else None


def _setns(descriptor: int, path: str) -> None:
    if _libc.setns(descriptor, _CLONE_NEWNET):  # os.setns needs Python 3.12
        code = ctypes.get_errno()
        raise OSError(code, f"cannot enter the network namespace: {os.strerror(code)}", path)
