"""What a pod that asks by extended resource hears when its kubelet rejects it."""

from dra_driver.demo import objects
from dra_driver.kube.client import PODS
from tests.support.controller import told, wait_told
from tests.support.node import RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.waiting import becomes

REJECTED = "RdmaPodRejected"


def rejected(node, resource, reason="UnexpectedAdmissionError"):
    """Stands in for the kubelet, with its words."""
    pod = node.running_pod(resource)
    message = (
        "Pod was rejected: Allocate failed due to no healthy devices present; "
        f"cannot allocate unhealthy devices {resource}, which is unexpected"
    )
    metadata = {"namespace": pod.namespace, "name": pod.name}
    status = {"phase": "Failed", "reason": reason, "message": message}
    node.client.merge(PODS, {"metadata": metadata, "status": status}, "status")
    return pod


def test_a_rejected_pod_hears_of_the_holder_and_the_dead_link(cluster, node, make_controller):
    node.start()
    holder = node.submit(objects.devices("rdma-roce"))
    claim = node.scheduled(holder)
    node.host.nics["mlx5_2"].set_state("DOWN")
    becomes(lambda: RDMA1 in node.withheld(), True)
    earlier = rejected(node, ROCE_RESOURCE)
    make_controller().wait_leading()
    gpu = rejected(node, "nvidia.com/gpu")
    for reason in ("UnexpectedAdmissionError", f"OutOf{ROCE_RESOURCE}"):
        message = wait_told(cluster, rejected(node, ROCE_RESOURCE, reason), REJECTED)
        assert (
            f"{RDMA0} (mlx5_1, rdma0) is held by pod {holder} through claim {claim.name}" in message
        )
        assert f"{RDMA1} (mlx5_2, rdma1): link down" in message
    assert not told(cluster, earlier) + told(cluster, gpu)
