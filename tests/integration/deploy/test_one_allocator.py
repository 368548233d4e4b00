"""`explain` and the Events for extended resources that a DeviceClass serves."""

import contextlib

from dra_driver.controller import pod_report
from dra_driver.demo import objects
from dra_driver.kube import fields
from dra_driver.kube.client import NODES, PODS
from tests.support.controller import Controller, wait_told
from tests.support.node import RDMA0, ROCE_RESOURCE
from tests.support.waiting import eventually


def test_a_pod_is_explained_before_and_after_the_scheduler_makes_its_claim(alpha_node, tmp_path):
    node, cluster, client = alpha_node, alpha_node.cluster, alpha_node.client

    def submit(name, amount):
        pod = objects.pod(node.namespace, name, nodeSelector={"kubernetes.io/hostname": node.name})
        pod["spec"]["containers"][0]["resources"] = {"limits": {ROCE_RESOURCE: amount}}
        return fields.ref(client.create(PODS, pod))

    def explain(pod):
        return pod_report.describe(client, client.get(PODS, pod.name, pod.namespace))

    def set_status(resource, metadata, **status):
        client.merge(resource, {"metadata": metadata, "status": status}, "status")

    with contextlib.ExitStack() as stack:
        stack.callback(cluster.install)
        cluster.install({"mode": "dra", "deviceClasses": {"extendedResourceNames": True}})
        node.start("--mode=dra")
        controller = Controller(cluster, tmp_path, "--leader-elect=false")
        stack.enter_context(contextlib.closing(controller)).wait_leading()
        placed = submit("placed", 1)
        eventually(lambda: explain(placed)["node"])
        item = client.get(PODS, placed.name, placed.namespace)
        (claim,) = fields.claim_names(item)
        (device,) = explain(placed)["devices"]
        assert (device["name"], device["through"]) == (RDMA0, f"claim {claim}")

        waiting = submit("waiting", 2)
        message = wait_told(cluster, waiting, "InsufficientRdmaDevices", containing="1 held")
        assert message.startswith("needs 2 of rdma-roce") and message.endswith("1 free, 1 held")
        assert explain(waiting)["message"] == message

        # As the kubelet leaves its Node for 5 minutes after the device plugin has gone.
        amounts = {"capacity": {ROCE_RESOURCE: "2"}, "allocatable": {ROCE_RESOURCE: "0"}}
        set_status(NODES, {"name": node.name}, **amounts)
        assert "drops that entry 5 minutes after" in explain(waiting)["message"]

        message = (
            f"Allocate failed due to cannot allocate unregistered device {ROCE_RESOURCE}, which"
        )
        metadata = {"namespace": placed.namespace, "name": placed.name}
        set_status(
            PODS, metadata, phase="Failed", reason="UnexpectedAdmissionError", message=message
        )
        assert "restart it" in wait_told(cluster, placed, "RdmaPodRejected")
