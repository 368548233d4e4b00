"""`rdma-dra status` and `kubectl rdma`."""

import json
import sys

import pytest

from dra_driver.cli import main
from dra_driver.demo import objects
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.waiting import eventually


@pytest.fixture
def status(cluster, capsys, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.plane.kubeconfig))

    def run(*flags, exits=0):
        monkeypatch.setattr(sys, "argv", ["kubectl-rdma", *flags])
        assert main.kubectl_plugin() == exits
        output = capsys.readouterr()
        return output.err if exits else output.out

    return run


def test_it_shows_devices_health_and_holders(cluster, node, make_node, status):
    node.host.nics["mlx5_2"].set_state("DOWN")
    node.start()
    pod, legacy = node.submit(objects.devices("rdma-ib")), node.running_pod(ROCE_RESOURCE)
    claim = node.scheduled(pod)
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], legacy)
    eventually(lambda: str(legacy) in json.dumps(node.withheld()))
    silent = make_node(cluster)
    silent.claim(IB0)

    (shown,) = json.loads(status("status", "-o", "json", "--node", node.name))["nodes"]
    assert [(d["name"], d["rdmaDevice"], d["reason"], d["holders"]) for d in shown["devices"]] == [
        (IB0, "mlx5_0", "", [{"claim": str(claim), "pods": [str(pod)], "adminAccess": False}]),
        (RDMA0, "mlx5_1", "", [{"resourceName": ROCE_RESOURCE, "pods": [str(legacy)]}]),
        (RDMA1, "mlx5_2", "LinkDown", []),
    ]
    lines = [" ".join(line.split()) for line in status("--node", node.name).splitlines()]
    held = f"1/1 {pod} (claim {claim.name})"
    assert lines[1] == f"{node.name} {IB0} mlx5_0 ib0 ib InfiniBand 400 healthy {held}"
    assert lines[-1] == "1 node, 3 devices: 1 unhealthy, 2 held"

    nodes = json.loads(status("--unhealthy", "-o", "json"))["nodes"]
    reasons = {each["name"]: [device["reason"] for device in each["devices"]] for each in nodes}
    assert (reasons[node.name], reasons[silent.name]) == (["LinkDown"], ["AgentGone"])
    assert f'Did you mean "{node.name}"?' in status("--node", node.name[:-1], exits=2)


def test_a_user_who_may_not_list_is_told_what_it_takes(cluster, node, status, tmp_path):
    token = cluster.plane.kubectl("create", "token", "default", "-n", node.namespace).strip()
    kubeconfig = cluster.plane.write_kubeconfig(tmp_path / "k", token)
    assert "status needs to list nodes" in status(f"--kubeconfig={kubeconfig}", exits=1)
