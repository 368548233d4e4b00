"""A stand-in for the container runtime's side of NRI, on a real socket."""

import socket
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from dra_driver.agent.plugins.nri import ttrpc
from dra_driver.rpc import nri_pb2, ttrpc_pb2

_PLUGIN = "nri.pkg.api.v1alpha1.Plugin"
_PATIENCE = 60  # no test may fail for a slow machine, so calls allow far more than the real 2 s


class PluginError(Exception):
    def __init__(self, status: ttrpc_pb2.Status) -> None:
        super().__init__(status.message)
        self.code = status.code


def sandbox(name: str, uid: str, netns: str = "", namespace: str = "default") -> nri_pb2.PodSandbox:
    """With no `netns`, that of a host-network pod."""
    pod = nri_pb2.PodSandbox(id=uuid.uuid4().hex, name=name, uid=uid, namespace=namespace)
    pod.linux.namespaces.add(type="mount")
    if netns:
        pod.linux.namespaces.add(type="network", path=netns)
    return pod


class Runtime:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.pods: dict[str, nri_pb2.PodSandbox] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.settimeout(_PATIENCE)
        self._listener.bind(str(path))
        self._listener.listen()
        self._socket: socket.socket | None = None

    def accept(self, *, synchronize: bool = True) -> None:
        """Registers and configures the plugin, and tells it of `pods`, one request each."""
        self.disconnect()
        self._socket, _ = self._listener.accept()
        self._socket.settimeout(_PATIENCE)
        self._peer = ttrpc.Connection(self._socket)
        self._messages = self._peer.messages()
        registration = next(self._messages)
        assert (registration.channel, registration.request().method) == (2, "RegisterPlugin")
        self._peer.answer(registration, b"")
        self.events = nri_pb2.ConfigureResponse.FromString(self.call("Configure", b"")).events
        if synchronize:
            for pod in self.pods.values():
                request = nri_pb2.SynchronizeRequest(pods=[pod], more=True)
                reply = self.call("Synchronize", request.SerializeToString())
                assert nri_pb2.SynchronizeResponse.FromString(reply).more
            self.call("Synchronize", b"")

    def disconnect(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def close(self) -> None:
        self._listener.close()
        self.path.unlink(missing_ok=True)
        self.disconnect()

    def send_raw(self, data: bytes) -> None:
        self._socket.sendall(data)

    def call(self, method: str, payload: bytes, timeout: float = _PATIENCE) -> bytes:
        request = ttrpc_pb2.Request(
            service=_PLUGIN, method=method, payload=payload, timeout_nano=int(timeout * 1e9)
        )
        stream = self._peer.call(ttrpc.Channel.PLUGIN, request)
        message = next(self._messages)
        assert (message.channel, message.stream) == (1, stream)
        if message.response().status.code:
            raise PluginError(message.response().status)
        return message.response().payload

    def run_pod(self, pod: nri_pb2.PodSandbox, timeout: float = _PATIENCE) -> None:
        """As containerd does, stops a sandbox that the plugin refused."""
        try:
            self._event(nri_pb2.RUN_POD_SANDBOX, pod, timeout)
        except PluginError:
            self.stop_pod(pod)
            raise
        self.pods[pod.id] = pod

    def stop_pod(self, pod: nri_pb2.PodSandbox) -> None:
        """As with containerd 1.7, the event names no namespaces."""
        self.pods.pop(pod.id, None)
        bare = nri_pb2.PodSandbox(id=pod.id, name=pod.name, uid=pod.uid, namespace=pod.namespace)
        self._event(nri_pb2.STOP_POD_SANDBOX, bare, _PATIENCE)
        self._event(nri_pb2.REMOVE_POD_SANDBOX, bare, _PATIENCE)

    def create_container(
        self,
        pod: nri_pb2.PodSandbox,
        devices: Iterable[str],
        *,
        name: str = "main",
        env: Sequence[str] = (),
        rlimits: Sequence[nri_pb2.POSIXRlimit] = (),
        mounts: Sequence[str] = (),
        timeout: float = _PATIENCE,
    ) -> dict[str, object]:
        """Returns the variables, mounts and limits that the plugin adds."""
        container = nri_pb2.Container(pod_sandbox_id=pod.id, name=name, env=env, rlimits=rlimits)
        for path in devices:
            container.linux.devices.add(path=path)
        for path in mounts:
            container.mounts.add(destination=path)
        request = nri_pb2.CreateContainerRequest(pod=pod, container=container)
        reply = self.call("CreateContainer", request.SerializeToString(), timeout)
        adjust = nri_pb2.CreateContainerResponse.FromString(reply).adjust
        added: dict[str, object] = {item.key: item.value for item in adjust.env}
        added |= {mount.destination: mount.source for mount in adjust.mounts}
        added |= adjust.linux.resources.unified
        return added | {limit.type: (limit.soft, limit.hard) for limit in adjust.rlimits}

    def _event(self, event: int, pod: nri_pb2.PodSandbox, timeout: float) -> None:
        assert self.events & 1 << event - 1
        request = nri_pb2.StateChangeEvent(event=event, pod=pod)
        self.call("StateChange", request.SerializeToString(), timeout)
