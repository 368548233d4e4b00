"""When a grant is kept, released or repaired without the kubelet asking."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.cli.main import main
from dra_driver.kube.client import CLAIMS
from tests.support import networking
from tests.support.networking import addresses, new_prefix, roce_network
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE, node_config
from tests.support.waiting import becomes, eventually, stays

HEALTHY = [("True", "DeviceHealthy")]


def set_status(node, claim, **status):
    metadata = {"namespace": claim.namespace, "name": claim.name}
    node.client.merge(CLAIMS, {"metadata": metadata, "status": status}, "status")


def move_elsewhere(node, claim, other):
    allocation = node.client.get(CLAIMS, claim.name, claim.namespace)["status"]["allocation"]
    set_status(node, claim, allocation=None, devices=None, reservedFor=None)
    allocation["devices"]["results"][0]["pool"] = other
    set_status(node, claim, allocation=allocation)


def test_a_prepare_that_fails_late_leaves_its_retrys_grant(node):
    node.configure(roce_network(subnet=f"{new_prefix()}.0/24"))
    runtime = networking.start(node)
    claim, stalled, resume = node.claim(RDMA0), threading.Event(), threading.Event()

    def stall_once(request):
        if request.method == "POST" and "ipaddresses" in request.path and not stalled.is_set():
            stalled.set()
            resume.wait(60)
            return "drop"

    node.proxy.fault = stall_once
    with ThreadPoolExecutor() as pool:
        first = pool.submit(node.prepare, claim)
        eventually(lambda: stalled.is_set() or first.done())
        assert stalled.is_set(), first.result().error
        assert not node.prepare(claim).error
        resume.set()
        assert first.result().error
    assert node.grants() == {f"claim-{claim.uid}.json"}
    assert "is held by" in node.prepare(node.claim(RDMA0)).error
    becomes(lambda: len(addresses(node)), 1)
    runtime.close()


def test_a_claim_that_moved_while_the_agent_was_down_frees_its_nic(node):
    node.start()
    claim = node.claim(RDMA0)
    node.prepare(claim)
    node.agent.kill()
    move_elsewhere(node, claim, "another-node")
    node.start()
    assert not node.prepare(node.claim(RDMA0)).error


def test_a_late_unprepare_leaves_the_status_that_another_node_wrote(node, make_node):
    other = make_node(node.cluster)
    node.start()
    other.start()
    claim = node.claim(RDMA0)
    node.prepare(claim)
    becomes(lambda: node.ready(claim), HEALTHY)
    move_elsewhere(node, claim, other.name)
    other.prepare(claim)
    becomes(lambda: node.ready(claim), HEALTHY)
    node.unprepare(claim)
    stays(lambda: node.ready(claim), HEALTHY, 3)


def test_a_pod_that_cannot_be_seen_has_not_ended(node):
    node.start()
    pod = node.running_pod()
    claim = node.claim(RDMA0, pods=[pod])
    node.prepare(claim)
    node.client.delete(CLAIMS, claim.name, claim.namespace)
    shutil.rmtree(node.kubelet.paths.root / "pods")
    assert "is held by" in node.prepare(node.claim(RDMA0)).error
    (node.kubelet.paths.root / "pods").mkdir()
    assert not node.prepare(node.claim(RDMA0)).error


def test_a_pod_groups_claim_stays_while_the_kubelet_cannot_be_asked(node):
    node.start()
    node.prepare(claim := node.reserve_for_group(node.claim(RDMA0)))
    node.client.delete(CLAIMS, claim.name, claim.namespace)
    path = node.kubelet.paths.pod_resources_socket
    hidden = path.rename(path.with_name("hidden"))
    assert "is held by" in node.prepare(node.claim(RDMA0)).error
    hidden.rename(path)
    assert not node.prepare(node.claim(RDMA0)).error


@pytest.mark.parametrize("known", [0, 1], ids=["no pod is known", "the known one has ended"])
def test_a_claim_stays_while_the_kubelet_lists_a_container_with_it(node, known):
    node.start()
    without_directories = [node.running_pod() for _ in range(known)]
    node.prepare(claim := node.claim(RDMA0, pods=without_directories))
    node.kubelet.listed_claims += [(node.running_pod(), "main", claim)]
    node.client.delete(CLAIMS, claim.name, claim.namespace)
    assert "is held by" in node.prepare(node.claim(RDMA0)).error
    # The kubelet lists claims by name, so now it may mean the pod that waits for this one.
    assert not node.prepare(node.claim(RDMA0, name=claim.name)).error


def test_a_claim_that_cannot_be_restored_holds_up_no_other(node):
    node.start()
    claims = [node.claim(IB0, name="a"), node.claim(RDMA0, name="b")]
    for claim in claims:
        node.prepare(claim)
    node.agent.kill()
    for path in node.ledger.iterdir():
        path.write_text("{")
    node.host.nics["mlx5_0"].remove()
    (node.ledger.parent / "nics.json").unlink()
    node.start()
    becomes(node.grants, {f"claim-{claims[0].uid}.damaged", f"claim-{claims[1].uid}.json"})


def test_a_held_nic_that_the_config_excludes_shows_as_held(node, capsys):
    node.configure(node_config({"name": "all", "resourceName": ROCE_RESOURCE}))
    node.start()
    node.prepare(claim := node.claim(RDMA0))
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA1], node.running_pod(ROCE_RESOURCE))
    node.configure(node_config({"name": "all", "match": {"linkLayer": "InfiniBand"}}))
    becomes(lambda: set(node.devices()), {IB0})
    main(["status", f"--kubeconfig={node.cluster.plane.kubeconfig}", f"--node={node.name}"])
    assert "0 unhealthy, 2 held" in capsys.readouterr().out
    node.host.nics["mlx5_1"].set_state("DOWN")
    becomes(lambda: node.ready(claim), [("False", "LinkDown")])
