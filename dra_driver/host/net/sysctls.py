"""A netdev's own sysctls, which a move resets. /proc/sys/net shows the calling thread's namespace.

A key is a path with the netdev's name left out, such as `ipv4/conf/rp_filter`.
"""

from collections.abc import Mapping
from pathlib import Path

from dra_driver.runtime.exhaustion import raise_if_ours

_FOLDERS = ("ipv4/conf", "ipv4/neigh", "ipv6/conf", "ipv6/neigh")
# The first cannot be written, and the others are older spellings of another setting.
_SKIPPED = ("mc_forwarding", "base_reachable_time", "retrans_time", "unres_qlen")


def read(netdev: str) -> dict[str, str]:
    return {
        f"{folder}/{path.name}": value
        for folder in _FOLDERS
        for path in sorted(Path("/proc/sys/net", folder, netdev).glob("*"))
        if path.name not in _SKIPPED and (value := _value(path))
    }


def defaults() -> dict[str, str]:
    """Only the first namespace has defaults for neighbours, so those of `lo` stand in."""
    return read("lo") | read("default")


def write(netdev: str, settings: Mapping[str, str]) -> list[str]:
    """Writes those that differ, and returns the keys that the kernel refused."""
    refused = []
    for key, value in settings.items():
        folder, _, name = key.rpartition("/")
        path = Path("/proc/sys/net", folder, netdev, name)
        try:
            if _value(path) != value:
                path.write_text(value)
        except OSError as error:
            raise_if_ours(error)
            refused.append(key)
    return refused


def _value(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError as error:  # `stable_secret` cannot be read until it has been set.
        raise_if_ours(error)
        return ""
