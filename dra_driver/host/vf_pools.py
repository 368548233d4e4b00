"""What the agent has done to each PF's VFs in this boot. It is stored in vfs.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dra_driver.model import Device, Vfs, VfSettings


@dataclass(frozen=True, kw_only=True)
class VfPool:
    """VfPool is the record of one PF. Its VFs are known by their PCI addresses."""

    before: int = 0  # How many VFs the PF had before the config asked for any.
    count: int = 0  # The count that was last reached.
    instance: int = 0  # Changes when the VFs are made again, by whomever.
    made: bool = False  # The agent made these VFs, so even one that is held has no user yet.
    ready: Mapping[str, VfSettings] = field(default_factory=dict)  # What each VF has been given.
    used: tuple[str, ...] = ()  # The VFs that are to be reset once they are free.
    pf_mtu: int = 0
    waits_for: str = ""
    problem: str = ""  # It reads "cause: cure".

    def is_ready(self, vf: Device, wanted: Vfs) -> bool:
        return self.ready.get(vf.pci_path[-1]) == wanted.settings

    def with_used(self, *addresses: str) -> "VfPool":
        return replace(self, used=tuple(sorted({*self.used, *addresses})))

    def after_reset(self, address: str, settings: VfSettings | None) -> "VfPool":
        """With no `settings` the reset has failed, and the VF is not ready."""
        ready = {key: each for key, each in self.ready.items() if key != address}
        used = tuple(each for each in self.used if each != address or not settings)
        return replace(self, ready=ready | ({address: settings} if settings else {}), used=used)

    def is_complete(self, wanted: Vfs) -> bool:
        return self.count == wanted.count and not (self.waits_for or self.problem)


@dataclass(frozen=True)
class VfPools:
    """VfPools has a record for each PF's device name. A reboot ends all VFs, and so all records."""

    boot: str
    pools: Mapping[str, VfPool] = field(default_factory=dict)
