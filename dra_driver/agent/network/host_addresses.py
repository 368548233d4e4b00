"""Reserves this node's own addresses that lie in a group's range, so that no node assigns one."""

import ipaddress
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.agent.network.ipam import RECHECK_SECONDS, Range, find
from dra_driver.config import host_subnet
from dra_driver.kube import fields, reservations
from dra_driver.kube.client import IP_ADDRESSES, NODES, Client
from dra_driver.kube.reservations import Reservation
from dra_driver.model import HOST_SUBNET, Network, Ref
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)


@dataclass
class HostAddresses:
    """HostAddresses lists its objects when the node's addresses change, and each minute."""

    client: Client | None
    node: str
    monitor: Monitor
    ledger: Ledger
    interfaces: Interfaces
    clock: Clock

    def __post_init__(self) -> None:
        self._last_error = LastError(log, "this node's addresses are reserved")
        self._reserved: Mapping[str, str] | None = None
        self._recheck_at = 0.0

    def reconcile(self) -> None:
        # Groups that select other nodes count too, since their pods can share a subnet with us.
        groups = self.monitor.snapshot.config.groups
        named = (group.network or group.auto_network for group in groups)
        networks = [network for network in named if network and network.subnet]
        if not self.client or not (networks or self._reserved):
            return
        own = [*self.interfaces.host_addresses(), *self.ledger.addresses_in_pods()]
        wanted, now = _assignable(own, networks), self.clock.now()
        if wanted == self._reserved and (not wanted or now < self._recheck_at):
            return
        selector = reservations.of_host(self.node)
        listed = self.client.list(IP_ADDRESSES, labelSelector=selector)
        present = {item.address: item for item in map(Reservation.read, listed)}
        for address in present.keys() - wanted.keys():
            self.client.delete(IP_ADDRESSES, address, uid=present[address].uid)
        lacking = sorted(wanted.keys() - present.keys())
        problems = [self._reserve(self.client, each, wanted[each]) for each in lacking]
        self._reserved = None if any(problems) else wanted
        self._recheck_at = now + RECHECK_SECONDS
        self._last_error.set(next(filter(None, problems), ""))

    def _reserve(self, client: Client, address: str, subnet: str) -> str:
        if other := find(client, address):
            if (holder := Reservation.read(other).holder).uid:
                return f"this node has the address {address}, and so has {holder}: delete its pod"
            return ""
        reservation = Reservation(address=address, node=self.node, holder=Ref(), by_claim=False)
        manifest = reservation.manifest(reservations.HOST, subnet)
        # With no holder, no controller sweeps it. It goes with its Node.
        uid = client.get(NODES, self.node)["metadata"]["uid"]
        manifest["metadata"]["ownerReferences"] = [fields.node_owner(self.node, uid)]
        client.create(IP_ADDRESSES, manifest)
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
