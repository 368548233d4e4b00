"""Real links going down, and real devices appearing."""

import pytest

from tests.e2e import driver
from tests.e2e.driver import pod, with_claim


@pytest.fixture(autouse=True)
def chart(cluster):
    driver.install(cluster, config=driver.NETDEVS_STAY)


def holder_health(lab, name):
    status = lab.get("pod", name)["status"]["containerStatuses"][0]
    return status["allocatedResourcesStatus"][0]["resources"][0]["health"]


def claim_condition(lab, name):
    ready = lab.get("resourceclaim", name)["status"]["devices"][0]["conditions"][0]
    return ready["status"], ready["reason"]


def events(lab, name):
    found = lab.get("events", f"--field-selector=involvedObject.name={name}")["items"]
    return " ".join(event["message"] for event in found)


def test_a_dead_link_keeps_pods_off_and_tells_its_holder(lab):
    node = lab.node(2)
    # Kubelet 1.34.3 reports health only for a claim that has the same name in the pod.
    template, holder = with_claim(pod("holder", node), "rdma0")
    holder["spec"]["resourceClaims"] = [{"name": "rdma", "resourceClaimName": "rdma"}]
    claim = {
        "kind": "ResourceClaim",
        "metadata": {"name": "rdma"},
        "spec": template["spec"]["spec"],
    }
    lab.apply([template | claim, holder])
    lab.wait_ready("holder")
    lab.wait_for(lambda: holder_health(lab, "holder") == "Healthy")

    node.run("ip link set rdma0 down; ip link set rdma1 down")
    try:
        lab.wait_for(lambda: driver.devices(lab, node)["rdma1"]["taints"], "a taint")
        lab.apply(with_claim(pod("waiting", node)))
        driver.wait_unschedulable(lab, "waiting")
        lab.wait_for(lambda: driver.allocatable(lab, node) == "0")
        lab.wait_for(lambda: holder_health(lab, "holder") == "Unhealthy")
        lab.wait_for(lambda: claim_condition(lab, "rdma") == ("False", "LinkDown"))
        lab.wait_for(lambda: "link down" in events(lab, "holder"), "an Event on the pod")
        assert "link down" in events(lab.in_namespace("default"), node.name)
    finally:
        node.run("ip link set rdma0 up; ip link set rdma1 up")

    lab.wait_ready("waiting")
    lab.wait_for(lambda: holder_health(lab, "holder") == "Healthy")
    assert lab.get("pod", "holder")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_hot_plugged_nic_becomes_claimable(lab):
    node = lab.node(1)
    lab.apply(with_claim(pod("late", node), "spare0"))
    driver.wait_unschedulable(lab, "late")
    node.run("rdma link add rxe9 type rxe netdev spare0")
    try:
        lab.wait_ready("late")
        assert driver.verbs_devices(lab, "late") == ["rxe9"]
        node.run("rdma dev set rxe9 name renamed0")
        attributes = lambda: driver.devices(lab, node)["spare0"]["attributes"]  # noqa: E731
        lab.wait_for(lambda: attributes()["rdmaDevice"] == {"string": "renamed0"}, "the rename")
        lab.kubectl("delete", "pod", "late")
    finally:
        node.run("rdma link delete renamed0 || rdma link delete rxe9")
    lab.wait_for(lambda: "spare0" not in driver.devices(lab, node), "the NIC to be withdrawn")
    assert "no uevents" not in driver.agent_log(lab, node)
