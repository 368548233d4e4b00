"""Pods claim Soft-RoCE NICs through DRA, from the real chart and kubelet."""

import pytest

from tests.e2e import driver
from tests.e2e.driver import pod, with_claim


@pytest.fixture(autouse=True)
def chart(cluster):
    driver.install(cluster)


def test_pods_exchange_traffic_over_their_own_nic_and_one_too_many_waits(lab):
    one, two = lab.nodes
    lab.apply(
        [
            *with_claim(pod("server", one), "rdma0"),
            *with_claim(pod("client", two), "rdma0"),
            *with_claim(pod("neighbour", one), "rdma1"),
            pod("no-claim", two),
        ]
    )
    lab.wait_ready("server", "client", "neighbour", "no-claim")
    lab.apply(with_claim(pod("extra", one)))

    assert driver.verbs_devices(lab, "server") == driver.verbs_devices(lab, "client") == ["rxe0"]
    assert driver.verbs_devices(lab, "neighbour") == ["rxe1"]
    assert driver.verbs_devices(lab, "no-claim") == []
    assert lab.exec("neighbour", "echo $RDMA_DEVICE_RDMA1").strip() == "rxe1:1"
    driver.pingpong(lab, "server", "client")

    driver.wait_unschedulable(lab, "extra")
    lab.kubectl("delete", "pod", "neighbour")
    lab.wait_ready("extra")
    assert driver.verbs_devices(lab, "extra") == ["rxe1"]
