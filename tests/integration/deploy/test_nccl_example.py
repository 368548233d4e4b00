"""The two-node NCCL example, as far as it goes without a GPU.

The scheduler, the Job controller, the agents and our controller are real. The test stands in for
the GPU driver, and for the kubelets' reports of each pod's phase.
"""

import pytest

from dra_driver.demo import hosts, objects
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.kube import fields
from dra_driver.kube.client import DEVICE_CLASSES, PODS, SLICES, Resource
from dra_driver.model import PCIE_ROOT
from tests.integration.controller.test_eviction import JOBS, leaving, set_status
from tests.support import chart
from tests.support.cluster import Cluster
from tests.support.controller import Controller, wait_told
from tests.support.waiting import becomes, eventually

GPU_DRIVER = "gpu.nvidia.com"
BUDGETS = Resource("policy/v1", "poddisruptionbudgets")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The controller acts on all that is in a cluster, so this one is not shared."""
    with ControlPlane(tmp_path_factory.mktemp("nccl")) as plane:
        yield Cluster(plane)


@pytest.fixture
def controller(cluster, tmp_path):
    controller = Controller(cluster, tmp_path / "controller", "--leader-elect=false")
    yield controller
    controller.close()
    print(controller.tail(60))
    assert "Traceback" not in controller.output()


def gpu_server(host):
    host.nics.update(hosts.gpu_server(host.root).nics)


def publish_gpus(node):
    roots = (f"pci0000:{0x10 + 0x18 * n:02x}" for n in range(8))
    devices = [
        {"name": f"gpu-{n}", "attributes": {PCIE_ROOT: {"string": root}}}
        for n, root in enumerate(roots)
    ]
    pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": GPU_DRIVER, "nodeName": node.name, "pool": pool, "devices": devices}
    node.client.create(SLICES, {"metadata": {"name": f"{node.name}-gpu"}, "spec": spec})


def test_the_job_restarts_as_a_whole_on_one_rail_when_a_nic_fails(cluster, make_node, controller):
    made = [make_node(cluster, populate=gpu_server) for _ in "abc"]
    nodes, first, client = {node.name: node for node in made}, made[0], cluster.client
    client.create(DEVICE_CLASSES, objects.device_class(GPU_DRIVER, GPU_DRIVER))
    for node in made:
        node.start()
        publish_gpus(node)
    controller.wait_leading()
    namespace, example = first.namespace, chart.ROOT / "deploy/examples/nccl-two-nodes.yaml"
    cluster.plane.kubectl("apply", "-n", namespace, "-f", str(example))
    job = fields.ref(client.get(JOBS, "nccl", namespace))

    def ranks():
        bound = (pod for pod in client.list(PODS, namespace) if pod["spec"].get("nodeName"))
        return {p["spec"]["nodeName"]: fields.ref(p) for p in bound if not fields.finished(p)}

    def start_ranks():
        becomes(lambda: len(ranks()), 2)
        for name, pod in ranks().items():
            _, variables = nodes[name].container(nodes[name].scheduled(pod))
            assert list(variables.values()) == ["mlx5_0:1"]
            set_status(first, pod, phase="Running")
        return ranks()

    old = start_ranks()
    # No disruption controller runs here, so this budget never allows an eviction.
    budget = {"metadata": {"namespace": namespace, "name": "none"}, "spec": {"selector": {}}}
    client.create(BUDGETS, budget)
    broken = min(old)
    nodes[broken].host.nics["mlx5_0"].set_state("DOWN")
    message = wait_told(cluster, job, "RdmaDeviceFailed", "Job")
    assert "kubectl rdma diagnose job/nccl" in message and old[broken].name in message
    assert "disruption budget" in wait_told(cluster, old[broken], "RdmaEvictionRefused")
    assert not leaving(first)
    client.delete(BUDGETS, "none", namespace)

    becomes(lambda: leaving(first), set(old.values()))
    assert controller.metric("rdma_dra_controller_evictions_total", reason="LinkDown") == 1
    for pod in old.values():
        set_status(first, pod, phase="Failed")
    new = start_ranks()
    assert set(new) == set(nodes) - {broken}
    for pod in new.values():
        set_status(first, pod, phase="Succeeded")
    eventually(lambda: client.get(JOBS, "nccl", namespace)["status"].get("completionTime"))
    assert not client.get(JOBS, "nccl", namespace)["status"].get("failed")
