"""Keeps one device-plugin endpoint for each extended resource served and registered."""

import hashlib
import logging
import threading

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
# A restarted kubelet kills pods whose resource is not back in time, so the loop runs this often
# while the kubelet is away. The end of our streams shows that it has gone.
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
        self.last_error = LastError(log, initially=f"{resource.name} is not registered yet")
        self._server: sockets.Server | None = None
        self._registered_with: object = None
        self._retry_at = 0.0

    def maintain(self, now: float) -> None:
        kubelet = files.identity(self._kubelet_socket)
        if not self._server or not self._server.is_reachable():  # A starting kubelet deletes it.
            self.close()
            self._server = sockets.Server([self._path], [sockets.handler(_PLUGIN, self.resource)])
        # The kubelet keys plugins by resource, so an old agent's exit can cut off its successor.
        dropped = self.resource.dropped_at
        if dropped is not None and now - dropped > _DROPPED_SECONDS:
            self._registered_with = self.resource.dropped_at = None
        if kubelet is None:
            raise Error(
                f"cannot register {self.resource.name}, as {self._kubelet_socket} does not exist: "
                "check that the kubelet is running, and that --kubelet-dir (in the chart, "
                "devicePluginDir) leads to its device-plugins directory"
            )
        if kubelet != self._registered_with and now >= self._retry_at:
            self._register(now)
            self._registered_with = kubelet
            self.last_error.clear()
            units = ", ".join(unit.id for unit in self.resource.advertised()[:16]) or "no units"
            log.info("registered %s with the kubelet: %s", self.resource.name, units)

    def close(self) -> None:
        if self._server:
            self._server.stop()
        self._server = self._registered_with = None
        self._retry_at = 0

    def _register(self, now: float) -> None:
        request = pb.RegisterRequest(
            version="v1beta1",
            endpoint=self._path.name,
            resource_name=self.resource.name,
            options=self.resource.options,
        )
        self.last_error.problem = self.last_error.problem or f"registering {self.resource.name}"
        self.resource.dropped_at = None
        try:
            with sockets.channel(self._kubelet_socket) as channel:
                sockets.stub(channel, _REGISTRATION, "Register")(request, _REGISTER_SECONDS)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                self._retry_at = now + _REFUSED_SECONDS
                cause = error.details()
            else:
                cause = "nothing answers there. Check that the kubelet is running"
            raise Error(
                f"cannot register {self.resource.name} at {self._kubelet_socket}: {cause}"
            ) from error


class DevicePlugin:
    """DevicePlugin keeps each configured resource registered, across restarts of the kubelet."""

    def __init__(self, kubelet: Kubelet, backend: Backend) -> None:
        self.sent = backend.sent
        self._kubelet = kubelet
        self._backend = backend
        self._lock = threading.Lock()
        self._closed = False
        self._endpoints: dict[tuple[str, bool], _Endpoint] = {}

    def problems(self) -> list[str]:
        endpoints = self._endpoints.copy()
        missing = [f"{key[0]} is not served yet" for key in self._wanted() if key not in endpoints]
        return missing + [e.last_error.problem for e in endpoints.values() if e.last_error.problem]

    def healthy_units(self) -> dict[str, int]:
        """Returns what the kubelet was last told of each resource that it is listening to."""
        resources = (endpoint.resource for endpoint in self._endpoints.copy().values())
        return {each.name: each.healthy for each in resources if each.healthy is not None}

    def reconcile(self) -> float | None:
        with self._lock:
            if not self._closed:
                self._reconcile()
        waiting = (e.last_error.problem or e.resource.dropped_at for e in self._endpoints.values())
        return _WAITING_SECONDS if any(waiting) else None

    def close(self) -> None:
        with self._lock:
            self._closed = True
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
                endpoint.maintain(self._backend.clock.now())
            except Error as error:
                endpoint.last_error.set(str(error))
