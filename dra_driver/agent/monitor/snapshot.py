"""The config and every device at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_driver.health.observation import NodeFacts
from dra_driver.model import Config, Device, DeviceState, GrantedDevice


@dataclass(frozen=True)
class Snapshot:
    """Snapshot is never changed, only replaced. An operation takes one and keeps to it."""

    config: Config = field(default_factory=Config)
    states: Mapping[str, DeviceState] = field(default_factory=dict)  # Sorted by device name.
    boot: str = ""  # The node's boot ID, or "" if it is unknown.
    node: NodeFacts = field(default_factory=NodeFacts)

    def devices(self) -> dict[str, Device]:
        return {name: state.device for name, state in self.states.items() if not state.gone}

    def device(self, granted: GrantedDevice) -> Device:
        """Returns the device as it is now, since a reboot can rename and renumber it."""
        state = self.states.get(granted.device.name)
        return state.device if state else granted.device
