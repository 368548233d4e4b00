"""The two APIs do not take each other's NICs, with the real scheduler and default settings."""

import grpc
import pytest

from dra_driver.demo import objects
from dra_driver.kube import credentials
from dra_driver.kube.client import NODES, ApiError, Client
from dra_driver.rpc import device_plugin_pb2
from tests.support import hosts
from tests.support.node import RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.waiting import becomes, eventually


def preferred(node):
    request = device_plugin_pb2.PreferredAllocationRequest()
    request.container_requests.add(available_deviceIDs=[RDMA0, RDMA1], allocation_size=1)
    reply = node.kubelet.call_plugin(ROCE_RESOURCE, "GetPreferredAllocation", request)
    return list(reply.container_responses[0].deviceIDs)


def claim_for(node, netdev=""):
    cel = netdev and f'device.attributes["rdma.dra.internal"].ifName == "{netdev}"'
    return node.scheduled(node.submit(objects.devices("rdma-roce", cel=cel)))


def report_allocatable(client, node, **status):
    client.merge(NODES, {"metadata": {"name": node.name}, "status": status}, "status")


@pytest.fixture
def node(node):
    node.start()
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})
    return node


def test_on_an_idle_node_the_scheduler_and_the_kubelet_start_at_opposite_ends(node):
    node.running_pod(ROCE_RESOURCE)
    assert preferred(node) == [RDMA1]
    assert node.allocated(claim_for(node)) == [RDMA0]


def test_a_bound_pods_claim_keeps_its_nic_before_it_is_prepared_and_allocatable_falls(node):
    amounts = {ROCE_RESOURCE: "2"}
    report_allocatable(node.client, node, capacity=amounts, allocatable=amounts)
    claim = claim_for(node, "rdma1")
    later = node.running_pod(ROCE_RESOURCE)
    assert preferred(node) == [RDMA0]
    with pytest.raises(grpc.RpcError, match=f"held by claim {claim}"):
        node.kubelet.allocate(ROCE_RESOURCE, [RDMA1], later)
    status = lambda: node.client.get(NODES, node.name)["status"]  # noqa: E731
    becomes(lambda: status()["allocatable"][ROCE_RESOURCE], "1")
    assert status()["capacity"][ROCE_RESOURCE] == "2"
    assert node.container(claim)


def test_a_later_claim_does_not_take_the_last_nic_from_a_pod_that_awaits_admission(node):
    node.container(claim_for(node))
    earlier = node.running_pod(ROCE_RESOURCE)
    claim = claim_for(node)
    eventually(lambda: any(request.path.endswith(claim.name) for request in node.proxy.requests))
    assert preferred(node) == [RDMA1]
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA1], earlier)
    # The claim now waits for that NIC, so the kubelet may not pass it on to a later pod.
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), set())


def test_a_call_looks_at_a_link_that_sent_no_event(make_node, cluster):
    """A VF is otherwise read once a minute."""
    node = make_node(
        cluster, populate=lambda host: hosts.add_virtual_functions(host, cards=1, each=2)
    )
    node.start()
    names = {d["attributes"]["rdmaDevice"]["string"]: n for n, d in node.devices().items()}
    for vf in ("pf0v0", "pf0v1"):
        node.host.nics[vf].set_state("DOWN")
    assert "link down" in node.prepare(node.claim(names["pf0v0"])).error
    (resource,) = (name for name in node.kubelet.units if node.kubelet.units[name])
    with pytest.raises(grpc.RpcError, match="link down"):
        node.kubelet.allocate(resource, [names["pf0v1"]])


@pytest.mark.parametrize(
    "patch",
    [
        {"metadata": {"labels": {"node-restriction.kubernetes.io/trusted": "true"}}},
        {"status": {"allocatable": {"cpu": "999"}}},
        {"status": {"allocatable": {"example.com/new": "1"}}},
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
    ],
    ids=["label", "cpu", "new resource", "condition"],
)
def test_the_agents_token_changes_nothing_else_of_its_node(make_node, cluster, patch):
    node = make_node(cluster)
    patch = patch | {"metadata": {"name": node.name, **patch.get("metadata", {})}}
    with pytest.raises(ApiError, match="only the extended resources"):
        Client(credentials.load(str(node.kubeconfig))).merge(NODES, patch, "status")
