"""The node's ports, one for each physical function, and which of them may be opened now."""

import dataclasses
import stat
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.fabric.api import CORDONED, PROBE_REASONS
from dra_driver.model import COMPUTE, Device, DeviceState, Reason

_TRANSPORTS = ("ib", "roce")


class Port(NamedTuple):
    """Port is a physical function with an offered device. Its VFs share its results."""

    state: DeviceState  # The function's own device, or else its first VF.
    rail: str
    busy: str  # Why the agent must keep nothing open on this port, or "".
    real: bool  # Its uverbs node is a device.
    tolerates: tuple[str, ...] = ()  # The probes' reasons that all its offered devices tolerate.

    @property
    def device(self) -> Device:
        return self.state.device

    @property
    def down(self) -> bool:
        failed = self.state.conditions.affecting_pods and self.state.conditions.alerting
        return bool(failed and not (self.state.link.active or self.busy))


def of(snapshot: Snapshot, root: Path) -> dict[str, Port]:
    functions: dict[str, list[DeviceState]] = defaultdict(list)
    for state in snapshot.states.values():
        functions[state.device.function_name].append(state)
    found, rails = {}, 0
    for name, states in functions.items():
        first = min(states, key=lambda state: state.device.virtual)
        offered = [state for state in states if state.offered]
        if not offered:
            continue
        first = dataclasses.replace(first, group=first.group or offered[0].group)
        # A device with no room for the attribute still has its place among the compute NICs.
        compute = offered[0].role == COMPUTE
        rail = str(offered[0].device.attributes.get("rail", rails)) if compute else ""
        rails += compute
        tolerated = (each.group.tolerate if each.group else () for each in offered)
        tolerates = tuple(sorted(PROBE_REASONS.intersection(*tolerated)))
        uverbs = first.device.uverbs
        real = are_real(root, first.device, [uverbs.path] if uverbs else [])
        found[name] = Port(first, rail, why_busy(first, snapshot), real, tolerates)
    return found


def why_unprobed(port: Port) -> str:
    device = port.device
    if not port.rail:
        return "it is a front-end port"
    if port.busy:
        return port.busy
    if not port.state.link.active:
        return "its link is down"
    if port.state.conditions.find(Reason.UNRESPONSIVE):
        return "its driver does not answer"
    if device.attributes["transport"] not in _TRANSPORTS:
        return "only InfiniBand and RoCE have the datagrams that probes use"
    if not (port.real and device.uverbs):
        return "it is simulated, or its uverbs node is not a device"
    return ""


def are_real(root: Path, device: Device, paths: Sequence[str]) -> bool:
    """Keeps a sample host or a bundle from opening this machine's device of the same name."""
    try:
        modes: Iterable[int] = [Path(f"{root}{path}").stat().st_mode for path in paths]
    except OSError:
        return False
    return bool(paths) and not device.simulated and all(map(stat.S_ISCHR, modes))


def why_busy(state: DeviceState, snapshot: Snapshot) -> str:
    if snapshot.node.driver_loading or snapshot.node.driver_upgrading:
        return "its driver is being replaced"
    return CORDONED if state.conditions.find(Reason.CORDONED) else ""
