"""The map, from agents whose switches are samples to the real scheduler."""

import json

import pytest

from dra_driver.demo import objects, switches
from dra_driver.fabric import documents
from dra_driver.fabric.api import Nic, RdmaNodeStatus, State
from dra_driver.fabric.topology.blocks import BLOCK_LABEL, FABRIC_LABEL
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIM_TEMPLATES, NODES, PODS, RDMA_NODES, ApiError
from dra_driver.model import DRIVER, Ref
from tests.support import chart
from tests.support.controller import told, wait_told
from tests.support.hosts import add_rails
from tests.support.waiting import becomes, eventually, stays


def start(make_node, cluster, places):
    """Each place is a block, a port, and whether the node's first two cables are swapped."""
    nodes = [make_node(cluster, populate=lambda host: add_rails(host, 4)) for _ in places]
    for node, place in zip(nodes, places, strict=True):
        switches.connect(node.host.root, node.kubelet.paths.plugin_directory, *place)
        node.start(ready=False)
    return nodes


def labels(node):
    found = node.client.get(NODES, node.name)["metadata"]["labels"]
    return found.get(FABRIC_LABEL), found.get(BLOCK_LABEL)


def test_nodes_get_steady_labels_a_swap_is_told_and_a_job_stays_in_one_block(
    make_node, cluster, controller, plugin, capsys
):
    places = [(block, port, (block, port) == ("a", 2)) for port in (1, 2, 3) for block in "ab"]
    nodes = start(make_node, cluster, places)
    eventually(lambda: all(all(labels(node)) for node in nodes), "the labels")
    becomes(lambda: [len({labels(node) for node in nodes[n::2]}) for n in (0, 1)], [1, 1])
    (fabric, one), (same, other) = map(labels, nodes[:2])
    assert fabric == same and one != other

    swapped = nodes[2]
    subject = Ref(uid=swapped.name, name=swapped.name)
    message = wait_told(cluster, subject, "RdmaMiscabled", "Node", containing="(rail0)")
    assert "cabled to leaf-a1 port 2" in message and "move the cable to leaf-a0 port 2" in message
    plugin("fabric", exits=1)
    assert "6 nodes, 2 blocks, 24 NICs: 2 faults" in capsys.readouterr().out
    assert plugin("fabric", "-o", "svg").count("stroke-dasharray") == 2
    assert fields.attributes(swapped.devices()["pci-0000-20-00-0"])["leafSwitch"] == "leaf-a1"

    namespace, example = swapped.namespace, chart.ROOT / "deploy/examples/one-block.yaml"
    cluster.plane.kubectl("apply", "-n", namespace, "-f", str(example))
    try:

        def hosts():
            return {pod["spec"].get("nodeName") for pod in cluster.client.list(PODS, namespace)}

        eventually(lambda: len(hosts() - {None}) == 3, "the job's pods to be placed")
        assert len({labels(node) for node in nodes if node.name in hosts()}) == 1
    finally:
        cluster.plane.kubectl("delete", "-n", namespace, "job/one-block")

    before = labels(swapped)
    swapped.agent.kill()
    swapped.host.nics["rail3"].set_state("DOWN")
    swapped.start()
    stays(lambda: labels(swapped), before, seconds=3)


def test_pods_of_one_job_with_no_rail_in_common_are_told(make_node, cluster, controller):
    nodes = start(make_node, cluster, [("a", 1, False), ("a", 2, False)])
    namespace, pods = nodes[0].namespace, {}
    for job, rails in (("split", (0, 1)), ("whole", (2, 2))):
        for n, (node, rail) in enumerate(zip(nodes, rails, strict=True)):
            name, spec = (
                f"{job}-{n}",
                objects.devices(cel=f'device.attributes["{DRIVER}"].rail == {rail}'),
            )
            cluster.client.create(CLAIM_TEMPLATES, objects.template(namespace, name, spec))
            here = {"kubernetes.io/hostname": node.name}
            pod = objects.pod(namespace, name, template=name, nodeSelector=here)
            pod["metadata"]["labels"] = {"jobset.sigs.k8s.io/jobset-name": job}
            pods[name] = fields.ref(cluster.client.create(PODS, pod))
            node.scheduled(pods[name])
    for name in ("split-0", "split-1"):
        message = wait_told(cluster, pods[name], "RdmaNoCommonRail")
        assert "rail 0 on" in message and "rail 1 on" in message
    assert "RdmaNoCommonRail" not in str(told(cluster, pods["whole-0"]))


def test_the_controller_and_an_agent_may_write_only_their_own_parts(make_node, cluster):
    node, neighbour = start(make_node, cluster, [("a", 1, False), ("a", 2, False)])
    eventually(lambda: cluster.client.find(RDMA_NODES, node.name))
    client, name = cluster.client_for(cluster.token("controller")), {"name": node.name}
    client.merge(NODES, {"metadata": name | {"labels": {BLOCK_LABEL: "any"}}})
    for resource, patch in (
        (NODES, {"metadata": name | {"labels": {"team": "a"}}}),
        (NODES, {"metadata": name | {"labels": {"kubernetes.io/os": None}}}),
        (NODES, {"metadata": name | {"annotations": {"team": "a"}}}),
        (NODES, {"metadata": name, "spec": {"unschedulable": True}}),
        (RDMA_NODES, {"metadata": name, "spec": {"cordons": {"nic": {"reason": "none"}}}}),
    ):
        with pytest.raises(ApiError, match="the controller may write"):
            client.merge(resource, patch)

    intruder = cluster.client_for(neighbour.token_file.read_text())
    with pytest.raises(ApiError, match="only the status of its own RdmaNode"):
        intruder.merge(RDMA_NODES, {"metadata": name, "status": {"probes": "off"}}, "status")
    with pytest.raises(ApiError, match="forbidden"):
        intruder.merge(RDMA_NODES, {"metadata": {"name": neighbour.name}, "spec": {"probes": {}}})


def test_only_the_node_with_odd_lossless_settings_is_told(cluster, controller):
    names = [f"qos-{number}" for number in range(4)]

    def publish(name, qos):
        nic = Nic(rail="77", network="10.77.0.0/24", qos=qos, paths={"qos-0/nic": State.OK})
        status = documents.write_status(RdmaNodeStatus(nics={"nic": nic}))
        patch = json.dumps({"status": status})
        cluster.plane.kubectl(
            "patch", "rdmanode", name, "--subresource=status", "--type=merge", "-p", patch
        )

    def usual():
        specs = (cluster.client.get(RDMA_NODES, name).get("spec", {}) for name in names)
        return [documents.read_spec(spec).usual_qos for spec in specs]

    kind = {"apiVersion": RDMA_NODES.api_version, "kind": "RdmaNode"}
    try:
        for name in names:
            cluster.client.create(RDMA_NODES, kind | {"metadata": {"name": name}})
            publish(name, "no PFC" if name == names[-1] else "PFC on priority 3")
        becomes(usual, [{}, {}, {}, {"nic": "PFC on priority 3"}])
        publish(names[-1], "PFC on priority 3")
        becomes(usual, [{}] * 4)
    finally:
        cluster.plane.kubectl("delete", "rdmanode", "--ignore-not-found", *names)
