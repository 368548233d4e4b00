"""The traffic class that the kernel's connection manager gives connections that ask for none."""

import contextlib
from pathlib import Path

from dra_driver.model import Device, Error


def set_traffic_class(host_root: Path, device: Device, traffic_class: int) -> None:
    """Sets the class for the whole port. A driver reload or a move of the device resets it to 0."""
    directory = host_root / "sys/kernel/config/rdma_cm" / device.kernel_name
    port = directory / f"ports/{device.port}"
    try:
        directory.mkdir(exist_ok=True)
        (port / "default_roce_tos").write_text(str(traffic_class))
    except OSError as error:
        raise Error(
            f"cannot give rdma_cm the trafficClass of {device.label} ({error.strerror}): on the "
            "node, run `modprobe rdma_cm` and `mount -t configfs none /sys/kernel/config`, and "
            "restart the agent"
        ) from error
    finally:
        # The value stays. The directory would keep the module from being unloaded.
        with contextlib.suppress(OSError):
            directory.rmdir()
