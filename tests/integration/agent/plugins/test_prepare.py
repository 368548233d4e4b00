"""Registration, prepare and unprepare."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.demo import objects
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS
from dra_driver.model import DRIVER, Ref
from dra_driver.rpc import dra_pb2
from tests.support.networking import rdma_config
from tests.support.node import IB0, RDMA0, RDMA1, node_config
from tests.support.waiting import becomes, eventually


def opaque(source="FromClaim", **fields):
    parameters = {"apiVersion": f"{DRIVER}/v1alpha1", "kind": "RdmaConfig", **fields}
    return {"source": source, "opaque": {"driver": DRIVER, "parameters": parameters}}


def test_a_scheduled_pod_gets_its_own_nic_and_nothing_else(any_node):
    node = any_node
    node.start()
    claim = node.scheduled(node.submit(objects.devices("rdma-ib")))
    nodes, variables = node.container(claim)
    assert nodes == ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"]
    assert variables == {"RDMA_DEVICE_PCI_0000_1A_00_0": "mlx5_0:1"}
    (device,) = node.prepare(claim).devices
    assert (device.pool_name, device.device_name, device.request_names) == (node.name, IB0, ["nic"])

    assert not node.unprepare(claim).error
    assert not node.grants()
    assert not node.specs()


def test_one_pod_too_many_waits_until_a_nic_is_freed(node):
    node.start()
    first = node.submit(objects.devices("rdma-ib"))
    claim = node.scheduled(first)
    node.container(claim)
    second = node.submit(objects.devices("rdma-ib"))
    node.wait_unschedulable(second)
    node.unprepare(claim)
    node.delete_pod(first)
    assert node.container(node.scheduled(second))[0][0] == "/dev/infiniband/uverbs0"


def test_prepare_and_unprepare_are_idempotent(node):
    node.start()
    claim = node.claim(RDMA0, RDMA1)
    first = node.prepare(claim)
    assert len({device.cdi_device_ids[0] for device in first.devices}) == 2
    assert node.prepare(claim) == first
    assert node.grants() == {f"claim-{claim.uid}.json"}
    for ref in (claim, claim, Ref(uid="never-prepared"), Ref(uid="../../etc/passwd")):
        assert not node.unprepare(ref).error


def test_bad_claims_do_not_fail_their_batch(node):
    node.start()
    good = node.claim(IB0)
    pending = {
        "metadata": {"namespace": node.namespace, "name": "pending"},
        "spec": objects.devices(),
    }
    replaced = node.claim(RDMA0)
    bad = {
        Ref(uid="u1", namespace=node.namespace, name="missing"): "does not exist",
        Ref(uid="u2", namespace=node.namespace, name=replaced.name): "was replaced",
        Ref(uid="../u3", namespace=node.namespace, name=good.name): "malformed UID",
        fields.ref(node.client.create(CLAIMS, pending)): "is not allocated",
        node.claim("pci-0000-ff-00-0"): "is not on this node",
        node.claim(RDMA1, pool="elsewhere"): "was allocated on elsewhere",
        node.claim(RDMA1, config=[opaque(interfacename="x")]): 'Did you mean "interfaceName"?',
    }
    results = node.kubelet.prepare(*bad, good).claims
    assert results[good.uid].devices
    assert not results[good.uid].error
    for ref, message in bad.items():
        assert message in results[ref.uid].error
    assert node.grants() == {f"claim-{good.uid}.json"}
    assert node.agent.metric("rdma_dra_prepare_errors_total") == len(bad)


def test_a_held_device_is_refused_with_its_holder_named(node):
    node.start()
    holder, rival = node.claim(RDMA0), node.claim(RDMA1, RDMA0)
    node.container(holder)
    assert f"{RDMA0} (mlx5_1, rdma0) is held by claim {holder}" in node.prepare(rival).error
    assert node.container(node.claim(RDMA1)), "the refused claim must not keep its other device"


def test_of_many_claims_racing_for_one_device_one_wins(node):
    node.start()
    claims = [node.claim(IB0) for _ in range(12)]
    with ThreadPoolExecutor(len(claims)) as pool:
        results = list(pool.map(node.prepare, claims))
    assert sum(not result.error for result in results) == 1


def test_a_deleted_holder_gives_way_only_once_its_pod_has_left_the_node(node):
    node.start()
    pod = node.running_pod()
    holder, successor = node.claim(IB0, pods=[pod]), node.claim(IB0)
    node.kubelet.add_pod(pod)
    node.container(holder)
    node.client.delete(CLAIMS, holder.name, holder.namespace)
    assert "is held by" in node.prepare(successor).error
    node.kubelet.remove_pod(pod)
    assert node.container(successor)
    assert node.grants() == {f"claim-{successor.uid}.json"}


def test_a_claim_allocated_anew_under_its_uid_gets_the_new_device(node):
    node.start()
    ref = node.claim(RDMA0)
    node.container(ref)

    def set_allocation(allocation):
        patch = {"metadata": {"namespace": ref.namespace, "name": ref.name}}
        node.client.merge(
            CLAIMS, patch | {"status": {"allocation": allocation, "devices": None}}, "status"
        )

    set_allocation(None)
    result = {"request": "nic", "driver": DRIVER, "pool": node.name, "device": RDMA1}
    set_allocation({"devices": {"results": [result]}})
    assert node.container(ref)[0][0] == "/dev/infiniband/uverbs2"
    assert node.container(node.claim(RDMA0))


def test_admin_access_takes_no_hold_and_reaches_a_dead_link(node):
    node.start()
    node.container(node.claim(IB0, adminAccess=True))
    node.container(node.claim(IB0))
    node.host.nics["mlx5_0"].set_state("DOWN")
    eventually(lambda: IB0 not in node.schedulable())
    assert node.container(node.claim(IB0, adminAccess=True))[0][0] == "/dev/infiniband/uverbs0"


def test_other_drivers_results_and_configs_are_left_alone(node):
    node.start()
    foreign = {
        "source": "FromClaim",
        "opaque": {"driver": "gpu.example.com", "parameters": {"x": 1}},
    }
    claim = node.claim({"device": "gpu-0", "driver": "gpu.example.com"}, RDMA0, config=[foreign])
    assert [device.device_name for device in node.prepare(claim).devices] == [RDMA0]


def test_a_subrequest_is_reported_under_its_request(node):
    node.start()
    choices = [{"name": "many", "deviceClassName": "rdma-ib", "count": 2}]
    choices.append({"name": "one", "deviceClassName": "rdma-roce"})
    claim = node.scheduled(
        node.submit({"devices": {"requests": [{"name": "nic", "firstAvailable": choices}]}})
    )
    assert node.prepare(claim).devices[0].request_names == ["nic"]


def test_management_adds_umad_but_never_issm(node):
    node.configure(node_config({"name": "all", "management": True}))
    node.start()
    nodes, _ = node.container(node.claim(IB0))
    assert [path.rpartition("/")[2] for path in nodes] == ["uverbs0", "umad0", "rdma_cm"]


def test_the_cdi_spec_is_one_that_containerd_1_7_reads(node):
    node.start()
    node.container(node.claim(RDMA0))
    (path,) = node.specs().values()
    spec = json.loads(path.read_text())
    assert (spec["cdiVersion"], path.suffix) == ("0.5.0", ".json")
    uverbs = spec["devices"][0]["containerEdits"]["deviceNodes"][0]
    assert (uverbs["type"], uverbs["major"], uverbs["minor"]) == ("c", 231, 193)
    assert str(node.host.root) not in path.read_text()


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_both_versions_of_the_service_answer(node, version):
    node.start()
    claim = node.claim(IB0)
    path = f"/k8s.io.kubelet.pkg.apis.dra.{version}.DRAPlugin/NodePrepareResources"
    # Field numbers by hand, so that a slip in our .proto cannot cancel itself out.
    fields = enumerate((claim.namespace, claim.uid, claim.name), 1)
    inner = b"".join(bytes([n << 3 | 2, len(text)]) + text.encode() for n, text in fields)
    reply = node.kubelet.drivers[-1].unary_unary(path)(bytes([10, len(inner)]) + inner)
    assert bytes([3 << 3 | 2, len(IB0)]) + IB0.encode() in reply
    assert not dra_pb2.NodePrepareResourcesResponse.FromString(reply).claims[claim.uid].error


def test_sigterm_removes_the_sockets_and_keeps_slices_and_grants(node):
    agent = node.start()
    claim = node.claim(IB0)
    node.container(claim)
    stream = node.kubelet.health()
    next(stream)
    agent.send_signal(signal.SIGTERM)
    assert agent.wait(30) == 0
    assert {path.name for path in node.kubelet.paths.root.rglob("*.sock")} == {"kubelet.sock"}
    assert node.grants() == {f"claim-{claim.uid}.json"}
    assert len(node.devices()) == 3
    assert "Traceback" not in agent.output()


def test_it_is_not_ready_until_a_kubelet_confirms_and_names_the_path(node):
    node.kubelet.stop()
    agent = node.start("--mode=dra", ready=False)
    becomes(lambda: agent.http("/healthz")[0], 200)
    status, body = agent.http("/readyz")
    assert status == 503
    assert f"{node.kubelet.paths.registry}/{DRIVER}-reg.sock" in body
    node.kubelet.start()
    agent.wait_ready()


def test_deleted_sockets_are_bound_again(node):
    node.start()
    for path in [*node.kubelet.paths.registry.iterdir(), *node.ledger.parent.glob("*.sock")]:
        path.unlink()
    eventually(lambda: node.kubelet.registrations.count(DRIVER) >= 2)
    eventually((node.ledger.parent / "dra.sock").exists)
    node.agent.wait_ready()
    assert node.container(node.claim(IB0))


def test_a_tenants_text_stays_text_and_short(node):
    node.start()
    keys = {"\x1b[2J\nforged \ud83d": 1, **{f"k{n}": 1 for n in range(800)}}
    error = node.prepare(node.claim(RDMA0, config=rdma_config(**keys) * 32)).error
    assert "unknown key" in error
    assert error.isprintable()
    assert len(error) <= 1024
    assert len(node.agent.output()) < 20_000
