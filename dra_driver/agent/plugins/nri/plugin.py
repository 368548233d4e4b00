"""NRI's Plugin service. A pod that holds nothing of ours is answered from the reading thread."""

import contextlib
import logging
from functools import partial

from dra_driver.agent.network.sandboxes import Sandboxes
from dra_driver.agent.plugins.nri import containers
from dra_driver.agent.plugins.nri.connection import Deadline, OverdueError
from dra_driver.agent.plugins.nri.tuning import Tuning
from dra_driver.model import Error, Ref, Sandbox
from dra_driver.rpc import nri_pb2 as pb

log = logging.getLogger(__name__)

_EVENTS = (pb.RUN_POD_SANDBOX, pb.STOP_POD_SANDBOX, pb.REMOVE_POD_SANDBOX, pb.CREATE_CONTAINER)
_RESERVING, _ATTACHING = "reserving an address", "attaching the NIC"
_MULTUS = "k8s.v1.cni.cncf.io/networks"


class Plugin:
    """Plugin answers the runtime in time, and fails a container that would lack its network."""

    def __init__(
        self, sandboxes: Sandboxes, adjuster: containers.Containers, tuning: Tuning
    ) -> None:
        self._tuning = tuning
        self._sandboxes = sandboxes
        self._containers = adjuster
        self._listed: list[Sandbox] = []  # by the requests of one Synchronize so far
        self._in_use: set[str] = set()

    def Configure(self, request: pb.ConfigureRequest, deadline: Deadline) -> pb.ConfigureResponse:
        log.debug("the runtime is %s %s", request.runtime_name, request.runtime_version)
        self._listed, self._in_use = [], set()
        return pb.ConfigureResponse(events=sum(1 << (event - 1) for event in _EVENTS))

    def Synchronize(
        self, request: pb.SynchronizeRequest, deadline: Deadline
    ) -> pb.SynchronizeResponse:
        self._listed += map(_sandbox, request.pods)
        self._in_use.update(container.pod_sandbox_id for container in request.containers)
        if not request.more:
            self._listed.sort(key=lambda each: (bool(each.netns), each.id in self._in_use))
            self._sandboxes.synchronized(self._listed)
            self._listed, self._in_use = [], set()
            with contextlib.suppress(OverdueError):  # an error here would end the connection
                deadline.run("repairing pods' networks", self._sandboxes.repair)
        return pb.SynchronizeResponse(more=request.more)

    def Shutdown(self, request: pb.Empty, deadline: Deadline) -> pb.Empty:
        return pb.Empty()

    def StateChange(self, request: pb.StateChangeEvent, deadline: Deadline) -> pb.Empty:
        if request.event == pb.RUN_POD_SANDBOX:
            self._start(_sandbox(request.pod), deadline)
        elif request.event in (pb.STOP_POD_SANDBOX, pb.REMOVE_POD_SANDBOX):
            self._stop(_sandbox(request.pod), deadline)
        return pb.Empty()

    def RunPodSandbox(self, request: pb.PodSandboxRequest, deadline: Deadline) -> pb.Empty:
        self._start(_sandbox(request.pod), deadline)
        return pb.Empty()

    def StopPodSandbox(self, request: pb.PodSandboxRequest, deadline: Deadline) -> pb.Empty:
        self._stop(_sandbox(request.pod), deadline)
        return pb.Empty()

    RemovePodSandbox = StopPodSandbox

    def CreateContainer(
        self, request: pb.CreateContainerRequest, deadline: Deadline
    ) -> pb.CreateContainerResponse:
        """No container starts before its pod's network is whole, even one that holds no device."""
        sandbox, container = _sandbox(request.pod), request.container
        deadline.subject = sandbox.pod.uid
        self._sandboxes.started(sandbox)
        owned = containers.ContainerDevices()
        if containers.uverbs_nodes(container):
            owned = deadline.run(
                "asking the kubelet what the container holds",
                lambda: self._containers.starting(sandbox.pod, container),
            )
        grants = [*self._sandboxes.grants_of(sandbox), *(holder.grant for holder in owned.holders)]
        if lacking := self._sandboxes.lacking(sandbox, grants):
            deadline.run(_RESERVING, partial(self._sandboxes.reserve, sandbox, lacking))
            deadline.run(_ATTACHING, partial(self._sandboxes.attach, sandbox, lacking))
        adjustment = self._containers.adjustment(container, owned)
        if owned.holders:
            tuned = deadline.run(
                "reading the NIC's addresses",
                partial(self._tuning.adjustment, sandbox, container, owned),
            )
            adjustment.MergeFrom(tuned)
        return pb.CreateContainerResponse(adjust=adjustment)

    def _start(self, sandbox: Sandbox, deadline: Deadline) -> None:
        deadline.subject = sandbox.pod.uid
        self._sandboxes.started(sandbox)
        if grants := self._sandboxes.grants_of(sandbox):
            deadline.run(_RESERVING, partial(self._sandboxes.reserve, sandbox, grants))
            # An error would have the sandbox destroyed, so a pod with many slow NICs would start
            # from nothing each time. Let the work go on: CreateContainer waits for it.
            with contextlib.suppress(OverdueError):
                deadline.run(_ATTACHING, partial(self._sandboxes.attach, sandbox, grants))

    def _stop(self, sandbox: Sandbox, deadline: Deadline) -> None:
        deadline.subject = sandbox.pod.uid
        # CRI-O would fail the stop on an error, and the repair loop finishes the work anyway.
        if grants := self._sandboxes.stopped(sandbox):
            with contextlib.suppress(Error):
                deadline.run("detaching the NIC", lambda: self._sandboxes.detach(sandbox, grants))


def _sandbox(pod: pb.PodSandbox) -> Sandbox:
    # A host-network pod has no network namespace here. One that the OCI runtime made has no path.
    paths = [
        each.path or f"/proc/{pod.pid}/ns/net"
        for each in pod.linux.namespaces
        if each.type == "network"
    ]
    ref = Ref(uid=pod.uid, namespace=pod.namespace, name=pod.name)
    multus = bool(pod.annotations.get(_MULTUS, "").strip())
    return Sandbox(id=pod.id, pod=ref, netns=paths[0] if paths else "", multus=multus)
