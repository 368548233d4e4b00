"""The two-node NCCL example, as far as it goes without a GPU: through the real scheduler."""

from dra_driver.demo import hosts
from dra_driver.kube import fields
from dra_driver.kube.client import PODS
from tests.integration.deploy.test_chart import publish_gpus
from tests.support import chart
from tests.support.waiting import becomes


def test_each_rank_gets_a_node_of_its_own_and_the_nic_beside_its_gpu(make_node, cluster):
    nodes = [make_node(cluster, populate=lambda host: hosts.gpu_server(host.root)) for _ in "ab"]
    for node in nodes:
        node.start()
        publish_gpus(node)
    first, example = nodes[0], chart.ROOT / "deploy/examples/nccl-two-nodes.yaml"
    cluster.plane.kubectl("apply", "-n", first.namespace, "-f", str(example))

    def ranks():
        return {p["spec"].get("nodeName"): p for p in first.client.list(PODS, first.namespace)}

    try:
        becomes(lambda: set(ranks()), {node.name for node in nodes})
        for node in nodes:
            _, variables = node.container(node.scheduled(fields.ref(ranks()[node.name])))
            assert list(variables.values()) == ["mlx5_5:1"]
    finally:
        cluster.plane.kubectl("delete", "-n", first.namespace, "job/nccl", "--wait=false")
