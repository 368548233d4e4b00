"""From the released chart and image to the present ones and back, under a live connection."""

from tests.e2e import driver, traffic
from tests.e2e.driver import ROCE, pod, with_claim, with_resource
from tests.e2e.lab import images
from tests.e2e.test_network import MACVLAN, reserved
from tests.support.chart import NAMESPACE

GROUP = {"name": "rail0", "match": {"ifName": "rdma0"}, "resourceName": ROCE, "shares": 2}
# The second group names no network, so its default changes with the upgrade.
CONFIG = {"groups": [GROUP | {"network": MACVLAN}, {"name": "rail1"}]}
# The slow reader holds the client back, which would otherwise take the guest's only CPU.
CLIENT = "until rping -c -v -S 2000 -a {}; do sleep 1; done | while read line; do sleep 0.5; done"


def in_background(lab, name, command):
    lab.exec(name, f"({command}) >/dev/null 2>&1 </dev/null &")


def state(lab, *names):
    """What must not change: each pod's container, interface, devices and RDMA processes."""
    look = "ip -brief -4 address; cat /sys/class/net/*/address; ibv_devices; pgrep rping || :"
    statuses = [lab.get("pod", name)["status"]["containerStatuses"][0] for name in names]
    return [each["containerID"] for each in statuses], [lab.exec(name, look) for name in names]


def assert_traffic_flows(lab):
    def received():
        return int(lab.exec("legacy", "cat /sys/class/net/rdma0/statistics/rx_bytes"))

    before = received()
    lab.wait_for(lambda: received() > before + 20_000, "traffic on the first connection")


def test_an_upgrade_and_a_rollback_lose_nothing(lab):
    one, two = lab.nodes
    system = lab.in_namespace(NAMESPACE)
    driver.helm(lab, "uninstall", "--ignore-not-found", "--no-hooks")  # A hook's pod is slow here.
    lab.wait_for(lambda: not system.get("pods")["items"], "any earlier agents to go")
    chart = images.release().directory.with_name("source") / "deploy/helm/rdma-dra"
    driver.install(lab, chart, images.RELEASE, config=CONFIG)
    lab.wait_for(lambda: driver.allocatable(lab, two) == "2", f"{ROCE}: 2")
    lab.apply(with_claim(pod("claimed", one), class_name="rdma-rail0"))
    lab.apply(with_resource(pod("legacy", two)))
    lab.apply(with_claim(pod("plain", two), class_name="rdma-rail1"))
    lab.wait_ready("claimed", "legacy", "plain")
    plain = state(lab, "plain"), two.run("ip -brief address show rdma1")
    server = traffic.address(lab, "claimed")
    in_background(lab, "claimed", f"rping -s -S 2000 -a {server}")
    in_background(lab, "legacy", CLIENT.format(server))
    assert_traffic_flows(lab)
    before, addresses = state(lab, "claimed", "legacy"), reserved(lab)

    driver.install(lab, config=CONFIG)
    assert_traffic_flows(lab)
    assert state(lab, "claimed", "legacy") == before
    assert (state(lab, "plain"), two.run("ip -brief address show rdma1")) == plain
    assert addresses <= reserved(lab)
    lab.apply(with_resource(pod("late-legacy", one)))
    lab.apply(with_claim(pod("late-claimed", two), class_name="rdma-rail0"))
    names = "claimed", "legacy", "late-legacy", "late-claimed"
    lab.wait_ready(*names)
    before, addresses = state(lab, *names), {traffic.address(lab, name) for name in names}
    assert len(addresses) == 4

    driver.helm(lab, "rollback")
    driver.wait_rolled_out(lab)
    assert images.RELEASE in str(system.get("pod", driver.agent(lab, one))["spec"])
    assert_traffic_flows(lab)
    assert state(lab, *names) == before
    assert addresses <= reserved(lab)
    assert not [node for node in lab.nodes if "damaged" in driver.agent_log(lab, node)]

    # Both shares are still known to be taken, and the old agent frees one that the new one granted.
    lab.apply(with_claim(pod("next", one), class_name="rdma-rail0"))
    driver.wait_unschedulable(lab, "next")
    lab.kubectl("delete", "pod", "late-legacy")
    lab.wait_ready("next")
    lab.kubectl("delete", "pods", "--all")
    lab.wait_for(lambda: addresses.isdisjoint(reserved(lab)), "the addresses to be released")
