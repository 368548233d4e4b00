"""The traffic class that the kernel's connection manager gives connections that ask for none."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def default_class(host_root: Path, kernel_name: str, port: int) -> Iterator[Path]:
    """Returns the file with a port's class. A driver reload or a move of the device resets it."""
    directory = host_root / "sys/kernel/config/rdma_cm" / kernel_name
    directory.mkdir(exist_ok=True)
    try:
        yield directory / f"ports/{port}/default_roce_tos"
    finally:
        # The value stays. The directory would keep the module from being unloaded.
        with contextlib.suppress(OSError):
            directory.rmdir()
