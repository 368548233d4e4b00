"""`kubectl rdma cordon`, `uncordon` and DeviceTaintRules, with the real agent."""

import json

from dra_driver.demo import objects
from dra_driver.kube.client import RDMA_NODES, TAINT_RULES
from tests.support import hosts
from tests.support.controller import told
from tests.support.node import IB0, IB_RESOURCE, RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.plugin import Plugin
from tests.support.waiting import becomes, eventually, stays


def test_a_nic_is_cordoned_under_its_holder_drained_and_returned(cluster, node, controller, plugin):
    node.start()
    holder = node.submit(objects.devices("rdma-ib"))
    claim = node.scheduled(holder)
    node.container(claim)
    becomes(lambda: node.ready(claim), [("True", "DeviceHealthy")])

    assert plugin("cordon", node.name, "ib0", "--reason", "new\x1b[2J\ncable").splitlines() == [
        f"{node.name} {IB0} (mlx5_0, ib0) is cordoned",
        f"  held by {holder} (claim {claim.name})",
    ]
    assert IB0 not in node.schedulable()
    (owner,) = node.client.get(RDMA_NODES, node.name)["metadata"]["ownerReferences"]
    assert owner["uid"] == node.uid
    status = plugin("--node", node.name)
    assert f"{IB0}: cordoned by admin at " in status and ": new[2J cable" in status
    assert status.endswith("3 devices: 0 unhealthy, 1 cordoned, 1 held\n")
    assert plugin.json("--node", node.name, "--unhealthy") == {"nodes": []}
    stays(lambda: (node.ready(claim), told(cluster, holder)), ([("True", "DeviceHealthy")], []), 1)

    with plugin.start("cordon", "--wait", node.name, "0000:1a:00.0") as drain:
        drain.wait_until(lambda: "Waiting" in drain.tail())
        stays(drain.poll, None, 1)
        node.unprepare(claim)
        node.delete_pod(holder)
        assert drain.wait(60) == 0
        assert drain.tail().endswith("is free")
    assert "cable" in plugin("--node", node.name)

    waiting = node.submit(objects.devices("rdma-ib"))
    node.wait_unschedulable(waiting)
    assert "0 free, 1 cordoned" in plugin("explain", str(waiting))
    assert node.healthy_units(IB_RESOURCE) == set()
    assert plugin("uncordon", node.name, "mlx5_0").endswith("is uncordoned\n")
    assert node.allocated(node.scheduled(waiting)) == [IB0]
    assert plugin("uncordon", node.name, IB0).endswith("was not cordoned\n")


def test_work_on_a_cordoned_nic_raises_no_alarm_even_across_a_restart(cluster, node, plugin):
    node.start()
    for name in ("rdma0", "ib0"):
        assert plugin("cordon", node.name, name).endswith("is cordoned, and free\n")
    plugin("uncordon", node.name, "ib0")
    node.host.nics["mlx5_1"].set_state("DOWN")
    node.agent.kill()
    node.start()
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA1})
    becomes(node.schedulable, {IB0, RDMA1})
    # The fault of an uncordoned NIC comes later, and shows that the metric and the Events work.
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: node.agent.metric("rdma_dra_device_fault", device=IB0), 1)
    assert node.agent.metric("rdma_dra_device_fault") == 1
    (warning,) = eventually(
        lambda: [e for e in cluster.events(node.name) if e["type"] == "Warning"]
    )
    assert warning["message"].startswith(IB0)

    node.host.nics["mlx5_1"].set_state("ACTIVE")
    plugin("uncordon", node.name, "rdma0")
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})


def test_a_pf_takes_its_vfs_and_their_holders_with_it(cluster, make_node, plugin):
    def populate(tree):
        (physical,) = hosts.add_rails(tree, 1)
        hosts.add_vf(tree, "vf0", "0000:20:00.2", physical)

    node, vf = make_node(cluster, populate=populate), "pci-0000-20-00-2"
    node.start()
    pod = node.running_pod(IB_RESOURCE)
    eventually(lambda: node.healthy_units(IB_RESOURCE))
    node.kubelet.allocate(IB_RESOURCE, [vf], pod)
    eventually(lambda: str(pod) in json.dumps(node.withheld()))
    report = plugin.json("cordon", node.name, "rail0")
    assert report["holders"] == [{"resourceName": IB_RESOURCE, "pods": [str(pod)]}]
    assert "uncordon" in plugin("uncordon", node.name, "vf0", exits=2)
    assert node.schedulable() == set()


def test_a_wrong_name_or_an_absent_agent_is_said_so(cluster, node, make_node, plugin):
    node.start()
    assert 'Did you mean "mlx5_' in plugin("cordon", node.name, "mlx5_7", exits=2)
    assert "there is no node" in plugin("cordon", "nowhere", "ib0", exits=2)
    assert "longer than 200" in plugin("cordon", node.name, "ib0", "--reason", "x" * 201, exits=2)
    assert not eventually(lambda: node.client.find(RDMA_NODES, node.name)).get("spec")

    late = make_node(cluster)
    assert "give the NIC's PCI address" in plugin("cordon", late.name, "ib0", exits=2)
    assert "has not confirmed it" in plugin("cordon", late.name, "1a:00.0", exits=1)
    assert f"{late.name} {IB0}: cordoned by admin" in plugin()
    late.start()
    becomes(late.schedulable, {RDMA0, RDMA1})


def test_a_taint_rule_counts_for_extended_resources_and_in_status(alpha_node, tmp_path):
    node, plugin = alpha_node, Plugin(alpha_node.cluster.plane.kubeconfig, tmp_path)
    node.start()
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})
    spec = {
        "deviceSelector": {"pool": node.name, "device": RDMA0},
        "taint": {"key": "repair", "effect": "NoSchedule"},
    }
    node.client.create(TAINT_RULES[-1], {"metadata": {"name": node.name}, "spec": spec})
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA1})
    status = plugin("--node", node.name)
    assert f"{RDMA0}: tainted repair (DeviceTaintRule {node.name})" in status
    assert status.endswith("0 unhealthy, 1 tainted, 0 held\n")
    pod = node.submit(objects.devices("rdma-roce", count=2))
    node.wait_unschedulable(pod)
    assert "has 1 free, 1 tainted repair (DeviceTaintRule" in plugin("explain", str(pod))
    node.delete_pod(pod)  # It would otherwise get both NICs.
    node.client.delete(TAINT_RULES[-1], node.name)
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})
