"""Once NRI has served a node, a container with our devices starts complete, or waits."""

import json
import signal
from pathlib import Path

import grpc
import pytest

from dra_driver.agent.allocator.cdi import GUARD_PATH, UNIT_GUARD_ID
from dra_driver.demo.hosts import write
from dra_driver.rpc import device_plugin_pb2
from tests.support import hosts, networking
from tests.support.networking import sandbox
from tests.support.node import IB0, IB_RESOURCE, RDMA0, RDMA1
from tests.support.nri_runtime import PluginError
from tests.support.waiting import becomes, eventually


def visible(node):
    return [name for name in node.specs() if name.endswith(".json")]


def mounts(path):
    edits = json.loads(path.read_text())["devices"][0]["containerEdits"]
    return {each["containerPath"]: Path(each["hostPath"]) for each in edits.get("mounts", ())}


def pre_start(node, unit):
    request = device_plugin_pb2.PreStartContainerRequest(devices_ids=[unit])
    node.kubelet.call_plugin(IB_RESOURCE, "PreStartContainer", request)


def test_a_claims_spec_has_the_guard_and_is_hidden_while_nri_is_away(node):
    runtime, pod = networking.start(node), node.running_pod()
    nodes, _ = node.container(node.claim(IB0, pods=[pod]))
    (name,) = visible(node)
    assert not mounts(node.specs()[name])[GUARD_PATH].exists()
    assert (
        runtime.create_container(sandbox(pod), nodes, mounts=[GUARD_PATH])[GUARD_PATH]
        == "/dev/null"
    )

    runtime.disconnect()
    becomes(lambda: visible(node), [])
    assert not node.prepare(node.claim(RDMA0)).error  # Its container waits, not its prepare.
    assert (len(node.specs()), visible(node)) == (2, [])
    runtime.accept()
    becomes(lambda: len(visible(node)), 2)

    node.agent.send_signal(signal.SIGTERM)
    node.agent.wait()
    assert (len(node.specs()), visible(node)) == (2, [])


def test_the_requirement_outlasts_the_agent_until_a_reboot_or_an_operator_ends_it(node):
    boot_id = "proc/sys/kernel/random/boot_id"
    write(node.host.root, {boot_id: "first"})
    runtime, record = networking.start(node), node.ledger.parent / "nri.json"
    eventually(record.exists)
    node.agent.kill()
    runtime.close()
    saved = record.read_bytes()
    node.start()
    becomes(node.schedulable, set())
    assert f"delete {record}" in node.withheld()[IB0]["message"]
    record.unlink()
    becomes(node.schedulable, {IB0, RDMA0, RDMA1})

    node.agent.kill()
    record.write_bytes(saved)
    write(node.host.root, {boot_id: "second"})
    node.start()
    assert node.container(node.claim(IB0))


def test_an_extended_resources_container_waits_in_pre_start_and_has_the_guard(node):
    runtime = networking.start(node)
    eventually(lambda: node.healthy_units(IB_RESOURCE))
    reply = node.kubelet.allocate(IB_RESOURCE, [IB0], node.running_pod(IB_RESOURCE))
    assert [each.name for each in reply.cdi_devices] == [UNIT_GUARD_ID]
    guard = node.kubelet.cdi_directory / "rdma-dra-nri.json"
    assert list(mounts(guard)) == [GUARD_PATH]
    pre_start(node, IB0)
    runtime.close()
    node.agent.wait_for_log("NRI is not connected")
    with pytest.raises(grpc.RpcError, match="waits for its memlock and variables"):
        pre_start(node, IB0)
    node.agent.stop()
    assert not mounts(guard), "a rollback's agent could not replace it"


def test_where_nri_is_off_a_pod_starts_and_is_told_what_it_lacks(cluster, node):
    node.start()
    node.container(node.claim(RDMA0, pods=[pod := node.running_pod()]))
    assert GUARD_PATH not in mounts(*node.specs().values())
    (event,) = eventually(lambda: cluster.events(pod.name, pod.namespace))
    assert event["reason"] == "RdmaNriOff"
    assert all(word in event["message"] for word in ("memlock", "interface", "enable NRI"))


def test_a_replayed_allocate_gets_the_nics_present_name(node):
    runtime = networking.start(node)
    eventually(lambda: node.healthy_units(IB_RESOURCE))
    reply = node.kubelet.allocate(IB_RESOURCE, [IB0], pod := node.running_pod(IB_RESOURCE))
    hosts.reload_driver(node.host, {"mlx5_0": 0}, {"mlx5_0": "ibp26s0"})
    node.agent.wait_for_log("ibp26s0")
    ((name, stale),), nodes = reply.envs.items(), [each.container_path for each in reply.devices]
    assert (
        runtime.create_container(sandbox(pod), nodes, env=[f"{name}={stale}"])[name] == "ibp26s0:1"
    )


def test_a_later_pod_of_a_shared_claim_waits_for_its_dead_nic(node):
    runtime, later = networking.start(node), node.running_pod()
    nodes, _ = node.container(claim := node.claim(IB0, pods=[node.running_pod()]))
    node.kubelet.listed_claims += [(later, "main", claim)]
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: node.ready(claim), [("False", "LinkDown")])
    with pytest.raises(PluginError, match="link down"):
        runtime.create_container(sandbox(later), nodes)
    node.host.nics["mlx5_0"].set_state("ACTIVE")
    becomes(lambda: node.ready(claim), [("True", "DeviceHealthy")])
    assert runtime.create_container(sandbox(later), nodes)


def test_a_container_gets_the_upstream_metadata_file(node):
    node.start()
    claim = node.scheduled(node.submit())
    node.container(claim)
    ((inside, on_host),) = mounts(*node.specs().values()).items()
    folder = "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/rdma/nic"
    assert inside == f"{folder}/rdma.dra.internal-metadata.json"
    document = json.loads(on_host.read_text())
    assert (document["kind"], document["metadata"]["uid"]) == ("DeviceMetadata", claim.uid)
    (device,) = document["requests"][0]["devices"]
    assert device["attributes"] == node.devices()[device["name"]]["attributes"]
    node.unprepare(claim)
    assert not on_host.parent.exists()
