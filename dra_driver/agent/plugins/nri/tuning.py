"""What a container gets so that its traffic is its own: variables, a traffic class and limits."""

import contextlib
import ipaddress
from pathlib import Path

from dra_driver.agent.ledger.ledger import Holder, Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.plugins.nri import libraries
from dra_driver.agent.plugins.nri.containers import ContainerDevices
from dra_driver.host import gids, ports
from dra_driver.host.discovery import Host
from dra_driver.host.net import netns, rdma_cm
from dra_driver.model import Device, GrantedDevice, Limits
from dra_driver.rpc import nri_pb2


class Tuning:
    """Tuning reads the NICs, and so can block. Call it once the pod's interfaces exist."""

    def __init__(self, host_root: Path, monitor: Monitor, ledger: Ledger) -> None:
        self._root = host_root
        self._host = Host(host_root)
        self._monitor = monitor
        self._ledger = ledger

    def adjustment(
        self, container: nri_pb2.Container, owned: ContainerDevices
    ) -> nri_pb2.ContainerAdjustment:
        """Raises Error if rdma_cm cannot be given a traffic class."""
        snapshot = self._monitor.snapshot
        held = [(granted, snapshot.device(granted)) for granted in map(self._latest, owned.holders)]
        adjustment = nri_pb2.ContainerAdjustment()
        real = [(granted, device) for granted, device in held if not device.simulated]
        for granted, device in real:
            if granted.traffic_class is not None and device.attributes["transport"] == "roce":
                rdma_cm.set_traffic_class(self._root, device, granted.traffic_class)
        if lines := {d.kernel_name: _line(d, h.limits) for h, d in real if h.limits}:
            adjustment.linux.resources.unified["rdma.max"] = "\n".join(lines.values())
        if owned.complete and all(granted.parameters.library_env for granted, _ in held):
            nccl = all(granted.parameters.nccl_env for granted, _ in held)
            own = {entry.partition("=")[0] for entry in container.env}
            # Either address will do for a container with two shares of one NIC.
            nics = {device.name: self._nic(granted, device) for granted, device in held}
            for name, value in libraries.variables(list(nics.values()), own).items():
                if nccl or not name.startswith("NCCL_"):
                    adjustment.env.add(key=name, value=value)
        return adjustment

    def _latest(self, holder: Holder) -> GrantedDevice:
        """The interface may have been attached since the holder was looked up."""
        grant = self._ledger.get(holder.grant.id) or holder.grant
        return grant.holdings[holder.grant.holdings.index(holder.granted)]

    def _nic(self, granted: GrantedDevice, device: Device) -> libraries.Nic:
        nic = libraries.Nic(
            transport=str(device.attributes["transport"]),
            steady=not device.bonded and device.attributes["ports"] == 1,
            shared=not granted.exclusive,
            traffic_class=granted.traffic_class,
            pkey=granted.network.pkey if granted.network else 0,
        )
        if nic.transport == "ib":
            port = f"{self._host.directory(device.kernel_name)}/ports/{device.port}"
            return nic._replace(pkey_slot=ports.full_member_slot(port, nic.pkey))
        attachment = granted.attachment
        if nic.transport != "roce" or not attachment or not attachment.addresses:
            return nic
        # NVIDIA's own driver shows a GID only to a reader in the namespace of its netdev.
        path = netns.find(self._root, attachment.sandbox.netns)
        with netns.entered(path) if path else contextlib.nullcontext():
            table = gids.table(self._host, device)
        return nic._replace(address=ipaddress.ip_interface(attachment.addresses[0]).ip, gids=table)


def _line(device: Device, limits: Limits) -> str:
    handles, objects = limits.handles or "max", limits.objects or "max"
    return f"{device.kernel_name} hca_handle={handles} hca_object={objects}"
