"""Reserves pods' addresses, and keeps this node's IPAddress objects equal to its ledger."""

import ipaddress
import itertools
import logging
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus

from dra_driver.agent.allocator import gc
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.kube import reservations
from dra_driver.kube.client import IP_ADDRESSES, SERVICE_CIDRS, ApiError, Client, Object
from dra_driver.kube.objects import IPAddress
from dra_driver.kube.reservations import Reservation
from dra_driver.model import Error, Grant, Network, Ref, claim_grant_id
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)

_SERVICE_RANGE_SECONDS = 300  # A subnet is compared with the service ranges this often.
# A random address is usually free. Only after this many conflicts is the subnet worth listing.
_GUESSES = 3
_LATE_SECONDS = 70.0  # The API server gives up on a request after a minute.
RECHECK_SECONDS = 60.0  # An object can vanish with no word to this node, as in a restore of etcd.
_SAMPLES = 8  # This many answers tell a proxy from a machine that has several addresses.

Owner = Callable[[str], str]  # It returns the MAC of another machine that has an address, or "".


class Range:
    """Range is the addresses of a network that a pod may have."""

    def __init__(self, network: Network) -> None:
        subnet = ipaddress.ip_network(network.subnet)
        first, last = int(subnet[0]), int(subnet[-1])
        if subnet.num_addresses > 2:  # not the subnet's own address, nor IPv4's broadcast
            first, last = first + 1, last - (subnet.version == 4)
        self._first = max(first, _number(network.range_start, first))
        self._size = max(0, min(last, _number(network.range_end, last)) - self._first + 1)
        self._kind = type(subnet[0])
        self._gateways = {network.gateway, *(route.gateway for route in network.routes)}

    def __str__(self) -> str:
        return f"{self._kind(self._first)} to {self._kind(self._first + self._size - 1)}"

    def __contains__(self, address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
        return isinstance(address, self._kind) and 0 <= int(address) - self._first < self._size

    def spread(self, count: int) -> list[str]:
        """Returns that many at even distances, or all if it has fewer."""
        steps = {self._size * (2 * n + 1) // (2 * count) for n in range(count)}
        return [str(self._kind(self._first + step)) for step in sorted(steps)]

    def walk(self) -> Iterator[str]:
        """Yields each once, from a random start, so that nodes seldom collide or reuse one."""
        start = random.randrange(self._size or 1)
        for step in range(self._size):
            address = str(self._kind(self._first + (start + step) % self._size))
            if address not in self._gateways:
                yield address


@dataclass
class Ipam:
    """Ipam reserves addresses. Dropping one from the ledger releases it, with no API server.

    `release_unused` then deletes its object, and any that a crash or a failed prepare left behind.
    """

    client: Client | None
    node: str
    ledger: Ledger
    kubelet: Kubelet
    clock: Clock
    host_addresses: Callable[[], Iterable[str]]

    def __post_init__(self) -> None:
        self.changed = Signal()
        self._lock = threading.Lock()
        self._unrecorded: Counter[str] = Counter()
        self._checked: dict[str, float] = {}
        self._known: set[str] = set()  # Addresses that may have an object.
        self._touched: set[str] = set()  # Addresses that were tried during the present pass.
        self._spared: list[Reservation] = []
        self._audit = False
        self._unanswered: dict[str, float] = {}
        self._recheck_at = self.clock.now() + RECHECK_SECONDS

    def audit(self) -> None:
        """Has `release_unused` look for objects that an earlier process left."""
        self._audit = True
        self.changed.send()

    @contextmanager
    def reserving(self, grant: Grant, holder: Ref) -> Iterator[Callable[[Network, Owner], str]]:
        """Yields a function that reserves an address. Put each in the ledger before leaving."""
        tried: list[str] = []

        def reserve(network: Network, owner: Owner) -> str:
            self._check_service_range(network.subnet)
            taken, conflicts, foreign = self._local(), 0, ""
            for address in (each for each in Range(network).walk() if each not in taken):
                with self._lock:
                    self._unrecorded[address] += 1
                    self._touched.add(address)
                tried.append(address)
                text = f"{address}/{network.subnet.partition('/')[2]}"
                if not self._create(self._manifest(grant, holder, text)):
                    if (conflicts := conflicts + 1) % _GUESSES == 0:
                        taken.update(self._reserved_beside(address, network))
                # Silence takes time, so the link is asked only about an address that is reserved.
                elif (mac := owner(address)) and not _is_proxy(mac, network, owner):
                    log.warning("skipped address %s, which the machine %s has", address, mac)
                    foreign = f". The machine {mac} has {address}"
                else:
                    return text
            raise Error(
                f"subnet {network.subnet} has no free address ({Range(network)}): widen the "
                "group's `network`, or see who holds them with `kubectl get ipaddresses "
                f"-l {reservations.OURS} -o yaml`{foreign}"
            )

        try:
            yield reserve
        except ApiError:
            with self._lock:  # A request that got no answer can still land, long after.
                self._unanswered |= dict.fromkeys(tried, self.clock.now() + _LATE_SECONDS)
            raise
        finally:
            with self._lock:
                self._unrecorded -= Counter(tried)
                self._known.update(tried)  # Even a request that timed out may have made one.
            self.changed.send()

    def release_unused(self) -> None:
        """Lists after a release, and each minute while the node has addresses. Raises ApiError."""
        with self._lock:
            held, now = set(self._held()), self.clock.now()
            late = {address for address, due in self._unanswered.items() if due <= now}
            self._known |= held | late
            self._touched = set(self._unrecorded)
            released, audit = self._known - held, self._audit
        due = audit or released or (held and now >= self._recheck_at)
        if self.client and (due or not all(map(self._present, self._spared))):
            self._reconcile(released)
            self._recheck_at = now + RECHECK_SECONDS
        with self._lock:
            self._known -= released - self._touched
            self._unanswered = {a: due for a, due in self._unanswered.items() if a not in late}
            self._audit &= not audit

    def _reconcile(self, released: set[str]) -> None:
        """Deletes the objects that the ledger lacks, and makes again those that it has."""
        before = self._held()
        listed = self._list(reservations.of_pods_on(self.node))
        with self._lock:  # Both are read together, so an address in use is in one of them.
            held = self._held()
            unused = [
                listed[each] for each in listed.keys() - self._unrecorded.keys() - held.keys()
            ]
        # If no one released it, its ledger file may have been damaged while its pod still uses it.
        self._spared = [i for i in unused if i.address not in released and self._present(i)]
        for item in set(unused).difference(self._spared):
            self._api.delete(IP_ADDRESSES, item.address, uid=item.uid)
            log.info("released address %s of %s", item.address, item.holder)
        for address in before.keys() & held.keys():
            if found := listed.get(address):
                if found.holder.uid in (before[address][1].uid, held[address][1].uid):
                    continue
                # A restore brought back an earlier holder's object, which would be swept.
                self._api.delete(IP_ADDRESSES, address, uid=found.uid)
            if not self._create(self._manifest(*held[address])):
                log.error(
                    "address %s of %s lost its IPAddress and is now another's: delete that pod",
                    address,
                    held[address][0].holder,
                )

    def _present(self, item: Reservation) -> bool:
        """Returns whether its holder is still on this node."""
        if not item.by_claim:
            return bool(item.holder.uid) and not gc.has_exited(self.kubelet, item.holder.uid)
        grant_id = claim_grant_id(item.holder.uid)
        return bool(self.ledger.get(grant_id)) or grant_id in self.ledger.damaged()

    @property
    def _api(self) -> Client:
        if not self.client:
            raise Error(
                "a `network` with a `subnet` needs the API server, to keep addresses unique: "
                "give the agent its service account token or --kubeconfig"
            )
        return self.client

    def _held(self) -> dict[str, tuple[Grant, Ref, str]]:
        return {
            granted.address.partition("/")[0]: (grant, granted.address_holder, granted.address)
            for grant in self.ledger.grants()
            for granted in grant.holdings
            if granted.address_holder
        }

    def _list(self, selector: str) -> dict[str, Reservation]:
        items = map(Reservation.read, self._api.list(IP_ADDRESSES, labelSelector=selector))
        return {item.address: item for item in items}

    def _local(self) -> set[str]:
        """Returns the addresses of this node and its pods, whose objects may be missing."""
        texts = [*self.host_addresses(), *self._held(), *self.ledger.addresses_in_pods()]
        return {text.partition("/")[0] for text in texts}

    def _reserved_beside(self, address: str, network: Network) -> Iterable[str]:
        """Lists the subnet that the address was reserved in, which may since have been widened."""
        item = find(self._api, address)
        labels = item["metadata"].get("labels", {}) if item else {}
        return self._list(reservations.of_subnet(labels.get(reservations.SUBNET, network.subnet)))

    def _manifest(self, grant: Grant, holder: Ref, text: str) -> Object:
        address = ipaddress.ip_interface(text)
        reservation = Reservation(
            address=str(address.ip), node=self.node, holder=holder, by_claim=bool(grant.claim)
        )
        return reservation.manifest(grant.id, str(address.network))

    def _create(self, manifest: Object) -> bool:
        try:
            self._api.create(IP_ADDRESSES, manifest)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return False
        return True

    def _check_service_range(self, subnet: str) -> None:
        """Services' addresses are IPAddress objects too, and kube-proxy would take the traffic."""
        if self.clock.now() < self._checked.get(subnet, 0):
            return
        for item in self._api.list(SERVICE_CIDRS):
            for cidr in item["spec"].get("cidrs", ()):
                if ipaddress.ip_network(cidr, strict=False).overlaps(ipaddress.ip_network(subnet)):
                    raise Error(
                        f"subnet {subnet} overlaps the cluster's service range {cidr} (ServiceCIDR "
                        f"{item['metadata']['name']}): give the group's `network` another subnet"
                    )
        self._checked[subnet] = self.clock.now() + _SERVICE_RANGE_SECONDS


def find(client: Client, address: str) -> IPAddress | None:
    """Returns the address's object, by a list, since the agent's role has no `get`."""
    return next(iter(client.list(IP_ADDRESSES, fieldSelector=f"metadata.name={address}")), None)


def _is_proxy(mac: str, network: Network, owner: Owner) -> bool:
    """Returns whether `mac` answers all over the subnet, as a switch with proxy ARP does."""
    subnet = Range(Network(type=network.type, subnet=network.subnet))
    answers = list(itertools.takewhile(bool, map(owner, subnet.spread(_SAMPLES))))
    return len(answers) == _SAMPLES and answers.count(mac) > _SAMPLES / 2


def _number(address: str, default: int) -> int:
    return int(ipaddress.ip_address(address)) if address else default
