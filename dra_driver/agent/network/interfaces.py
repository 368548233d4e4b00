"""What the kernel is asked to do for one granted device in one sandbox. It keeps no records.

The imports inside functions keep pyroute2 out of an agent whose pods get no interface.
"""

import contextlib
import dataclasses
import importlib
import ipaddress
import logging
import socket
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dra_driver.config import host_subnet
from dra_driver.host.net import address_conflicts, host_use, netns, rdma_netlink
from dra_driver.model import (
    HOST_SUBNET,
    Attachment,
    Device,
    Error,
    GrantedDevice,
    HostRoute,
    Netdev,
    Network,
    Sandbox,
)
from dra_driver.runtime import exhaustion

if TYPE_CHECKING:
    from dra_driver.host.net.pod_links import PodLink

log = logging.getLogger(__name__)

_SCOPE_LINK = 253
# RFC 5227 waits for seconds, to suit links that are still coming up. A rail has long been up.
_PROBE_SECONDS = 0.06
_OUTLIVES_NAMESPACE = ("", "ipoib")  # the kernel returns these kinds of netdev, and destroys others


def preload() -> None:
    """Spares the first pod an import that can outlast the runtime's patience."""
    for module in ("pod_links", "moved_links", "host_links"):
        importlib.import_module(f"dra_driver.host.net.{module}")


class Interfaces:
    """Interfaces changes the kernel for one granted device.

    A call that fails or is cut can be repeated.
    """

    def __init__(self, host_root: Path) -> None:
        self._root = host_root
        self._borrowing_vlan = threading.Lock()  # No pod may build on a VLAN that is about to go.
        self._exclusive = rdma_netlink.exclusive(host_root)

    @property
    def exclusive(self) -> bool:
        """Reads the RDMA netns mode each time, since a reload of ib_core can change it."""
        with contextlib.suppress(OSError):  # With no descriptor to spare, the last reading stands.
            if (mode := rdma_netlink.exclusive(self._root)) is not None:
                self._exclusive = mode
        return bool(self._exclusive)

    def namespace(self, sandbox: Sandbox) -> str | None:
        """Returns a path to the sandbox's namespace. None if that is gone."""
        return netns.find(self._root, sandbox.netns)

    def on_host_network(self, sandbox: Sandbox) -> bool:
        path = self.namespace(sandbox)
        return netns.is_host(self._root, path) if path else not sandbox.netns

    def has_netdev(self, device: Device) -> bool:
        return host_use.find(self._root, device.netdev) is not None

    def has_interface_on(self, sandbox: Sandbox, device: Device) -> bool:
        path = self.namespace(sandbox)
        return bool(path and host_use.has_interface_on(self._root, path, device))

    def why_in_use(self, device: Device, node_addresses: Collection[str] = ()) -> str:
        """Returns why the host keeps the netdev, to follow its name, or "". Doubt is a reason."""
        try:
            return host_use.why_in_use(self._root, device, node_addresses)
        except OSError as error:
            exhaustion.raise_if_ours(error)
            return f"may be in use, as the agent could not look ({error.strerror or error})"

    def save(self, device: Device, away: Sequence[Netdev]) -> Netdev:
        from dra_driver.host.net import moved_links

        return moved_links.save(self._root, device.netdev, away)

    def describe(self, device: Device) -> Netdev | None:
        from dra_driver.host.net import host_links

        return host_links.describe(self._root, device.netdev)

    def save_ipoib(self, device: Device) -> Netdev | None:
        """Returns the netdev that a move of the device would destroy, if it has one."""
        if device.attributes["linkLayer"] != "InfiniBand" or not device.netdev:
            return None
        return self.describe(device)

    def resolve(self, network: Network, device: Device, saved: Netdev | None = None) -> Network:
        """Fills in `subnet: host`, from `saved` if the netdev has left the host. Raises Error."""
        if network.subnet == HOST_SUBNET and not saved:
            from dra_driver.host.net import host_links

            saved = host_links.describe(self._root, device.netdev, network.vlan)
        return host_subnet.resolve(network, saved)

    def host_addresses(self) -> list[str]:
        from dra_driver.host.net import host_links

        return host_links.all_addresses(self._root)

    def other_owner(self, device: Device, vlan: int, address: str) -> str:
        """Returns the MAC of another machine that has the address. "" if none is known to."""
        if not netns.has_host(self._root):
            return ""
        try:
            with netns.host(self._root):
                if not vlan:
                    return address_conflicts.other_owner(device.netdev, address, _PROBE_SECONDS)
                from dra_driver.host.net import vlans

                with self._borrowing_vlan, vlans.borrowed(device.netdev, vlan) as netdev:
                    return address_conflicts.other_owner(netdev, address, _PROBE_SECONDS)
        except (OSError, Error) as error:
            log.warning("cannot ask on %s who has %s: %s", device.label, address, error)
            return ""

    def remove_vlan(self, device: Device, vlan: int) -> None:
        from dra_driver.host.net import vlans

        vlans.remove(self._root, device.netdev, vlan)

    def enter(self, granted: GrantedDevice, attachment: Attachment, tag: str) -> Attachment:
        if not (path := self.namespace(attachment.sandbox)):
            raise Error(
                f"cannot open the pod's network namespace {attachment.sandbox.netns}: mount its "
                "directory in the agent at that path, with HostToContainer propagation"
            )
        if attachment.ipoib:
            # The kernel makes the IPoIB netdev anew as its device moves.
            self._move_device_in(granted.device, path)
            if not (attachment.saved and self._link(path, tag).exists()):
                self._restore_ipoib(attachment.ipoib, path, tag)
        if granted.network:
            attachment = self._add_interface(granted, attachment, self._link(path, tag))
        if granted.device_moved and not attachment.ipoib:
            self._move_device_in(granted.device, path)
        return dataclasses.replace(attachment, ready=True)

    def lost_interface(self, granted: GrantedDevice, attachment: Attachment, tag: str) -> bool:
        """A macvlan dies with its parent, as when the NIC's driver is reloaded."""
        path = self.namespace(attachment.sandbox)
        return bool(granted.network and path and not self._link(path, tag).exists())

    def may_have_lost(self, granted: GrantedDevice, attachment: Attachment) -> bool:
        """Looks only for the interface's name, which is cheap enough to do all the time."""
        if not (path := self.namespace(attachment.sandbox)):
            return False
        try:
            with netns.entered(path):
                if attachment.interface:
                    socket.if_nametoindex(attachment.interface)
            return self.lost_device(granted, attachment)
        except OSError:
            return True

    def lost_device(self, granted: GrantedDevice, attachment: Attachment) -> bool:
        if not granted.device_moved or not (path := self.namespace(attachment.sandbox)):
            return False
        with netns.entered(path):
            return granted.device.kernel_name not in rdma_netlink.devices()

    def leave(self, granted: GrantedDevice, attachment: Attachment, tag: str) -> bool:
        """Returns False if something is still on its way back from a namespace that has died."""
        saved, path, network = attachment.saved, self.namespace(attachment.sandbox), granted.network
        if path and saved:
            self._link(path, tag).move_out(saved)
        elif path and network:
            self._link(path, tag).delete()
        back = not granted.device_moved or self._move_device_out(granted.device, path)
        if saved := saved or attachment.ipoib:
            from dra_driver.host.net import moved_links

            restored = moved_links.restore(self._root, saved, tag)
            back &= restored or saved.kind not in _OUTLIVES_NAMESPACE
        if network and network.type == "ipoib":
            from dra_driver.host.net import pod_links

            pod_links.delete_strays(self._root)
        return back

    def _restore_ipoib(self, saved: Netdev, path: str, tag: str) -> None:
        from dra_driver.host.net import moved_links

        moved_links.bring_back(self._root, path, saved, tag)
        if not moved_links.restore(self._root, saved, tag):
            raise Error(f"{saved.name} did not return after its device moved: is ib_ipoib loaded?")

    def _link(self, path: str, tag: str) -> "PodLink":
        from dra_driver.host.net.pod_links import PodLink

        return PodLink(self._root, path, tag)

    def _add_interface(
        self, granted: GrantedDevice, attachment: Attachment, link: "PodLink"
    ) -> Attachment:
        network, saved = granted.network, attachment.saved
        assert network
        network = self.resolve(network, granted.device, saved)
        if (
            granted.address
            and str(ipaddress.ip_interface(granted.address).network) != network.subnet
        ):
            raise Error(
                f"the host has moved it to {network.subnet} since the pod got {granted.address}: "
                "create the pod again"
            )
        if not link.exists():
            if saved:
                link.move_in(saved.name)
            else:
                netdev = granted.device.netdev
                with self._borrowing_vlan:
                    link.add(network.type, netdev, vlan=network.vlan, pkey=network.pkey)
        addresses: tuple[str, ...] = (granted.address,) if granted.address else ()
        routes = _routes(network)
        if saved:
            from dra_driver.host.net import moved_links

            moved_links.keep_shared_routes(self._root, saved)
        if saved and not network.subnet:
            addresses = _by_preference([*saved.addresses, *saved.leased])
            routes = _carried_routes(saved)
            network = dataclasses.replace(network, gateway=saved.router if saved.leased else "")
        name = granted.parameters.interface_name or granted.device.netdev
        # NCCL would choose an IPoIB interface with only a link-local address for its bootstrap.
        bare = bool(granted.auto_network) and network.type == "ipoib" and not addresses
        made = link.configure(name, network, addresses, routes, saved, ipv6=not bare)
        return dataclasses.replace(
            attachment, interface=made.name, mac=made.mac, addresses=addresses
        )

    def _move_device_in(self, device: Device, path: str) -> None:
        with netns.opened(path) as pod, netns.host(self._root):
            if device.kernel_name in rdma_netlink.devices():
                rdma_netlink.move(device.kernel_name, pod)
        with netns.entered(path):
            node = rdma_netlink.uverbs(device.kernel_name)
        if device.uverbs and node.path != device.uverbs.path:
            raise Error(
                f"the kernel renumbered {device.uverbs.path} to {node.path} as the device moved. "
                "A claim's pod starts at the next try; any other pod must be created again"
            )

    def _move_device_out(self, device: Device, path: str | None) -> bool:
        if path:
            with netns.opened_host(self._root) as host, netns.entered(path):
                if device.kernel_name in rdma_netlink.devices():
                    rdma_netlink.move(device.kernel_name, host)
        with netns.host(self._root):
            return device.kernel_name in rdma_netlink.devices()


def _routes(network: Network) -> list[HostRoute]:
    routes = []
    for route in network.routes:
        gateway = route.gateway or network.gateway
        scope = 0 if gateway else _SCOPE_LINK
        routes.append(HostRoute(destination=route.destination, gateway=gateway, scope=scope))
    return routes


def _by_preference(addresses: Sequence[str]) -> tuple[str, ...]:
    """Libraries are told the first address, which is from 169.254/16 only if there is no other."""
    return tuple(sorted(addresses, key=lambda text: ipaddress.ip_interface(text).is_link_local))


def _carried_routes(saved: Netdev) -> list[HostRoute]:
    """Returns the routes for a netdev that 0.1.0 saved, and that so has no `ip_config`."""
    own = {"", *(str(ipaddress.ip_interface(address).ip) for address in saved.addresses)}
    return [route for route in saved.routes if route.source in own]
