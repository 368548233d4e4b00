"""Refused requests and lost objects, with the real agent."""

import json

import pytest

from dra_driver.kube import client as api
from dra_driver.kube import cordons, events, fields
from dra_driver.kube.client import CLAIMS, EVENTS, NODES, RDMA_NODES, ApiError, Resource
from tests.support.node import IB0, IB_RESOURCE, RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.plugin import Plugin
from tests.support.waiting import becomes, eventually


@pytest.fixture
def plugin(cluster, tmp_path):
    return Plugin(cluster.plane.kubeconfig, tmp_path)


def saved(node):
    path = node.ledger.parent / "cordons.json"
    return set(json.loads(path.read_text())["cordons"]) if path.exists() else set()


def cordoned(node):
    node.start()
    cordons.add(node.client, node.name, IB0, "ticket 77")
    becomes(lambda: saved(node), {IB0})


def test_a_refusal_lifts_no_cordon_and_the_tenant_reads_no_name(node):
    cordoned(node)
    node.agent.kill()
    node.proxy.fault = lambda request: 403 if "rdmanodes" in request.path else None
    node.start()
    error = eventually(lambda: node.prepare(node.claim(IB0)).error)
    assert "cordoned" in error and "admin" not in error and "ticket" not in error
    assert saved(node) == {IB0}


def test_a_lost_cordon_is_announced_and_holds_until_an_uncordon(cluster, node, plugin):
    cordoned(node)
    node.client.delete(RDMA_NODES, node.name)
    eventually(lambda: "RdmaCordonLost" in [e["reason"] for e in cluster.events(node.name)])
    eventually(lambda: f"uncordon {node.name} {IB0}" in plugin("--node", node.name))
    assert (node.schedulable(), saved(node)) == ({RDMA0, RDMA1}, {IB0})
    assert plugin("uncordon", node.name, "ib0").endswith("is uncordoned\n")
    becomes(node.schedulable, {IB0, RDMA0, RDMA1})


def test_an_unreadable_copy_withholds_every_nic_until_the_api_server_answers(node):
    cordoned(node)
    node.agent.kill()
    (node.ledger.parent / "cordons.json").write_text('{"version": 1, "cord')
    node.proxy.fault = lambda request: 503 if "rdmanodes" in request.path else None
    node.start()
    assert "cordoned" in eventually(lambda: node.prepare(node.claim(RDMA0)).error)
    node.proxy.fault = lambda request: None
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})
    assert node.healthy_units(IB_RESOURCE) == set()


def test_a_drain_does_not_wait_for_a_pod_that_the_cordon_has_refused(node, plugin):
    cordoned(node)
    claim = node.claim(IB0, pods=[pod := node.running_pod()])
    error = eventually(lambda: node.prepare(claim).error)
    drain = "cordon", node.name, "ib0", "--wait", "--timeout=1"
    assert "still held" in plugin(*drain, exits=1)
    # This stands in for the kubelet's Event.
    subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
    node.client.create(
        EVENTS, events.manifest(subject, "FailedPrepareDynamicResources", error, True, {})
    )
    assert "free" in plugin(*drain)


def test_a_claim_whose_allocation_has_no_results_gets_nothing(node):
    node.start()
    metadata = {"namespace": node.namespace, "name": "empty"}
    claim = node.client.create(CLAIMS, {"metadata": metadata, "spec": {"devices": {}}})
    claim = node.client.replace(CLAIMS, claim | {"status": {"allocation": {}}}, "status")
    result = node.prepare(fields.ref(claim))
    assert (result.error, list(result.devices)) == ("", [])


def test_a_forbidden_kind_is_absent_only_if_the_cluster_lacks_it(cluster, node, caplog):
    agent = cluster.client_for(node.token_file.read_text())
    with pytest.raises(ApiError, match="403"):
        agent.first_served([api.DEVICE_CLASSES], required=True)
    absent = [Resource("resource.k8s.io/v1", "others"), Resource("example.com/v1", "others")]
    assert agent.first_served(absent, required=True) is None
    assert agent.first_served([api.DEVICE_CLASSES]) is None
    assert "may not list deviceclasses" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"labels": {"node-restriction.kubernetes.io/a": "b"}}},
        {"status": {"images": [{"names": ["example.com/a"]}]}},
        {"status": {"volumesInUse": ["a"]}},
    ],
)
def test_an_agent_writes_nothing_of_its_node_but_extended_resources(cluster, node, change):
    agent = cluster.client_for(node.token_file.read_text())
    metadata = {"name": node.name, **change.get("metadata", {})}
    with pytest.raises(ApiError, match="only the extended resources"):
        agent.merge(NODES, change | {"metadata": metadata}, "status")
    for amount, client in (("2", node.client), ("1", agent)):
        status = {"allocatable": {IB_RESOURCE: amount}}
        client.merge(NODES, {"metadata": {"name": node.name}, "status": status}, "status")
