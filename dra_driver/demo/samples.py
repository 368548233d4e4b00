"""Sample hosts, shaped like machines that people own. They are drawn from public descriptions.

The models, counts and PCIe topology follow the real machines. Many addresses are made up.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dra_driver.demo import hosts
from dra_driver.demo.hosts import HostTree, Nic, link, write
from dra_driver.host.discovery import SIMULATED_MARKER

_ETHERNET: Mapping[str, Any] = {"link_layer": "Ethernet"}
_CONNECTX_6_DX: Mapping[str, Any] = {"device": "101d", "rate": 100, **_ETHERNET}
_BLUEFIELD_3: Mapping[str, Any] = {"device": "a2dc", "rate": 200, **_ETHERNET}
_H100_BUSES = (0x15, 0x3D, 0x4C, 0x5B, 0x97, 0xBD, 0xCB, 0xD9)


def build(name: str, root: Path) -> HostTree:
    if name == DEFAULT:
        return hosts.gpu_server(root)
    host = HostTree(root, simulated=True)
    write(root, {SIMULATED_MARKER: f"This tree is a synthetic {name}. Its NICs carry no traffic."})
    _BUILDERS[name](host)
    for nic in host.nics.values():
        nic.add_empty_gid_slots()
    return host


def _below_switch(bus: int, port: int) -> str:
    """Returns the slot at one downstream port of the switch on the root complex of that bus."""
    upstream = f"pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0"
    return f"{upstream}/0000:{bus + 2:02x}:{port:02x}.0/0000:{bus + 3 + port:02x}:00"


def _below_root(bus: int, domain: int = 0) -> str:
    root = f"{domain:04x}:{bus:02x}"
    return f"pci{root}/{root}:01.0/{domain:04x}:{bus + 1:02x}:00"


def _add(host: HostTree, path: str, netdev: str = "", prefix: str = "mlx5_", **options: Any) -> Nic:
    """Adds the next NIC with a full PCIe link, and with an address if it is a live RoCE port."""
    number = sum(name.startswith(prefix) for name in host.nics)
    nic = host.add_nic(f"{prefix}{number}", path, netdev=netdev, **options)
    if path.startswith("pci"):
        nic.set_pcie()
    if options.get("link_layer") == "Ethernet" and options.get("state") != "DOWN":
        nic.set_address(f"10.{100 + len(host.nics)}.0.2")
    return nic


def _front_end(host: HostTree, buses: tuple[int, ...], spare: bool = False, **options: Any) -> None:
    """Adds a dual-port card to each socket. The first port is the uplink."""
    for card, bus in enumerate(buses):
        for port in (0, 1):
            state = "DOWN" if spare and port else "ACTIVE"
            at, netdev = f"{_below_root(bus)}.{port}", f"eth{2 * card + port}"
            _add(host, at, netdev, numa=card, state=state, **options)
    host.set_default_route("eth0")


def _rails(host: HostTree, netdev: str, gpu: str = "2330", **options: Any) -> None:
    for n, bus in enumerate(_H100_BUSES):
        _add(host, f"{_below_switch(bus, 0)}.0", f"{netdev}{n}", numa=n // 4, **options)
        host.add_gpu(f"{_below_switch(bus, 3)}.0", n // 4, gpu)


def _dgx_h100(host: HostTree) -> None:
    """Its storage cards have the rails' own chip: one port is InfiniBand and one is Ethernet."""
    _rails(host, "ib")
    for card, bus in enumerate((0x28, 0xA9)):
        _add(host, f"{_below_root(bus)}.0", f"ib{8 + card}", numa=card)
        _add(host, f"{_below_root(bus)}.1", f"eth{card}", numa=card, rate=100, **_ETHERNET)
    host.set_default_route("eth0")


def _dgx_h100_roce(host: HostTree) -> None:
    _rails(host, "rdma", **_ETHERNET)
    _front_end(host, (0x28, 0xA9), **_CONNECTX_6_DX)


def _hgx_b200(host: HostTree) -> None:
    for function in range(4):
        bridge = _add(host, f"{_below_root(0x04)}.{function}", rate=100)
        if function < 2:
            write(
                bridge.parent, {"vpd": "MLX:MN=MLNX:CSKU=V2:UUID=V3:PCI=V0:SMDL=SW_MNG:MODL=C7010Z"}
            )
    _rails(host, "ib", gpu="2901")
    _front_end(host, (0x28, 0xA9), spare=True, **_BLUEFIELD_3)


def _gb200(host: HostTree) -> None:
    """Every GPU and every NIC has a root complex of its own."""
    for numa, base in enumerate((0x00, 0x10)):
        for n in (0, 1):
            _add(host, f"{_below_root(2, base + 2 * n)}.0", f"ib{2 * numa + n}", numa=numa)
            host.add_gpu(f"{_below_root(5, base + 8 + n)}.0", numa, "2941")
        for port in (0, 1):
            at = f"{_below_root(2, base + 6)}.{port}"
            _add(host, at, f"eth{2 * numa + port}", numa=numa, **_BLUEFIELD_3)
    host.set_default_route("eth0")


def _azure_ndv5(host: HostTree) -> None:
    """Hyper-V passes each function through on a bus of its own, so only NUMA nodes show."""

    def passed_through(domain: int) -> str:
        return f"LNXSYSTM:00/VMBUS:{domain:04x}/pci{domain:04x}:00/{domain:04x}:00:00.0"

    for n, gpu in enumerate((0x1, 0x2, 0x3, 0x8, 0x9, 0xA, 0xB, 0xC)):
        _add(host, passed_through(0x101 + n), f"ib{n}", "mlx5_ib", device="101e", numa=n // 4)
        host.add_gpu(passed_through(gpu), n // 4)
    accelerated = {"device": "101a", "rate": 100, **_ETHERNET}
    nic = _add(host, passed_through(0x7870), "enP30832s1", "mlx5_an", **accelerated)
    link(nic.parent / "net/enP30832s1/master", host.add_netdev("eth0"))
    host.set_default_route("eth0")


def _aws_p5(host: HostTree) -> None:
    efa = {"vendor": "1d0f", "device": "efa1", "driver": "efa", "link_layer": "Unknown"}
    for n in range(8):
        for port in range(4):
            at = f"{_below_switch(0x44 + 0x11 * n, port)}.0"
            _add(host, at, prefix="efa_", rate=100, numa=n // 4, **efa)
        host.add_gpu(f"{_below_switch(0x44 + 0x11 * n, 4)}.0", n // 4)


def _mi300x(host: HostTree) -> None:
    """Its GPUs sit behind bridges of their own, and its rails are Broadcom's."""
    thor = {"vendor": "14e4", "device": "1760", "driver": "bnxt_en", **_ETHERNET}
    for n, bus in enumerate(_H100_BUSES):
        _add(host, f"{_below_switch(bus, 0)}.0", f"rdma{n}", "bnxt_re", numa=n // 4, **thor)
        at = f"{_below_switch(bus, 1)}.0/0000:{bus + 5:02x}:00.0/0000:{bus + 6:02x}:00.0"
        host.add_function(
            at, vendor="1002", device="74a1", kind=0x120000, driver="amdgpu", numa=n // 4
        )
    _front_end(host, (0x28,), **_CONNECTX_6_DX)


DEFAULT = "generic"
_BUILDERS: Mapping[str, Callable[[HostTree], None]] = {
    "dgx-h100": _dgx_h100,
    "dgx-h100-roce": _dgx_h100_roce,
    "hgx-b200": _hgx_b200,
    "gb200": _gb200,
    "azure-ndv5": _azure_ndv5,
    "aws-p5": _aws_p5,
    "mi300x": _mi300x,
}
SAMPLES = (DEFAULT, *_BUILDERS)
