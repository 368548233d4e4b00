"""`kubectl rdma` on nodes that publish no slice, and what it shows of the config in force."""

import json

import pytest

from dra_driver.demo import objects
from dra_driver.kube.client import CONFIG_MAPS, PODS
from tests.support import chart
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE, node_config
from tests.support.waiting import becomes, eventually

POOL = {"resourceName": "hca", "rdmaHcaMax": 2, "selectors": {"ifNames": ["rdma0", "rdma1"]}}


def seen(plugin, node):
    return plugin.json("--node", node.name)["nodes"][0]


def health(plugin, node):
    return {d["name"]: (d["reason"], d["withheld"]) for d in seen(plugin, node)["devices"]}


@pytest.fixture
def device_plugin_rbac(cluster):
    cluster.install({"mode": "device-plugin"})
    yield
    cluster.install()


@pytest.mark.usefixtures("device_plugin_rbac")
def test_the_commands_work_in_device_plugin_mode(node, plugin):
    node.start("--mode=device-plugin")
    pod = node.running_pod(ROCE_RESOURCE)
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], pod)
    node.host.nics["mlx5_0"].set_state("DOWN")
    expected = {IB0: ("LinkDown", True), RDMA0: ("", False), RDMA1: ("", False)}
    becomes(lambda: health(plugin, node), expected)
    (device,) = eventually(lambda: plugin.json("explain", str(pod))["devices"])
    assert (device["name"], device["through"]) == (RDMA0, ROCE_RESOURCE)
    assert "is cordoned, and free" in plugin("cordon", node.name, "rdma1")
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0})
    late = plugin("cordon", node.name, "rdma0", "--wait", "--timeout=1", exits=1)
    assert f"still held by {pod}" in late
    assert node.name in plugin("fabric", "-o", "json")
    assert "mlx5_2" in plugin.kubectl("__complete", "rdma", "cordon", node.name, "")
    assert not node.slices()


def test_the_commands_work_with_a_shared_plugin_config(node, plugin):
    node.configure({"configList": [POOL]})
    node.start()
    pod = node.running_pod("rdma/hca")
    node.host.nics["mlx5_2"].set_state("DOWN")
    becomes(lambda: health(plugin, node), {RDMA0: ("", False), RDMA1: ("LinkDown", False)})
    devices = eventually(lambda: plugin.json("explain", str(pod))["devices"])
    assert [(d["name"], d["through"]) for d in devices] == [(n, "rdma/hca") for n in (RDMA0, RDMA1)]
    assert f"held by {pod} (rdma/hca)" in plugin("cordon", node.name, "rdma1")
    assert set(health(plugin, node).values()) == {("Cordoned", True)}
    becomes(lambda: node.healthy_units("rdma/hca"), set())
    plugin("uncordon", node.name, "rdma1")
    becomes(lambda: node.healthy_units("rdma/hca"), {"0", "1"})


def test_a_config_applies_without_the_kubelet_and_status_says_when(cluster, node, plugin):
    def publish(group):
        text = json.dumps(node_config(group))
        metadata = {"namespace": chart.NAMESPACE, "name": "rdma-dra"}
        node.client.merge(CONFIG_MAPS, {"metadata": metadata, "data": {"config": text}})

    def in_force():
        return (seen(plugin, node)["config"] or {}).get("current")

    node.configure(node_config({"name": "mounted"}))
    publish({"name": "mounted"})
    node.start(f"--config-map={chart.NAMESPACE}/rdma-dra")
    eventually(in_force)
    publish({"name": "edited"})
    eventually(in_force)
    becomes(lambda: {each["group"] for each in seen(plugin, node)["devices"]}, {"edited"})
    assert "is in force on 1 of 1 node" in plugin("--node", node.name)

    publish({"name": "bad", "shares": 0})
    assert in_force() is False
    eventually(lambda: "groups[0].shares" in plugin("--node", node.name, "--unhealthy"))
    assert "is in force on 0 of 1 node" in plugin("--node", node.name)
    publish({"name": "edited"})
    eventually(lambda: in_force() and not seen(plugin, node)["config"]["problem"])


def test_explain_takes_a_job_and_chooses_the_pod_that_waits(node, plugin):
    for name, spec in (("a", {"nodeName": node.name}), ("b", {"nodeSelector": {"no": "node"}})):
        pod = objects.pod(node.namespace, name, **spec)
        pod["metadata"]["labels"] = {"batch.kubernetes.io/job-name": "train"}
        node.client.create(PODS, pod)
    assert plugin.json("explain", "-n", node.namespace, "job/train")["pod"] == f"{node.namespace}/b"
    assert "no pod of a Job test" in plugin("explain", "-n", node.namespace, "job/test", exits=2)


def test_status_shows_a_claim_that_waits_for_an_extended_resources_nic(node, plugin):
    node.start()
    pod = node.running_pod(ROCE_RESOURCE)
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], pod)
    node.claim(RDMA0, name="late")
    eventually(lambda: "1/1, 1 waiting" in plugin("--node", node.name, "--unhealthy"))
