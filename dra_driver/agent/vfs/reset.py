"""Gives one VF its identity and settings, and a new netdev and RDMA device."""

import time
from collections.abc import Callable

from dra_driver.host import ports, sriov
from dra_driver.host.discovery import Host
from dra_driver.host.net import netns, vf_settings
from dra_driver.host.sriov import Vf
from dra_driver.model import DeviceState, Error, VfSettings

_APPEAR_SECONDS, _LINK_SECONDS, _POLL_SECONDS = 30.0, 15.0, 0.1


def reset(host: Host, pf: DeviceState, vf: Vf, wanted: VfSettings) -> None:
    """Raises Error. Any step can be repeated.

    A driver reads the VF's identity only when it binds. Binding anew also drops all that a holder
    has set on the netdev, which no list of settings to restore could promise.
    """
    device, root = pf.device, host.path
    own = vf_settings.identity(f"{device.attributes['nodeGUID']} {device.function}", vf.number)
    if infiniband := device.attributes["linkLayer"] == "InfiniBand":
        settings, mtu = vf_settings.for_infiniband(vf.number, own), wanted.mtu
    else:
        settings = vf_settings.for_ethernet(vf.number, own, wanted)
        mtu = wanted.mtu or int(device.attributes["mtu"])

    def bring_up() -> bool:
        with netns.host(root):
            return vf_settings.bring_up(vf.netdev, mtu)

    try:
        sriov.unbind(vf)
        try:
            with netns.host(root):
                vf_settings.apply(device.netdev, settings)
        finally:
            sriov.bind(host.sys, vf)
        appeared = _wait(lambda: vf.rdma_device and bring_up(), _APPEAR_SECONDS)
    except OSError as error:
        cure = "see the node's kernel log, and check the group's `vfs`"
        raise Error(f"cannot set up VF {vf.number}, as {error.strerror}: {cure}") from error
    if not appeared:
        raise Error(
            f"VF {vf.number} has no RDMA device or no netdev: load the VF's drivers, and see the "
            "node's kernel log"
        )
    # A driver that cannot ask its PF, as when that has just gone down, makes up a MAC.
    if not infiniband and vf.mac != own[:6].hex(":"):
        raise Error(f"VF {vf.number} did not take its MAC: check that {device.netdev} is up")
    if pf.link.active:  # The health checks report a link that does not come up.
        _wait(lambda: ports.is_active(host.directory(vf.rdma_device), 1), _LINK_SECONDS)


def _wait(done: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
