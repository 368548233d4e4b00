"""The kubelet's directory, and what it tells about pods and their devices."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc

from dra_driver.agent import state_files
from dra_driver.model import Ref
from dra_driver.rpc import pod_resources_pb2, sockets

_POD_RESOURCES = pod_resources_pb2.DESCRIPTOR.services_by_name["PodResourcesLister"]
_TIMEOUT_SECONDS = 1.0


class Assignment(NamedTuple):
    """Assignment is a device-plugin unit that the kubelet gave to a container."""

    pod: Ref
    container: str
    resource_name: str
    unit: str


@dataclass(frozen=True)
class Kubelet:
    """Kubelet knows the paths below the kubelet's root. What it cannot find out, it calls None."""

    root: Path

    @property
    def registry(self) -> Path:
        return self.root / "plugins_registry"

    @property
    def plugin_directory(self) -> Path:
        return state_files.plugin_directory(self.root)

    @property
    def device_plugins(self) -> Path:
        return self.root / "device-plugins"

    @property
    def device_plugin_socket(self) -> Path:
        """Returns where device plugins register."""
        return self.device_plugins / "kubelet.sock"

    @property
    def pod_resources_socket(self) -> Path:
        return self.root / "pod-resources/kubelet.sock"

    @property
    def checkpoint_file(self) -> Path:
        return self.device_plugins / "kubelet_internal_checkpoint"

    def has_pod(self, uid: str) -> bool | None:
        """Returns whether the pod's directory exists.

        The kubelet removes it only after every container has stopped, even for a force-deleted pod.
        None if that cannot be seen.
        """
        try:
            pods = self.root / "pods"
            return (pods / uid).exists() if uid and pods.is_dir() else None
        except OSError:
            return None

    def checkpoint(self) -> list[Assignment] | None:
        """Names pods by UID, and has init containers and stale entries.

        Returns None if unreadable.
        """
        try:
            entries = json.loads(self.checkpoint_file.read_bytes())["Data"]["PodDeviceEntries"]
            return [
                Assignment(Ref(uid=e["PodUID"]), e["ContainerName"], e["ResourceName"], unit)
                for e in entries or ()
                for on_numa_node in e["DeviceIDs"].values()
                for unit in on_numa_node
            ]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def pod_resources(self) -> list[Assignment] | None:
        """Names pods by name. It omits live holders at times, and returns None if it is down."""
        pods = self._list()
        return None if pods is None else [each for pod in pods for each in _assignments(pod)]

    def claims_of(self, pod: Ref) -> dict[str, set[str]]:
        """Returns each container's claims, as namespace/name.

        Like `pod_resources`, it can only confirm.
        """
        return {
            container.name: {
                f"{c.claim_namespace}/{c.claim_name}" for c in container.dynamic_resources
            }
            for listed in self._list() or ()
            if (listed.namespace, listed.name) == (pod.namespace, pod.name)
            for container in listed.containers
        }

    def containers_with(self, claim: Ref) -> set[str] | None:
        """Returns each container that has the claim, as namespace/pod/name. It can omit some."""
        if (pods := self._list()) is None:
            return None
        return {
            f"{pod.namespace}/{pod.name}/{container.name}"
            for pod in pods
            for container in pod.containers
            for each in container.dynamic_resources
            if (each.claim_namespace, each.claim_name) == (claim.namespace, claim.name)
        }

    def _list(self) -> list[pod_resources_pb2.PodResources] | None:
        path = self.pod_resources_socket
        if not path.exists():
            return None
        try:
            with sockets.channel(path) as channel:
                request = pod_resources_pb2.ListPodResourcesRequest()
                reply = sockets.stub(channel, _POD_RESOURCES, "List")(request, _TIMEOUT_SECONDS)
        except grpc.RpcError:
            return None
        return list(reply.pod_resources)


def _assignments(pod: pod_resources_pb2.PodResources) -> list[Assignment]:
    ref = Ref(namespace=pod.namespace, name=pod.name)
    return [
        Assignment(ref, container.name, devices.resource_name, unit)
        for container in pod.containers
        for devices in container.devices
        for unit in devices.device_ids
    ]
