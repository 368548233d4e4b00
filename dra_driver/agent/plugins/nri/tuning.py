"""What a container gets so that its traffic is its own: variables and a traffic class."""

import ipaddress
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dra_driver.agent.ledger.ledger import Holder, Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.plugins.nri import libraries
from dra_driver.agent.plugins.nri.containers import ContainerDevices
from dra_driver.agent.plugins.nri.traffic_classes import TrafficClasses
from dra_driver.host import gids, ports, sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.libraries import LIBRARIES, NCCL, Nic
from dra_driver.host.net import ip_netdevs, netns, netns_sysfs
from dra_driver.kube.events import Recorder, pod_subject
from dra_driver.model import Device, Error, GrantedDevice, Ref, Sandbox
from dra_driver.rpc import nri_pb2

log = logging.getLogger(__name__)

AMBIGUOUS_GID = "RdmaAmbiguousGid"
_RAILS = range(256)  # NCCL takes a small number, and a group's own `rail` can be anything.


class Tuning:
    """Tuning reads the NICs, and so can block. Call it once the pod's interfaces exist."""

    def __init__(
        self,
        host_root: Path,
        monitor: Monitor,
        ledger: Ledger,
        traffic_classes: TrafficClasses,
        recorder: Recorder | None,
    ) -> None:
        self._root = host_root
        self._host = Host(host_root)
        self._monitor = monitor
        self._ledger = ledger
        self._traffic_classes = traffic_classes
        self._recorder = recorder

    def adjustment(
        self, sandbox: Sandbox, container: nri_pb2.Container, owned: ContainerDevices
    ) -> nri_pb2.ContainerAdjustment:
        """Raises Error if rdma_cm cannot be given a traffic class, or a NIC cannot be read."""
        snapshot = self._monitor.snapshot
        held = [(granted, snapshot.device(granted)) for granted in map(self._latest, owned.holders)]
        adjustment = nri_pb2.ContainerAdjustment()
        real = [(granted, device) for granted, device in held if not device.simulated]
        for granted, device in real:
            if granted.traffic_class is not None and device.attributes["transport"] == "roce":
                self._traffic_classes.set(device, granted.traffic_class)
        if owned.complete and all(granted.parameters.library_env for granted, _ in held):
            try:
                found = self._variables(sandbox, container, held, owned.privileged)
            except OSError as error:
                raise Error(
                    f"cannot read this container's NICs in its pod's network namespace "
                    f"({error.strerror}): run `rdma-dra doctor` on the node"
                ) from error
            for name, value in found.items():
                adjustment.env.add(key=name, value=value)
        return adjustment

    def _variables(
        self,
        sandbox: Sandbox,
        container: nri_pb2.Container,
        held: Sequence[tuple[GrantedDevice, Device]],
        privileged: bool,
    ) -> dict[str, str]:
        nccl = all(granted.parameters.nccl_env for granted, _ in held)
        wanted = [library for library in LIBRARIES if nccl or library is not NCCL]
        own = {entry.partition("=")[0] for entry in container.env}
        # Either address will do for a container with two shares of one NIC.
        by_name = {device.name: self._nic(granted, device) for granted, device in held}
        nics = sorted(by_name.values(), key=lambda nic: sysfs.natural(nic.name))
        if misled := libraries.misled(nics, own, wanted):
            self._warn(sandbox.pod, container.name, misled)
        netdevs = self._netdevs(sandbox) if privileged else []
        lists = libraries.device_lists(nics, own, wanted, privileged=privileged, netdevs=netdevs)
        return lists | libraries.variables(nics, own, wanted)

    def _netdevs(self, sandbox: Sandbox) -> list[str]:
        path = netns.find(self._root, sandbox.netns) if sandbox.netns else None
        if sandbox.netns and not path:
            return []
        with netns.entered(path) if path else netns.host(self._root):
            return ip_netdevs.names()

    def _warn(self, pod: Ref, container: str, misled: Sequence[str]) -> None:
        message = (
            f"in container {container}, {', '.join(misled)} can send from the address of the host "
            "or of another pod, because no one GID index is sure to be this pod's on all its "
            "NICs. Ask for VFs or for NICs that nothing else uses, or give each NIC that is no "
            "bond a container of its own. `rdma-dra doctor --in-pod` shows each library's choice"
        )
        log.warning("pod %s: %s", pod, message)
        if self._recorder:
            topic = f"{AMBIGUOUS_GID}/{container}"
            self._recorder.record(pod_subject(pod), AMBIGUOUS_GID, message, topic=topic)

    def _latest(self, holder: Holder) -> GrantedDevice:
        """The interface may have been attached since the holder was looked up."""
        grant = self._ledger.get(holder.grant.id) or holder.grant
        return grant.holdings[holder.grant.holdings.index(holder.granted)]

    def _nic(self, granted: GrantedDevice, device: Device) -> Nic:
        count, rail = int(device.attributes["ports"]), device.attributes.get("rail")
        nic = Nic(
            transport=str(device.attributes["transport"]),
            steady=not device.bonded and count == 1,
            shared=not granted.exclusive,
            traffic_class=granted.traffic_class,
            pkey=granted.network.pkey if granted.network else 0,
            name=device.kernel_name,
            ports=range(1, count + 1) if count > 1 else (device.port,),
            rail=rail if type(rail) is int and rail in _RAILS else None,
        )
        if nic.transport == "ib":
            with self._port(granted, device) as port:
                return nic._replace(pkey_slot=ports.full_member_slot(port, nic.pkey))
        attachment = granted.attachment
        if nic.transport != "roce" or not attachment or not attachment.addresses:
            return nic
        with self._port(granted, device) as port:
            table = gids.of_port(port)
        return nic._replace(address=ipaddress.ip_interface(attachment.addresses[0]).ip, gids=table)

    @contextmanager
    def _port(self, granted: GrantedDevice, device: Device) -> Iterator[str]:
        """Returns the port's directory, to be read as the pod would read it."""
        attachment, directory = granted.attachment, self._host.directory(device.kernel_name)
        path = netns.find(self._root, attachment.sandbox.netns) if attachment else None
        with ExitStack() as stack:
            # A sysfs shows the devices of the namespace that mounted it, whoever reads it.
            if path and granted.device_moved and not Path(directory).is_dir():
                inside = stack.enter_context(netns_sysfs.mounted(path))
                directory = f"{inside}/class/infiniband/{device.kernel_name}"
            if path:  # NVIDIA's own driver shows a GID only in the namespace of its netdev.
                stack.enter_context(netns.entered(path))
            yield f"{directory}/ports/{device.port}"
