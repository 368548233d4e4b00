"""Helm upgrades from one set-up to the next, in the order that a migration takes them.

The order matters: once nvidia.com/rdma0 loses its device plugin in the first test, the kubelet
takes 5 minutes to let go of it, and the last test waits for that.
"""

import json

import pytest

from tests.e2e import driver
from tests.e2e.driver import ROCE, pod, with_claim, with_resource
from tests.support.chart import NAMESPACE

SHARED = "rdma/hca_shared_devices_a"
NO_CONTROLLER = {"controller": {"create": False}}  # no pod needs it, and emulated starts are slow
DRA_ONLY = {
    **NO_CONTROLLER,
    "mode": "dra",
    "deviceClasses": {"extendedResourceNames": True},
    "config": {
        "groups": [
            {"name": "roce", "match": {"ifName": "rdma0"}, "resourceName": ROCE},
            {"name": "storage", "shares": 4},
        ]
    },
}


def test_a_shared_plugin_configmap_serves_more_pods_than_there_are_nics(lab):
    pool = {"resourceName": "hca_shared_devices_a", "rdmaHcaMax": 1000}
    config = {"configList": [pool | {"selectors": {"ifNames": ["rdma0", "rdma1"]}}]}
    metadata = {"name": "rdma-devices"}
    data = {"config.json": json.dumps(config)}
    lab.in_namespace(NAMESPACE).apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
    )
    driver.install(lab, existingConfigMap=metadata, **NO_CONTROLLER)

    node, names = lab.node(1), ["first", "second", "third"]
    lab.wait_for(lambda: driver.allocatable(lab, node, SHARED) == "1k")
    lab.apply([each for name in names for each in with_resource(pod(name, node), SHARED)])
    lab.wait_ready(*names)
    assert sorted(driver.verbs_devices(lab, "third")) == ["rxe0", "rxe1"]


def test_a_simulated_host_gives_pods_marked_devices(lab):
    driver.install(lab, simulate=True, mode="dra", **NO_CONTROLLER)
    node = lab.node(2)
    lab.wait_for(lambda: len(driver.devices(lab, node)) == 8)
    assert all(d["attributes"]["simulated"]["bool"] for d in driver.devices(lab, node).values())
    lab.apply(with_claim(pod("trial", node), "ib5"))
    lab.wait_ready("trial")
    assert lab.exec("trial", "ls /dev/infiniband").split() == ["rdma_cm", "uverbs5"]


def test_four_pods_share_a_nic_a_fifth_waits_and_a_rolling_update_disturbs_none(lab):
    driver.install(lab, **DRA_ONLY)
    node, names = lab.node(1), [f"sharer-{n}" for n in range(4)]
    lab.apply(
        [each for name in names for each in with_claim(pod(name, node), class_name="rdma-storage")]
    )
    lab.wait_ready(*names)
    lab.apply(with_claim(pod("fifth", node), class_name="rdma-storage"))
    driver.wait_unschedulable(lab, "fifth")
    assert all(driver.verbs_devices(lab, name) == ["rxe1"] for name in names)

    def state():
        slices = lab.get("resourceslices")["items"]
        statuses = [lab.get("pod", name)["status"]["containerStatuses"][0] for name in names]
        return (
            [(item["metadata"]["uid"], item["metadata"]["resourceVersion"]) for item in slices],
            [(status["containerID"], status["restartCount"]) for status in statuses],
        )

    before, old = state(), driver.agent(lab, node)
    lab.in_namespace(NAMESPACE).kubectl("rollout", "restart", "daemonset/rdma-dra-node")
    driver.wait_rolled_out(lab)
    assert driver.agent(lab, node) != old
    assert state() == before

    lab.kubectl("delete", "pod", names[0])  # unprepared by an agent that did not prepare it
    lab.wait_ready("fifth")


@pytest.mark.full
def test_an_unchanged_extended_resource_pod_runs_through_dra(lab):
    driver.install(lab, **DRA_ONLY)
    node = lab.node(1)
    lab.wait_for(lambda: driver.allocatable(lab, node) is None, "the stale key to go", timeout=420)
    lab.apply(with_resource(pod("legacy", node)))
    lab.wait_ready("legacy")
    assert lab.get("pod", "legacy")["status"]["extendedResourceClaimStatus"]
    assert driver.verbs_devices(lab, "legacy") == ["rxe0"]
