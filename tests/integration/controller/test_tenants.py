"""What one tenant's objects can cost the controller, and the other tenants."""

import json
import threading

import pytest

from dra_driver.cli.main import main
from dra_driver.demo import objects
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS, EVENTS, PODS
from dra_driver.model import DRIVER
from tests.support.controller import told, wait_told
from tests.support.networking import rdma_config
from tests.support.node import IB0
from tests.support.waiting import becomes, eventually


def manifest(namespace, name, parameters, driver=DRIVER, copies=1):
    spec = objects.devices()
    spec["devices"]["config"] = [{"opaque": {"driver": driver, "parameters": parameters}}] * copies
    return {"metadata": {"namespace": namespace, "name": name}, "spec": spec}


def wrong(**keys):
    return rdma_config(**keys)[0]["opaque"]["parameters"]


def test_a_holder_hears_although_no_status_can_be_written(cluster, node, controller):
    node.proxy.fault = lambda request: (
        422 if request.path.split("?")[0].endswith("/status") else None
    )
    node.start()
    pod = node.running_pod()
    node.prepare(claim := node.claim(IB0, pods=[pod]))
    node.host.nics["mlx5_0"].set_state("DOWN")
    assert "link down" in wait_told(cluster, pod, "RdmaDeviceFailed")
    node.host.nics["mlx5_0"].set_state("ACTIVE")
    wait_told(cluster, pod, "RdmaDeviceRecovered")
    assert not node.ready(claim)


def test_the_pods_of_a_pod_group_hear_although_the_claim_names_none(cluster, node, controller):
    def run(name, claim, where=node.name):
        pod = objects.pod(node.namespace, name, claim=claim, nodeName=where)
        return fields.ref(node.client.create(PODS, pod))

    node.start()
    node.prepare(claim := node.reserve_for_group(node.claim(IB0)))
    holders = [run("one", claim.name), run("two", claim.name)]
    others = [run("neighbour", "another-claim"), run("far", claim.name, "another-node")]
    node.host.nics["mlx5_0"].set_state("DOWN")
    for pod in holders:
        assert f"(claim {claim.name})" in wait_told(cluster, pod, "RdmaDeviceFailed")
    becomes(lambda: node.ready(claim), [("False", "LinkDown")])
    wait_told(cluster, late := run("late", claim.name), "RdmaDeviceFailed")
    node.host.nics["mlx5_0"].set_state("ACTIVE")
    for pod in (*holders, late):
        wait_told(cluster, pod, "RdmaDeviceRecovered")
    assert not any(told(cluster, pod) for pod in others)


@pytest.mark.parametrize(
    "value", ["[" * 5000 + "]" * 5000, "0." + "9" * 5000], ids=["deep", "long"]
)
def test_one_odd_claim_hides_no_other(cluster, node, make_controller, value):
    text = json.dumps(manifest(node.namespace, "odd", {"a": "VALUE"}, "other.io"))
    cluster.post(CLAIMS.path(node.namespace), text.replace('"VALUE"', value))
    controller = make_controller().wait_leading()
    typo = cluster.client.create(CLAIMS, manifest(node.namespace, "typo", wrong(ncclenv=True)))
    wait_told(cluster, fields.ref(typo), "InvalidRdmaConfig", "ResourceClaim")
    assert controller.http("/healthz")[0] == 200
    assert main(["status", f"--kubeconfig={cluster.plane.kubeconfig}"]) == 0


def test_many_unknown_keys_get_a_few_errors_and_a_count_as_plain_text(cluster, node, controller):
    keys = {"\x1b[2J\nforged": 1, **{f"{n:x}": 1 for n in range(1000)}}
    claim = cluster.client.create(CLAIMS, manifest(node.namespace, "big", wrong(**keys), copies=32))
    message = wait_told(cluster, fields.ref(claim), "InvalidRdmaConfig", "ResourceClaim")
    assert "has 996 more unknown keys" in message
    assert message.isprintable()
    assert len(controller.output()) < 10_000


def test_a_flood_of_typos_does_not_come_before_another_namespaces_failure(
    cluster, node, controller
):
    def warnings(reason):
        return controller.metric("rdma_dra_controller_warnings", reason=reason) or 0

    def flood(numbers):
        for n in numbers:
            cluster.client.create(CLAIMS, manifest(noisy, f"typo-{n}", wrong(ncclenv=True)))
        eventually(lambda: warnings("InvalidRdmaConfig") >= numbers.stop)

    node.start()
    pod, gate = node.running_pod(), threading.Event()
    node.prepare(node.claim(IB0, pods=[pod]))
    # The gate keeps typos waiting from before the failure and after it, on any machine.
    controller.proxy.fault = lambda request: "/events" in request.path and gate.wait(60) and None
    cluster.add_namespace(noisy := f"{node.namespace}-noisy")
    flood(range(90))
    node.host.nics["mlx5_0"].set_state("DOWN")
    eventually(lambda: warnings("RdmaDeviceFailed"))
    flood(range(90, 180))
    gate.set()
    wait_told(cluster, pod, "RdmaDeviceFailed")
    written = [request.path for request in controller.proxy.writes("events")]
    assert written.index(EVENTS.path(node.namespace)) < 50
