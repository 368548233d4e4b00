"""rdma_cm's default traffic class: a group's while a NIC is held, and the host's again after."""

import errno
import threading
from collections.abc import Mapping
from pathlib import Path

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.state_files import ChangedClass, ChangedClasses
from dra_driver.host.net import rdma_cm
from dra_driver.model import Device, Error
from dra_driver.runtime.state_file import StateFile


class TrafficClasses:
    """TrafficClasses stores the host's value before it changes it, for whichever agent is next."""

    def __init__(
        self, host_root: Path, ledger: Ledger, file: StateFile[ChangedClasses], boot: str
    ) -> None:
        self._root = host_root
        self._ledger = ledger
        self._file = file
        self._boot = boot
        self._lock = threading.Lock()

    def set(self, device: Device, traffic_class: int) -> None:
        """Sets the class for the whole port. The ledger must already have the holder's grant."""
        name, port = device.kernel_name, device.port
        try:
            with self._lock, rdma_cm.default_class(self._root, name, port) as path:
                if (now := int(path.read_text())) == traffic_class:
                    return
                changed = self._changed()
                last = changed.get(device.name)
                # Any value but ours is the host's latest.
                before = last.before if last and now in last.given else now
                given = (traffic_class,) if now == before else (now, traffic_class)
                self._store({**changed, device.name: ChangedClass(name, port, before, given)})
                path.write_text(str(traffic_class))
        except OSError as error:
            raise Error(
                f"cannot give rdma_cm the trafficClass of {device.label} ({error.strerror}): on "
                "the node, run `modprobe rdma_cm` and `mount -t configfs none /sys/kernel/config`, "
                "and restart the agent"
            ) from error

    def restore_unused(self) -> None:
        """Puts the host's value back on each NIC whose last holder with a class has gone."""
        with self._lock:
            if self._ledger.damaged():  # A damaged grant may hold any of them.
                return
            holdings = (each for grant in self._ledger.grants() for each in grant.holdings)
            held = {each.device.name for each in holdings if each.traffic_class is not None}
            errors = []
            for device, change in self._changed().items():
                if device not in held:
                    try:
                        self._restore(change)
                    except Error as error:
                        errors.append(error)
                    else:
                        self._store({k: v for k, v in self._changed().items() if k != device})
            if errors:
                raise errors[0]

    def _restore(self, change: ChangedClass) -> None:
        try:
            with rdma_cm.default_class(self._root, change.kernel_name, change.port) as path:
                if int(path.read_text()) in change.given:  # Otherwise the host has set its own.
                    path.write_text(str(change.before))
        except OSError as error:
            if error.errno not in (errno.ENODEV, errno.ENOENT):  # The value left with its device.
                raise Error(
                    f"cannot put back rdma_cm's traffic class on {change.kernel_name} "
                    f"({error.strerror}): check that /sys/kernel/config is mounted read-write"
                ) from error

    def _changed(self) -> Mapping[str, ChangedClass]:
        stored = self._file.load()
        return stored.devices if stored and stored.boot == self._boot else {}

    def _store(self, devices: Mapping[str, ChangedClass]) -> None:
        self._file.set(ChangedClasses(self._boot, devices))
        self._file.sync()
