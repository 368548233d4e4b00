"""The DevicePlugin service of one extended resource, be it a group's or a shared-plugin pool's."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import grpc

from dra_driver.agent.allocator import cdi
from dra_driver.agent.allocator.allocate import Unit, Units
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor import shared_pools
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.publish import metrics
from dra_driver.model import Device, DeviceNode, Error, Pool
from dra_driver.rpc import device_plugin_pb2 as pb
from dra_driver.rpc import sockets
from dra_driver.runtime import exhaustion
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.05
_RECHECK_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Backend holds the parts that the services of all resources share."""

    monitor: Monitor
    ledger: Ledger
    units: Units
    pool_specs: cdi.Specs | None  # given with the shared plugin's --use-cdi


class Resource:
    """Resource answers the kubelet's DevicePlugin calls for one extended resource."""

    def __init__(self, name: str, backend: Backend, *, is_pool: bool) -> None:
        self.name = name
        self.is_pool = is_pool
        self.options = pb.DevicePluginOptions(
            pre_start_required=not is_pool, get_preferred_allocation_available=not is_pool
        )
        self.dropped_at: float | None = None  # when the last stream ended, if none is open now
        self._backend = backend
        self._streams: set[object] = set()

    def GetDevicePluginOptions(
        self, request: pb.Empty, context: grpc.ServicerContext
    ) -> pb.DevicePluginOptions:
        return self.options

    def ListAndWatch(
        self, request: pb.Empty, context: grpc.ServicerContext
    ) -> Iterator[pb.ListAndWatchResponse]:
        wake, ended = sockets.stream_events(context)
        self._streams.add(ended)
        self.dropped_at, sent = None, None
        backend = self._backend
        try:
            with backend.monitor.changed.connected(wake), backend.ledger.changed.connected(wake):
                for _ in wakeups(wake, ended, every=_RECHECK_SECONDS, settle=_SETTLE_SECONDS):
                    if (units := self.advertised()) != sent:
                        sent = units
                        yield pb.ListAndWatchResponse(devices=map(_device, units))
        finally:
            self._streams.discard(ended)
            self.dropped_at = None if self._streams else time.monotonic()

    def GetPreferredAllocation(
        self, request: pb.PreferredAllocationRequest, context: grpc.ServicerContext
    ) -> pb.PreferredAllocationResponse:
        response = pb.PreferredAllocationResponse()
        # The kubelet's list may be a moment older than ours.
        unhealthy = {unit.id for unit in self.advertised() if not unit.healthy}
        for each in request.container_requests:
            usable = [unit for unit in each.available_deviceIDs if unit not in unhealthy]
            required = list(each.must_include_deviceIDs)
            choice = self._backend.units.preferred(usable, required, each.allocation_size)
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
                self._backend.units.check_unchanged(request.devices_ids)
        except Error as error:
            log.warning("cannot start a container with %s: %s", self.name, error)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.PreStartContainerResponse()

    def advertised(self) -> list[Unit]:
        if not self.is_pool:
            return self._backend.units.advertised(self.name)
        pool, devices = self._pool()
        ready = shared_pools.is_ready(self._backend.monitor.snapshot)
        return [Unit(str(n), healthy=ready) for n in range(pool.units if devices else 0)]

    def _pool(self) -> tuple[Pool, list[Device]]:
        snapshot = self._backend.monitor.snapshot
        matches = (pool for pool in snapshot.config.pools if pool.resource_name == self.name)
        pool = next(matches, Pool(resource_name=self.name))
        return pool, shared_pools.members(snapshot, pool)

    def _allocate_units(self, wanted: list[list[str]]) -> list[pb.ContainerAllocateResponse]:
        grants = self._backend.units.allocate(self.name, [u for units in wanted for u in units])
        holdings = {grant.holdings[0].unit: grant.holdings[0] for grant in grants}
        replies = []
        for units in wanted:
            held = [holdings[unit] for unit in units]
            nodes = [node for h in held for node in h.device.nodes(management=h.management)]
            replies.append(_reply([granted.device for granted in held], nodes, "rw"))
        return replies

    def _allocate_pool(self, wanted: list[list[str]]) -> list[pb.ContainerAllocateResponse]:
        pool, devices = self._pool()
        if not devices:
            raise Error(f"no NIC matches {self.name} now: run `rdma-dra devices` on the node")
        log.info("allocated %s: %s", self.name, ", ".join(device.label for device in devices))
        if specs := self._backend.pool_specs:
            with self._backend.ledger.transaction():
                specs.write_pool(pool)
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
    simulated = any(device.simulated for device in devices)  # then the host has no such node
    for path in dict.fromkeys(node.path for node in nodes):
        host_path = "/dev/null" if simulated else path
        reply.devices.add(container_path=path, host_path=host_path, permissions=permissions)
    return reply
