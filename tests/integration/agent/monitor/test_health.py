"""Links that fail and recover, devices that come and go, and config edits."""

import os
import re

from dra_driver.demo import objects
from dra_driver.model import UNHEALTHY_TAINT
from dra_driver.rpc import dra_health_pb2
from tests.support import chart, hosts
from tests.support.node import IB0, IB_RESOURCE, RDMA0, RDMA1, ROCE_RESOURCE, node_config
from tests.support.waiting import becomes, eventually, stays


def reasons(node):
    return [
        event["reason"] for event in node.cluster.events(node.name) if event["source"].get("host")
    ]


def block(path):
    """Makes reads of a sysfs file hang, as a wedged driver does."""
    staged = path.with_name(".fifo")
    os.mkfifo(staged)
    staged.replace(path)


def test_a_dead_link_leaves_both_apis_and_returns_by_itself(any_node):
    node = any_node
    node.start()
    stream = node.kubelet.health()
    assert {device.health for device in next(stream).devices} == {dra_health_pb2.HEALTHY}

    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(node.schedulable, {RDMA0, RDMA1})
    becomes(lambda: node.healthy_units(IB_RESOURCE), set())
    if node.cluster.alpha:
        (taint,) = node.devices()[IB0]["taints"]
        assert (taint["key"], taint["value"], taint["effect"]) == (
            UNHEALTHY_TAINT,
            "LinkDown",
            "NoSchedule",
        )
    else:
        assert IB0 not in node.devices()
    (report,) = eventually(
        lambda: [d for d in next(stream).devices if d.health == dra_health_pb2.UNHEALTHY]
    )
    assert (report.device.pool_name, report.device.device_name) == (node.name, IB0)
    assert "link down on port 1" in node.prepare(node.claim(IB0, name="forced")).error
    node.cluster.plane.kubectl("delete", "resourceclaim", "forced", "-n", node.namespace)
    pod = node.submit(objects.devices("rdma-ib"))
    node.wait_unschedulable(pod)

    node.host.nics["mlx5_0"].set_state("ACTIVE")
    assert node.container(node.scheduled(pod))
    becomes(lambda: reasons(node), ["LinkDown", "DeviceHealthy"])
    assert len(node.proxy.writes("resourceslices")) == 3


def test_each_fault_has_its_own_reason_and_none_causes_a_write_loop(any_node):
    node = any_node
    node.configure(node_config({"name": "all", "minRateGbps": 200}))
    node.host.add_nic("mlx5_3", "0000:70:00.0")
    node.host.nics["mlx5_0"].set_state("INIT")
    node.start()
    assert IB0 not in node.schedulable()
    assert len(node.proxy.writes("resourceslices")) == 1, "a dead link was published as usable"

    node.host.nics["mlx5_1"].set_rate(100)
    node.host.nics["mlx5_2"].set_counter("link_downed", 3)
    node.host.nics["mlx5_3"].remove()
    expected = {
        IB0: "NoSubnetManager",
        RDMA0: "SlowLink",
        RDMA1: "Flapping",
        "pci-0000-70-00-0": "DeviceGone",
    }
    becomes(lambda: {name: entry["reason"] for name, entry in node.withheld().items()}, expected)
    assert node.schedulable() == set()
    assert "100 Gb/s, below minRateGbps 200" in node.withheld()[RDMA0]["message"]
    writes = len(node.proxy.writes("resourceslices"))
    stays(lambda: len(node.proxy.writes("resourceslices")), writes, seconds=1.5)


def test_a_claim_that_tolerates_the_taint_gets_the_device(alpha_node):
    alpha_node.host.nics["mlx5_0"].set_state("INIT")
    alpha_node.start()
    spec = objects.devices("rdma-ib")
    spec["devices"]["requests"][0]["exactly"]["tolerations"] = [
        {"key": UNHEALTHY_TAINT, "operator": "Exists"}
    ]
    assert alpha_node.container(alpha_node.scheduled(alpha_node.submit(spec)))


def test_a_rename_keeps_the_name_and_updates_what_containers_get(node):
    node.start()
    claim = node.claim(RDMA0)
    (cdi_id,) = node.prepare(claim).devices[0].cdi_device_ids
    node.host.nics["mlx5_1"].remove()
    eventually(lambda: not node.specs(), "the stale spec to go")
    assert "no longer on this node" in node.prepare(claim).error
    assert node.grants() == {f"claim-{claim.uid}.json"}

    node.host.add_nic("rocep59s0", "0000:3b:00.0", link_layer="Ethernet", uverbs=9)
    eventually(node.specs)
    nodes, variables = node.kubelet.container([cdi_id])
    assert nodes[0] == "/dev/infiniband/uverbs9"
    assert variables == {"RDMA_DEVICE_PCI_0000_3B_00_0": "rocep59s0:1"}


def test_a_blocked_read_stalls_neither_prepare_nor_the_other_devices(node):
    block(node.host.nics["mlx5_2"].directory / "fw_ver")
    node.start()
    assert node.schedulable() == {IB0, RDMA0}
    block(node.host.nics["mlx5_0"].directory / "ports/1/state")
    node.container(node.claim(RDMA0))
    node.host.nics["mlx5_1"].set_state("DOWN")
    expected = {IB0: "Unresponsive", RDMA0: "LinkDown", RDMA1: "Unresponsive"}
    becomes(lambda: {name: entry["reason"] for name, entry in node.withheld().items()}, expected)
    assert node.agent.metric("rdma_dra_device_healthy") == 0
    assert node.agent.stop() == 0


def test_config_edits_apply_live_and_a_bad_one_keeps_the_last_good(node):
    node.configure(node_config({"name": "all", "resourceName": ROCE_RESOURCE}))
    node.start()
    claim = node.claim(RDMA0)
    node.container(claim)

    node.configure(
        node_config({"name": "ib", "match": {"ifName": "ib*"}, "resourceName": IB_RESOURCE})
    )
    becomes(node.schedulable, {IB0})
    becomes(lambda: list(node.kubelet.units), [IB_RESOURCE])
    assert node.container(claim), "an edit must not revoke a grant"

    node.configure(node_config({"name": "ib", "share": 2}))
    node.agent.wait_for_log('groups[0].share: unknown key. Did you mean "shares"?')
    becomes(lambda: reasons(node), ["InvalidConfig"])
    assert node.agent.metric("rdma_dra_config_valid") == 0
    assert node.schedulable() == {IB0}
    node.configure(node_config({"name": "all"}))
    becomes(node.schedulable, {IB0, RDMA0, RDMA1})
    assert node.agent.metric("rdma_dra_config_valid") == 1


def test_metrics_join_devices_to_holders_and_cover_the_alerts(node):
    node.host.nics["mlx5_0"].set_counter("port_xmit_data", 1000)
    node.host.nics["mlx5_0"].set_counter("symbol_error", 7)
    node.host.nics["mlx5_2"].set_state("DOWN")
    agent = node.start()
    pod = node.running_pod()
    claim = node.claim(IB0, pods=[pod])
    node.container(claim)

    assert agent.metric("rdma_dra_device_transmit_bytes_total", device=IB0) == 4000
    assert agent.metric("rdma_dra_device_errors_total", device=IB0, counter="symbol_error") == 7
    assert agent.metric("rdma_dra_device_rate_bits_per_second", device=RDMA0) == 200e9
    assert agent.metric("rdma_dra_device_fault", device=RDMA1, reason="LinkDown") == 1
    holder = {"namespace": node.namespace, "pod": pod.name, "claim": claim.name}
    assert agent.metric("rdma_dra_device_holder_info", device=IB0, **holder) == 1
    assert agent.metric("rdma_dra_prepare_duration_seconds_count") == 1
    assert agent.metric("rdma_dra_api_writes_total", resource="resourceslices") >= 1

    alerts = (chart.ROOT / "deploy/monitoring/alerts.yaml").read_text()
    named = set(re.findall(r"rdma_dra_(?!controller_)\w+", alerts))
    assert named
    # Probes and a real driver's counters give no samples here, so their declarations must do.
    unsampled = r"# TYPE (rdma_dra_(?:probe|device_pause|device_firmware)_\w+) "
    declared = set(re.findall(unsampled, agent.http("/metrics")[1]))
    assert named <= {sample.name for sample in agent.samples()} | declared


def test_a_pf_with_many_vfs_has_one_event_for_one_cause(make_node, cluster):
    def populate(host):
        physical = host.add_nic("pf", "0000:3b:00.0")
        for n in range(64):
            hosts.add_vf(host, f"vf{n}", f"0000:3b:{1 + n // 8:02x}.{n % 8}", physical)

    node = make_node(cluster, populate=populate)
    agent = node.start()
    for state, reason in (("DOWN", "LinkDown"), ("ACTIVE", "DeviceHealthy")):
        agent.send_signal(19)  # SIGSTOP makes the change one event, as a pulled cable is.
        for nic in node.host.nics.values():
            nic.set_state(state)
        agent.send_signal(18)
        becomes(lambda: [e["reason"] for e in cluster.events(node.name)][-1:], [reason])
    assert len(cluster.events(node.name)) <= 4
