"""Where each port is probed from: the host, the pod that it has moved into, or a pod's address."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from dra_driver.agent.fabric import ports
from dra_driver.agent.fabric.ports import Port
from dra_driver.agent.ledger.ledger import Holder, Ledger
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.fabric.api import POD
from dra_driver.host.net import netns
from dra_driver.model import Device, GrantedDevice

MOVING = "it is moving into or out of a pod"


class Endpoint(NamedTuple):
    """Endpoint is a device to probe through, and the pod to do that from, if any."""

    port: Port  # For a pod's VF, this has the VF's state.
    granted: GrantedDevice | None = None  # What that pod holds.
    namespace: str = ""  # A path to that pod's network namespace.
    unprobed: str = ""  # Why it cannot be probed now.

    @property
    def device(self) -> Device:
        return self.port.device

    def is_affected_by(self, changing: GrantedDevice) -> bool:
        """Returns whether it must close before this attachment enters or leaves its pod."""
        if changing.device.name != self.device.name:
            return False
        own, other = self.granted and self.granted.attachment, changing.attachment
        return _is_moved(changing) or bool(own and other and own.sandbox == other.sandbox)

    def location(self, root: Path) -> tuple[str, int, str, str, str, int, str, str, bool]:
        """Returns the fields of the child's `Port`."""
        device, group, granted = self.device, self.port.state.group, self.granted
        assert device.uverbs
        inside = granted.attachment if granted else None
        owner = granted or group
        return (
            device.kernel_name,
            device.port,
            (inside and inside.interface) or device.netdev,
            f"{root}/sys/class/infiniband/{device.kernel_name}/ports/{device.port}",
            f"{root}/sys/class/infiniband_verbs/{Path(device.uverbs.path).name}",
            (owner and owner.traffic_class) or 0,
            self.namespace,
            inside.addresses[0] if inside and _has_own_address(granted) else "",
            bool(granted and granted.device_moved),
        )


def of(
    found: Mapping[str, Port],
    snapshot: Snapshot,
    ledger: Ledger,
    root: Path,
    training: Collection[str],
) -> dict[str, Endpoint]:
    """Returns each port's endpoint, and "device@pod" where a holder has an address of its own.

    `training` has the kernel names of the links that may still be down after a move.
    """
    holders: dict[str, list[Holder]] = defaultdict(list)
    for device, each in ledger.held().items():
        if state := snapshot.states.get(device):
            holders[state.device.function_name] += each
    chosen: dict[str, tuple[Port, GrantedDevice | None]] = {}
    for name, port in found.items():
        held = _oldest_first(holders[name])
        moved = next((g for g in held if g.device.name == port.device.name and _is_moved(g)), None)
        chosen[name] = port, moved
        addressed = (g for g in held if g is not moved and _has_own_address(g))
        if port.rail and (granted := next(addressed, None)):
            state = snapshot.states[granted.device.name]
            busy = port.busy or ports.why_busy(state, snapshot)
            chosen[name + POD] = port._replace(state=state, busy=busy), granted
    return {name: _endpoint(*each, root, training) for name, each in chosen.items()}


def _endpoint(
    port: Port, granted: GrantedDevice | None, root: Path, training: Collection[str]
) -> Endpoint:
    why = ports.why_unprobed(port) or MOVING * (port.device.kernel_name in training)
    inside = granted.attachment if granted else None
    path = netns.find(root, inside.sandbox.netns) if inside and inside.ready else None
    return Endpoint(port, granted, path or "", why or MOVING * bool(granted and not path))


def _oldest_first(holders: Iterable[Holder]) -> list[GrantedDevice]:
    ordered = sorted(holders, key=lambda each: (each.grant.granted_at, each.grant.id))
    return [each.granted for each in ordered]


def _is_moved(granted: GrantedDevice) -> bool:
    return granted.netdev_moved or granted.device_moved


def _has_own_address(granted: GrantedDevice | None) -> bool:
    """On InfiniBand a pod's RDMA traffic uses the port's LID, whatever its IP address is."""
    if not (granted and granted.attachment and granted.attachment.ready):
        return False
    return bool(granted.attachment.addresses) and granted.device.attributes["transport"] == "roce"
