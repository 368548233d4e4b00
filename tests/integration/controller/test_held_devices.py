"""What the holders of a device hear when it, its agent or its node fails."""

import signal

from dra_driver.demo import objects
from dra_driver.kube.client import CLAIMS, NODES
from dra_driver.kube.device_status import CONTROLLER_MANAGER
from tests.support.controller import told, wait_told
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.waiting import becomes, eventually, stays

HEALTHY = [("True", "DeviceHealthy")]


def running(node, class_name="rdma-ib"):
    pod = node.submit(objects.devices(class_name))
    claim = node.scheduled(pod)
    node.container(claim)
    becomes(lambda: node.ready(claim), HEALTHY)
    return pod, claim


def managers(node, claim):
    fields = node.client.get(CLAIMS, claim.name, claim.namespace)["metadata"]["managedFields"]
    return {each["manager"] for each in fields}


def report(node, status):
    """Stands in for the node lifecycle controller."""
    conditions = [{"type": "Ready", "status": status}]
    body = {"metadata": {"name": node.name}, "status": {"conditions": conditions}}
    node.client.merge(NODES, body, "status")


def test_holders_of_both_kinds_hear_of_a_failure_and_of_the_recovery(cluster, node, controller):
    node.start()
    by_claim, claim = running(node)
    by_limit, bystander = node.running_pod(ROCE_RESOURCE), node.running_pod(ROCE_RESOURCE)
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], by_limit)
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA1], bystander)

    for name in ("mlx5_0", "mlx5_1"):
        node.host.nics[name].set_state("DOWN")
    message = wait_told(cluster, by_claim, "RdmaDeviceFailed")
    assert message.startswith(f"{IB0} (mlx5_0, ib0): link down") and claim.name in message
    assert wait_told(cluster, by_limit, "RdmaDeviceFailed").startswith(f"{RDMA0} (mlx5_1, rdma0)")
    assert controller.metric("rdma_dra_controller_warnings", reason="RdmaDeviceFailed") == 2

    for name in ("mlx5_0", "mlx5_1"):
        node.host.nics[name].set_state("ACTIVE")
    for pod in (by_claim, by_limit):
        wait_told(cluster, pod, "RdmaDeviceRecovered")
        assert sorted(event["type"] for event in told(cluster, pod)) == ["Normal", "Warning"]
    assert not told(cluster, bystander)
    assert len(controller.writes()) == 4


def test_a_kubelet_restart_and_a_steady_cluster_cause_no_write(node, make_controller):
    controller = make_controller("--grace-seconds=3600").wait_leading()
    node.start()
    _, claim = running(node)
    node.agent.send_signal(signal.SIGSTOP)  # so that the controller is sure to see no slices
    node.restart_kubelet()
    becomes(lambda: controller.metric("rdma_dra_controller_objects", resource="resourceslices"), 0)
    stays(lambda: node.ready(claim), HEALTHY, 1)
    node.agent.send_signal(signal.SIGCONT)
    eventually(node.slices)
    stays(controller.writes, [], 1.5)


def test_a_device_is_not_ready_while_its_agent_is_gone(cluster, node, make_controller):
    make_controller("--grace-seconds=1").wait_leading()
    node.start()
    pod, claim = running(node)
    unprepared = node.claim(RDMA0)
    node.agent.kill()
    node.wipe_slices()  # as the kubelet does 30 s later
    for each in (claim, unprepared):
        becomes(lambda each=each: node.ready(each), [("False", "AgentGone")])
    assert node.device_status(claim)[0]["data"]["rdmaDevice"] == "mlx5_0"
    assert "check the agent's pod" in wait_told(cluster, pod, "RdmaDeviceFailed")

    node.start()
    becomes(lambda: node.ready(claim), HEALTHY)
    becomes(lambda: node.device_status(unprepared), [])
    wait_told(cluster, pod, "RdmaDeviceRecovered")

    # The controller keeps no share of the entry, which would stop the node from removing it.
    becomes(lambda: managers(node, claim) & {CONTROLLER_MANAGER}, set())
    node.unprepare(claim)
    becomes(lambda: node.device_status(claim), [])


def test_a_returning_node_gets_its_agents_last_word_back(node, make_controller):
    controller = make_controller("--grace-seconds=1").wait_leading()
    node.start()
    _, claim = running(node)
    report(node, "Unknown")
    becomes(lambda: node.ready(claim), [("False", "NodeGone")])
    report(node, "True")
    becomes(lambda: node.ready(claim), HEALTHY)

    # The agent outlives its kubelet and has news. Each side writes once, and neither answers back.
    report(node, "Unknown")
    becomes(lambda: node.ready(claim), [("False", "NodeGone")])
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: node.device_status(claim)[0]["conditions"][1]["reason"], "LinkDown")
    becomes(lambda: node.ready(claim), [("False", "NodeGone")])
    report(node, "True")
    becomes(lambda: node.ready(claim), [("False", "LinkDown")])
    # Three marks, and two recoveries of two writes each.
    becomes(lambda: len(controller.proxy.writes(f"{claim.name}/status")), 7)
    stays(lambda: len(controller.proxy.writes(f"{claim.name}/status")), 7, 1)
    assert len(node.proxy.writes("resourceclaims")) == 2
    assert node.device_status(claim)[0]["data"]["rdmaDevice"] == "mlx5_0"


def test_a_deleted_node_fails_our_devices_and_no_others(node, make_controller):
    controller = make_controller("--grace-seconds=1").wait_leading()
    gpu = {"driver": "gpu.example.com", "device": "gpu-0"}
    foreign, mixed = node.claim(gpu), node.claim(IB0, gpu | {"device": "gpu-1"})
    node.client.delete(NODES, node.name)
    becomes(lambda: node.ready(mixed), [("False", "NodeGone")])
    assert [entry["device"] for entry in node.device_status(mixed)] == [IB0]
    assert not [request for request in controller.proxy.requests if foreign.name in request.path]
