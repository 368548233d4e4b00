"""Addresses as IPAddress objects, on the real API server and under the chart's RBAC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from dra_driver.agent.ledger import format as grant_format
from dra_driver.kube.client import IP_ADDRESSES, PODS, ApiError
from dra_driver.kube.reservations import Reservation
from dra_driver.model import DRIVER, Ref
from tests.support import networking
from tests.support.controller import Controller
from tests.support.networking import addresses, new_prefix, roce_network, sandbox
from tests.support.node import RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.nri_runtime import PluginError, Runtime
from tests.support.waiting import becomes, eventually

GONE = Ref(uid="gone", namespace="default", name="gone")


def recorded(node):
    grants = [grant_format.decode(path.read_bytes()) for path in node.ledger.glob("*.json")]
    return [granted.address.partition("/")[0] for grant in grants for granted in grant.holdings]


def reservation(address, node, holder=GONE, by_claim=True):
    made = Reservation(address=address, node=node, holder=holder, by_claim=by_claim)
    return made.manifest("claim-gone", f"{address}/32")


def test_twenty_agents_racing_for_one_small_subnet_share_and_leak_nothing(make_node, cluster):
    prefix = new_prefix()
    subnet = {f"{prefix}.{n}" for n in range(1, 15)}
    nodes = [make_node(cluster) for _ in range(20)]
    runtimes = [Runtime(node.directory / "nri.sock") for node in nodes]
    for node in nodes:
        node.configure(roce_network(subnet=f"{prefix}.0/28"))
        node.start(ready=False)
    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(Runtime.accept, runtimes))
        eventually(lambda: all(node.kubelet.drivers for node in nodes))
        claims = [node.claim(RDMA0) for node in nodes]
        start = threading.Barrier(len(nodes))

        def prepare(node, claim):
            start.wait()
            return node.prepare(claim).error

        for _ in range(2):
            errors = list(filter(None, pool.map(prepare, nodes, claims)))
            assert len(errors) == 6 and all("no free address" in error for error in errors)
            assert sorted(a for node in nodes for a in recorded(node)) == sorted(subnet)
            assert all(addresses(node) == set(recorded(node)) for node in nodes)
            assert not any(pool.map(lambda n, claim: n.unprepare(claim).error, nodes, claims))
            becomes(lambda: set().union(*map(addresses, nodes)), set())


def test_an_address_lasts_as_long_as_its_grant_whatever_fails(node):
    node.configure(roce_network(subnet="fd80:6::/64", rangeStart="fd80:6::a", rangeEnd="fd80:6::b"))
    runtime = networking.start(node)
    first, both = node.claim(RDMA0), node.claim(RDMA0, RDMA1)
    node.container(first)
    node.container(first)
    [address] = addresses(node)
    metadata = node.client.get(IP_ADDRESSES, address)["metadata"]
    assert metadata["labels"][f"{DRIVER}/grant"] == f"claim-{first.uid}"
    assert metadata["annotations"][f"{DRIVER}/claim"] == str(first)

    node.proxy.fault = lambda request: "drop"
    assert not node.unprepare(first).error
    node.agent.wait_for_log("no answer from the API server")
    assert addresses(node) == {address}
    node.proxy.fault = lambda request: None
    becomes(lambda: addresses(node), set())

    # A claim gets all of its addresses or none.
    node.client.create(IP_ADDRESSES, reservation("fd80:6::a", "elsewhere"))
    assert "fd80:6::/64 has no free address (fd80:6::a to fd80:6::b)" in node.prepare(both).error
    assert not node.grants()
    becomes(lambda: addresses(node), set())

    # A crash left one object that is in no grant, and someone deleted one that is.
    node.container(first)
    node.agent.kill()
    for name in ("fd80:6::a", "fd80:6::b"):
        node.client.delete(IP_ADDRESSES, name)
    node.client.create(IP_ADDRESSES, reservation("fd80:6::a", node.name))
    networking.start(node, runtime=runtime)
    becomes(lambda: addresses(node), {"fd80:6::b"})

    # The ledger forgets the address, but the pod may still be using it.
    node.agent.kill()
    (node.ledger / f"claim-{first.uid}.json").write_text("damaged")
    node.client.create(IP_ADDRESSES, reservation("fd80:6::a", node.name))
    networking.start(node, runtime=runtime)
    node.agent.wait_for_log("is repaired")
    becomes(lambda: addresses(node), {"fd80:6::b"})
    node.unprepare(first)
    becomes(lambda: addresses(node), set())


def test_overlap_with_the_service_range_is_refused(node):
    node.configure(roce_network(subnet="10.96.5.0/24"))
    runtime = networking.start(node)
    assert "overlaps the cluster's service range 10.96" in node.prepare(node.claim(RDMA0)).error
    assert not addresses(node)
    runtime.close()


def test_a_stalled_api_server_gets_the_runtime_an_error_and_holds_up_no_other_pod(node):
    node.configure(roce_network(subnet=f"{new_prefix()}.0/24"))
    runtime, pod = networking.start(node), node.running_pod(ROCE_RESOURCE)
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], pod)
    resume = threading.Event()
    node.proxy.fault = lambda request: "networking.k8s.io" in request.path and not resume.wait()
    try:
        with pytest.raises(PluginError, match="reserving an address is taking a while"):
            runtime.run_pod(sandbox(pod, "/nowhere"), timeout=0.2)
        runtime.run_pod(sandbox(node.running_pod(), "/nowhere"))
    finally:
        resume.set()
    eventually(lambda: any(recorded(node)), "the work to go on")
    with pytest.raises(PluginError, match="HostToContainer"):
        runtime.run_pod(sandbox(pod, "/nowhere"))
    assert addresses(node) == set(recorded(node))


def test_a_node_can_write_only_its_own_addresses(node):
    prefix, admin = new_prefix(), node.client
    agent = node.cluster.client_for(node.cluster.token("node", node.name))
    admin.create(IP_ADDRESSES, reservation(f"{prefix}.1", "other"))
    unlabelled, mislabelled = (reservation(f"{prefix}.3", node.name) for _ in range(2))
    del unlabelled["metadata"]["labels"]
    mislabelled["metadata"]["labels"][f"{DRIVER}/node"] = "other"
    for action in (
        lambda: agent.create(IP_ADDRESSES, reservation(f"{prefix}.2", "other")),
        lambda: agent.create(IP_ADDRESSES, unlabelled),
        lambda: agent.create(IP_ADDRESSES, mislabelled),
        lambda: agent.delete(IP_ADDRESSES, f"{prefix}.1"),
        lambda: agent.delete(IP_ADDRESSES, "10.96.0.1"),
    ):
        with pytest.raises(ApiError, match="may write only"):
            action()
    with pytest.raises(ApiError, match="is for Services"):
        agent.create(IP_ADDRESSES, reservation("10.96.0.10", node.name))
    agent.create(IP_ADDRESSES, reservation(f"{prefix}.3", node.name))
    agent.delete(IP_ADDRESSES, f"{prefix}.3")


def test_the_controller_sweeps_only_the_addresses_of_dead_holders(node, tmp_path):
    prefix, claim, pod, done = new_prefix(), node.claim(RDMA0), *(node.running_pod() for _ in "ab")
    finished = {"metadata": {"namespace": done.namespace, "name": done.name}}
    node.client.merge(PODS, finished | {"status": {"phase": "Succeeded"}}, "status")
    living = [(node.name, claim, True), (node.name, pod, False)]
    dead = [
        (node.name, GONE, True),
        (node.name, GONE, False),
        (node.name, replace(claim, uid="earlier"), True),
        (node.name, done, False),
        ("its-last-node", claim, True),
    ]
    for n, arguments in enumerate(living + dead):
        node.client.create(IP_ADDRESSES, reservation(f"{prefix}.{n}", *arguments))

    def remaining():
        return {n for n in range(7) if node.client.find(IP_ADDRESSES, f"{prefix}.{n}")}

    flags = "--leader-elect=false", "--quarantine-seconds=1"
    with closing(Controller(node.cluster, tmp_path, *flags)) as controller:
        becomes(remaining, {0, 1})
        # The pass that first found them dead deleted none.
        asked = [r.method for r in controller.proxy.requests if "ipaddresses" in r.path]
        assert asked[:2] == ["GET", "GET"]
        node.delete_pod(pod)
        becomes(remaining, {0})
    with pytest.raises(ApiError, match="may write only"):
        node.cluster.client_for(node.cluster.token("controller")).delete(IP_ADDRESSES, "10.96.0.1")
