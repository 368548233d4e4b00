"""A pod that cannot start goes back to its owner, on a cluster without device taints."""

import yaml

from dra_driver.demo import objects
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIM_TEMPLATES, CLAIMS, PODS, Resource
from tests.support import chart
from tests.support.controller import wait_told
from tests.support.node import IB0, IB_RESOURCE, RDMA0, RDMA1
from tests.support.waiting import becomes, eventually

JOBS = Resource("batch/v1", "jobs")
EVICTED, EVICTIONS = "RdmaPodEvicted", "rdma_dra_controller_evictions_total"


def start_job(node, name, class_name, *, claim="", **pod_spec):
    """Returns a Job with the NCCL example's failure policy, and its pod once that is bound."""
    documents = yaml.safe_load_all((chart.ROOT / "deploy/examples/nccl-two-nodes.yaml").read_text())
    (example,) = (each["spec"] for each in documents if each["kind"] == "Job")
    devices, metadata = objects.devices(class_name), {"namespace": node.namespace, "name": name}
    if claim:
        node.client.create(CLAIMS, {"metadata": metadata | {"name": claim}, "spec": devices})
    else:
        node.client.create(CLAIM_TEMPLATES, objects.template(node.namespace, name, devices))
    source = {"claim": claim} if claim else {"template": name}
    pod = objects.pod("", "", restartPolicy="Never", **source, **pod_spec)
    spec = {key: example[key] for key in ("backoffLimit", "podFailurePolicy")}
    body = {"metadata": metadata, "spec": spec | {"template": {"spec": pod["spec"]}}}
    job = fields.ref(node.client.create(JOBS, body))
    return job, eventually(lambda: bound_pods(node, job))[0]


def bound_pods(node, job):
    pods = node.client.list(PODS, job.namespace, labelSelector=f"job-name={job.name}")
    return [fields.ref(pod) for pod in pods if pod["spec"].get("nodeName")]


def set_status(node, pod, **status):
    metadata = {"namespace": pod.namespace, "name": pod.name}
    node.client.merge(PODS, {"metadata": metadata, "status": status}, "status")


def leaving(node):
    pods = node.client.list(PODS, node.namespace)
    return {fields.ref(pod) for pod in pods if "deletionTimestamp" in pod["metadata"]}


def end_jobs(node):
    query = {"propagationPolicy": "Background"}
    node.client.request("DELETE", JOBS, JOBS.path(node.namespace), query=query)


def test_a_job_whose_link_dies_before_its_pod_starts_completes(cluster, node, make_controller):
    controller = make_controller("--stuck-seconds=1").wait_leading()
    node.start()
    here = {"kubernetes.io/hostname": node.name}
    job, first = start_job(node, "train", "rdma-roce", nodeSelector=here)
    assert node.allocated(node.scheduled(first)) == [RDMA0]
    node.host.nics["mlx5_1"].set_state("DOWN")
    message = wait_told(cluster, job, EVICTED, "Job")
    assert first.name in message and f"{RDMA0} (mlx5_1, rdma0): link down" in message
    assert wait_told(cluster, first, EVICTED) == message
    assert controller.metric(EVICTIONS, reason="LinkDown") == 1

    set_status(node, first, phase="Failed")  # as the kubelet ends a deleted pod
    (second,) = eventually(lambda: set(bound_pods(node, job)) - {first})
    claim = node.scheduled(second)
    assert node.allocated(claim) == [RDMA1]
    node.container(claim)
    set_status(node, second, phase="Succeeded")
    status = lambda: node.client.get(JOBS, job.name, job.namespace)["status"]  # noqa: E731
    eventually(lambda: status().get("completionTime"))
    assert not status().get("failed")


def test_only_a_pod_that_gains_by_it_is_evicted(cluster, make_node, make_controller):
    def populate(host):
        host.add_nic("mlx5_0", "0000:1a:00.0", netdev="ib0")
        for n in range(1, 6):
            host.add_nic(f"mlx5_{n}", f"0000:3{n}:00.0", netdev=f"rdma{n}", link_layer="Ethernet")

    node = make_node(cluster, populate=populate)
    node.start()
    try:
        here = {"kubernetes.io/hostname": node.name}
        bare = node.submit(objects.devices("rdma-roce"))
        node.scheduled(bare)
        start_job(node, "named", "rdma-roce", claim="named")
        _, pinned = start_job(node, "pinned", "rdma-roce", nodeSelector=here)
        _, running = start_job(node, "running", "rdma-roce")
        set_status(node, running, phase="Running")
        _, in_init = start_job(
            node, "init", "rdma-roce", initContainers=[{"name": "a", "image": "a"}]
        )
        set_status(node, in_init, initContainerStatuses=[{"name": "a", "state": {"running": {}}}])
        _, loser = start_job(node, "loser", "rdma-ib")
        for n in range(1, 6):
            node.host.nics[f"mlx5_{n}"].set_state("DOWN")
        becomes(node.schedulable, {IB0})

        # The controller judges those five in one pass, which ends before it hears of the loser.
        controller = make_controller("--stuck-seconds=1").wait_leading()
        for pod in (bare, pinned, running, in_init):
            eventually(lambda pod=pod: any(pod.name in r.path for r in controller.proxy.requests))
        winner = node.running_pod(IB_RESOURCE)
        eventually(lambda: node.healthy_units(IB_RESOURCE))
        node.kubelet.allocate(IB_RESOURCE, [IB0], winner)
        wait_told(cluster, loser, EVICTED, containing=f"{IB0} (mlx5_0, ib0) is held by")
        assert leaving(node) == {loser}
    finally:
        end_jobs(node)
