"""Why a PF cannot have the VFs that its group asks for. Each message reads "cause: cure"."""

import errno

from dra_driver.host import sriov
from dra_driver.model import DeviceState

_FIRMWARE = "with `mstconfig set SRIOV_EN=1 NUM_OF_VFS={}` on NVIDIA's NICs, and reboot"
_CURES = {
    errno.ENOMEM: "turn on SR-IOV and 64-bit decoding in the BIOS, or boot with pci=realloc",
    errno.ENOENT: "load a driver for the PF that supports SR-IOV",
}


def before(pf: DeviceState, directory: str, count: int) -> str:
    """`directory` is the PF's in sysfs."""
    device, most = pf.device, sriov.most(directory)
    if device.bonded:
        return "it is in a bond, which VFs would break: exclude it from the group that has `vfs`"
    if not most:
        return f"SR-IOV is off in its firmware: turn it on, {_FIRMWARE.format(count)}"
    if most < count:
        return (
            f"its firmware allows {most} VFs, and `vfs.count` is {count}: lower that, or raise "
            f"the firmware's limit, {_FIRMWARE.format(count)}"
        )
    if not device.netdev:
        return "it has no netdev, through which its VFs get their settings: load ib_ipoib"
    if pf.link.switched_off:
        return f"its interface is switched off: run `ip link set {device.netdev} up`"
    if not sriov.is_writable(directory):
        return "the agent's /sys is read-only: set the chart's `node.writableSysfs` to true"
    return ""


def refused(count: int, error: OSError) -> str:
    cure = _CURES.get(error.errno or 0, "see the node's kernel log")
    return f"the kernel refuses to make {count} VFs ({error.strerror}): {cure}"


def too_few(count: int, made: int) -> str:
    return f"its driver made {made} of {count} VFs: lower `vfs.count`, or see the kernel's log"
