"""What the node writes in a claim's status.devices."""

import json
import uuid

from dra_driver.demo import objects
from dra_driver.kube import device_status, fields
from dra_driver.kube.client import CLAIMS, PODS
from dra_driver.model import DRIVER
from tests.support.node import IB0, RDMA0, RDMA1, node_config
from tests.support.waiting import becomes, eventually, stays


def test_a_claim_says_what_it_got_and_follows_its_link(node):
    node.start()
    claim, bystander = node.scheduled(node.submit(objects.devices("rdma-ib"))), node.claim(RDMA0)
    node.kubelet.prepare(claim, bystander)
    (entry,) = eventually(lambda: node.device_status(claim))
    assert (entry["driver"], entry["pool"], entry["device"]) == (DRIVER, node.name, IB0)
    assert entry["data"] == {"rdmaDevice": "mlx5_0", "linkLayer": "InfiniBand", "rateGbps": 400}
    assert "networkData" not in entry
    assert node.ready(claim) == [("True", "DeviceHealthy")]

    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: node.ready(claim), [("False", "LinkDown")])
    node.host.nics["mlx5_0"].set_state("ACTIVE")
    becomes(lambda: node.ready(claim), [("True", "DeviceHealthy")])
    assert len(node.proxy.writes(f"{bystander.name}/status")) == 1


def test_a_restarted_agent_writes_only_what_changed_meanwhile(node):
    node.start()
    same, changed = node.claim(RDMA0, RDMA1), node.claim(IB0)
    node.kubelet.prepare(same, changed)
    eventually(lambda: node.ready(same) and node.ready(changed))
    node.agent.kill()
    node.host.nics["mlx5_0"].set_state("INIT")
    node.proxy.requests.clear()
    node.start()
    becomes(lambda: node.ready(changed), [("False", "NoSubnetManager")])
    eventually(lambda: any(request.path.endswith(same.name) for request in node.proxy.requests))
    stays(lambda: len(node.proxy.writes("resourceclaims")), 1, 0.5)


def test_another_drivers_entry_is_never_touched(node):
    node.start()
    claim = node.claim(IB0, {"driver": "gpu.example.com", "device": "gpu-0"})
    theirs = {"driver": "gpu.example.com", "pool": node.name, "device": "gpu-0", "data": {"a": 1}}
    device_status.apply(node.client, claim, [theirs], "gpu.example.com")
    before = node.device_status(claim)
    node.prepare(claim)
    eventually(lambda: len(node.device_status(claim)) == 2)
    assert before[0] in node.device_status(claim)
    node.unprepare(claim)
    becomes(lambda: node.device_status(claim), before)


def test_each_share_has_its_own_entry(alpha_node):
    node = alpha_node
    node.configure(node_config({"name": "all", "shares": 4}))
    node.start()
    shares = sorted(str(uuid.uuid4()) for _ in range(2))
    claim = node.claim(*({"device": IB0, "shareID": share} for share in shares))
    node.container(claim)
    becomes(lambda: sorted(entry["shareID"] for entry in node.device_status(claim)), shares)


def test_a_failed_write_fails_no_prepare_and_holds_up_no_other_claim(node):
    node.start()
    refused, deleted, other = node.claim(IB0), node.claim(RDMA0), node.claim(RDMA1)
    statuses = {f"{refused.name}/status": 403, f"{deleted.name}/status": 404}
    node.proxy.fault = lambda r: next((n for path, n in statuses.items() if path in r.path), None)
    for claim in (refused, deleted, other):
        assert not node.prepare(claim).error
    eventually(lambda: node.ready(other))
    assert not node.ready(refused)
    statuses.clear()
    eventually(lambda: node.ready(refused))
    assert len(node.proxy.writes(f"{deleted.name}/status")) == 1


def test_a_claim_that_is_allocated_again_gets_its_entry_again(node):
    node.start()
    claim = node.claim(IB0)
    node.prepare(claim)
    eventually(lambda: node.ready(claim))
    allocation = node.client.get(CLAIMS, claim.name, claim.namespace)["status"]["allocation"]
    metadata = {"namespace": claim.namespace, "name": claim.name}
    for status in ({"allocation": None, "devices": None}, {"allocation": allocation}):
        node.client.merge(CLAIMS, {"metadata": metadata, "status": status}, "status")
    node.unprepare(claim)
    node.prepare(claim)
    becomes(lambda: node.ready(claim), [("True", "DeviceHealthy")])


def test_status_is_written_for_a_claim_whose_parameters_have_unsorted_keys(node):
    node.start()
    spec = objects.devices()
    spec["devices"]["config"] = [{"opaque": {"driver": "other.io", "parameters": {"z": 1, "a": 2}}}]
    body = {"metadata": {"namespace": node.namespace, "name": "unsorted"}, "spec": spec}
    node.cluster.post(CLAIMS.path(node.namespace), json.dumps(body, separators=(",", ":")))
    pod = objects.pod(
        node.namespace, "p", claim="unsorted", nodeSelector={"kubernetes.io/hostname": node.name}
    )
    node.client.create(PODS, pod)
    claim = fields.ref(node.client.get(CLAIMS, "unsorted", node.namespace))
    eventually(lambda: fields.results(node.client.get(CLAIMS, claim.name, claim.namespace)))
    assert not node.prepare(claim).error
    becomes(lambda: node.ready(claim), [("True", "DeviceHealthy")])
