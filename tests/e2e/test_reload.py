"""The RDMA driver is reloaded under running pods, and its devices return in the other order."""

from tests.e2e import driver
from tests.e2e.driver import pod, with_claim, with_resource
from tests.e2e.test_health import events

RELOAD = "rdma link delete rxe0; rdma link delete rxe1; rmmod rdma_rxe; modprobe rdma_rxe; {}"
ADD = "rdma link add rxe{0} type rxe netdev rdma{0}"


def reload(node, order):
    node.run(RELOAD.format("; ".join(map(ADD.format, order))))


def ready(lab):
    (claim,) = lab.get("resourceclaims")["items"]
    condition = claim["status"]["devices"][0]["conditions"][0]
    return condition["status"], condition["reason"]


def test_every_holder_is_told_the_truth(lab):
    driver.install(lab, config=driver.NETDEVS_STAY)
    node = lab.node(1)
    lab.apply(with_claim(pod("claimed", node), "rdma0"))
    lab.wait_ready("claimed")
    lab.wait_for(lambda: driver.allocatable(lab, node) == "1")
    lab.apply(with_resource(pod("legacy", node)))
    lab.wait_ready("legacy")
    try:
        reload(node, [1, 0])
        assert driver.verbs_devices(lab, "claimed") == ["rxe1"]  # This is the other pod's NIC.
        lab.wait_for(lambda: ready(lab) == ("False", "Replaced"))
        for name in ("claimed", "legacy"):
            lab.wait_for(lambda name=name: "was reloaded" in events(lab, name), "an Event")

        lab.exec("claimed", "(sleep 2; kill 1) >/dev/null 2>&1 </dev/null &")
        lab.wait_for(lambda: driver.verbs_devices(lab, "claimed") == ["rxe0"], "the restart")
        lab.wait_for(lambda: ready(lab) == ("False", "Exposed"))
        assert "healthy" not in events(lab, "claimed") + events(lab, "legacy")
        lab.kubectl("delete", "pod", "legacy")
        lab.wait_for(lambda: ready(lab) == ("True", "DeviceHealthy"))
    finally:
        lab.kubectl("delete", "pods", "--all")
        reload(node, [0, 1])
    lab.wait_for(lambda: driver.allocatable(lab, node) == "2")
