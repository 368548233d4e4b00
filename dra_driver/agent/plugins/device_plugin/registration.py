"""Keeps one device-plugin endpoint for each extended resource served and registered."""

import hashlib
import logging
import threading
import time

import grpc

from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.plugins.device_plugin.service import Backend, Resource
from dra_driver.model import Error
from dra_driver.rpc import device_plugin_pb2 as pb
from dra_driver.rpc import sockets
from dra_driver.runtime import files
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)

_PLUGIN = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
_REGISTRATION = pb.DESCRIPTOR.services_by_name["Registration"]
# A restarted kubelet kills pods whose resource is not back in time, so we look often while it is
# away. Its death ends our streams, which is how we know.
_STEADY_SECONDS = 0.75
_WAITING_SECONDS = 0.1
_REGISTER_SECONDS = 5.0
_REFUSED_SECONDS = 2.0
_DROPPED_SECONDS = 2.0


def socket_name(resource_name: str) -> str:
    """Returns a short name, since a socket's whole path has to fit in 107 bytes."""
    digest = hashlib.sha256(resource_name.encode()).hexdigest()[:6]
    return f"rdma-{resource_name.partition('/')[2][:11]}-{digest}.sock"


class _Endpoint:
    def __init__(self, resource: Resource, kubelet: Kubelet) -> None:
        self.resource = resource
        self._path = kubelet.device_plugins / socket_name(resource.name)
        self._kubelet_socket = kubelet.device_plugin_socket
        self.condition = LastError(log, initially=f"{resource.name} is not registered yet")
        self._server: sockets.Server | None = None
        self._registered_with: object = None
        self._retry_at = 0.0

    def maintain(self) -> None:
        kubelet = files.identity(self._kubelet_socket)
        if not self._server or not self._server.is_reachable():  # a starting kubelet deletes it
            self.close()
            self._server = sockets.Server([self._path], [sockets.handler(_PLUGIN, self.resource)])
        # The kubelet keys plugins by resource, so an old agent's exit can cut off its successor.
        dropped = self.resource.dropped_at
        if dropped is not None and time.monotonic() - dropped > _DROPPED_SECONDS:
            self._registered_with = self.resource.dropped_at = None
        if kubelet is None:
            raise Error(
                f"cannot register {self.resource.name}, as {self._kubelet_socket} does not exist: "
                "check that the kubelet is running, and that --kubelet-dir (in the chart, "
                "devicePluginDir) leads to its device-plugins directory"
            )
        if kubelet != self._registered_with and time.monotonic() >= self._retry_at:
            self._register()
            self._registered_with = kubelet
            self.condition.clear()
            units = ", ".join(unit.id for unit in self.resource.advertised()[:16]) or "no units"
            log.info("registered %s with the kubelet: %s", self.resource.name, units)

    def close(self) -> None:
        if self._server:
            self._server.stop()
        self._server = self._registered_with = None
        self._retry_at = 0

    def _register(self) -> None:
        request = pb.RegisterRequest(
            version="v1beta1",
            endpoint=self._path.name,
            resource_name=self.resource.name,
            options=self.resource.options,
        )
        self.condition.problem = self.condition.problem or f"registering {self.resource.name}"
        self.resource.dropped_at = None
        try:
            with sockets.channel(self._kubelet_socket) as channel:
                sockets.stub(channel, _REGISTRATION, "Register")(request, _REGISTER_SECONDS)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                self._retry_at = time.monotonic() + _REFUSED_SECONDS
                cause = error.details()
            else:
                cause = "nothing answers there. Check that the kubelet is running"
            raise Error(
                f"cannot register {self.resource.name} at {self._kubelet_socket}: {cause}"
            ) from error


class DevicePlugin:
    """DevicePlugin keeps each configured resource registered, across restarts of the kubelet."""

    def __init__(self, kubelet: Kubelet, backend: Backend) -> None:
        self._kubelet = kubelet
        self._backend = backend
        self._lock = threading.Lock()
        self._endpoints: dict[tuple[str, bool], _Endpoint] = {}

    def problems(self) -> list[str]:
        endpoints = self._endpoints.copy()
        missing = [f"{key[0]} is not served yet" for key in self._wanted() if key not in endpoints]
        return missing + [e.condition.problem for e in endpoints.values() if e.condition.problem]

    def run(self, stop: threading.Event) -> None:
        while True:
            with self._lock:
                if stop.is_set():
                    return
                self._reconcile()
            endpoints = self._endpoints.values()
            waiting = any(e.condition.problem or e.resource.dropped_at for e in endpoints)
            stop.wait(_WAITING_SECONDS if waiting else _STEADY_SECONDS)

    def close(self) -> None:
        with self._lock:
            for endpoint in self._endpoints.values():
                endpoint.close()

    def _wanted(self) -> list[tuple[str, bool]]:
        """Returns each resource's name, and whether it is a pool."""
        config = self._backend.monitor.snapshot.config
        groups = [(group.resource_name, False) for group in config.groups if group.resource_name]
        return [*dict.fromkeys(groups), *((pool.resource_name, True) for pool in config.pools)]

    def _reconcile(self) -> None:
        wanted = self._wanted()
        for key in self._endpoints.keys() - wanted:
            self._endpoints.pop(key).close()
            log.info("%s left the config, and is no longer served", key[0])
        for name, is_pool in wanted:
            if (name, is_pool) not in self._endpoints:
                resource = Resource(name, self._backend, is_pool=is_pool)
                self._endpoints[name, is_pool] = _Endpoint(resource, self._kubelet)
            endpoint = self._endpoints[name, is_pool]
            try:
                endpoint.maintain()
            except Error as error:
                endpoint.condition.set(str(error))
