"""The DRA plugin API's calls: prepare, unprepare and the health stream."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

import grpc

from dra_driver.agent.allocator import cdi
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.plugins.dra.prepare import Claims
from dra_driver.agent.publish import metrics
from dra_driver.health import holder_health
from dra_driver.model import Condition, DeviceState, Error, Grant, Ref
from dra_driver.rpc import dra_health_pb2, dra_pb2, sockets
from dra_driver.runtime import exhaustion
from dra_driver.runtime.logs import one_line

log = logging.getLogger(__name__)

_HEALTH_RESEND_SECONDS = 10.0  # The kubelet calls a report stale after 30 s.


@dataclass
class Plugin:
    """Plugin answers the kubelet's DRA calls. One bad claim never fails the rest of its batch."""

    node_name: str
    claims: Claims
    monitor: Monitor
    ledger: Ledger

    def NodePrepareResources(
        self, request: dra_pb2.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> dra_pb2.NodePrepareResourcesResponse:
        response = dra_pb2.NodePrepareResourcesResponse()
        for claim in request.claims:
            ref = Ref(uid=claim.uid, namespace=claim.namespace, name=claim.name)
            result, started = response.claims[claim.uid], time.perf_counter()
            try:
                grant = self.claims.prepare(ref, context.is_active)
                result.devices.extend(self._devices(grant))
            except Exception as error:
                result.error = _refusal("prepare", ref, error)
                metrics.PREPARE_ERRORS.inc()
            metrics.PREPARE_SECONDS.observe(time.perf_counter() - started)
        return response

    def NodeUnprepareResources(
        self, request: dra_pb2.NodeUnprepareResourcesRequest, context: grpc.ServicerContext
    ) -> dra_pb2.NodeUnprepareResourcesResponse:
        response = dra_pb2.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            result = response.claims[claim.uid]  # The kubelet needs an entry for a success too.
            try:
                self.claims.unprepare(claim.uid, context.is_active)
            except Exception as error:
                ref = Ref(uid=claim.uid, namespace=claim.namespace, name=claim.name)
                result.error = _refusal("unprepare", ref, error)
                metrics.UNPREPARE_ERRORS.inc()
        return response

    def NodeWatchResources(
        self, request: dra_health_pb2.NodeWatchResourcesRequest, context: grpc.ServicerContext
    ) -> Iterator[dra_health_pb2.NodeWatchResourcesResponse]:
        for _ in sockets.wakeups(context, self.monitor.changed, resync=_HEALTH_RESEND_SECONDS):
            snapshot = self.monitor.snapshot
            devices = (h for s in snapshot.states.values() for h in self._health(s, snapshot.boot))
            yield dra_health_pb2.NodeWatchResourcesResponse(devices=devices)

    def _devices(self, grant: Grant) -> Iterator[dra_pb2.Device]:
        for granted, cdi_id in zip(grant.holdings, cdi.device_ids(grant), strict=True):
            yield dra_pb2.Device(
                request_names=[granted.request.partition("/")[0]],
                pool_name=self.node_name,
                device_name=granted.unit,
                cdi_device_ids=[cdi_id],
                share_id=granted.share_id or None,
            )

    def _health(self, state: DeviceState, boot: str) -> Iterator[dra_health_pb2.DeviceHealth]:
        """Returns one report for each name that a claim may know the device by."""
        names = [state.device.name, *state.units] if state.for_claims else []
        failures: dict[str, Condition | None] = dict.fromkeys(
            names, state.conditions.affecting_pods
        )
        for grant, granted in self.ledger.holders(state.device.name):
            if grant.claim:  # The kubelet cannot tell apart the holders of one name.
                own = holder_health.failure(grant, granted, state, boot)
                failures[granted.unit] = own or failures.get(granted.unit)
        for name, failure in sorted(failures.items()):
            yield dra_health_pb2.DeviceHealth(
                device=dra_health_pb2.DeviceIdentifier(pool_name=self.node_name, device_name=name),
                health=dra_health_pb2.UNHEALTHY if failure else dra_health_pb2.HEALTHY,
                last_updated_time=int(time.time()),
                message=one_line(failure.message) if failure else "",
            )


def _refusal(action: str, ref: Ref, error: Exception) -> str:
    if exhaustion.is_ours(error):
        error = exhaustion.refusal(error)
    if isinstance(error, Error):
        log.warning("cannot %s claim %s: %s", action, ref, one_line(str(error)))
        return one_line(str(error))
    log.exception("cannot %s claim %s", action, ref)
    return one_line(f"internal error {error!r}: see the rdma-dra agent's log on this node")
