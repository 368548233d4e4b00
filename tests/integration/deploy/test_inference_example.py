"""The inference example, as far as it goes without a GPU: through the real scheduler."""

from dra_driver.demo import hosts
from dra_driver.kube import fields
from dra_driver.kube.client import PODS
from tests.integration.deploy.test_chart import publish_gpus
from tests.support import chart
from tests.support.waiting import becomes


def test_prefill_and_decode_each_get_a_node_and_the_nic_beside_their_gpu(make_node, cluster):
    nodes = [make_node(cluster, populate=lambda host: hosts.gpu_server(host.root)) for _ in "ab"]
    for node in nodes:
        node.start()
        publish_gpus(node)
    first, example = nodes[0], str(chart.ROOT / "deploy/examples/prefill-decode.yaml")
    cluster.plane.kubectl("apply", "-n", first.namespace, "-f", example)

    def workers():
        pods = first.client.list(PODS, first.namespace, labelSelector="app=inference")
        return {pod["spec"].get("nodeName"): pod for pod in pods}

    try:
        becomes(lambda: set(workers()), {node.name for node in nodes})
        roles = {pod["metadata"]["labels"]["role"] for pod in workers().values()}
        assert roles == {"prefill", "decode"}
        for node in nodes:
            _, variables = node.container(node.scheduled(fields.ref(workers()[node.name])))
            assert list(variables.values()) == ["mlx5_5:1"]
    finally:
        cluster.plane.kubectl("delete", "-n", first.namespace, "deploy", "--all", "--wait=false")
