"""A stand-in for the kubelet. It speaks the real protocols on real sockets, but runs nothing."""

import contextlib
import json
import shutil
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from dra_driver.agent.kubelet import Assignment, Kubelet
from dra_driver.model import Error, Ref
from dra_driver.rpc import (
    device_plugin_pb2,
    dra_health_pb2,
    dra_pb2,
    pod_resources_pb2,
    registration_pb2,
    sockets,
)
from dra_driver.runtime import files

_WATCHER = registration_pb2.DESCRIPTOR.services_by_name["Registration"]
_DRA = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]
_HEALTH = dra_health_pb2.DESCRIPTOR.services_by_name["DRAResourceHealth"]
_REGISTRATION = device_plugin_pb2.DESCRIPTOR.services_by_name["Registration"]
_DEVICE_PLUGIN = device_plugin_pb2.DESCRIPTOR.services_by_name["DevicePlugin"]
_POD_RESOURCES = pod_resources_pb2.DESCRIPTOR.services_by_name["PodResourcesLister"]
_CALL_SECONDS = 45


class StandInKubelet:
    """StandInKubelet speaks the kubelet's side of both APIs on real sockets, and runs no pod."""

    def __init__(self, root: Path, cdi_directory: Path) -> None:
        self.paths = Kubelet(root)
        self.cdi_directory = cdi_directory
        self.registrations: list[str] = []  # every driver and resource name, in order
        self.units: dict[str, dict[str, device_plugin_pb2.Device]] = {}  # by resource, then ID
        self.checkpointed: list[Assignment] = []
        self.listed: list[Assignment] = []  # what PodResources admits to
        self.listed_claims: list[tuple[Ref, str, Ref]] = []  # likewise: pod, container, claim
        self._drivers: dict[Path, tuple[object, grpc.Channel]] = {}  # by registration socket
        self._plugins: dict[str, grpc.Channel] = {}
        self._servers: list[sockets.Server] = []
        self._stopping = threading.Event()
        self._watcher: threading.Thread | None = None
        for directory in (self.paths.registry, self.paths.device_plugins, root / "pods"):
            directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        for socket in self.paths.device_plugins.glob("*.sock"):
            socket.unlink()
        self.write_checkpoint()
        for path, service in (
            (self.paths.device_plugin_socket, _REGISTRATION),
            (self.paths.pod_resources_socket, _POD_RESOURCES),
        ):
            self._servers.append(sockets.Server([path], [sockets.handler(service, self)]))
        self._stopping.clear()
        self._watcher = threading.Thread(target=self._watch_registry, daemon=True)
        self._watcher.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._watcher:
            self._watcher.join()
        while self._servers:
            self._servers.pop().stop()
        for channel in [*self._plugins.values(), *(each for _, each in self._drivers.values())]:
            channel.close()
        self._plugins, self._drivers, self.units = {}, {}, {}

    @property
    def drivers(self) -> list[grpc.Channel]:
        """Returns the registered instances of the DRA driver, the newest last."""
        return [channel for _, channel in self._drivers.copy().values()]

    def prepare(self, *claims: Ref, instance: int = -1) -> dra_pb2.NodePrepareResourcesResponse:
        request = dra_pb2.NodePrepareResourcesRequest(claims=_claims(claims))
        reply: dra_pb2.NodePrepareResourcesResponse = _call(
            self._driver(instance), _DRA, "NodePrepareResources", request
        )
        return reply

    def unprepare(self, *claims: Ref, instance: int = -1) -> dra_pb2.NodeUnprepareResourcesResponse:
        request = dra_pb2.NodeUnprepareResourcesRequest(claims=_claims(claims))
        reply: dra_pb2.NodeUnprepareResourcesResponse = _call(
            self._driver(instance), _DRA, "NodeUnprepareResources", request
        )
        return reply

    def health(self) -> Any:
        """Returns a new DRA health stream."""
        request = dra_health_pb2.NodeWatchResourcesRequest()
        return sockets.stub(self._driver(-1), _HEALTH, "NodeWatchResources")(request)

    def container(self, cdi_ids: Iterable[str]) -> tuple[list[str], dict[str, str]]:
        """Returns the device nodes and variables that a runtime would inject for these IDs."""
        edits: dict[str, Any] = {}
        for path in self.cdi_directory.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):
                spec = json.loads(path.read_text())
                edits |= {
                    f"{spec['kind']}={d['name']}": d["containerEdits"] for d in spec["devices"]
                }
        chosen = [edits[cdi_id] for cdi_id in cdi_ids]
        nodes = dict.fromkeys(node["path"] for edit in chosen for node in edit["deviceNodes"])
        return list(nodes), dict(each.split("=", 1) for edit in chosen for each in edit["env"])

    def call_plugin(self, resource_name: str, method: str, request: object) -> Any:
        return _call(self._plugins[resource_name], _DEVICE_PLUGIN, method, request)

    def allocate(
        self,
        resource_name: str,
        units: Sequence[str],
        pod: Ref | None = None,
        container: str = "main",
    ) -> device_plugin_pb2.ContainerAllocateResponse:
        """With `pod`, also leaves every trace of a running holder that the real kubelet does."""
        request = device_plugin_pb2.AllocateRequest()
        request.container_requests.add(devices_ids=units)
        reply: device_plugin_pb2.AllocateResponse = self.call_plugin(
            resource_name, "Allocate", request
        )
        if pod:
            self.record(resource_name, units, pod, container)
        return reply.container_responses[0]

    def record(
        self, resource_name: str, units: Sequence[str], pod: Ref, container: str = "main"
    ) -> None:
        assignments = [Assignment(pod, container, resource_name, unit) for unit in units]
        self.add_pod(pod)
        self.checkpointed += assignments
        self.listed += assignments
        self.write_checkpoint()

    def add_pod(self, pod: Ref) -> None:
        (self.paths.root / "pods" / pod.uid).mkdir(exist_ok=True)

    def remove_pod(self, pod: Ref) -> None:
        """Its checkpoint entries stay, as they do in the real kubelet."""
        self.listed = [each for each in self.listed if each.pod != pod]
        shutil.rmtree(self.paths.root / "pods" / pod.uid, ignore_errors=True)

    def write_checkpoint(self) -> None:
        entries = [
            {
                "PodUID": pod.uid,
                "ContainerName": name,
                "ResourceName": resource,
                "DeviceIDs": {"0": [unit]},
            }
            for pod, name, resource, unit in self.checkpointed
        ]
        data = json.dumps({"Data": {"PodDeviceEntries": entries or None}, "Checksum": 0})
        files.replace(str(self.paths.checkpoint_file), data.encode(), durable=False)

    def Register(
        self, request: device_plugin_pb2.RegisterRequest, context: grpc.ServicerContext
    ) -> device_plugin_pb2.Empty:
        channel = sockets.channel(self.paths.device_plugins / request.endpoint)
        _call(channel, _DEVICE_PLUGIN, "GetDevicePluginOptions", device_plugin_pb2.Empty())
        self._plugins[request.resource_name] = channel
        threading.Thread(
            target=self._follow, args=(request.resource_name, channel), daemon=True
        ).start()
        self.registrations.append(request.resource_name)
        return device_plugin_pb2.Empty()

    def List(
        self, request: pod_resources_pb2.ListPodResourcesRequest, context: grpc.ServicerContext
    ) -> pod_resources_pb2.ListPodResourcesResponse:
        response = pod_resources_pb2.ListPodResourcesResponse()
        for pod, container, resource_name, unit in self.listed:
            entry = response.pod_resources.add(name=pod.name, namespace=pod.namespace)
            entry.containers.add(name=container).devices.add(
                resource_name=resource_name, device_ids=[unit]
            )
        for pod, container, claim in self.listed_claims:
            entry = response.pod_resources.add(name=pod.name, namespace=pod.namespace)
            entry.containers.add(name=container).dynamic_resources.add(
                claim_name=claim.name, claim_namespace=claim.namespace
            )
        return response

    def _driver(self, instance: int) -> grpc.Channel:
        if not (drivers := self.drivers):
            raise Error("no DRA driver is registered")
        return drivers[instance]

    def _follow(self, resource_name: str, channel: grpc.Channel) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed
            stream = sockets.stub(channel, _DEVICE_PLUGIN, "ListAndWatch")
            for update in stream(device_plugin_pb2.Empty()):
                self.units[resource_name] = {device.ID: device for device in update.devices}
        if self._plugins.get(resource_name) is channel:
            self.units.pop(resource_name, None)

    def _watch_registry(self) -> None:
        while not self._stopping.wait(0.02):
            present = {path: files.identity(path) for path in self.paths.registry.glob("*.sock")}
            for path, (identity, _) in self._drivers.copy().items():
                if present.get(path) != identity:
                    del self._drivers[path]  # its channel stays open for calls under way
            for path in present.keys() - self._drivers.keys():
                with contextlib.suppress(grpc.RpcError), sockets.channel(path) as channel:
                    info = _call(channel, _WATCHER, "GetInfo", registration_pb2.InfoRequest())
                    status = registration_pb2.RegistrationStatus(plugin_registered=True)
                    _call(channel, _WATCHER, "NotifyRegistrationStatus", status)
                    self._drivers[path] = present[path], sockets.channel(Path(info.endpoint))
                    self.registrations.append(info.name)


def _claims(refs: Iterable[Ref]) -> list[dra_pb2.Claim]:
    return [dra_pb2.Claim(namespace=ref.namespace, name=ref.name, uid=ref.uid) for ref in refs]


def _call(channel: grpc.Channel, service: ServiceDescriptor, method: str, request: object) -> Any:
    return sockets.stub(channel, service, method)(request, _CALL_SECONDS)
