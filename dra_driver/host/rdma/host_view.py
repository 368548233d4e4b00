"""Shows a child process the host's devices at the paths that rdma-core has compiled in."""

import ctypes
import os
from contextlib import AbstractContextManager
from pathlib import Path

from dra_driver.host.net import netns

_CLONE_NEWNS = 0x20000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000


def entered(root: Path) -> AbstractContextManager[None]:
    """Call this before any thread starts. The mounts are this process's own, and end with it.

    A container's own /dev has only the devices that existed when it started.
    """
    if root != Path("/") and os.path.isdir(f"{root}/sys/kernel"):
        libc = ctypes.CDLL(None, use_errno=True)

        def mount(source: str, target: str, flags: int) -> int:
            result: int = libc.mount(source.encode(), target.encode(), None, flags | _MS_REC, None)
            return result

        if (
            libc.unshare(_CLONE_NEWNS)
            or mount("none", "/", _MS_SLAVE)
            or mount(f"{root}/dev", "/dev", _MS_BIND)
            or mount(f"{root}/sys", "/sys", _MS_BIND)
        ):
            code = ctypes.get_errno()
            raise OSError(code, f"the agent is not privileged ({os.strerror(code)})")
    return netns.host(root)
