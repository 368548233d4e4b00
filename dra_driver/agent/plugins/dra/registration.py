"""Keeps the DRA plugin's sockets served, and registered with the kubelet."""

import contextlib
import logging
import threading

import grpc

from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.plugins.dra.service import Plugin
from dra_driver.model import DRIVER, Error
from dra_driver.rpc import dra_health_pb2, dra_pb2, registration_pb2, sockets
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal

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
_CONFIRM_SECONDS = 10.0
_GRACE_SECONDS = 0.5  # Short, because a health stream never ends by itself.


class Endpoint:
    """Endpoint keeps the service and registration sockets in place until the kubelet takes them."""

    def __init__(self, kubelet: Kubelet, plugin: Plugin, registered: Signal, clock: Clock) -> None:
        self.last_error = LastError(log)
        self._registered = registered
        self._kubelet = kubelet
        self._clock = clock
        self._closed = False
        self.name_sockets("")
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
        """Keeps the sockets apart from those of an agent that overlaps. Call it first."""
        suffix = f"-{instance}" if instance else ""
        self._service_path = self._kubelet.plugin_directory / f"dra{suffix}.sock"
        self._registration_path = self._kubelet.registry / f"{DRIVER}{suffix}-reg.sock"
        self.last_error.problem = self._waiting = (
            f"the kubelet has not registered {self._registration_path}: check that it is running, "
            "and that --kubelet-dir (chart value kubeletDir) is its --root-dir"
        )

    def reconcile(self, wanted: bool) -> None:
        """Binds the sockets if one is missing, and offers them again if no kubelet took them."""
        with self._lock:
            if self._closed or not wanted:
                self._stop()
            elif not self._server or not self._server.is_reachable():
                self._stop()
                paths = [self._service_path, self._registration_path]
                try:
                    self._server = sockets.Server(paths, self._handlers)
                except Error as error:
                    self.last_error.problem = str(error)
                    raise
                self._offered_at = self._clock.now()
            elif (
                self.last_error.problem and self._clock.now() - self._offered_at > _CONFIRM_SECONDS
            ):
                self.last_error.set(self.last_error.problem)
                # The kubelet ignores a name with a leading dot, so it sees the socket go and come.
                hidden = self._registration_path.with_name(f".{self._registration_path.name}")
                with contextlib.suppress(OSError):
                    self._registration_path.replace(hidden).replace(self._registration_path)
                self._offered_at = self._clock.now()

    def close(self) -> None:
        self._closed = True
        self.reconcile(wanted=False)

    def _stop(self) -> None:
        if self._server:
            self._server.stop(_GRACE_SECONDS)
        self._server = None
        self.last_error.problem = self._waiting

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
            self.last_error.clear()
            self._registered.send()
            log.info("registered with the kubelet as the DRA driver %s", DRIVER)
        else:
            self.last_error.set(f"the kubelet refused {self._registration_path}: {request.error}")
        return registration_pb2.RegistrationStatusResponse()
