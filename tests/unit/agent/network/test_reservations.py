"""Who gets which address, with stand-ins for the API server, the ledger and the link."""

import ipaddress
from types import SimpleNamespace

import pytest

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.network.host_addresses import HostAddresses
from dra_driver.agent.network.ipam import Ipam
from dra_driver.controller.reconcilers.addresses import Sweeper
from dra_driver.kube.client import IP_ADDRESSES, NODES, PODS, ApiError
from dra_driver.kube.reservations import Reservation
from dra_driver.model import Device, Error, Grant, GrantedDevice, Network, Ref

CLAIM, NIC = Ref(uid="c", namespace="ml", name="job"), Device(name="d", attributes={})
ONE = Network(type="macvlan", subnet="10.1.0.0/24", range_start="10.1.0.9", range_end="10.1.0.9")
HASH, MAC = "0123456789abcdef" * 2, "02:00:00:00:00:77"


class StandInApi:
    def __init__(self):
        self.objects = {IP_ADDRESSES: {}, PODS: {}, NODES: {"n": {"metadata": {"uid": "n"}}}}
        self.addresses, self.requests = self.objects[IP_ADDRESSES], []

    def find(self, resource, name, namespace=""):
        assert resource is not IP_ADDRESSES, "the chart allows no get"
        self.requests.append("get")
        return self.objects[resource].get(name)

    get = find

    def list(self, resource, **query):
        def selected(item):
            labels = item["metadata"]["labels"]
            terms = (term.partition("=") for term in query["labelSelector"].split(","))
            return all((labels[k.rstrip("!")] == v) != k.endswith("!") for k, _, v in terms)

        self.requests.append("list")
        if name := query.get("fieldSelector", "").partition("=")[2]:
            return [self.addresses[name]] if name in self.addresses else []
        return list(filter(selected, self.objects.get(resource, {}).values()))

    def create(self, _, body):
        self.requests.append("create")
        if (name := body["metadata"]["name"]) in self.addresses:
            raise ApiError(409, "taken")
        self.addresses[name] = body | {"metadata": body["metadata"] | {"uid": name}}

    def delete(self, _, name, **__):
        del self.addresses[name]

    def add(self, address, subnet, holder=CLAIM, node="other", by_claim=True):
        made = Reservation(address=address, node=node, holder=holder, by_claim=by_claim)
        self.create(IP_ADDRESSES, made.manifest("grant", subnet))


class Node:
    def __init__(self):
        self.api, self.grants, self.now = StandInApi(), [], 0
        self.clock = SimpleNamespace(now=lambda: self.now)
        self.ledger = Ledger(self.clock)
        self.ledger.grants = lambda: self.grants
        self.ipam = Ipam(self.api, "n", self.ledger, None, self.clock, list)

    def reserve(self, network, owner=lambda _: ""):
        with self.ipam.reserving(Grant(claim=CLAIM, holdings=()), CLAIM) as reserve:
            address = reserve(network, owner)
            granted = GrantedDevice(unit="d", device=NIC, address=address, address_holder=CLAIM)
            self.grants.append(Grant(claim=CLAIM, holdings=(granted,)))
        self.ipam.release_unused()
        return address


@pytest.fixture
def node():
    return Node()


def test_an_address_in_the_ledger_is_not_given_again_when_its_object_is_lost(node):
    node.reserve(ONE)
    node.api.addresses.clear()
    with pytest.raises(Error, match="no free address"):
        node.reserve(ONE)


@pytest.mark.parametrize("earlier", [None, Ref(uid="earlier", namespace="ml", name="old")])
def test_an_object_that_a_restore_lost_or_turned_back_is_made_again(node, earlier):
    node.reserve(ONE)
    node.api.addresses.clear()
    if earlier:
        node.api.add("10.1.0.9", ONE.subnet, earlier, "n")
    node.now += 61
    node.ipam.release_unused()
    assert Reservation.read(node.api.addresses["10.1.0.9"]).holder == CLAIM


@pytest.mark.parametrize("holds", [False, True])
def test_an_idle_node_lists_once_a_minute_and_only_while_it_has_an_address(node, holds):
    if holds:
        node.reserve(ONE)
    node.api.requests.clear()
    for node.now in range(0, 130, 2):
        node.ipam.release_unused()
    assert node.api.requests == ["list"] * 2 * holds


def test_the_hosts_address_is_reserved_again_and_a_rival_host_costs_no_write(node):
    groups = [SimpleNamespace(network=Network(type="macvlan", subnet=ONE.subnet))]
    snapshot = SimpleNamespace(config=SimpleNamespace(groups=groups))
    monitor = SimpleNamespace(snapshot=snapshot)
    interfaces = SimpleNamespace(host_addresses=lambda: ["10.1.0.5/24", "10.1.0.6/24"])
    node.api.add("10.1.0.6", ONE.subnet, Ref())
    host = HostAddresses(node.api, "n", monitor, node.ledger, interfaces, node.clock)
    host.reconcile()
    del node.api.addresses["10.1.0.5"]
    node.api.requests.clear()
    node.now += 61
    host.reconcile()
    assert "10.1.0.5" in node.api.addresses
    assert node.api.requests.count("create") == 1


def test_a_widened_subnet_is_not_walked(node):
    for address in ipaddress.ip_network("10.1.0.0/22").hosts():
        node.api.add(str(address), "10.1.0.0/22")
    node.api.requests.clear()
    node.reserve(Network(type="macvlan", subnet="10.1.0.0/21", range_end="10.1.3.255"))
    assert len(node.api.requests) <= 8


def test_another_machines_addresses_are_skipped_and_left_unreserved(node):
    network = Network(type="macvlan", subnet=ONE.subnet, range_end="10.1.0.20")

    def owner(address):
        return MAC if int(address.rpartition(".")[2]) < 20 else ""

    assert node.reserve(network, owner) == "10.1.0.20/24"
    assert list(node.api.addresses) == ["10.1.0.20"]
    with pytest.raises(Error, match=f"no free address.*{MAC}"):
        node.reserve(network, owner)


def test_a_switch_that_answers_for_every_address_owns_none(node):
    assert node.reserve(ONE, lambda _: MAC) == "10.1.0.9/24"


@pytest.mark.parametrize(
    ("uid", "mirrored", "registered", "kept"),
    [
        (HASH, HASH, True, True),
        ("from-its-manifest", "from-its-manifest", True, True),
        (HASH, None, True, True),
        (HASH, None, False, False),
        (HASH, "another", True, False),
        ("an-ordinary-pod", None, True, False),
    ],
)
def test_a_static_pod_keeps_its_address(uid, mirrored, registered, kept):
    api, pod = StandInApi(), Ref(uid=uid, namespace="ml", name="static-n")
    api.add("10.1.0.9", ONE.subnet, pod, "n", by_claim=False)
    if mirrored:
        notes = {"kubernetes.io/config.mirror": mirrored}
        api.objects[PODS][pod.name] = {"metadata": {"uid": "mirror", "annotations": notes}}
    if not registered:
        api.objects[NODES].clear()
    Sweeper(api, None, 0)._sweep(0)
    assert bool(api.addresses) == kept
