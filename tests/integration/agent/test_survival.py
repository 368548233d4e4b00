"""Crashes, reboots, a failing API server, a failing disk, and two agents at once."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import grpc
import pytest

from dra_driver.kube.client import CLAIMS
from dra_driver.rpc import dra_pb2, sockets
from tests.support.node import IB0, IB_RESOURCE, RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.waiting import becomes, eventually, stays


def test_a_reboot_rebuilds_specs_from_the_new_numbers(node):
    node.start()
    claim = node.claim(RDMA0)
    cdi_ids = node.prepare(claim).devices[0].cdi_device_ids
    node.agent.kill()
    shutil.rmtree(node.kubelet.cdi_directory)
    for nic in node.host.nics.values():
        nic.remove()
    node.host.add_nic("mlx5_1", "0000:5c:00.0", link_layer="Ethernet", uverbs=1)
    node.host.add_nic("mlx5_2", "0000:3b:00.0", link_layer="Ethernet", uverbs=2)
    node.start()

    expected = (
        ["/dev/infiniband/uverbs2", "/dev/infiniband/rdma_cm"],
        {"RDMA_DEVICE_PCI_0000_3B_00_0": "mlx5_2:1"},
    )
    assert node.kubelet.container(cdi_ids) == expected
    shutil.rmtree(node.kubelet.cdi_directory)
    assert node.container(claim) == expected
    assert "is held by" in node.prepare(node.claim(RDMA0)).error


def test_with_the_api_server_down_grants_hold_and_unprepare_works(node):
    node.start()
    held, ending, new = node.claim(IB0), node.claim(RDMA0), node.claim(RDMA1)
    node.container(held)
    node.container(ending)
    node.proxy.fault = lambda request: "drop"
    node.agent.kill()
    agent = node.start(ready=False)
    eventually(lambda: "no answer from the API server" in agent.http("/readyz")[1])
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA1})
    eventually(lambda: node.kubelet.registrations.count("rdma.dra.internal") == 2)

    assert node.container(held)
    assert not node.unprepare(ending).error
    assert "no answer from the API server" in node.prepare(new).error
    assert agent.http("/healthz")[0] == 200
    node.proxy.fault = lambda request: None
    agent.wait_ready()
    assert node.container(new)


@pytest.mark.parametrize("status", [429, 500])
def test_refusals_are_retried_with_back_off(node, status):
    node.start()
    claim, failures = node.claim(IB0), [status]
    node.proxy.fault = lambda request: (
        failures.pop() if failures and claim.name in request.path else None
    )
    assert node.container(claim)

    node.proxy.fault = lambda request: status if "resourceslices" in request.path else None
    node.proxy.requests.clear()
    node.host.nics["mlx5_1"].set_state("DOWN")
    node.agent.wait_for_log(f"got {status}")
    stays(
        lambda: sum("resourceslices" in r.path for r in node.proxy.requests) < 15, True, seconds=2
    )
    node.proxy.fault = lambda request: None
    becomes(node.schedulable, {IB0, RDMA1})


def test_a_slow_answer_blocks_no_other_claim_and_grants_nothing_once_the_kubelet_gave_up(node):
    node.start()
    slow, quick, release = node.claim(IB0), node.claim(RDMA0), threading.Event()
    node.proxy.fault = lambda request: (
        request.path.endswith(slow.name) and release.wait(60) and None
    )
    service = dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"]
    request = dra_pb2.NodePrepareResourcesRequest()
    request.claims.add(namespace=slow.namespace, name=slow.name, uid=slow.uid)
    call = sockets.stub(node.kubelet.drivers[-1], service, "NodePrepareResources").future(request)
    eventually(lambda: any(slow.name in each.path for each in node.proxy.requests))
    call.cancel()

    assert node.container(quick)
    node.unprepare(slow)
    release.set()
    node.agent.wait_for_log("the kubelet stopped waiting")
    assert node.grants() == {f"claim-{quick.uid}.json"}


def test_an_expired_watch_is_listed_again(node):
    node.start()
    eventually(lambda: node.proxy.watches)
    node.proxy.fault = lambda request: 410 if request.is_watch else None
    node.proxy.break_watches(expired=True)
    node.wipe_slices()
    becomes(lambda: len(node.devices()), 3)
    node.proxy.fault = lambda request: None
    eventually(lambda: node.proxy.watches)


def test_an_expired_token_is_read_again(node):
    node.start()
    old = f"Bearer {node.token_file.read_text()}"
    node.token_file.write_text(node.cluster.token("node", node.name))
    node.proxy.fault = lambda request: 401 if request.authorization == old else None
    assert node.container(node.claim(IB0))


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_failing_disk_refuses_cleanly_and_recovers(node, fault):
    """On a real tmpfs, in a mount namespace of the agent's own."""
    node.ledger.mkdir(parents=True)
    mount = f'mount -t tmpfs -o size=64k tmpfs {node.ledger} && exec "$@"'
    agent = node.start(prefix=["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"])
    ledger = Path(f"/proc/{agent.pid}/root{node.ledger}")

    def inside(script):
        enter = ["nsenter", f"--target={agent.pid}", "--user", "--mount", "--preserve-credentials"]
        subprocess.run([*enter, "sh", "-c", script], check=True)

    held, refused = node.claim(IB0), node.claim(RDMA0)
    node.container(held)
    harm, cure, cause = {
        "full": (f"! cat /dev/zero >{node.ledger}/fill", f"rm {node.ledger}/fill", "No space left"),
        "read-only": (
            f"mount -o remount,bind,ro {node.ledger}",
            f"mount -o remount,bind,rw {node.ledger}",
            "Read-only",
        ),
    }[fault]
    inside(harm)
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), set())
    becomes(node.schedulable, set())
    assert cause in node.prepare(refused).error
    assert node.container(held)
    assert len(node.specs()) == 1

    inside(cure)
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})
    becomes(node.schedulable, {IB0, RDMA0, RDMA1})
    assert node.container(refused)
    assert set(os.listdir(ledger)) == {f"claim-{held.uid}.json", f"claim-{refused.uid}.json"}  # noqa: PTH208


@pytest.mark.parametrize("rebooted", [False, True], ids=["spec-left", "spec-lost"])
def test_a_damaged_grant_is_set_aside_and_its_device_stays_held(node, rebooted):
    node.start()
    claim, rival, other = node.claim(RDMA0), node.claim(RDMA0), node.claim(RDMA1)
    node.container(claim)
    node.agent.kill()
    (node.ledger / f"claim-{claim.uid}.json").write_bytes(b"\0garbage")
    if rebooted:
        shutil.rmtree(node.kubelet.cdi_directory)
    node.proxy.fault = lambda request: 500 if "/resourceclaims?" in request.path else None
    agent = node.start()

    assert "whose ledger file is damaged" in node.prepare(rival).error
    assert bool(node.prepare(other).error) == rebooted, "the spec tells which devices are safe"
    becomes(lambda: node.healthy_units(IB_RESOURCE), set() if rebooted else {IB0})
    assert agent.metric("rdma_dra_ledger_damaged_files") == 1
    eventually(lambda: any(e["reason"] == "LedgerDamaged" for e in node.cluster.events(node.name)))

    node.proxy.fault = lambda request: None
    becomes(lambda: agent.metric("rdma_dra_ledger_damaged_files"), 0)
    assert f"held by claim {claim}" in node.prepare(rival).error
    assert node.container(other)
    (kept,) = (node.ledger.parent / "damaged").iterdir()
    assert kept.read_bytes() == b"\0garbage"


def test_the_damaged_grant_of_a_claim_that_is_gone_frees_its_device(node):
    node.start()
    claim = node.claim(IB0)
    node.container(claim)
    node.agent.kill()
    (node.ledger / f"claim-{claim.uid}.json").write_text("{")
    node.client.delete(CLAIMS, claim.name, claim.namespace)
    node.start()
    becomes(lambda: node.healthy_units(IB_RESOURCE), {IB0})


def test_the_damaged_grant_of_a_unit_is_adopted_again(node):
    node.start()
    node.kubelet.allocate(IB_RESOURCE, [IB0], node.running_pod(IB_RESOURCE))
    node.agent.kill()
    (node.ledger / f"unit-{IB0}.json").write_text("")
    node.start()
    assert IB0 not in node.devices()
    assert f"through {IB_RESOURCE}" in node.prepare(node.claim(IB0)).error


def test_two_overlapping_agents_share_the_ledger_and_hand_over_without_a_write(node):
    old = node.start()
    new = node.start()
    becomes(lambda: len(node.kubelet.drivers), 2)
    first, rival = node.claim(IB0), node.claim(IB0)
    assert not node.prepare(first, instance=0).error
    assert "is held by" in node.prepare(rival, instance=1).error
    node.unprepare(first, instance=1)
    assert not node.prepare(rival, instance=1).error
    becomes(lambda: node.healthy_units(IB_RESOURCE), set())
    with pytest.raises(grpc.RpcError, match="is held by"):
        node.kubelet.allocate(IB_RESOURCE, [IB0])

    assert old.stop() == 0
    new.wait_for_log("taking over")
    new.wait_ready()
    becomes(lambda: len(node.kubelet.drivers), 1)
    assert node.kubelet.allocate(ROCE_RESOURCE, [RDMA0]).devices
    becomes(lambda: list(node.devices()), [IB0, RDMA1])
    assert len(node.proxy.writes("resourceslices")) == 2


def test_the_sockets_of_a_killed_agent_are_removed_by_the_next(node):
    node.start()
    node.start()
    for agent in reversed(node.agents):
        agent.kill()
    node.start()
    becomes(lambda: len(list(node.kubelet.paths.registry.iterdir())), 1)


def test_a_batch_of_known_claims_asks_a_failing_api_server_once(node):
    node.start()
    claims = [node.claim(device) for device in (IB0, RDMA0, RDMA1)]
    node.kubelet.prepare(*claims)
    asked = []
    node.proxy.fault = lambda r: (
        r.method == "GET" and "/resourceclaims/" in r.path and (asked.append(r) or 500)
    )
    assert not any(result.error for result in node.kubelet.prepare(*claims).claims.values())
    assert len(asked) == 1
