"""What a container holds, and the memlock limit that it gets for that.

The sources are the ledger, the kubelet, and the device nodes that the kubelet had the runtime
give the container. A pod can set none of them.
"""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from dra_driver.agent.allocator import cdi, gc
from dra_driver.agent.allocator.allocator import Allocator
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.ledger import Holder, Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.health import holder_health
from dra_driver.model import Error, Grant, GrantedDevice, Ref, unit_grant_id
from dra_driver.rpc import nri_pb2

log = logging.getLogger(__name__)

_UVERBS = "/dev/infiniband/uverbs"
_MEMLOCK = "RLIMIT_MEMLOCK"
_UNLIMITED = 2**64 - 1


@dataclass(frozen=True)
class ContainerDevices:
    """ContainerDevices is all that one container was given by this driver."""

    holders: tuple[Holder, ...] = ()
    pooled: bool = False  # It has a unit of a shared-plugin pool, which has no grant.
    complete: bool = True  # It was given no RDMA device besides those of `holders`.
    privileged: bool = False  # It can open every device of the node.


def uverbs_nodes(container: nri_pb2.Container) -> set[str]:
    return {device.path for device in container.linux.devices if device.path.startswith(_UVERBS)}


@dataclass
class Containers:
    """Containers works out what a container holds, and never overrides a value of the pod's own."""

    monitor: Monitor
    ledger: Ledger
    allocator: Allocator
    kubelet: Kubelet
    memlock: bool

    def starting(self, pod: Ref, container: nri_pb2.Container) -> ContainerDevices:
        """Finds what the container holds, and notes in each claim's grant that it has started."""
        owned = self.devices_of(pod, container)
        for grant in {
            holder.grant.id: holder.grant for holder in owned.holders if holder.grant.claim
        }.values():
            self._note_start(grant, pod, container)
        if owned.holders and not owned.complete and not owned.pooled:
            log.warning(
                "container %s of pod %s has RDMA devices that it did not ask for, so they are not "
                "exclusive: if NVIDIA's GPU plugin gave them, set its mofedEnabled=false",
                container.name,
                pod,
            )
        return owned

    def _note_start(self, grant: Grant, pod: Ref, container: nri_pb2.Container) -> None:
        snapshot, nodes = self.monitor.snapshot, uverbs_nodes(container)
        devices = snapshot.devices()

        def is_renewed(granted: GrantedDevice) -> bool:
            now = devices.get(granted.device.name)
            if not (now and now.uverbs and now.uverbs.path in nodes):
                return False
            return holder_health.is_replaced(grant, granted, now, snapshot.boot)

        renewed = {granted.unit for granted in grant.holdings if is_renewed(granted)}
        is_new = all(each.uid != pod.uid for each in grant.pods)
        if is_new:
            _check_fit(grant, snapshot)
        elif not renewed:
            return
        every = self.kubelet.containers_with(grant.claim) if renewed and grant.claim else None
        name = f"{pod}/{container.name}"

        def started(stored: Grant) -> Grant:
            holdings = tuple(
                holder_health.after_restart(each, devices[each.device.name], name, every or set())
                if each.unit in renewed
                else each
                for each in stored.holdings
            )
            # A claim is prepared only for its first pod, and a PodGroup's claim names no pod.
            inside = {h.attachment.sandbox.pod.uid for h in stored.holdings if h.attachment}
            pods = [
                each
                for each in stored.pods
                if each.uid in inside or not gc.has_exited(self.kubelet, each.uid)
            ]
            named = (*pods, pod) if is_new else stored.pods
            return dataclasses.replace(stored, holdings=holdings, pods=named)

        self.allocator.update(grant.id, started)

    def devices_of(self, pod: Ref, container: nri_pb2.Container) -> ContainerDevices:
        nodes = uverbs_nodes(container)
        # The runtime lists the host's every device for a privileged container, and only for that.
        privileged = any(device.path == "/dev/null" for device in container.linux.devices)
        units, pooled = self._units(pod, container.name, privileged)
        claims = self._claims(pod, container.name, nodes, privileged)
        explained = privileged or nodes <= self._nodes([*units, *claims])
        complete = explained and not pooled
        return ContainerDevices((*units, *claims), pooled, complete, privileged)

    def adjustment(
        self, container: nri_pb2.Container, owned: ContainerDevices
    ) -> nri_pb2.ContainerAdjustment:
        adjustment = nri_pb2.ContainerAdjustment()
        if any(mount.destination == cdi.GUARD_PATH for mount in container.mounts):
            # The guard is replaced and not removed, since containerd before 2.2 loses a removal.
            options = ["ro", "bind"]
            adjustment.mounts.add(
                destination=cdi.GUARD_PATH, type="bind", source="/dev/null", options=options
            )
        # After a reboot the kubelet replays an Allocate reply, in which a name can be out of date.
        for name, value in (
            self.monitor.snapshot.device(h.granted).variable for h in owned.holders
        ):
            if any(e.startswith(f"{name}=") and e != f"{name}={value}" for e in container.env):
                adjustment.env.add(key=name, value=value)
        # The runtime refuses a container for which two plugins set one limit.
        limits = [limit.soft for limit in container.rlimits if limit.type == _MEMLOCK]
        if self.memlock and (owned.holders or owned.pooled):
            if not limits:
                adjustment.rlimits.add(type=_MEMLOCK, hard=_UNLIMITED, soft=_UNLIMITED)
            elif limits[-1] != _UNLIMITED:
                log.warning(
                    "%s keeps the runtime's memlock limit of %d", container.name, limits[-1]
                )
        return adjustment

    def _claims(self, pod: Ref, container: str, nodes: set[str], privileged: bool) -> list[Holder]:
        holders = (Holder(g, h) for g in self.ledger.grants() if g.claim for h in g.holdings)
        candidates = [holder for holder in holders if self._nodes([holder]) & nodes]
        own = [
            holder for holder in candidates if pod.uid in (each.uid for each in holder.grant.pods)
        ]
        if not candidates or (not privileged and nodes <= self._nodes(own)):
            return own
        # A claim is prepared only for its first pod, so only the kubelet knows the later ones.
        listed = self.kubelet.claims_of(pod)
        if privileged and container in listed:
            return [holder for holder in candidates if str(holder.grant.claim) in listed[container]]
        names = set().union(*listed.values())  # it leaves out plain init containers
        return [
            holder for holder in candidates if holder in own or str(holder.grant.claim) in names
        ]

    def _units(self, pod: Ref, container: str, privileged: bool) -> tuple[list[Holder], bool]:
        pools = {pool.resource_name for pool in self.monitor.snapshot.config.pools}
        if not pools and all(grant.claim for grant in self.ledger.grants()):
            return [], False
        if (checkpoint := self.kubelet.checkpoint()) is None:
            if privileged:  # Most of these hold nothing of ours, and the node may need them.
                return [], False
            raise Error(
                f"cannot read {self.kubelet.checkpoint_file} to learn which RDMA devices this "
                "container holds: restart the kubelet, which writes it anew"
            )
        own = [a for a in checkpoint if (a.pod.uid, a.container) == (pod.uid, container)]
        holders = [
            Holder(grant, grant.holdings[0])
            for each in own
            if (grant := self.ledger.get(unit_grant_id(each.unit)))
            and grant.resource_name == each.resource_name
        ]
        return holders, any(each.resource_name in pools for each in own)

    def _nodes(self, holders: Sequence[Holder]) -> set[str]:
        nodes = (self.monitor.snapshot.device(holder.granted).uverbs for holder in holders)
        return {node.path for node in nodes if node}


def _check_fit(grant: Grant, snapshot: Snapshot) -> None:
    """Keeps a later pod of a shared claim off a dead NIC, since no prepare comes for that pod."""
    for granted in grant.holdings:
        state = snapshot.states.get(granted.device.name)
        failure = state.conditions.affecting_pods if state and not granted.admin else None
        if failure and failure.withholds and failure.reason not in granted.tolerates:
            raise Error(
                f"{granted.device.label} is unhealthy: {failure.message}. The container starts "
                "when it recovers"
            )
