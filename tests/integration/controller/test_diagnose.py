"""`diagnose` against a real API server and its RBAC. A stand-in answers for the agents."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.cli.main import main
from dra_driver.kube.client import PODS, RDMA_NODES, ApiError
from dra_driver.model import DRIVER
from tests.integration.controller.test_check import reports  # noqa: F401
from tests.support import answering, fabrics
from tests.support.cluster import ACCOUNTS
from tests.support.waiting import eventually


@pytest.fixture
def job(cluster, reports):  # noqa: F811
    reports.namespace = f"ml-{uuid.uuid4().hex[:6]}"
    cluster.add_namespace(reports.namespace)
    labels = {"jobset.sigs.k8s.io/jobset-name": "train"}
    for n, node in enumerate(reports.names[:2]):
        answering.add_rank(cluster.client, reports.namespace, f"r{n}", node, ["nic0"], labels)
    return reports


def run(job, kubeconfig, *words):
    return main(["diagnose", *words, "-n", job.namespace, f"--kubeconfig={kubeconfig}"])


def test_it_asks_only_the_jobs_nodes_and_leaves_no_request(cluster, job, capsys):
    client = cluster.client

    def stand_in(node):
        eventually(lambda: answering.answer(client, client.get(RDMA_NODES, node), ["nic0"]))

    with ThreadPoolExecutor() as pool:
        answered = pool.map(stand_in, job.names[:2])
        assert run(job, cluster.plane.kubeconfig, "jobset/train", "-o", "json") == 0
        list(answered)
    found = json.loads(capsys.readouterr().out)
    assert found["verdict"] == "Elsewhere", found["message"]
    assert [each["rdma"] for each in found["ranks"]] == ["moving", "moving"]
    assert [each["state"] for each in found["paths"]] == ["ok"]
    items = [client.get(RDMA_NODES, name) for name in job.names]
    assert [each["metadata"]["generation"] for each in items] == [3, 3, 1, 1]
    assert not any(value for each in items for value in each["spec"].values())


def test_nodes_that_do_not_answer_leave_it_unknown(cluster, job, capsys):
    selector = "jobset.sigs.k8s.io/jobset-name in (train)"
    assert run(job, cluster.plane.kubeconfig, "-l", selector, "--timeout=1") == 0
    sentence = capsys.readouterr().out.splitlines()[0]
    assert sentence.startswith("It is unknown")
    assert "did not answer in time" in sentence
    assert run(job, cluster.plane.kubeconfig, "-l", "a b") == 2
    assert "is not a label selector" in capsys.readouterr().err


def test_a_user_learns_only_what_their_rights_allow(cluster, job, capsys, tmp_path):
    fabrics.change(job.statuses, f"{job.names[1]}/nic0", down=True, address="")
    job.write()
    path = ACCOUNTS.path(job.namespace, "default", "token")
    token = cluster.client.request("POST", ACCOUNTS, path, body={"spec": {}})["status"]["token"]
    kubeconfig = cluster.plane.write_kubeconfig(tmp_path / "tenant", token)
    assert run(job, kubeconfig, "jobset/train") == 2
    output = capsys.readouterr()
    assert not output.out
    assert "needs to get and list the pods" in output.err

    name, kubectl = job.namespace, cluster.plane.kubectl
    resources = f"--resource=pods,resourceclaims,rdmanodes.{DRIVER}"
    kubectl("create", "clusterrole", name, "--verb=get,list", resources)
    account = f"--serviceaccount={name}:default"
    kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", account)

    def allowed():
        try:
            return cluster.client_for(token).get(PODS, "r0", name)
        except ApiError:
            return None

    eventually(allowed)
    assert run(job, kubeconfig, "jobset/train") == 1
    output = capsys.readouterr().out
    assert output.startswith(f"The network is at fault: r1 holds {job.names[1]}/nic0 (mlx5_0) on")
    assert f"you may not patch rdmanodes.{DRIVER}" in output
