"""The DRA plugin as the kubelet sees it: registration, prepare, unprepare and health."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from dra_driver.agent.allocator import cdi
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.plugins.dra.prepare import Claims
from dra_driver.agent.publish import metrics
from dra_driver.health import holder_health
from dra_driver.model import DRIVER, DeviceState, Error, Fault, Grant, Ref
from dra_driver.rpc import dra_health_pb2, dra_pb2, registration_pb2, sockets
from dra_driver.runtime import exhaustion
from dra_driver.runtime.logs import LastError, one_line
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)

_REGISTRATION = registration_pb2.DESCRIPTOR.services_by_name["Registration"]
_PLUGIN = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]
_HEALTH = dra_health_pb2.DESCRIPTOR.services_by_name["DRAResourceHealth"]
_VERSIONS = [
    "v1.DRAPlugin",
    "v1beta1.DRAPlugin",
    "v1alpha1.DRAResourceHealth",
    "v1.DRAResourceHealth",
]
_HEALTH_RESEND_SECONDS = 10.0  # the kubelet calls a report stale after 30
_CONFIRM_SECONDS = 10.0
_CHECK_SECONDS = 2.0
_GRACE_SECONDS = 0.5  # short, because a health stream never ends by itself


class Plugin:
    """Plugin answers the kubelet's DRA calls. One bad claim never fails the rest of its batch."""

    def __init__(self, node_name: str, claims: Claims, monitor: Monitor, ledger: Ledger) -> None:
        self._node_name = node_name
        self._claims = claims
        self._monitor = monitor
        self._ledger = ledger

    def NodePrepareResources(
        self, request: dra_pb2.NodePrepareResourcesRequest, context: grpc.ServicerContext
    ) -> dra_pb2.NodePrepareResourcesResponse:
        response = dra_pb2.NodePrepareResourcesResponse()
        for claim in request.claims:
            ref = Ref(uid=claim.uid, namespace=claim.namespace, name=claim.name)
            result, started = response.claims[claim.uid], time.perf_counter()
            try:
                # The loops that a grant wakes would compete with the reply for the interpreter.
                with self._ledger.changed.postponed(context.add_callback):
                    grant = self._claims.prepare(ref, context.is_active)
                result.devices.extend(self._devices(grant))
            except Exception as error:  # one bad claim must not fail its batch
                result.error = _refusal("prepare", ref, error)
                metrics.PREPARE_ERRORS.inc()
            metrics.PREPARE_SECONDS.observe(time.perf_counter() - started)
        return response

    def NodeUnprepareResources(
        self, request: dra_pb2.NodeUnprepareResourcesRequest, context: grpc.ServicerContext
    ) -> dra_pb2.NodeUnprepareResourcesResponse:
        response = dra_pb2.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            result = response.claims[claim.uid]  # the kubelet needs an entry for a success too
            try:
                self._claims.unprepare(claim.uid, context.is_active)
            except Exception as error:
                ref = Ref(uid=claim.uid, namespace=claim.namespace, name=claim.name)
                result.error = _refusal("unprepare", ref, error)
                metrics.UNPREPARE_ERRORS.inc()
        return response

    def NodeWatchResources(
        self, request: dra_health_pb2.NodeWatchResourcesRequest, context: grpc.ServicerContext
    ) -> Iterator[dra_health_pb2.NodeWatchResourcesResponse]:
        wake, ended = sockets.stream_events(context)
        with self._monitor.changed.connected(wake):
            for _ in wakeups(wake, ended, every=_HEALTH_RESEND_SECONDS):
                states = self._monitor.snapshot.states.values()
                devices = [health for state in states for health in self._health(state)]
                yield dra_health_pb2.NodeWatchResourcesResponse(devices=devices)

    def _devices(self, grant: Grant) -> Iterator[dra_pb2.Device]:
        for granted, cdi_id in zip(grant.holdings, cdi.device_ids(grant), strict=True):
            yield dra_pb2.Device(
                request_names=[granted.request.partition("/")[0]],
                pool_name=self._node_name,
                device_name=granted.unit,
                cdi_device_ids=[cdi_id],
                share_id=granted.share_id or None,
            )

    def _health(self, state: DeviceState) -> Iterator[dra_health_pb2.DeviceHealth]:
        """Returns one report for each name that a claim may know the device by."""
        names = [state.device.name, *state.units] if state.for_claims else []
        faults: dict[str, Fault | None] = dict.fromkeys(names, state.trouble)
        for grant, granted in self._ledger.holders(state.device.name):
            if grant.claim:  # The kubelet cannot tell apart the holders of one name.
                own = holder_health.fault(grant, granted, state, self._monitor.snapshot.boot)
                faults[granted.unit] = own or faults.get(granted.unit)
        for name, fault in sorted(faults.items()):
            yield dra_health_pb2.DeviceHealth(
                device=dra_health_pb2.DeviceIdentifier(pool_name=self._node_name, device_name=name),
                health=dra_health_pb2.UNHEALTHY if fault else dra_health_pb2.HEALTHY,
                last_updated_time=int(time.time()),
                message=one_line(fault.message) if fault else "",
            )


def _refusal(action: str, ref: Ref, error: Exception) -> str:
    if exhaustion.is_ours(error):
        error = exhaustion.refusal(error)
    if isinstance(error, Error):
        log.warning("cannot %s claim %s: %s", action, ref, one_line(str(error)))
        return one_line(str(error))
    log.exception("cannot %s claim %s", action, ref)
    return one_line(f"internal error {error!r}: see the rdma-dra agent's log on this node")


class Endpoint:
    """Endpoint keeps the service and registration sockets in place until the kubelet takes them."""

    def __init__(
        self,
        kubelet: Kubelet,
        plugin: Plugin,
        instance: str = "",
        on_registered: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_registered = on_registered
        self._kubelet = kubelet
        self.condition = LastError(log)
        self.name_sockets(instance)
        self._handlers = [
            sockets.handler(_REGISTRATION, self),
            sockets.handler(_PLUGIN, plugin),
            sockets.handler(_PLUGIN, plugin, package="k8s.io.kubelet.pkg.apis.dra.v1beta1"),
            sockets.handler(_HEALTH, plugin),
            sockets.handler(_HEALTH, plugin, package="v1"),
        ]
        self._lock = threading.Lock()
        self._server: sockets.Server | None = None
        self._offered_at = 0.0

    def name_sockets(self, instance: str) -> None:
        """Keeps the sockets apart from those of an agent that overlaps. It precedes `serve`."""
        suffix = f"-{instance}" if instance else ""
        self._service_path = self._kubelet.plugin_directory / f"dra{suffix}.sock"
        self._registration_path = self._kubelet.registry / f"{DRIVER}{suffix}-reg.sock"
        self.condition.problem = self._waiting = (
            f"the kubelet has not registered {self._registration_path}: check that it is running, "
            "and that --kubelet-dir (chart value kubeletDir) is its --root-dir"
        )

    def serve(self) -> None:
        """Binds the sockets if one is missing, and offers the plugin anew if no kubelet took it."""
        with self._lock:
            if not self._server or not self._server.is_reachable():
                self._stop()
                paths = [self._service_path, self._registration_path]
                self._server = sockets.Server(paths, self._handlers)
            elif self.condition.problem and time.monotonic() - self._offered_at > _CONFIRM_SECONDS:
                self.condition.set(self.condition.problem)
                # The kubelet ignores a name with a leading dot, so it sees the socket go and come.
                hidden = self._registration_path.with_name(f".{self._registration_path.name}")
                with contextlib.suppress(OSError):
                    self._registration_path.replace(hidden).replace(self._registration_path)
            else:
                return
            self._offered_at = time.monotonic()

    def run(self, stop: threading.Event, wanted: Callable[[], bool]) -> None:
        while not stop.wait(_CHECK_SECONDS):
            try:
                if wanted():
                    self.serve()
                else:
                    self.close()
            except Error as error:
                self.condition.set(str(error))

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        if self._server:
            self._server.stop(_GRACE_SECONDS)
        self._server = None
        self.condition.problem = self._waiting

    def remove_dead_sockets(self) -> None:
        """Removes those of killed agents, which the kubelet would otherwise dial for ever."""
        paths = [
            *self._kubelet.registry.glob(f"{DRIVER}*-reg.sock"),
            *self._kubelet.plugin_directory.glob("dra*.sock"),
        ]
        with self._lock:
            for path in paths:
                if sockets.listening(path) is False:
                    with contextlib.suppress(OSError):
                        path.unlink()

    def GetInfo(
        self, request: registration_pb2.InfoRequest, context: grpc.ServicerContext
    ) -> registration_pb2.PluginInfo:
        return registration_pb2.PluginInfo(
            type="DRAPlugin",
            name=DRIVER,
            endpoint=str(self._service_path),
            supported_versions=_VERSIONS,
        )

    def NotifyRegistrationStatus(
        self, request: registration_pb2.RegistrationStatus, context: grpc.ServicerContext
    ) -> registration_pb2.RegistrationStatusResponse:
        if request.plugin_registered:
            self.condition.clear()
            self._on_registered()
            log.info("registered with the kubelet as the DRA driver %s", DRIVER)
        else:
            self.condition.set(f"the kubelet refused {self._registration_path}: {request.error}")
        return registration_pb2.RegistrationStatusResponse()
