"""What the agent tells `kubectl rdma` through its RdmaNode, besides the fabric."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor import shared_pools
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.publish import slices
from dra_driver.agent.watches import Pod, Watches
from dra_driver.kube import agent_report, withheld
from dra_driver.kube.client import Object
from dra_driver.kube.withheld import Entry
from dra_driver.model import Condition, Conditions, DeviceState, Reason

# Any other fault leaves a pool's units Healthy, as the shared plugin does.
_KEEP_FROM_POOLS = (Reason.CORDONED, Reason.DRIVER_NOT_READY, Reason.GONE, Reason.MISSING)


@dataclass
class Reporter:
    """Reporter lists devices only where nothing is offered to claims, so a claim costs no write."""

    config_file: ConfigFile
    ledger: Ledger
    watches: Watches
    serves_claims: Callable[[], bool]

    def __post_init__(self) -> None:
        self._pods: Mapping[str, Pod] = {}

    def report(self, snapshot: Snapshot) -> Object:
        in_slices = self.serves_claims() and not snapshot.config.pools
        devices = None if in_slices else list(self._entries(snapshot))
        return agent_report.write(self.config_file.state, devices)

    def _entries(self, snapshot: Snapshot) -> Iterator[Entry]:
        if snapshot.config.pools and (pods := self.watches.pods()) is not None:
            self._pods = pods
        held = self.ledger.held()
        for name, state in snapshot.states.items():
            holders = held.get(name, ())
            if state.offered and state.pools:
                entry = slices.unlisted(_as_pooled(snapshot, state), holders, snapshot.boot)
                entry["shares"] = sum(pool.units for pool in state.pools)
                entry["attributes"]["group"] = ",".join(pool.resource_name for pool in state.pools)
                entry["holders"] += self._pool_holders(state)
                yield entry
            elif holders or (state.offered and state.group and state.group.resource_name):
                yield slices.unlisted(state, holders, snapshot.boot)

    def _pool_holders(self, state: DeviceState) -> Iterator[withheld.Holder]:
        """A pool's unit writes no grant, so its holders are the pods that ask for it."""
        for pod in sorted(self._pods.values(), key=lambda pod: str(pod.ref)):
            for name in (pool.resource_name for pool in state.pools):
                if name in pod.resources and not pod.finished:
                    yield withheld.Holder(unit="", resourceName=name, pods=[str(pod.ref)])


def _as_pooled(snapshot: Snapshot, state: DeviceState) -> DeviceState:
    """Gives the conditions the effect that they have on a pool."""
    found = [replace(c, report_only=c.reason not in _KEEP_FROM_POOLS) for c in state.conditions]
    cordoned = [shared_pools.cordoned(snapshot, pool) for pool in state.pools]
    if all(cordoned) and not state.conditions.find(Reason.CORDONED):
        message = f"each pod of its pool would also get {cordoned[0][0].label}, which is cordoned"
        found.append(Condition(Reason.CORDONED, message))
    return replace(state, conditions=Conditions.of(found))
