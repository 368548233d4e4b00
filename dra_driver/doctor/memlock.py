"""Whether this process may pin the memory that RDMA registers."""

import re
import resource
from collections.abc import Iterator
from pathlib import Path

from dra_driver.doctor import machine
from dra_driver.doctor.findings import Finding, Status, ok

_CAP_IPC_LOCK = 14
_INITIAL_USER_NAMESPACE = ["0", "0", "4294967295"]
_AMPLE_BYTES = 2**30  # a limit this high was chosen by someone, and is no runtime's default
_CURE = (
    "enable NRI in the node's runtime, so that the driver lifts it; or set LimitMEMLOCK=infinity "
    "in the runtime's systemd unit; or run as root with the capability IPC_LOCK"
)


def check() -> Iterator[Finding]:
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    yield judge(soft, hard, exempt=is_exempt(Path("/proc/self")))


def judge(soft: int, hard: int, *, exempt: bool) -> Finding:
    if soft == resource.RLIM_INFINITY:
        return ok("unlimited")
    if exempt:
        return ok(f"the limit is {size(soft)}, but CAP_IPC_LOCK exempts this process")
    return Finding(
        Status.WARNING if soft >= _AMPLE_BYTES else Status.PROBLEM,
        f"the limit is {size(soft)}, so registering more memory (ibv_reg_mr) fails",
        "run `ulimit -l unlimited` before the job" if hard == resource.RLIM_INFINITY else _CURE,
    )


def is_exempt(process: Path) -> bool:
    """The capability counts only outside a user namespace."""
    effective = re.search(r"CapEff:\s*([0-9a-f]+)", machine.read(process / "status"))
    capable = bool(effective and int(effective[1], 16) >> _CAP_IPC_LOCK & 1)
    return capable and machine.read(process / "uid_map").split() in ([], _INITIAL_USER_NAMESPACE)


def size(limit: int) -> str:
    return f"{limit / 2**20:g} MiB" if limit >= 2**20 else f"{limit / 2**10:g} KiB"
