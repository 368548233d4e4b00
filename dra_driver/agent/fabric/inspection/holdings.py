"""Which devices each pod holds, by a claim, an extended resource or a shared-plugin pool."""

from collections import defaultdict
from collections.abc import Mapping
from ipaddress import ip_interface
from typing import NamedTuple

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor import shared_pools
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.watches import Pod
from dra_driver.model import Device, GrantedDevice

_FULL_MEMBER = 0x8000


class Holding(NamedTuple):
    """Holding is one device, as one pod holds it."""

    device: Device
    granted: GrantedDevice | None = None  # A pool's unit has no grant.
    alone: bool = False

    @property
    def namespace(self) -> str:
        """Returns the host's path of the network namespace that the device has moved into."""
        inside = self.granted.attachment if self.granted and self.granted.device_moved else None
        return inside.sandbox.netns if inside else ""

    def network(self, of_port: str, *, on_host_network: bool) -> str:
        """Returns the pod's subnet or partition, or "". `of_port` is its physical function's."""
        granted, own = self.granted, "" if self.device.virtual else of_port
        if self.device.attributes["linkLayer"] == "InfiniBand":
            pkey = granted.network.pkey if granted and granted.network else 0
            subnet = of_port.rpartition("/")[0]
            return f"{subnet}/{pkey | _FULL_MEMBER:#06x}" if pkey and subnet else own
        inside = granted.attachment if granted else None
        addresses = [ip_interface(each) for each in inside.addresses] if inside else []
        if usable := [each for each in addresses if not each.is_link_local]:
            return str(min(usable, key=lambda each: each.version).network)
        return own if on_host_network else ""


def by_pod(
    snapshot: Snapshot, ledger: Ledger, pods: Mapping[str, Pod]
) -> dict[str, dict[str, Holding]]:
    """Returns each pod's holdings by UID, and then by device. Only pools need `pods`."""
    holders: dict[str, dict[str, Holding]] = defaultdict(dict)
    for name, each in ledger.held().items():
        for grant, granted in each:
            # A unit's pod is named a moment after its grant, and is a holder all the same.
            for uid in [pod.uid or str(pod) for pod in grant.pods] or [grant.id]:
                if uid not in holders[name] or granted.attachment:
                    holders[name][uid] = Holding(snapshot.device(granted), granted)
    for pool in snapshot.config.pools:
        for uid, pod in pods.items():
            if pool.resource_name in pod.resources and not pod.finished:
                for device in shared_pools.members(snapshot, pool):
                    holders[device.name].setdefault(uid, Holding(device))
    found: dict[str, dict[str, Holding]] = defaultdict(dict)
    for name, holdings in sorted(holders.items()):
        for uid, holding in holdings.items():
            found[uid][name] = holding._replace(alone=len(holdings) == 1)
    return dict(found)
