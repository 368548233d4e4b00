"""What a node remembers of its NICs across restarts and reboots. It is stored in nics.json.

It holds facts and no conclusions, so a better rule in a later release applies to old files too.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from dra_driver.host import pci
from dra_driver.host.discovery import Reading
from dra_driver.model import ATTRIBUTES, Device, DeviceNode, Value


@dataclass(kw_only=True)
class NicHistory:
    """NicHistory is all that has been seen of one NIC that is not a VF. Times are Unix times."""

    attributes: dict[str, Value] = field(default_factory=dict)
    pci_path: list[str] = field(default_factory=list)
    netdevs: list[str] = field(default_factory=list)
    board: str = ""
    usable: bool = True
    best_rate_gbps: float = 0
    used_ports: list[int] = field(default_factory=list)
    uplink: bool = False
    beside_gpu: bool = False
    drops: list[float] = field(default_factory=list)
    errors: dict[str, list[list[float]]] = field(default_factory=dict)  # Each is [time, rise].

    @property
    def is_expected(self) -> bool:
        """Returns whether its absence is a fault. A software device is removed only on purpose."""
        return self.usable and bool(self.pci_path)

    def device(self, name: str) -> Device:
        """Returns a stand-in for the absent NIC, which is good for matching it to a group."""
        return Device(
            name=name,
            attributes={**ATTRIBUTES, **self.attributes},
            uverbs=DeviceNode("") if self.usable else None,
            netdevs=tuple(self.netdevs),
            pci_path=tuple(self.pci_path),
            board=self.board,
            used_ports=tuple(self.used_ports),
        )


@dataclass
class NodeHistory:
    """NodeHistory has a record for each NIC by its device name. `host` is the Host's identity."""

    host: str = ""
    records: dict[str, NicHistory] = field(default_factory=dict)
    gpus: int = 0  # The most GPUs that the node has had.

    def used_ports(self) -> dict[str, Collection[int]]:
        return {name: record.used_ports for name, record in self.records.items()}

    def learn(self, readings: Iterable[Reading], gpus: Sequence[pci.Gpu]) -> None:
        """Takes in the NICs that are present. Those that are not stay as they were."""
        present = {each.device.name: each for each in readings if not each.device.virtual}
        self.gpus = max(self.gpus, len(gpus))
        # A route that falls back to a rail while the uplink is out does not make that an uplink.
        uplinks = (present.get(name) for name, record in self.records.items() if record.uplink)
        routes_count = all(each and each.link.active for each in uplinks) and any(
            each.device.attributes["defaultRoute"] for each in present.values()
        )
        for name, (device, link) in present.items():
            if link.state is None:
                continue
            if name not in self.records:
                self._drop_predecessor(device, present)
            record = self.records.setdefault(name, NicHistory())
            record.attributes, record.board = dict(device.attributes), device.board
            record.pci_path, record.netdevs = list(device.pci_path), list(device.netdevs)
            record.usable = not device.unusable
            record.used_ports = sorted({*device.used_ports, *[link.port] * link.active})
            if link.active:
                record.best_rate_gbps = max(record.best_rate_gbps, link.rate_gbps)
            if routes_count:
                record.uplink = bool(device.attributes["defaultRoute"])
            record.beside_gpu |= is_beside_gpu(device, gpus)

    def _drop_predecessor(self, new: Device, present: Collection[str]) -> None:
        """A card that moves, or a VM that lands on other hardware, gets a new address."""
        absent = [name for name in self.records if name not in present]
        for keys in (["nodeGUID"], ["vendorID", "deviceID", "linkLayer"]):
            for name in absent:
                old = self.records[name].attributes
                if all(old.get(key) == new.attributes[key] != "" for key in keys):
                    del self.records[name]
                    return


def is_beside_gpu(device: Device, gpus: Iterable[pci.Gpu]) -> bool:
    return any(
        pci.shared_hops(device.pci_path, gpu.function.path) >= pci.SAME_SWITCH for gpu in gpus
    )
