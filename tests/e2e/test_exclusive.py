"""Exclusive RDMA netns mode, on a kernel whose Soft-RoCE can change namespace."""

import json

from tests.e2e import driver
from tests.e2e.driver import ROCE, pod, with_claim, with_resource
from tests.support.chart import NAMESPACE

MACVLAN = {"type": "macvlan", "subnet": "10.78.0.0/24", "rangeStart": "10.78.0.100"}
GROUPS = [
    {"name": "rail0", "match": {"ifName": "rdma0"}, "network": MACVLAN},
    {
        "name": "rail1",
        "match": {"ifName": "rdma1"},
        "resourceName": ROCE,
        "network": {"type": "none"},
    },
]
# Soft-RoCE receives only on the netdev that it was added to, so the granted device cannot use the
# pod's GID as hardware would. A second one, on the pod's interface, stands in for it.
PINGPONG = """
for each in /run/netns/cni-*; do
  if nsenter -n$each ip link show rdma0 2>/dev/null; then pod=$(basename $each); fi
done
ip netns add peer
ip link add far link rdma0 netns peer type macvlan mode bridge
ip -n peer address add 10.78.0.50/24 dev far
ip -n peer link set far up
nsenter -n/run/netns/peer rdma link add far0 type rxe netdev far
nsenter -n/run/netns/$pod rdma link add own0 type rxe netdev rdma0
rdma dev set far0 netns peer
rdma dev set own0 netns $pod
ip netns exec $pod timeout 90 ibv_rc_pingpong -d own0 -g 1 -n 20 &
until nsenter -n/run/netns/$pod ss -Hltn sport = 18515 | grep -q .; do sleep 0.5; done
ip netns exec peer timeout 90 ibv_rc_pingpong -d far0 -g 1 -n 20 ADDRESS
wait
ip netns del peer
"""


def address(lab, name):
    [link] = json.loads(lab.exec(name, "ip -json -4 address show dev rdma0"))
    return link["addr_info"][0]["local"]


def on_host(node):
    return node.run("ls /sys/class/infiniband").split()


def test_a_device_moves_into_its_pod_stays_published_and_comes_back(exclusive_lab):
    lab, node = exclusive_lab, exclusive_lab.node(1)
    system = lab.in_namespace(NAMESPACE)
    driver.install(lab, config={"groups": GROUPS}, controller={"create": False})
    lab.wait_for(lambda: driver.allocatable(lab, node) == "1", f"{ROCE}: 1")
    published = lab.wait_for(lambda: driver.devices(lab, node))["rdma0"]
    lab.apply([*with_claim(pod("claimed", node), "rdma0"), *with_resource(pod("legacy", node))])
    lab.wait_ready("claimed", "legacy")

    assert on_host(node) == []
    for name, device in (("claimed", "rxe0"), ("legacy", "rxe1")):
        assert driver.verbs_devices(lab, name) == [device]
        assert "PORT_ACTIVE" in lab.exec(name, "ibv_devinfo")
    assert f"::ffff:{address(lab, 'claimed')}," in lab.exec("claimed", "ibv_devinfo -v")

    def probed_from():
        nic = lab.get("rdmanode", node.name)["status"]["nics"]["rdma0"]
        return nic["address"].partition(",")[0]

    own = address(lab, "claimed")
    lab.wait_for(lambda: probed_from() == own, "a prober on the pod's address")
    lab.wait_for(
        lambda: driver.devices(lab, node) == {"rdma0": published}, "the held unit to leave"
    )
    assert "gone" not in driver.agent_log(lab, node).lower()

    driver.open_queue_pair(lab, "claimed")
    use = driver.inspected(lab, "claimed")
    assert [each["state"] for each in use["queuePairs"]] == ["INIT"], use
    assert use["opened"] and use["attributed"] and use["network"] == "10.78.0.0/24", use

    # One pod ends while no agent runs, so the kernel returns its device.
    daemonset = ("patch", "daemonset/rdma-dra-node", "--type=merge", "--patch")
    away = {"spec": {"template": {"spec": {"nodeSelector": {"nowhere": "true"}}}}}
    system.kubectl(*daemonset, json.dumps(away))
    lab.wait_for(lambda: not system.get("pods", "-l", driver.AGENTS)["items"], "the agent to stop")
    lab.kubectl("delete", "pod", "legacy")
    lab.kubectl("delete", "resourceslices", "--all")
    away["spec"]["template"]["spec"]["nodeSelector"]["nowhere"] = None
    system.kubectl(*daemonset, json.dumps(away))
    lab.wait_for(lambda: len(driver.devices(lab, node)) == 2, "both devices to be published")
    assert on_host(node) == ["rxe1"]
    assert driver.devices(lab, node)["rdma0"] == published
    assert "gone" not in driver.agent_log(lab, node).lower()
    assert driver.verbs_devices(lab, "claimed") == ["rxe0"]

    lab.kubectl("delete", "pod", "claimed")
    assert on_host(node) == ["rxe0", "rxe1"]
    assert "took rdma0 (rxe0, rdma0) back" in driver.agent_log(lab, node)
    lab.apply(with_claim(pod("next", node), "rdma0"))
    lab.wait_ready("next")
    assert driver.verbs_devices(lab, "next") == ["rxe0"]
    assert node.run(PINGPONG.replace("ADDRESS", address(lab, "next"))).count("20 iters") == 2
