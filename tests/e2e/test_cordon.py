"""One NIC taken out of service under a running pod, with `kubectl rdma`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e import driver
from tests.e2e.driver import ROCE, plugin, pod, with_claim, with_resource


@pytest.fixture(autouse=True)
def chart(cluster):
    driver.install(cluster)


def test_a_nic_is_cordoned_under_a_running_pod_drained_and_returned(lab):
    one, two = lab.nodes
    lab.apply([*with_claim(pod("holder", one), "rdma0"), *with_claim(pod("peer", two), "rdma0")])
    lab.wait_ready("holder", "peer")

    with ThreadPoolExecutor() as pool:
        try:
            said = plugin(lab, "cordon", one.name, "rxe0", "--reason", "new cable")
            assert f"held by {lab.namespace}/holder" in said
            drain = pool.submit(plugin, lab, "cordon", "--wait", one.name, "rdma0")
            status = plugin(lab, "--node", one.name)
            assert "cordoned by " in status and ": new cable" in status
            driver.pingpong(lab, "holder", "peer")
            assert not drain.done()
            lab.kubectl("delete", "pod", "holder")
            assert drain.result().endswith("is free\n")

            # Only the cordon now keeps the NIC from either API.
            lab.apply(with_claim(pod("modern", one), "rdma0"))
            driver.wait_unschedulable(lab, "modern")
            assert "ordoned" in plugin(lab, "explain", f"{lab.namespace}/modern")
            lab.wait_for(lambda: driver.allocatable(lab, one) == "1", f"{ROCE}: 1")
            lab.apply(with_resource(pod("legacy", one)))
            lab.wait_ready("legacy")
            assert driver.verbs_devices(lab, "legacy") == ["rxe1"]
            lab.apply(with_resource(pod("second", one)))
            driver.wait_unschedulable(lab, "second", f"Insufficient {ROCE}")
            lab.kubectl("delete", "pod", "second")
        finally:
            plugin(lab, "uncordon", one.name, "rdma0")

    lab.wait_ready("modern")
    assert driver.verbs_devices(lab, "modern") == ["rxe0"]
    driver.pingpong(lab, "modern", "peer")
    lab.kubectl("delete", "pod", "modern", "legacy")
    lab.wait_for(lambda: driver.allocatable(lab, one) == "2", f"{ROCE}: 2")
