"""Reserves this node's own addresses that lie in a group's range, so that no node assigns one."""

import ipaddress
import logging
import threading
from collections.abc import Iterable, Mapping
from http import HTTPStatus

from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.monitor import RESCAN_SECONDS, Monitor
from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.agent.network.ipam import Range
from dra_driver.config import host_subnet
from dra_driver.kube import reservations
from dra_driver.kube.client import IP_ADDRESSES, NODES, ApiError, Client
from dra_driver.kube.reservations import Reservation
from dra_driver.model import HOST_SUBNET, Network, Ref
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.threads import wakeups

log = logging.getLogger(__name__)


class HostAddresses:
    """HostAddresses asks the API server nothing while the node's addresses stay as they are."""

    def __init__(
        self,
        client: Client | None,
        node: str,
        monitor: Monitor,
        ledger: Ledger,
        kernel: Interfaces,
    ) -> None:
        self._client = client
        self._node = node
        self._monitor = monitor
        self._ledger = ledger
        self._kernel = kernel
        self._reserved: Mapping[str, str] | None = None

    def run(self, stop: threading.Event) -> None:
        wake, condition = threading.Event(), LastError(log, "this node's addresses are reserved")
        self._monitor.changed.connect(wake)
        for _ in wakeups(wake, stop, every=RESCAN_SECONDS):
            try:
                problems = self.reconcile()
            except (ApiError, OSError) as error:
                problems = [f"cannot reserve this node's own addresses: {error}"]
            if problems:
                condition.set(problems[0])
            else:
                condition.clear()

    def reconcile(self) -> list[str]:
        """Returns a message for each address that a pod has as well."""
        # Groups that select other nodes count too, since their pods can share a subnet with us.
        groups = self._monitor.snapshot.config.groups
        networks = [group.network for group in groups if group.network and group.network.subnet]
        if not self._client or not (networks or self._reserved):
            return []
        wanted = _assignable(self._addresses(), networks)
        if wanted == self._reserved:
            return []
        selector = reservations.of_host(self._node)
        listed = self._client.list(IP_ADDRESSES, labelSelector=selector)
        present = {item.address: item for item in map(Reservation.read, listed)}
        for address in present.keys() - wanted.keys():
            self._client.delete(IP_ADDRESSES, address, uid=present[address].uid)
        lacking = sorted(wanted.keys() - present.keys())
        problems = [self._reserve(self._client, each, wanted[each]) for each in lacking]
        self._reserved = None if any(problems) else wanted
        return list(filter(None, problems))

    def _addresses(self) -> list[str]:
        """Includes those of a netdev that is in a pod, which it will have again."""
        holdings = (each for grant in self._ledger.grants() for each in grant.holdings)
        away = [each.attachment.saved for each in holdings if each.attachment]
        return [*self._kernel.host_addresses(), *(a for n in away if n for a in n.addresses)]

    def _reserve(self, client: Client, address: str, subnet: str) -> str:
        reservation = Reservation(address=address, node=self._node, holder=Ref(), by_claim=False)
        manifest = reservation.manifest(reservations.HOST, subnet)
        # With no holder, no controller sweeps it. It goes with its Node.
        uid = client.get(NODES, self._node)["metadata"]["uid"]
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": uid}
        manifest["metadata"]["ownerReferences"] = [owner]
        try:
            client.create(IP_ADDRESSES, manifest)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            others = list(client.list(IP_ADDRESSES, fieldSelector=f"metadata.name={address}"))
            if not others:
                raise
            if (holder := Reservation.read(others[0]).holder).uid:
                return f"this node has the address {address}, and so has {holder}: delete its pod"
        return ""


def _assignable(addresses: Iterable[str], networks: Iterable[Network]) -> dict[str, str]:
    """Maps each of these addresses that a pod could be given to the subnet of that pod."""
    found = {}
    for address in map(ipaddress.ip_interface, addresses):
        for network in networks:
            own = host_subnet.within(network, address) if network.subnet == HOST_SUBNET else network
            if own and address.ip in Range(own) and not address.ip.is_loopback:
                found[str(address.ip)] = own.subnet
    return found
