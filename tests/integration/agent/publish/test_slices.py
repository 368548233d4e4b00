"""The slice publisher, with its API writes counted."""

import pytest

from dra_driver.demo import objects
from dra_driver.kube import fields
from dra_driver.kube.client import NODES, PODS, SLICES
from dra_driver.model import ATTRIBUTES, DRIVER, WITHHELD_ANNOTATION
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE, node_config
from tests.support.waiting import becomes, eventually, stays


def add_vfs(host, numbers):
    for n in numbers:
        host.add_nic(f"mlx5_{n}", f"0000:{0x80 + n // 8:02x}:00.{n % 8}", uverbs=n)


def pools(node):
    return [item["spec"]["pool"] for item in node.slices()]


def test_one_write_publishes_the_node_and_neither_work_nor_a_restart_adds_one(any_node):
    node = any_node
    node.start()
    (item,) = node.slices()
    assert item["metadata"]["ownerReferences"] == [
        {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": True}
    ]
    assert list(node.devices()) == [IB0, RDMA0, RDMA1]
    assert all(ATTRIBUTES.keys() <= d["attributes"].keys() for d in node.devices().values())

    claim = node.claim(IB0)
    node.container(claim)
    node.unprepare(claim)
    node.agent.stop()
    node.start()
    stays(lambda: len(node.proxy.writes("resourceslices")), 1, seconds=1.5)


def test_slices_split_at_64_and_change_generation_only_when_one_update_is_not_enough(node):
    add_vfs(node.host, range(3, 130))
    node.start()
    assert [len(item["spec"]["devices"]) for item in node.slices()] == [64, 64, 2]
    assert pools(node) == [{"name": node.name, "generation": 1, "resourceSliceCount": 3}] * 3

    node.proxy.requests.clear()
    node.host.nics["mlx5_1"].set_state("DOWN")
    eventually(lambda: RDMA0 not in node.devices())
    assert len(node.proxy.writes("resourceslices")) == 1
    assert {pool["generation"] for pool in pools(node)} == {1}

    node.configure(node_config({"name": "few", "match": {"ifName": "ib0"}}))
    node.agent.stop()
    node.start()
    assert pools(node) == [{"name": node.name, "generation": 2, "resourceSliceCount": 1}]


def test_with_thousands_of_replicas_only_the_slices_that_changed_are_written(make_node, cluster):
    node = make_node(cluster, populate=lambda host: add_vfs(host, range(8)))
    node.configure(node_config({"name": "all", "shares": 1000, "resourceName": ROCE_RESOURCE}))
    node.start()
    first = "pci-0000-80-00-0"
    homes = [item for item in node.slices() if first in str(item["spec"]["devices"])]
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))

    def writes_for(change, devices):
        node.proxy.requests.clear()
        change()
        becomes(lambda: len(node.devices()), devices)
        return len(node.proxy.writes("resourceslices"))

    pod = node.running_pod(ROCE_RESOURCE)
    assert writes_for(lambda: node.kubelet.allocate(ROCE_RESOURCE, [f"{first}-s0"], pod), 7999) <= 4
    assert writes_for(lambda: node.host.nics["mlx5_0"].set_state("DOWN"), 7000) <= len(homes) + 1


def test_wipes_and_edits_are_repaired(node):
    node.start()
    for _ in range(3):
        node.wipe_slices()
        becomes(lambda: list(node.devices()), [IB0, RDMA0, RDMA1])
    (item,) = node.slices()
    item["spec"]["devices"].pop()
    node.client.replace(SLICES, item)
    becomes(lambda: list(node.devices()), [IB0, RDMA0, RDMA1])

    stray = {"metadata": {"name": f"{node.name}-stray"}, "spec": item["spec"]}
    node.client.create(SLICES, stray)
    becomes(lambda: [len(each["spec"]["devices"]) for each in node.slices()], [3])


def test_slices_follow_a_node_that_is_registered_anew(node):
    node.start()
    node.client.delete(NODES, node.name)
    uid = objects.add_node(node.client, node.name)["metadata"]["uid"]
    node.token_file.write_text(node.cluster.token("node", node.name))
    node.wipe_slices()
    becomes(lambda: [s["metadata"]["ownerReferences"][0]["uid"] for s in node.slices()], [uid])


def test_a_host_with_no_devices_says_why_and_picks_them_up_later(make_node, cluster):
    node = make_node(cluster, populate=lambda host: None)
    agent = node.start()
    assert len(node.slices()) == 1
    assert "load the NIC's RDMA driver" in agent.output()
    add_vfs(node.host, [0])
    becomes(lambda: list(node.devices()), ["pci-0000-80-00-0"])


def test_an_oversized_attribute_does_not_sink_the_slice(node):
    node.host.add_nic("mlx5_9", "0000:99:00.0", files={"fw_ver": "é" * 100})
    node.start()
    assert node.devices()["pci-0000-99-00-0"]["attributes"]["firmware"] == {"string": "é" * 32}


def test_a_group_with_every_attribute_fits_the_api(any_node):
    attributes = {f"own{n}": n for n in range(6)}
    any_node.configure(node_config({"name": "all", "shares": 2, "attributes": attributes}))
    (any_node.host.root / "rdma-dra-simulated").touch()
    any_node.start()
    assert all(
        len(d["attributes"]) + len(d.get("capacity", ())) == 32 for d in any_node.devices().values()
    )
    assert any_node.devices()


def test_a_wrong_node_name_is_named(node):
    agent = node.start("--node-name=no-such-node", ready=False)
    eventually(lambda: "there is no Node no-such-node" in agent.http("/readyz")[1])


def test_without_the_resource_api_the_device_plugin_runs_alone(node):
    node.proxy.fault = lambda request: 404 if "/resource.k8s.io/" in request.path else None
    agent = node.start(ready=False).wait_ready()
    assert "the device plugin runs alone" in agent.output()
    becomes(lambda: node.healthy_units("nvidia.com/rdma0"), {RDMA0, RDMA1})
    becomes(lambda: list(node.kubelet.paths.registry.glob(f"{DRIVER}*")), [])

    node.kubelet.stop()  # such a kubelet registers no DRA driver
    node.start(ready=False).wait_ready()  # or a rolling update would never go on


@pytest.mark.parametrize(("amount", "removed"), [("0", True), ("2", False)])
def test_dra_mode_removes_a_stale_key_but_not_a_live_plugins(alpha_node, amount, removed):
    node, ours = alpha_node, "nvidia.com/rdma0"
    node.cluster.install({"mode": "dra"})
    try:
        amounts = {ours: amount, "nvidia.com/ib0": "0", "example.com/other": "0"}
        status = {"capacity": amounts, "allocatable": amounts}
        node.client.merge(NODES, {"metadata": {"name": node.name}, "status": status}, "status")
        node.start("--mode=dra")

        def keys(field):
            return node.client.get(NODES, node.name)["status"][field].keys() & amounts.keys()

        left = {"example.com/other"} | (set() if removed else {ours})
        becomes(lambda: (keys("capacity"), keys("allocatable")), (left, left))
        assert not node.kubelet.units
    finally:
        node.cluster.install()


def test_a_dead_link_is_withdrawn_although_a_dry_run_is_refused(alpha_node):
    alpha_node.proxy.fault = lambda request: 403 if "dryRun" in request.path else None
    alpha_node.start()
    alpha_node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: set(alpha_node.devices()), {RDMA0, RDMA1})


def test_a_lasting_refusal_of_the_slice_fails_readiness(node):
    agent = node.start()
    node.proxy.fault = lambda request: 403 if request.method == "PUT" else None
    node.host.nics["mlx5_0"].set_state("DOWN")
    eventually(lambda: "got 403" in agent.http("/readyz")[1])
    assert agent.metric("rdma_dra_writes_current", resource="resourceslices") == 0
    node.proxy.fault = lambda request: None
    agent.wait_ready()
    assert IB0 not in node.schedulable()


def test_no_pod_can_make_the_slice_too_large_to_write(alpha_node):
    node = alpha_node
    node.configure(node_config({"name": "all", "shares": 1000, "resourceName": ROCE_RESOURCE}))
    node.start()
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    manifest = objects.pod(node.namespace, "p" * 253, nodeName=node.name)
    pod = fields.ref(node.client.create(PODS, manifest))
    node.kubelet.allocate(ROCE_RESOURCE, [f"{RDMA0}-s{n}" for n in range(800)], pod)
    becomes(
        lambda: (
            [h.get("units") for h in node.withheld()[RDMA0]["holders"]] if node.withheld() else []
        ),
        [800],
    )
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: IB0 in node.schedulable(), False)
    assert len(node.slices()[0]["metadata"]["annotations"][WITHHELD_ANNOTATION]) < 10_000


def test_slices_return_at_registration_although_the_watch_is_silent(node):
    node.start()
    watch = eventually(lambda: [h for h in list(node.proxy.watches) if "resourceslices" in h.path])
    watch[0].chunk = lambda data: None
    node.restart_kubelet()
    eventually(node.devices, timeout=45)  # The periodic look would come after 60 s.
