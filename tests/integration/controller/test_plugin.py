"""`kubectl rdma` as a plugin, and `explain` beside the controller's Events."""

import json

from dra_driver.demo import objects
from dra_driver.kube.client import CLAIMS, NODES, PODS
from dra_driver.model import DRIVER
from tests.support.controller import wait_told
from tests.support.node import IB0, RDMA0, ROCE_RESOURCE
from tests.support.plugin import Plugin
from tests.support.waiting import becomes, eventually

FAST = f'device.attributes["{DRIVER}"].rateGbps >= 800'


def test_explain_and_the_event_name_the_same_clause(cluster, node, controller, plugin):
    node.start()
    pod = node.submit(objects.devices("rdma-roce", cel=FAST))
    message = wait_told(cluster, pod, "RdmaSelectionUnsatisfied")
    assert message.startswith("`rateGbps >= 800` excludes all 2: they have 200")
    text = plugin("-n", pod.namespace, "explain", pod.name)
    assert text.startswith(f"{pod} cannot be placed: {message}\n")
    assert "cannot allocate all claims" in text

    node.client.merge(NODES, {"metadata": {"name": node.name}, "spec": {"unschedulable": True}})
    pod = node.submit(objects.devices("rdma-roce"))
    message = wait_told(cluster, pod, "RdmaNodesExcluded")
    assert message == f"its claims would fit on {node.name}, but the node is cordoned"


def test_explain_shows_what_a_placed_pod_holds(node, plugin):
    node.start()
    pod, legacy = node.submit(objects.devices("rdma-ib")), node.running_pod(ROCE_RESOURCE)
    claim = node.scheduled(pod)
    node.container(claim)
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], legacy)
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: node.ready(claim), [("False", "LinkDown")])
    lines = [" ".join(line.split()) for line in plugin("explain", str(pod)).splitlines()]
    assert lines[3] == f"{IB0} mlx5_0 400 - - - LinkDown claim {claim.name}"
    assert lines[5].startswith(f"{IB0}: ") and "link down" in lines[5]
    (device,) = eventually(lambda: plugin.json("explain", str(legacy))["devices"])
    assert (device["name"], device["healthy"], device["through"]) == (RDMA0, True, ROCE_RESOURCE)

    plugin("cordon", node.name, RDMA0)
    node.host.nics["mlx5_1"].set_state("DOWN")
    becomes(lambda: plugin.json("explain", str(legacy))["devices"][0]["reason"], "LinkDown")


def test_explain_names_what_is_missing(node, plugin):
    def explain(pod):
        node.client.create(PODS, pod)
        return plugin("explain", f"pod/{pod['metadata']['name']}", "-n", node.namespace)

    assert "ResourceClaim absent does not" in explain(
        objects.pod(node.namespace, "a", claim="absent")
    )
    assert "template exists" in explain(objects.pod(node.namespace, "b", template="absent"))
    legacy = objects.pod(node.namespace, "trainer")
    legacy["spec"]["containers"][0]["resources"] = {"limits": {ROCE_RESOURCE: 1}}
    assert f"no node that the pod allows has a healthy {ROCE_RESOURCE}" in explain(legacy)
    metadata = {"namespace": node.namespace, "name": "own"}
    node.client.create(CLAIMS, {"metadata": metadata, "spec": objects.devices()})
    bound = objects.pod(node.namespace, "c", claim="own", nodeName=node.name)
    assert "bypasses the scheduler" in explain(bound)
    assert 'Did you mean "trainer"?' in plugin("explain", f"{node.namespace}/traner", exits=2)


def test_it_takes_kubectls_flags(cluster, node, tmp_path):
    node.start()
    node.scheduled(node.submit(objects.devices("rdma-ib"), name="trainer"))
    document = json.loads(cluster.plane.kubeconfig.read_text())
    team = {"cluster": "local", "user": "local", "namespace": node.namespace}
    document["contexts"].append({"name": "team", "context": team})
    del document["current-context"]
    (tmp_path / "kubeconfig").write_text(json.dumps(document))
    plugin = Plugin(tmp_path / "kubeconfig", tmp_path)

    assert IB0 in plugin("--context", "team", "explain", "trainer")
    assert "get-contexts" in plugin("--context", "teem", exits=2)
    header, row, _, _ = plugin("--context=local", "-owide", "-n", node.namespace).splitlines()
    assert dict(zip(header.split(), row.split(), strict=False))["ROLE"] == "compute"
    assert 'Did you mean "cordon"?' in plugin("cordn", exits=2)
    assert "uncordon" in plugin("--help")
    assert "usage: kubectl rdma cordon" in plugin("cordon", "--help")


def test_kubectl_completes_commands_flags_and_names(node, plugin):
    def complete(*words):
        return plugin.kubectl("__complete", "rdma", *words).splitlines()[:-1]

    node.start()
    node.submit(name="trainer")
    eventually(node.devices)
    assert complete("un") == ["uncordon"]
    assert complete("cordon", "--re") == ["--reason"]
    assert complete("-o", "") == ["table", "wide", "json"]
    assert complete("--context", "") == ["local"]
    assert complete("cordon", node.name[:-1]) == [node.name]
    assert complete("cordon", "--wait", node.name, "rd") == ["rdma0", "rdma1"]
    assert complete("-n", node.namespace, "explain", "") == ["trainer"]
    assert complete("dia") == ["diagnose"]
    assert complete("-n", node.namespace, "diagnose", "") == ["trainer"]


def test_watch_prints_each_change(node, plugin):
    node.start()
    eventually(node.devices)
    with plugin.start("--watch", "--summary", "--node", node.name) as watch:
        watch.wait_until(lambda: "3 devices: 0 unhealthy" in watch.tail())
        node.host.nics["mlx5_2"].set_state("DOWN")
        watch.wait_until(lambda: "1 ib, 2 roce  1 LinkDown" in watch.tail())
