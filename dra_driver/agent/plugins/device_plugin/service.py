"""The DevicePlugin service of one extended resource, be it a group's or a shared-plugin pool's."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import grpc

from dra_driver.agent.allocator import cdi, preference
from dra_driver.agent.allocator.allocator import Allocator
from dra_driver.agent.allocator.availability import availability
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor import shared_pools
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.nri_status import NriStatus
from dra_driver.agent.plugins.device_plugin.handover import Handover
from dra_driver.agent.publish import metrics
from dra_driver.model import NUMA_NODE, Device, DeviceNode, Error, Pool, unit_grant_id
from dra_driver.rpc import device_plugin_pb2 as pb
from dra_driver.rpc import sockets
from dra_driver.runtime import exhaustion
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 0.05
_RESYNC_SECONDS = 60.0
_NRI_SECONDS = 15.0  # The kubelet gives PreStartContainer 30 s.


class Unit(NamedTuple):
    """Unit is one device-plugin ID, as ListAndWatch advertises it."""

    id: str
    healthy: bool
    numa_node: int | None = None


@dataclass(frozen=True)
class Backend:
    """Backend holds the parts that the services of all resources share."""

    monitor: Monitor
    ledger: Ledger
    allocator: Allocator
    handover: Handover
    nri: NriStatus
    clock: Clock
    use_cdi: bool  # The shared plugin's --use-cdi, which applies to pools.
    sent: Signal = field(default_factory=Signal)  # A stream has sent a new list of units.


class Resource:
    """Resource answers the kubelet's DevicePlugin calls for one extended resource."""

    def __init__(self, name: str, backend: Backend, *, is_pool: bool) -> None:
        self.name = name
        self.is_pool = is_pool
        self.options = pb.DevicePluginOptions(
            pre_start_required=True, get_preferred_allocation_available=not is_pool
        )
        self.dropped_at: float | None = None  # When the last stream ended, if none is open now.
        self.healthy: int | None = None  # How many Healthy units an open stream last sent.
        self._backend = backend
        self._streams: set[object] = set()

    def GetDevicePluginOptions(
        self, request: pb.Empty, context: grpc.ServicerContext
    ) -> pb.DevicePluginOptions:
        return self.options

    def ListAndWatch(
        self, request: pb.Empty, context: grpc.ServicerContext
    ) -> Iterator[pb.ListAndWatchResponse]:
        stream, sent, backend = object(), None, self._backend
        self._streams.add(stream)
        self.dropped_at = None
        reservations = backend.allocator.reservations
        triggers = backend.monitor.changed, backend.ledger.changed, reservations.changed
        try:
            for _ in sockets.wakeups(
                context, *triggers, resync=_RESYNC_SECONDS, debounce=_DEBOUNCE_SECONDS
            ):
                if (units := self.advertised()) != sent:
                    sent = units
                    yield pb.ListAndWatchResponse(devices=map(_device, units))
                    self.healthy = sum(unit.healthy for unit in units)
                    backend.sent.send()
        finally:
            self._streams.discard(stream)
            self.healthy = self.healthy if self._streams else None
            self.dropped_at = None if self._streams else backend.clock.now()

    def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, context: grpc.ServicerContext
    ) -> pb.PreferredAllocationResponse:
        response = pb.PreferredAllocationResponse()
        self._backend.allocator.reservations.catch_up(self.name)
        offered = (unit for each in request.container_requests for unit in each.available_deviceIDs)
        self._backend.monitor.check_links(offered)
        # The kubelet's list may be a moment older than ours.
        unhealthy = {unit.id for unit in self.advertised() if not unit.healthy}
        for each in request.container_requests:
            usable = [unit for unit in each.available_deviceIDs if unit not in unhealthy]
            required = list(each.must_include_deviceIDs)
            choice = preference.choose(
                self._backend.monitor.snapshot.states, usable, required, each.allocation_size
            )
            response.container_responses.add(deviceIDs=choice)
        return response

    def Allocate(
        self, request: pb.AllocateRequest, context: grpc.ServicerContext
    ) -> pb.AllocateResponse:
        wanted = [list(each.devices_ids) for each in request.container_requests]
        allocate = self._allocate_pool if self.is_pool else self._allocate_units
        try:
            with exhaustion.refusing():
                replies = allocate(wanted)
        except Error as error:
            log.warning("cannot allocate %s: %s", self.name, error)
            metrics.ALLOCATE_ERRORS.inc()
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.AllocateResponse(container_responses=replies)

    def PreStartContainer(
        self, request: pb.PreStartContainerRequest, context: grpc.ServicerContext
    ) -> pb.PreStartContainerResponse:
        try:
            with exhaustion.refusing():
                # The kubelet retries a container that this call refuses, whatever its policy.
                if problem := self._backend.nri.admit_container(_NRI_SECONDS):
                    raise Error(f"the container waits for its memlock and variables, as {problem}")
                for unit in () if self.is_pool else request.devices_ids:
                    self._check_unchanged(unit)
        except Error as error:
            log.warning("cannot start a container with %s: %s", self.name, error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.PreStartContainerResponse()

    def advertised(self) -> list[Unit]:
        """Calls a unit Healthy only if Allocate would grant it.

        A refused Allocate fails its pod for good, and a ReplicaSet then burns pods every second.
        """
        snapshot, units = self._backend.monitor.snapshot, []
        if self.is_pool:
            pool, devices = self._pool(snapshot)
            ready = shared_pools.is_ready(snapshot, pool)
            return [Unit(str(n), healthy=ready) for n in range(pool.units if devices else 0)]
        reserved = self._backend.allocator.reservations.look()
        for name, state in snapshot.states.items():
            holders = reserved.holders(self._backend.ledger, name)
            if state.is_offered_as(self.name) and (holders or not state.gone):
                healthy = availability(snapshot, state, holders, self.name).units
                numa = state.device.attributes.get(NUMA_NODE)
                units += [
                    Unit(u, u in healthy, None if numa is None else int(numa)) for u in state.units
                ]
        return units

    def _check_unchanged(self, unit: str) -> None:
        """After a reboot the kubelet replays the old Allocate reply, whose numbers may be stale."""
        snapshot = self._backend.monitor.snapshot
        if not (grant := self._backend.ledger.get(unit_grant_id(unit))):
            return
        then = grant.holdings[0].device
        state = snapshot.states.get(then.name)
        now = state.device.uverbs if state and not state.gone else None
        if then.uverbs and (not now or now.path != then.uverbs.path):
            raise Error(
                f"{then.label} was {then.uverbs.path} when this pod got it, and is now "
                f"{now.path if now else 'gone'}. The container would get the wrong NIC: "
                "delete the pod, so that it is allocated afresh"
            )
        renamed = state and state.device.kernel_name != then.kernel_name
        if state and renamed and self._backend.nri.problem:  # With NRI, the variable is corrected.
            raise Error(
                f"{then.label} is now {state.device.kernel_name}, and without NRI the container "
                "would be told the old name: delete the pod, so that it is allocated afresh"
            )
        if snapshot.boot:
            self._backend.allocator.update(grant.id, lambda g: replace(g, boot=snapshot.boot))

    def _pool(self, snapshot: Snapshot) -> tuple[Pool, list[Device]]:
        matches = (pool for pool in snapshot.config.pools if pool.resource_name == self.name)
        pool = next(matches, Pool(resource_name=self.name))
        return pool, shared_pools.members(snapshot, pool)

    def _allocate_units(self, wanted: list[list[str]]) -> list[pb.ContainerAllocateResponse]:
        every = [unit for units in wanted for unit in units]
        self._backend.handover.clear(every)
        grants = self._backend.allocator.allocate_units(self.name, every)
        holdings = {grant.holdings[0].unit: grant.holdings[0] for grant in grants}
        replies = []
        for units in wanted:
            held = [holdings[unit] for unit in units]
            nodes = [node for h in held for node in h.device.nodes(management=h.management)]
            replies.append(_reply([granted.device for granted in held], nodes, "rw"))
            if self._backend.allocator.specs.guards_units:  # A runtime without CDI ignores this.
                replies[-1].cdi_devices.add(name=cdi.UNIT_GUARD_ID)
        return replies

    def _allocate_pool(self, wanted: list[list[str]]) -> list[pb.ContainerAllocateResponse]:
        snapshot = self._backend.monitor.snapshot
        pool, devices = self._pool(snapshot)
        if not devices:
            raise Error(f"no NIC matches {self.name} now: run `rdma-dra devices` on the node")
        log.info("allocated %s: %s", self.name, ", ".join(device.label for device in devices))
        if self._backend.use_cdi:
            self._backend.allocator.write_pool_spec(pool, snapshot)
            reply = pb.ContainerAllocateResponse(cdi_devices=[pb.CDIDevice(name=cdi.pool_id(pool))])
        else:
            reply = _reply(devices, shared_pools.nodes(devices), "rwm")
        return [reply] * len(wanted)


def _device(unit: Unit) -> pb.Device:
    device = pb.Device(ID=unit.id, health="Healthy" if unit.healthy else "Unhealthy")
    if unit.numa_node is not None:
        device.topology.nodes.add(ID=unit.numa_node)
    return device


def _reply(
    devices: Sequence[Device], nodes: Iterable[DeviceNode], permissions: str
) -> pb.ContainerAllocateResponse:
    reply = pb.ContainerAllocateResponse(envs=dict(device.variable for device in devices))
    simulated = any(device.simulated for device in devices)  # The host then has no such node.
    for path in dict.fromkeys(node.path for node in nodes):
        host_path = "/dev/null" if simulated else path
        reply.devices.add(container_path=path, host_path=host_path, permissions=permissions)
    return reply
