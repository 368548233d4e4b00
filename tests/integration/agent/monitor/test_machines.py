"""Each sample host with no config, through the real chart's classes and the real scheduler."""

import functools
from collections import Counter
from pathlib import Path

import pytest

from dra_driver.demo import objects, samples
from dra_driver.demo.hosts import write
from dra_driver.health.checks import DRIVER_LABEL
from dra_driver.host import pci
from dra_driver.kube import fields
from dra_driver.kube.client import DEVICE_CLASSES, NODES, PODS, SLICES
from dra_driver.model import PCI_BUS_ID
from dra_driver.rpc import device_plugin_pb2
from tests.support import chart, hosts
from tests.support.hosts import add_vf, add_virtual_functions
from tests.support.node import IB0, IB_RESOURCE, ROCE_RESOURCE
from tests.support.waiting import becomes, eventually

GPU_DRIVER = "gpu.nvidia.com"
COMPUTE_NICS = {"generic": 8, "gb200": 4, "aws-p5": 32}


def sample_node(make_node, cluster, name):
    def populate(host):
        host.nics.update(samples.build(name, host.root).nics)

    node = make_node(cluster, populate=populate)
    node.start()
    return node


def publish_gpus(node):
    """A stand-in for a GPU driver, which like NVIDIA's gives an address and no NUMA node."""
    addresses = [gpu.function.address for gpu in pci.gpus(str(node.host.sys))]
    devices = [
        {"name": f"gpu-{n}", "attributes": {PCI_BUS_ID: {"string": address}}}
        for n, address in enumerate(addresses)
    ]
    pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": GPU_DRIVER, "nodeName": node.name, "pool": pool, "devices": devices}
    node.client.create(SLICES, {"metadata": {"name": f"{node.name}-gpu"}, "spec": spec})
    if not node.client.find(DEVICE_CLASSES, GPU_DRIVER):
        node.client.create(DEVICE_CLASSES, objects.device_class(GPU_DRIVER, GPU_DRIVER))
    return addresses


def run_example(node, name):
    """Gives the attributes of each NIC that the example's pod got."""
    example = chart.ROOT / f"deploy/examples/{name}.yaml"
    node.cluster.plane.kubectl("apply", "-n", node.namespace, "-f", str(example))
    claim = node.scheduled(fields.ref(node.client.get(PODS, name, node.namespace)))
    devices = node.devices()
    result = node.prepare(claim)
    assert not result.error
    return [fields.attributes(devices[device.device_name]) for device in result.devices]


def warnings(node):
    return [
        (e["reason"], e["message"]) for e in node.cluster.events(node.name) if e["type"] != "Normal"
    ]


def faults(node):
    found = (s.labels for s in node.agent.samples() if s.name == "rdma_dra_device_fault")
    return {labels["device"]: labels["reason"] for labels in found}


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_a_whole_node_gets_its_compute_nics_in_silence_and_each_fault_is_named(
    make_node, cluster, name
):
    node = sample_node(make_node, cluster, name)
    published = {key: fields.attributes(device) for key, device in node.devices().items()}
    gpus, count = publish_gpus(node), COMPUTE_NICS.get(name, 8)
    roles = [each["role"] for each in published.values()]
    assert roles == sorted(roles), "front-end ports come last"
    compute = [key for key, each in published.items() if each["role"] == "compute"]
    assert len(compute) == count
    assert Counter(published[key]["nearestGPU"] for key in compute) == dict.fromkeys(
        gpus, count // len(gpus)
    )
    if count + len(gpus) <= 32:  # This is the API's limit for one claim.
        assert [nic["rail"] for nic in run_example(node, "whole-node")] == list(range(count))
    else:
        claim = node.scheduled(node.submit(objects.devices("rdma-compute", count=count)))
        assert sorted(node.allocated(claim)) == compute
    assert (warnings(node), faults(node)) == ([], {})

    nics = [node.host.nics[published[key]["rdmaDevice"]] for key in compute]
    nics[0].set_rate(25)
    nics[1].set_pcie(width=4)
    nics[2].set_counter("symbol_error", 500)
    nics[3].set_state("DOWN")
    expected = dict(zip(compute, ("SlowLink", "Degraded", "ErrorRate", "LinkDown"), strict=False))
    becomes(lambda: faults(node), expected)
    becomes(lambda: published.keys() - node.schedulable(), expected.keys())
    becomes(lambda: {m.partition(" ")[0]: reason for reason, m in warnings(node)}, expected)


@pytest.mark.parametrize("name", ["gb200", "azure-ndv5"])
def test_a_gpu_gets_its_own_nic_where_they_share_no_root(make_node, cluster, name):
    node = sample_node(make_node, cluster, name)
    publish_gpus(node)
    if name == "azure-ndv5":
        assert len(run_example(node, "whole-node")) == 8
    else:
        (nic,) = run_example(node, "gpu-and-nic-by-address")
        assert (nic["nearestGPU"], nic["rail"]) == ("0009:06:00.0", 1)


def test_a_nic_that_a_reboot_lost_is_missing_for_every_reader(make_node, cluster):
    node = sample_node(make_node, cluster, "dgx-h100")
    node.agent.stop()
    node.host.nics["mlx5_2"].remove()
    node.start()
    missing = "pci-0000-4f-00-0"
    becomes(lambda: faults(node), {missing: "Missing"})
    becomes(lambda: [reason for reason, _ in warnings(node)], ["Missing"])
    becomes(lambda: missing in node.devices(), False)
    assert fields.attributes(node.devices()["pci-0000-5e-00-0"])["rail"] == 3


def test_front_end_ports_come_last_and_a_pod_with_both_kinds_is_told(make_node, cluster):
    node = sample_node(make_node, cluster, "dgx-h100-roce")
    units = sorted(eventually(lambda: node.healthy_units(ROCE_RESOURCE)))
    request = device_plugin_pb2.PreferredAllocationRequest()
    request.container_requests.add(available_deviceIDs=units, allocation_size=8)
    reply = node.kubelet.call_plugin(ROCE_RESOURCE, "GetPreferredAllocation", request)
    role = {key: fields.attributes(device)["role"] for key, device in node.devices().items()}
    assert {role[unit] for unit in reply.container_responses[0].deviceIDs} == {"compute"}

    pod = node.submit(objects.devices("rdma", count=9))
    claim = node.scheduled(pod)
    assert Counter(role[name] for name in node.allocated(claim)) == {"compute": 8, "frontend": 1}
    node.prepare(claim)

    def told():
        return [e for e in cluster.events(pod.name, pod.namespace) if e["type"] == "Warning"]

    (event,) = eventually(lambda: [e for e in told() if e["reason"] == "RdmaMixedRoles"])
    assert "front-end pci-0000-29-00-0 (mlx5_8, eth0)" in event["message"]


def test_the_network_operators_label_withholds_everything_from_the_first_slice(node):
    def label(value):
        node.client.merge(NODES, {"metadata": {"name": node.name, "labels": {DRIVER_LABEL: value}}})

    label("true")
    node.start()
    assert not node.schedulable()
    becomes(lambda: node.healthy_units(IB_RESOURCE), set())
    assert DRIVER_LABEL in node.prepare(node.claim(IB0)).error
    becomes(lambda: [e["reason"] for e in node.cluster.events(node.name)], ["DriverNotReady"])
    label("false")
    becomes(lambda: len(node.schedulable()), 3)
    becomes(lambda: node.healthy_units(IB_RESOURCE), {IB0})


def test_a_tolerated_fault_is_reported_and_a_lost_bond_member_reaches_its_holder(
    make_node, cluster
):
    members = []
    node = make_node(
        cluster,
        populate=lambda host: members.extend(hosts.add_bond(host, n, f"2{n}") for n in (0, 1)),
    )
    tolerant = {"name": "tolerant", "match": {"ifName": "bond0"}, "tolerate": ["Degraded"]}
    node.configure(hosts.node_config(tolerant, {"name": "strict"}))
    node.start()
    claim = node.claim("pci-0000-21-00-0")
    node.prepare(claim)
    for set_member in members:
        set_member("down")
    becomes(lambda: node.ready(claim), [("False", "Degraded")])
    becomes(lambda: list(faults(node).values()), ["Degraded", "Degraded"])
    becomes(node.schedulable, {"pci-0000-20-00-0"})
    eventually(lambda: any("tolerated" in message for _, message in warnings(node)))


def test_congestion_and_retry_counters_are_exported(lone_node):
    counters = {"np_cnp_sent": 4, "roce_adp_retrans": 5, "ip4InOctets": 6, "ip6InOctets": 7}
    port = Path(lone_node.host.nics["mlx5_1"].directory, "ports/1")
    write(port / "hw_counters", counters)
    (port / "counters/port_rcv_data").unlink()
    metric = functools.partial(
        lone_node.start("--mode=device-plugin").metric, device="pci-0000-3b-00-0"
    )
    assert metric("rdma_dra_device_congestion_total", counter="np_cnp_sent") == 4
    assert metric("rdma_dra_device_congestion_total", counter="port_xmit_wait") == 0
    assert metric("rdma_dra_device_retries_total", counter="roce_adp_retrans") == 5
    assert metric("rdma_dra_device_receive_bytes_total") == 13


def test_claims_on_a_host_with_vfs_get_one_function_of_each_rail(make_node, cluster):
    node = make_node(cluster, populate=lambda host: add_virtual_functions(host, 8, 9))
    node.start()
    devices = {name: fields.attributes(device) for name, device in node.devices().items()}
    assert len(devices) == 72 and all(each["isVF"] for each in devices.values())

    held = set()

    def take(count):
        pod = node.submit(objects.devices("rdma-compute", count=count))
        node.container(claim := node.scheduled(pod))
        assert len({devices[name]["rail"] for name in node.allocated(claim)}) == count
        held.update(node.allocated(claim))
        return pod, claim

    def first_free():
        return [each for name, each in node.devices().items() if name not in held][:8]

    pod, claim = take(1)
    take(8), take(7)
    # The first rail now has two free VFs ahead of the others', until the agent sorts them anew.
    node.unprepare(claim)
    held.difference_update(node.allocated(claim))
    node.delete_pod(pod)
    eventually(lambda: len({d["attributes"]["rail"]["int"] for d in first_free()}) == 8)
    take(8), take(8)


def test_a_whole_node_with_vfs_gets_one_function_of_each_rail(make_node, cluster):
    node = sample_node(make_node, cluster, "dgx-h100")
    rails = [each for each in map(fields.attributes, node.devices().values()) if "rail" in each]
    for rail in rails:
        pf = node.host.nics[rail["rdmaDevice"]]
        for n in range(1, 8):
            at = pf.parent.relative_to(node.host.sys / "devices")
            add_vf(node.host, f"vf{rail['rail']}-{n}", f"{str(at)[:-4]}01.{n}", pf)
    becomes(lambda: sum("replica" in d["attributes"] for d in node.devices().values()), 56)
    publish_gpus(node)
    found = run_example(node, "whole-node")
    assert sorted((nic["rail"], nic["isVF"]) for nic in found) == [(n, True) for n in range(8)]
