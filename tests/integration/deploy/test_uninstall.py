"""The real Helm installs and uninstalls the chart, in a cluster of its own that has no kubelet."""

import json
import subprocess
import sys

import pytest

from dra_driver.controller.reconcilers import uninstall_guard
from dra_driver.demo import binaries
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.kube.client import IP_ADDRESSES, LEASES, NODES, PODS, Resource
from dra_driver.kube.reservations import Reservation
from dra_driver.model import DRIVER, Ref
from tests.support import chart
from tests.support.chart import NAMESPACE
from tests.support.cluster import Cluster
from tests.support.controller import Controller
from tests.support.waiting import eventually

JOBS = Resource("batch/v1", "jobs")
KINDS = (
    "leases,jobs,daemonsets,deployments,configmaps,serviceaccounts,roles,rolebindings,"
    "clusterroles,clusterrolebindings,validatingadmissionpolicies,deviceclasses,crds,secrets"
)


class Release(Cluster):
    def install(self, values=None):
        assert finish(self.helm("install", chart.CHART))[0] == 0

    def helm(self, command, *arguments):
        flags = [f"--kubeconfig={self.plane.kubeconfig}", f"--namespace={NAMESPACE}"]
        return start(binaries.find("helm"), command, "rdma-dra", *arguments, *flags)

    def leftovers(self):
        names = self.plane.kubectl("get", KINDS, "--all-namespaces", "-o=name").split()
        return [name for name in names if "rdma" in name]


def start(*command):
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    output = process.communicate()[0]
    print(output)
    return process.returncode, output


def rdma_dra(kubeconfig, *arguments):
    command = sys.executable, "-m", "dra_driver", *arguments, f"--kubeconfig={kubeconfig}"
    return finish(start(*command))


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("release")) as plane:
        yield plane


def test_an_uninstall_waits_for_claims_and_then_leaves_nothing(plane, make_node, tmp_path):
    cluster = Release(plane)
    client, node = cluster.client, make_node(cluster)
    node.start()
    controller = Controller(cluster, tmp_path / "controller")
    try:
        pod = node.submit()
        node.scheduled(pod)
        eventually(lambda: client.find(LEASES, uninstall_guard.NAME, NAMESPACE))
        status, output = finish(cluster.helm("uninstall"))
        assert status == 1
        assert "pods still hold RDMA claims" in output
        assert json.loads(finish(cluster.helm("status", "-o=json"))[1])["info"]["status"] == (
            "deployed"
        )
        node.delete_pod(pod)
        eventually(lambda: not client.find(LEASES, uninstall_guard.NAME, NAMESPACE))
    finally:
        controller.close()
    node.agent.kill()
    labels = {f"{DRIVER}/fabric": "a", f"{DRIVER}/block": "b", "kubernetes.io/os": "linux"}
    client.merge(NODES, {"metadata": {"name": node.name, "labels": labels}})
    address = Reservation(address="192.0.2.9", node=node.name, holder=Ref(), by_claim=False)
    client.create(IP_ADDRESSES, address.manifest("host", "192.0.2.0/24"))
    status, output = rdma_dra(plane.kubeconfig, "cleanup", "--timeout=0")
    assert status == 1
    assert "still installed" in output
    assert client.find(IP_ADDRESSES, "192.0.2.9")
    assert "lease.coordination.k8s.io/rdma-dra-controller" in cluster.leftovers()

    helm = cluster.helm("uninstall")
    selector = "app.kubernetes.io/component=cleanup"
    (job,) = eventually(lambda: list(client.list(PODS, NAMESPACE, labelSelector=selector)))
    kubeconfig = plane.write_kubeconfig(tmp_path / "kubeconfig", cluster.token("cleanup"))
    assert rdma_dra(kubeconfig, *job["spec"]["containers"][0]["args"])[0] == 0
    metadata = {"namespace": NAMESPACE, "name": job["metadata"]["name"]}
    client.merge(PODS, {"metadata": metadata, "status": {"phase": "Succeeded"}}, "status")
    assert finish(helm)[0] == 0
    eventually(lambda: not cluster.leftovers())
    left = client.get(NODES, node.name)["metadata"]["labels"]
    assert left.keys() & labels.keys() == {"kubernetes.io/os"}
    assert [each["metadata"]["name"] for each in client.list(IP_ADDRESSES)] == ["10.96.0.1"]


def test_a_cleanup_pod_that_never_starts_does_not_keep_the_release(plane):
    cluster = Release(plane)
    helm = cluster.helm("uninstall")
    metadata = {"namespace": NAMESPACE, "name": "rdma-dra-cleanup"}
    job = eventually(lambda: cluster.client.find(JOBS, **metadata))
    assert job["spec"]["activeDeadlineSeconds"] < 300  # Helm's timeout
    cluster.client.merge(JOBS, {"metadata": metadata, "spec": {"activeDeadlineSeconds": 1}})
    assert "uninstallation completed" in finish(helm)[1]
    eventually(lambda: not cluster.leftovers())
