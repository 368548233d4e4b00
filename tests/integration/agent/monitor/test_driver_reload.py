"""What holders are told, and what is withheld, after a driver reload."""

import pytest

from dra_driver.demo.hosts import write
from dra_driver.rpc import device_plugin_pb2
from tests.support import hosts, networking
from tests.support.networking import sandbox
from tests.support.node import RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.waiting import becomes, eventually, stays

HEALTHY, REPLACED = [("True", "DeviceHealthy")], [("False", "Replaced")]


def test_after_a_reload_a_holder_is_replaced_and_what_it_can_open_is_withheld(node):
    runtime, pod = networking.start(node), node.running_pod()
    claim = node.claim(RDMA0, pods=[pod])
    node.kubelet.listed_claims += [(pod, name, claim) for name in ("main", "sidecar")]
    assert node.container(claim)[0][0] == "/dev/infiniband/uverbs1"
    runtime.run_pod(box := sandbox(pod))
    hosts.reload_driver(node.host, {"mlx5_1": 2, "mlx5_2": 1})

    for _ in range(2):  # It lasts through a restart of the agent.
        becomes(lambda: node.ready(claim), REPLACED)
        becomes(lambda: node.withheld().get(RDMA1, {}).get("reason"), "Exposed")
        assert (
            "can open it through /dev/infiniband/uverbs1" in node.prepare(node.claim(RDMA1)).error
        )
        becomes(lambda: node.healthy_units(ROCE_RESOURCE), set())
        node.agent.kill()
        networking.start(node, runtime=runtime)

    nodes = node.container(claim)[0]
    runtime.create_container(box, nodes, name="main")
    stays(lambda: (node.ready(claim), RDMA1 in node.schedulable()), (REPLACED, False), 2)
    runtime.create_container(box, nodes, name="sidecar")
    becomes(lambda: node.ready(claim), HEALTHY)
    becomes(lambda: RDMA1 in node.schedulable(), True)


def test_a_holder_is_told_when_another_can_open_its_nic_and_a_reboot_ends_that(node):
    boot = {"proc/sys/kernel/random/boot_id": "first"}
    write(node.host.root, boot)
    node.start()
    node.prepare(claim := node.claim(RDMA1))
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], node.running_pod(ROCE_RESOURCE))
    hosts.reload_driver(node.host, {"mlx5_1": 2, "mlx5_2": 1})
    becomes(lambda: node.ready(claim), REPLACED)
    becomes(lambda: [h.get("reason") for h in node.withheld()[RDMA0]["holders"]], ["Replaced"])
    request = device_plugin_pb2.PreStartContainerRequest(devices_ids=[RDMA0])
    with pytest.raises(Exception, match="would get the wrong NIC"):
        node.kubelet.call_plugin(ROCE_RESOURCE, "PreStartContainer", request)

    node.agent.kill()
    write(node.host.root, dict.fromkeys(boot, "second"))
    node.start()
    assert not node.prepare(claim).error
    becomes(lambda: node.ready(claim), HEALTHY)


def test_a_reload_that_changes_nothing_needs_no_restart_and_a_rename_does(node):
    node.start()
    same, renamed = node.claim(RDMA0), node.claim(RDMA1)
    for claim in (same, renamed):
        node.prepare(claim)
    hosts.reload_driver(node.host, {"mlx5_1": 1, "mlx5_2": 2}, {"mlx5_2": "rocep92s0"})
    becomes(lambda: node.ready(renamed), REPLACED)
    becomes(lambda: node.ready(same), HEALTHY)


def test_a_holder_is_not_healthy_while_its_device_has_no_uverbs_node(node):
    node.start()
    claim = node.claim(RDMA0)
    node.prepare(claim)
    becomes(lambda: node.ready(claim), HEALTHY)
    uverbs = node.host.root / "dev/infiniband/uverbs1"
    uverbs.unlink()
    becomes(lambda: node.ready(claim), [("False", "DeviceGone")])
    uverbs.touch()
    becomes(lambda: node.ready(claim), HEALTHY)
