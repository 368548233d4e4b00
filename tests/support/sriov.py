"""A stand-in for the kernel's SR-IOV, on a sysfs tree. The lab runs the real one."""

import errno
import itertools
import shutil
from contextlib import nullcontext
from pathlib import Path

from dra_driver.demo.hosts import link, write
from dra_driver.host import sriov
from dra_driver.host.net import netns, vf_settings
from tests.support.hosts import ETHERNET


class Killed(BaseException):
    """Stands in for kill -9, since nothing catches it."""


class Kernel:
    def __init__(self, rig, most=16):
        self.tree, self.steps, self.kill_at, self.makes_at_most = rig.tree, [], None, most
        self.settings, self.bound_with = {}, {}  # by the VF's number
        self.pf_answers = True  # Otherwise a VF's driver makes up a MAC, as igbvf does.
        self.pf = rig.tree.add_nic("pf", "0000:20:00.0", netdev="pf", **ETHERNET)
        write(self.pf.parent, {"sriov_totalvfs": most, "sriov_numvfs": 0})
        write(self.tree.root, {"proc/sys/kernel/random/boot_id": "first"})
        self._bindings, self._instance = itertools.count(), 0
        rig.patch(sriov, "_write", self._write)
        rig.patch(sriov, "instance", lambda _: self._instance * bool(self.count))
        rig.patch(vf_settings, "apply", self._apply)
        rig.patch(vf_settings, "bring_up", self._bring_up)
        rig.patch(netns, "host", lambda _: nullcontext())

    @property
    def count(self):
        return sriov.count(str(self.pf.parent))

    def set_count(self, count):
        for number in range(self.count):
            self._unbind(number)
            (self.pf.parent / f"virtfn{number}").unlink()
            (self.tree.sys / "bus/pci/devices" / self._directory(number).name).unlink()
            shutil.rmtree(self._directory(number))
        self.settings, self._instance = {}, self._instance + 1
        for number in range(min(count, self.makes_at_most)):
            link(self.pf.parent / f"virtfn{number}", self._directory(number))
            self._bind(number)

    def nic(self, number):
        [path] = (self._directory(number) / "infiniband").iterdir()
        return self.tree.nics[path.name]

    def _directory(self, number):
        return self.pf.parent.with_name(f"0000:21:{number // 8:02x}.{number % 8}")

    def _bind(self, number):
        """Each binding gives a new kernel name, which the real kernel may also do."""
        at, name = f"pci0000:20/{self._directory(number).name}", f"vf{next(self._bindings)}"
        nic = self.tree.add_nic(name, at, netdev=f"v{number}", state="DOWN", **ETHERNET)
        given = self.settings.get(number) if self.pf_answers else None
        mac = given[0].value[4:10].hex(":") if given else "02:00:00:00:00:01"
        write(nic.parent / f"net/v{number}", {"flags": "0x1002", "address": mac})
        link(nic.parent / "physfn", self.pf.parent)
        self.bound_with[number] = self.settings.get(number)

    def _unbind(self, number):
        if (driver := self._directory(number) / "driver").is_symlink():
            self.nic(number).remove()
            driver.unlink()

    def _write(self, path, value):
        if self.kill_at is not None and len(self.steps) >= self.kill_at:
            raise Killed  # A killed process runs no `finally`.
        if (name := Path(path).name) == "sriov_numvfs":
            if value and self.count:
                raise OSError(errno.EBUSY, "Device or resource busy")
            self.set_count(value)
        else:
            number = int(value[-4:-2], 16) * 8 + int(value[-1])
            (self._unbind if name == "unbind" else self._bind)(number)
        self._step(f"{name} {value}")

    def _apply(self, _, settings):
        self.settings[int.from_bytes(settings[0].value[:4], "little")] = settings
        self._step("settings")

    def _bring_up(self, netdev, mtu):
        nic = self.nic(int(netdev[1:]))
        write(nic.parent / "net" / netdev, {"flags": "0x1003", "mtu": mtu})
        nic.set_state("ACTIVE")
        self._step(f"up {netdev}")
        return True

    def _step(self, name):
        self.steps.append(name)
        if self.kill_at is not None and len(self.steps) >= self.kill_at:
            raise Killed
