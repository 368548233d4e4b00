"""nvidia.com/rdma0 beside claims."""

import pytest

from tests.e2e import driver
from tests.e2e.driver import ROCE, pod, with_claim, with_resource


@pytest.fixture(autouse=True)
def chart(cluster):
    driver.install(cluster)


def test_a_pod_by_resource_talks_to_one_by_claim_and_both_outlive_a_kubelet_restart(lab):
    one, two = lab.nodes
    lab.wait_for(lambda: driver.allocatable(lab, one) == "2", f"{ROCE}: 2")
    log = driver.agent_log(lab, one)
    assert f"discovered rdma0 (rxe0, rdma0), Ethernet: group roce, {ROCE}" in log
    assert f"discovered rdma1 (rxe1, rdma1), Ethernet: group roce, {ROCE}" in log
    assert f"registered {ROCE} with the kubelet: rdma0" in log

    lab.apply(with_resource(pod("legacy", one)))
    lab.wait_ready("legacy")
    (device,) = driver.verbs_devices(lab, "legacy")
    held = device.replace("rxe", "rdma")
    (free,) = {"rdma0", "rdma1"} - {held}
    lab.apply([*with_claim(pod("modern", two), held), *with_claim(pod("beside", one))])
    lab.wait_ready("modern", "beside")
    driver.pingpong(lab, "legacy", "modern")
    assert list(driver.devices(lab, one)) == [free]
    assert driver.verbs_devices(lab, "beside") != [device]

    lab.kubectl("delete", "pod", "beside")
    one.restart_kubelet()
    registered = f"registered {ROCE}"
    lab.wait_for(lambda: driver.agent_log(lab, one).count(registered) > log.count(registered))
    lab.wait_for(lambda: driver.allocatable(lab, one) == "2", "allocatable to return")
    lab.wait_for(lambda: list(driver.devices(lab, one)) == [free], "the slice to return")
    driver.pingpong(lab, "legacy", "modern")
    assert lab.get("pod", "legacy")["status"]["containerStatuses"][0]["restartCount"] == 0

    lab.kubectl("delete", "pod", "legacy")
    lab.wait_for(lambda: held in driver.devices(lab, one), "the NIC to return to the slice")
