"""What the controller says about a wrong config, and about claims and pods that wait."""

import json

from dra_driver.demo import objects
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIM_TEMPLATES, CLAIMS, DEVICE_CLASSES, NODES, PODS
from dra_driver.model import DRIVER
from tests.support.controller import told, wait_told
from tests.support.node import IB0, IB_RESOURCE, node_config
from tests.support.waiting import becomes, eventually, stays

SHORTAGE = "InsufficientRdmaDevices"


def infiniband(count):
    def populate(host):
        for n in range(count):
            host.add_nic(f"mlx5_{n}", f"0000:{0x10 + n:02x}:00.0", netdev=f"ib{n}")

    return populate


def submit(node, name, spec, **pod_spec):
    """A claim and its pod, which may run on any node."""
    metadata = {"namespace": node.namespace, "name": name}
    claim = node.client.create(CLAIMS, {"metadata": metadata, "spec": spec})
    pod = node.client.create(PODS, objects.pod(node.namespace, name, claim=name, **pod_spec))
    return fields.ref(claim), fields.ref(pod)


def ask_for(node, resource):
    pod = objects.pod(node.namespace, resource.replace("/", "-"))
    pod["spec"]["containers"][0]["resources"] = {"limits": {resource: 1}}
    return fields.ref(node.client.create(PODS, pod))


def test_a_wrong_config_is_reported_with_its_path(cluster, node, controller):
    wrong = {"apiVersion": f"{DRIVER}/v1alpha1", "kind": "RdmaConfig", "interfacName": "net1"}
    config = [{"opaque": {"driver": name, "parameters": wrong}} for name in ("other.io", DRIVER)]
    spec = {"devices": {"config": config}}
    metadata = {"namespace": node.namespace, "name": "wrong"}
    for resource, kind, body, path in (
        (CLAIMS, "ResourceClaim", {"metadata": metadata, "spec": spec}, "spec.devices"),
        (
            CLAIM_TEMPLATES,
            "ResourceClaimTemplate",
            objects.template(node.namespace, "wrong", spec),
            "spec.spec.devices",
        ),
        (
            DEVICE_CLASSES,
            "DeviceClass",
            {"metadata": {"name": "wrong"}, "spec": spec["devices"]},
            "spec",
        ),
    ):
        subject = fields.ref(node.client.create(resource, body))
        assert wait_told(cluster, subject, "InvalidRdmaConfig", kind).endswith(
            f": {path}.config[1].opaque.parameters.interfacName: unknown key. "
            'Did you mean "interfaceName"?'
        )
    assert "interfacName" in cluster.plane.kubectl("describe", "deviceclass", "wrong")
    node.client.delete(DEVICE_CLASSES, "wrong")


def test_a_missing_class_and_a_missing_driver_are_named(cluster, node, controller):
    gpus = {"selectors": [{"cel": {"expression": 'device.driver == "gpu.example.com"'}}]}
    node.client.create(DEVICE_CLASSES, {"metadata": {"name": "gpu.example.com"}, "spec": gpus})
    foreign = [
        submit(node, name, objects.devices(name)) for name in ("gpu.example.com", "gpu.exampl.com")
    ]
    typo = submit(node, "typo", objects.devices("rmda-ib"))
    early = submit(node, "early", objects.devices("rdma-ib", count=2))
    for subject, kind in zip(typo, ("ResourceClaim", "Pod"), strict=True):
        message = wait_told(cluster, subject, "DeviceClassNotFound", kind)
        assert message == 'DeviceClass "rmda-ib" does not exist. Did you mean "rdma-ib"?'
    for subject, kind in zip(early, ("ResourceClaim", "Pod"), strict=True):
        message = wait_told(cluster, subject, "NoRdmaNodes", kind)
        assert message.startswith(f"needs 2 of rdma-ib; no node runs the driver {DRIVER}")
    for claim, pod in foreign:
        assert not told(cluster, claim, "ResourceClaim") + told(cluster, pod)


def test_a_shortage_is_given_in_numbers(cluster, make_node, controller):
    big, small = (make_node(cluster, populate=infiniband(count)) for count in (8, 4))
    big.host.nics["mlx5_7"].set_state("DOWN")
    for node in (big, small):
        node.start()
    holder = big.submit(objects.devices("rdma-ib"))
    big.scheduled(holder)
    claim, pod = submit(big, "trainer", objects.devices("rdma-ib", count=8))
    expected = f"needs 8 of rdma-ib; the best node, {big.name}, has 6 free, 1 held, 1 link down"
    assert wait_told(cluster, claim, SHORTAGE, "ResourceClaim") == expected
    assert wait_told(cluster, pod, SHORTAGE) == expected
    assert expected in cluster.plane.kubectl("describe", "pod", pod.name, "-n", pod.namespace)

    confined = small.submit(objects.devices("rdma-ib", count=5))
    assert wait_told(cluster, confined, SHORTAGE).endswith(f"allows, {small.name}, has 4 free")
    _, absent = submit(big, "absent", objects.devices("rdma-roce"))
    assert "no node has a device in group roce" in wait_told(cluster, absent, SHORTAGE)

    _, rails = submit(big, "rails", objects.devices("rdma-compute", count=8))
    assert wait_told(cluster, rails, SHORTAGE) == expected.replace("rdma-ib", "rdma-compute")

    big.delete_pod(holder)
    wait_told(cluster, pod, SHORTAGE, containing="has 7 free, 1 link down")
    assert [event["count"] for event in told(cluster, pod)] == [1, 1]


def test_only_what_is_certain_is_said_where_the_count_would_do(cluster, node, controller):
    node.start()
    slow = f'device.attributes["{DRIVER}"].rateGbps > 800'
    _, selective = submit(node, "selective", objects.devices("rdma-roce", cel=slow))
    spec = objects.devices("rdma-roce", count=2)
    spec["devices"]["constraints"] = [{"matchAttribute": "resource.kubernetes.io/numaNode"}]
    _, constrained = submit(node, "constrained", spec)
    # Held back by something else altogether.
    _, gated = submit(node, "gated", spec, schedulingGates=[{"name": "example.com/quota"}])
    for pod, unread in ((selective, "CEL selectors"), (constrained, "constraints")):
        message = wait_told(cluster, pod, "RdmaSelectionUnsatisfied")
        assert f"{node.name} has 2 free, which is enough by count" in message and unread in message
    stays(lambda: told(cluster, gated), [], 0.5)


def test_a_near_miss_of_a_resource_name_is_corrected(cluster, node, make_controller, tmp_path):
    names = [IB_RESOURCE, "example.com/rail0"]
    groups = [{"name": f"g{n}", "resourceName": name} for n, name in enumerate(names)]
    (tmp_path / "config").write_text(json.dumps(node_config(*groups)))
    make_controller(f"--config={tmp_path / 'config'}")
    amounts = dict.fromkeys(names, "1")  # as the kubelet would report them
    status = {"capacity": amounts, "allocatable": amounts}
    node.client.merge(NODES, {"metadata": {"name": node.name}, "status": status}, "status")
    gpu = ask_for(node, "nvidia.com/gpu")
    typos = [ask_for(node, name) for name in ("nvidia.com/ib", "example.com/rail")]
    for pod, name in zip(typos, names, strict=True):
        assert wait_told(cluster, pod, "UnknownRdmaResource").endswith(f'Did you mean "{name}"?')
    assert not told(cluster, gpu)


def test_a_pod_behind_the_holder_of_an_extended_resource_hears_who(cluster, node, controller):
    node.start()
    # The scheduler allocates the NIC, and then the kubelet gives it away: the race of mode both.
    loser = node.submit(objects.devices("rdma-ib"))
    claim = node.scheduled(loser)
    winner = node.running_pod(IB_RESOURCE)
    eventually(lambda: node.healthy_units(IB_RESOURCE))
    node.kubelet.allocate(IB_RESOURCE, [IB0], winner)
    assert node.prepare(claim).error
    holder = f"pod {winner} through {IB_RESOURCE}"
    wait_told(cluster, loser, "RdmaDeviceHeld", containing=f"held by {holder}")

    late = node.submit(objects.devices("rdma-ib"))
    wait_told(
        cluster, late, SHORTAGE, containing=f"0 free, 1 held. Held outside claims by {holder}"
    )
    node.delete_pod(loser)
    becomes(
        lambda: controller.metric("rdma_dra_controller_warnings", reason="RdmaDeviceHeld"), None
    )
