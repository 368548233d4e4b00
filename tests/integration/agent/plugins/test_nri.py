"""The NRI plugin's connection, memlock and NCCL_IB_HCA. namespaced/ has the pod's network."""

import struct

import pytest

from dra_driver.rpc import nri_pb2
from tests.support import networking
from tests.support.networking import UNLIMITED, rdma_config, roce_network, sandbox
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.nri_runtime import PluginError, Runtime
from tests.support.waiting import becomes, eventually

EVERY_NODE = ["/dev/null", *(f"/dev/infiniband/uverbs{n}" for n in range(3))]


def gets(hcas=""):
    return {"RLIMIT_MEMLOCK": UNLIMITED, **({"NCCL_IB_HCA": hcas} if hcas else {})}


def allocate(node, resource, units, pod, container="main"):
    eventually(lambda: node.healthy_units(resource))
    reply = node.kubelet.allocate(resource, units, pod, container)
    return [device.container_path for device in reply.devices]


def test_a_container_gets_memlock_and_a_list_of_just_its_own_nics(node):
    runtime, pod = networking.start(node), node.running_pod()
    first, second = node.claim(RDMA0, pods=[pod]), node.claim(IB0, pods=[pod])
    one, two = node.container(first)[0], node.container(second)[0]
    unit = allocate(node, ROCE_RESOURCE, [RDMA1], pod, "all")
    runtime.run_pod(box := sandbox(pod))

    assert runtime.create_container(box, one) == gets("=mlx5_1:1")
    assert runtime.create_container(box, one + two) == gets("=mlx5_0:1:0,mlx5_1:1:1")
    everything = gets("=mlx5_0:1:0,mlx5_1:1:1,mlx5_2:1:2")
    assert runtime.create_container(box, one + two + unit, name="all") == everything
    assert runtime.create_container(box, [], name="sidecar") == {}

    # What the pod or another plugin has set stands.
    assert runtime.create_container(box, one, env=["NCCL_IB_HCA="]) == gets()
    limit = nri_pb2.POSIXRlimit(type="RLIMIT_MEMLOCK", hard=1, soft=1)
    assert runtime.create_container(box, one, rlimits=[limit]) == {"NCCL_IB_HCA": "=mlx5_1:1"}
    node.agent.wait_for_log("keeps the runtime's memlock limit of 1")
    assert "did not ask for" not in node.agent.output()
    # A list would hide the NIC that some other plugin gave it.
    assert runtime.create_container(box, [*one, "/dev/infiniband/uverbs9"]) == gets()
    node.agent.wait_for_log("has RDMA devices that it did not ask for")
    # A privileged container has every node, so the kubelet decides.
    node.kubelet.listed_claims += [(pod, "main", second)]
    found = runtime.create_container(box, EVERY_NODE)
    assert found.pop("UCX_NET_DEVICES").split(",")[:2] == ["mlx5_0:1", "lo"]
    assert found == gets("=mlx5_0:1") | {
        "NVSHMEM_HCA_LIST": "mlx5_0:1",
        "FI_VERBS_DEVICE_NAME": "mlx5_0",
        "MC_TE_FILTERS": "mlx5_0",
    }


def test_only_the_ledger_and_the_kubelet_say_who_holds_a_device(node):
    runtime = networking.start(node)
    first, later, stranger = (node.running_pod() for _ in range(3))
    claim = node.claim(RDMA0, pods=[first])
    nodes, variables = node.container(claim)
    forged = [f"{name}={value}" for name, value in variables.items()]
    assert runtime.create_container(sandbox(stranger), [], env=forged) == {}
    assert runtime.create_container(sandbox(stranger), EVERY_NODE, env=forged) == {}

    node.kubelet.listed_claims += [(later, "main", claim)]
    for name in ("main", "init"):
        assert runtime.create_container(sandbox(later), nodes, name=name) == gets("=mlx5_1:1")


def test_each_adjustment_can_be_turned_off(node):
    node.host.add_nic("mlx4_0", "0000:6d:00.0", ports=2)
    runtime, pod = networking.start(node, "--unlimited-memlock=false"), node.running_pod()
    quiet = node.container(node.claim(RDMA0, pods=[pod], config=rdma_config(ncclEnv=False)))[0]
    two_ports = node.container(node.claim("pci-0000-6d-00-0", pods=[pod]))[0]
    assert runtime.create_container(sandbox(pod), quiet) == {}
    assert runtime.create_container(sandbox(pod), quiet + two_ports) == {}
    assert runtime.create_container(sandbox(pod), two_ports) == {"NCCL_IB_HCA": "=mlx4_0"}


def test_a_shared_plugin_pool_gets_memlock_alone(lone_node):
    node, pod = lone_node, lone_node.running_pod()
    pool = {"resourceName": "hca", "rdmaHcaMax": 4, "selectors": {"vendors": ["15b3"]}}
    node.configure({"configList": [pool]})
    runtime = networking.start(node)
    nodes = allocate(node, "rdma/hca", ["0"], pod)
    assert runtime.create_container(sandbox(pod), nodes) == gets()
    assert runtime.create_container(sandbox(node.running_pod()), EVERY_NODE) == {}


def test_a_network_is_refused_until_nri_connects_and_all_else_works(node):
    node.configure(roce_network())
    node.start()
    claim, both = node.claim(RDMA0), {RDMA0, RDMA1}
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), set())
    assert "NRI is not connected" in node.prepare(claim).error
    assert not node.grants()
    node.container(node.claim(IB0))
    node.container(opted_out := node.claim(RDMA0, config=rdma_config(attachNetwork=False)))
    node.unprepare(opted_out)

    runtime = Runtime(node.directory / "nri.sock")
    runtime.accept(synchronize=False)
    assert "NRI is not connected" in node.prepare(claim).error
    runtime.call("Synchronize", b"")
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), both)
    node.container(claim)

    runtime.close()
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), set())
    assert not node.prepare(claim).error  # From now on it is the container that waits.
    Runtime(runtime.path).accept()


def test_bad_calls_get_errors_and_a_bad_stream_gets_a_new_connection(lone_node, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    runtime = networking.start(lone_node, "--mode=device-plugin")
    for method, payload, code in (("UpdateContainer", b"", 12), ("StateChange", b"\xff", 2)):
        with pytest.raises(PluginError) as refusal:
            runtime.call(method, payload)
        assert refusal.value.code == code
    runtime.send_raw(struct.pack(">II", 1, 2**31))
    lone_node.agent.wait_for_log("over ttrpc's limit")
    runtime.accept()
    runtime.run_pod(sandbox(lone_node.running_pod()))
    assert lone_node.agent.http("/healthz")[0] == 200
    # With no `network` in the config, none of that needed pyroute2.
    assert "dra_driver.agent.plugins.nri.plugin" in lone_node.agent.output()
    assert "pyroute2" not in lone_node.agent.output()


def test_claims_that_no_sandbox_could_satisfy_are_refused(node):
    node.host.add_nic("mlx5_3", "0000:6d:00.0", link_layer="Ethernet")
    node.host.add_nic("mlx5_4", "0000:7e:00.0", link_layer="Ethernet", netdev="rdma4")
    (node.host.sys / "class/net/rdma4/bonding").mkdir()
    (node.host.root / "proc/net/route").write_text("rdma1 00000000 0100000A 0003 0 0 0 00000000\n")
    node.configure(roce_network(type="move"))
    runtime = networking.start(node)
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0})
    pods = [node.running_pod(), node.running_pod()]
    for claim, cause in (
        (node.claim(RDMA0, pods=pods), "several pods"),
        (node.claim(RDMA1), "default route"),
        (node.claim("pci-0000-6d-00-0"), "no netdev"),
        (node.claim("pci-0000-7e-00-0"), "bond"),
    ):
        assert cause in node.prepare(claim).error
    assert not node.grants()
    runtime.close()


def test_exclusive_netns_mode_needs_nri(node):
    (node.host.sys / "module/ib_core/parameters/netns_mode").write_text("N\n")
    node.start()
    assert "needs NRI for exclusive RDMA netns mode" in node.prepare(node.claim(IB0)).error
    node.container(node.claim(IB0, adminAccess=True))
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), set())


def test_a_netns_mode_that_a_reload_of_ib_core_has_changed_is_followed(node):
    node.start()
    node.container(node.claim(RDMA0))
    (node.host.sys / "module/ib_core/parameters/netns_mode").write_text("N\n")
    assert "needs NRI for exclusive RDMA netns mode" in node.prepare(node.claim(IB0)).error
