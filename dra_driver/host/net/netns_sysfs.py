"""Sysfs as another network namespace sees it, with the netdevs and RDMA devices that it holds."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from dra_driver.host.net import netns

_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432  # The same on amd64 and arm64, since Linux 5.2.
_CLOEXEC, _CMD_CREATE, _READ_ONLY = 1, 6, 1
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def mounted(namespace: str) -> Iterator[str]:
    """Returns a path that stands for /sys in the namespace, for any thread of this process.

    The mount is attached nowhere. It does not keep the namespace alive, and shows none of its
    devices once that has ended.
    """
    with netns.entered(namespace):
        context = _call(_FSOPEN, b"sysfs", _CLOEXEC)
    try:
        _call(_FSCONFIG, context, _CMD_CREATE, None, None, 0)
        mount = _call(_FSMOUNT, context, _CLOEXEC, _READ_ONLY)
    finally:
        os.close(context)  # Unlike the mount, the context does keep the namespace alive.
    try:
        yield f"/proc/self/fd/{mount}"
    finally:
        os.close(mount)


def _call(*arguments: int | bytes | None) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot mount sysfs in the network namespace: {os.strerror(code)}")
    return result
