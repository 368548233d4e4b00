"""Extended resources, alone and beside claims."""

import json

import grpc
import pytest

from dra_driver.demo import objects
from dra_driver.kube.client import PODS
from dra_driver.rpc import device_plugin_pb2 as pb
from dra_driver.rpc import sockets
from tests.support.node import IB0, IB_RESOURCE, RDMA0, RDMA1, ROCE_RESOURCE, node_config
from tests.support.waiting import becomes, eventually, stays

ALONE = "--mode=device-plugin"
POOL = "rdma/hca_shared_devices_a"


def pool_config(**selectors):
    pool = {"resourceName": "hca_shared_devices_a", "rdmaHcaMax": 3, "selectors": selectors}
    return {"periodicUpdateInterval": 300, "configList": [pool]}


def names(reply):
    return [spec.host_path.rpartition("/")[2] for spec in reply.devices]


def test_with_no_config_and_no_api_server_it_serves_both_resources(lone_node):
    node = lone_node
    node.start(ALONE)
    becomes(lambda: node.healthy_units(IB_RESOURCE), {IB0})
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})
    assert [n.ID for n in node.kubelet.units[ROCE_RESOURCE][RDMA1].topology.nodes] == [1]

    reply = node.kubelet.allocate(ROCE_RESOURCE, [RDMA0, RDMA1])
    assert names(reply) == ["uverbs1", "rdma_cm", "uverbs2"]
    assert all(spec.host_path == spec.container_path for spec in reply.devices)
    assert reply.envs["RDMA_DEVICE_PCI_0000_5C_00_0"] == "mlx5_2:1"
    assert node.kubelet.allocate(ROCE_RESOURCE, [RDMA0, RDMA1]) == reply


def test_an_unknown_unit_is_refused_and_nothing_is_granted(lone_node):
    lone_node.start(ALONE)
    with pytest.raises(grpc.RpcError, match=f"{IB0} is not a unit of {ROCE_RESOURCE}"):
        lone_node.kubelet.allocate(ROCE_RESOURCE, [RDMA0, IB0])
    assert not lone_node.grants()


def test_it_registers_again_after_every_kubelet_restart(node):
    node.start()
    for _ in range(4):
        node.restart_kubelet()
        becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})
        becomes(lambda: len(node.devices()), 3)
        eventually(lambda: node.kubelet.drivers)


def test_it_is_not_ready_without_a_kubelet_and_names_the_path(lone_node):
    lone_node.kubelet.stop()
    agent = lone_node.start(ALONE, ready=False)
    path = lone_node.kubelet.paths.device_plugins / "kubelet.sock"
    agent.wait_for_log(f"{path} does not exist")
    assert agent.http("/readyz")[0] == 503
    lone_node.kubelet.start()
    agent.wait_ready()


def test_open_streams_do_not_starve_other_calls(lone_node):
    lone_node.start(ALONE)
    (path,) = lone_node.kubelet.paths.device_plugins.glob("rdma-ib0-*.sock")
    with sockets.channel(path) as channel:
        watch = sockets.stub(
            channel, pb.DESCRIPTOR.services_by_name["DevicePlugin"], "ListAndWatch"
        )
        streams = [watch(pb.Empty()) for _ in range(100)]
        assert all(next(stream).devices[0].ID == IB0 for stream in streams)
        assert lone_node.kubelet.allocate(IB_RESOURCE, [IB0]).devices


def test_preferred_units_of_shared_nics_are_on_distinct_nics(lone_node):
    lone_node.configure(node_config({"name": "all", "shares": 4, "resourceName": ROCE_RESOURCE}))
    lone_node.start(ALONE)
    request = pb.PreferredAllocationRequest()
    units = eventually(lambda: lone_node.healthy_units(ROCE_RESOURCE))
    request.container_requests.add(available_deviceIDs=units, allocation_size=3)
    reply = lone_node.kubelet.call_plugin(ROCE_RESOURCE, "GetPreferredAllocation", request)
    assert sorted(reply.container_responses[0].deviceIDs) == [
        f"{n}-s0" for n in (IB0, RDMA0, RDMA1)
    ]


def test_each_api_withdraws_what_the_other_holds(any_node):
    node = any_node
    node.start()
    claim = node.claim(RDMA0)
    node.container(claim)
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA1})
    with pytest.raises(grpc.RpcError, match=f"held by claim {claim}"):
        node.kubelet.allocate(ROCE_RESOURCE, [RDMA0])

    pod = node.running_pod(ROCE_RESOURCE)
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA1], pod)
    becomes(lambda: list(node.devices()), [IB0, RDMA0])
    rival = node.claim(RDMA1)
    eventually(lambda: f"held by pod {pod} through {ROCE_RESOURCE}" in node.prepare(rival).error)

    node.unprepare(claim)
    becomes(lambda: node.healthy_units(ROCE_RESOURCE), {RDMA0, RDMA1})


def test_a_unit_stays_held_while_any_witness_says_so_and_returns_when_none_does(node):
    extra = [f"pci-0000-7{n}-00-0" for n in range(3)]
    for n in range(3):
        node.host.add_nic(f"mlx5_{3 + n}", f"0000:7{n}:00.0", link_layer="Ethernet")
    node.start()
    kubelet, units = node.kubelet, [RDMA0, RDMA1, *extra]
    init, forced, deleted, finished, stale = pods = [node.running_pod(ROCE_RESOURCE) for _ in units]
    for unit, pod in zip(units, pods, strict=True):
        kubelet.allocate(ROCE_RESOURCE, [unit], pod)
    eventually(lambda: sum(bool(e["holders"][0]["pods"]) for e in node.withheld().values()) == 5)

    kubelet.listed = []  # as for an init container, or after a kubelet restart
    node.delete_pod(forced)  # gone from the API and the checkpoint, but its directory is there
    kubelet.checkpointed = [
        each for each in kubelet.checkpointed if each.pod not in (forced, deleted)
    ]
    kubelet.write_checkpoint()
    for pod in (deleted, stale):
        node.delete_pod(pod)
        kubelet.remove_pod(pod)
    metadata = {"namespace": finished.namespace, "name": finished.name}
    node.client.merge(PODS, {"metadata": metadata, "status": {"phase": "Succeeded"}}, "status")

    becomes(lambda: sorted(node.devices()), [IB0, *extra])
    node.agent.kill()
    node.start()
    stays(lambda: sorted(node.devices()), [IB0, *extra], seconds=2)
    assert f"held by pod {init}" in node.prepare(node.claim(RDMA0)).error
    kubelet.remove_pod(forced)
    becomes(lambda: sorted(node.devices()), [IB0, RDMA1, *extra])


def test_holders_from_before_the_agent_are_adopted_before_the_first_publish(node):
    node.kubelet.record(ROCE_RESOURCE, [RDMA0], node.running_pod(ROCE_RESOURCE))
    node.kubelet.listed = []
    node.start()
    assert list(node.devices()) == [IB0, RDMA1]
    assert node.slices()[0]["spec"]["pool"]["generation"] == 1
    assert node.slices()[0]["metadata"]["generation"] == 1, "it was published before it was held"


def test_a_container_is_refused_when_a_reboot_gave_its_number_to_another_nic(lone_node):
    node = lone_node
    node.start(ALONE)
    node.kubelet.allocate(IB_RESOURCE, [IB0], node.running_pod())
    request = pb.PreStartContainerRequest(devices_ids=[IB0])
    node.kubelet.call_plugin(IB_RESOURCE, "PreStartContainer", request)
    node.agent.kill()
    node.host.nics["mlx5_0"].remove()
    node.host.add_nic("mlx5_0", "0000:1a:00.0", uverbs=7)
    node.start(ALONE)
    with pytest.raises(grpc.RpcError, match=r"uverbs0 when this pod got it, and is now \S+uverbs7"):
        node.kubelet.call_plugin(IB_RESOURCE, "PreStartContainer", request)


def test_a_shared_plugin_config_keeps_its_meaning(lone_node):
    node = lone_node
    config = pool_config(vendors=["15b3"], ifNames=["ib0", "rdma0"])
    config["configList"].append({"resourceName": "none", "rdmaHcaMax": 5, "devices": ["eth9"]})
    node.configure(config)
    node.host.nics["mlx5_0"].set_state("INIT")
    node.start()  # in the default mode, and with no API server, as that plugin runs
    becomes(lambda: node.healthy_units(POOL), {"0", "1", "2"})
    becomes(lambda: node.healthy_units("rdma/none"), set())

    reply = node.kubelet.allocate(POOL, ["2"])
    assert set(names(reply)) == {"uverbs0", "umad0", "issm0", "uverbs1", "umad1", "rdma_cm"}
    assert {spec.permissions for spec in reply.devices} == {"rwm"}
    assert not node.grants()


def test_the_shared_plugins_flags_work_and_its_neighbours_specs_are_left_alone(lone_node):
    node = lone_node
    config = node.directory / "config.json"
    config.write_text(json.dumps(pool_config(linkTypes=["infiniband"])))
    node.kubelet.cdi_directory.mkdir()
    neighbour = node.kubelet.cdi_directory / "nvidia.com-gpu.json"
    neighbour.write_text('{"kind": "nvidia.com/gpu", "devices": []}')
    node.start(
        "-config-file", str(config), "-use-cdi", f"-kubelet-root-dir={node.kubelet.paths.root}"
    )
    reply = node.kubelet.allocate(POOL, ["0"])
    nodes, _ = node.kubelet.container(device.name for device in reply.cdi_devices)
    assert "/dev/infiniband/uverbs0" in nodes
    assert neighbour.exists()


def test_a_node_switches_from_pools_to_groups_without_a_restart(node):
    node.configure(pool_config(ifNames=["ib0"]))
    node.start()
    assert not node.slices()
    node.configure(node_config({"name": "ib", "match": {"ifName": "ib0"}, "resourceName": POOL}))
    becomes(lambda: node.healthy_units(POOL), {IB0})
    becomes(lambda: list(node.devices()), [IB0])
    eventually(lambda: node.kubelet.drivers)


def test_a_pod_with_a_limit_of_zero_keeps_nothing_held(node):
    node.start()
    idle = objects.pod(node.namespace, "idle", nodeName=node.name)
    idle["spec"]["containers"][0]["resources"] = {"limits": {IB_RESOURCE: 0}}
    node.client.create(PODS, idle)
    node.agent.kill()
    node.kubelet.record(IB_RESOURCE, [IB0], pod := node.running_pod(IB_RESOURCE))
    node.start()
    assert IB0 not in node.devices()
    node.delete_pod(pod)
    node.kubelet.remove_pod(pod)
    eventually(lambda: IB0 in node.devices())


def test_dra_mode_takes_an_edit_to_pools_for_a_bad_one(node):
    node.configure(node_config({"name": "all"}))
    agent = node.start("--mode=dra")
    node.configure(pool_config(ifNames=["ib0"]))
    agent.wait_for_log("which --mode dra cannot serve")
    assert len(node.devices()) == 3


def test_device_plugin_mode_frees_the_nic_of_an_earlier_claim_once_its_pod_is_gone(node):
    node.start()
    node.kubelet.add_pod(pod := node.running_pod())
    node.container(node.claim(IB0, pods=[pod]))
    node.agent.stop()
    node.start(ALONE)
    becomes(lambda: node.healthy_units(IB_RESOURCE), set())
    node.kubelet.remove_pod(pod)
    becomes(lambda: node.healthy_units(IB_RESOURCE), {IB0})
