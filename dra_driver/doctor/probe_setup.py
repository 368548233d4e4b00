"""What on a host keeps probes or switch queries from working, although its NICs are sound."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from dra_driver.doctor.findings import Finding, unknown, warning
from dra_driver.host import sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.net.arp_flux import arp_flux
from dra_driver.model import FRONTEND, DeviceState

_PROVIDER_CURE = (
    "give the agent and your workloads' images {}: see RdmaProberFailing in troubleshooting.md"
)


def arp(host_root: Path, states: Sequence[DeviceState]) -> Iterator[Finding]:
    rails = [state.device for state in states if state.role != FRONTEND and not state.gone]
    affected = arp_flux(host_root, rails)
    for device in rails:
        if device.name in affected:
            yield warning(
                "it shares a subnet with a rail that answers ARP for it, so probes and the RoCE "
                "traffic of hostNetwork pods can land on the wrong NIC",
                "run `sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2`, "
                "and keep both in /etc/sysctl.d",
            ).about(device.kernel_name)


def planes(states: Sequence[DeviceState]) -> Iterator[Finding]:
    """The kernel gives a multi-plane port a `umad` node, but no `issm`."""
    for device in (state.device for state in states if not state.device.unusable):
        physical = device.attributes["transport"] == "ib" and not device.virtual
        has_issm = any("issm" in node.path for node in device.legacy_nodes)
        mlx5 = device.attributes["kernelDriver"] == "mlx5_core"
        if physical and mlx5 and device.umad and not (has_issm or device.planes):
            yield warning(
                "it cannot send management packets, as a multi-plane port with no SMI sub-device "
                "cannot, so its switch and its planes are unknown",
                "run `rdma dev add NAME type SMI parent DEVICE` for each, with a NAME such as smi0",
            ).about(device.kernel_name)


def providers(host: Host, states: Sequence[DeviceState]) -> Iterator[Finding]:
    """Names the NICs that the stock image's rdma-core cannot open."""
    for device in (state.device for state in states if state.device.uverbs and not state.gone):
        node = Path(device.uverbs.path if device.uverbs else "").name
        abi = sysfs.number(f"{host.sys}/class/infiniband_verbs/{node}/abi_version") or 0
        driver = device.attributes["kernelDriver"]
        if driver == "bnxt_en" and abi > 1:
            cause = f"Broadcom's own driver has ABI {abi}, which rdma-core's provider refuses"
            library = "Broadcom's libbnxt_re, of the driver's own version"
        elif driver == "ionic":
            cause = "rdma-core has a provider for ionic only since version 61"
            library = "AMD's libionic, or that rdma-core"
        else:
            continue
        message = f"{cause}, so the stock image cannot probe it, and ibv_devices omits it"
        yield unknown(message, _PROVIDER_CURE.format(library)).about(device.kernel_name)
