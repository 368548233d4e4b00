"""The real agent and real netdevs, between a stand-in kubelet and a stand-in runtime."""

import fcntl
import shutil
from dataclasses import replace

import pytest

from dra_driver.agent.ledger import format as grant_format
from dra_driver.demo import hosts
from tests.integration.namespaced.namespaces import delivers
from tests.support import networking
from tests.support.networking import addresses, new_prefix, rdma_config, roce_network, sandbox
from tests.support.node import RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.nri_runtime import PluginError
from tests.support.waiting import becomes, eventually

NICS = ("rdma0", "rdma1")


@pytest.fixture
def node(node, host_netns):
    hosts.link(node.host.root / "proc/1/ns/net", host_netns.path)
    return node


def run_claimed(node, runtime, netns, *devices, **options):
    pod = node.running_pod()
    claim = node.claim(*devices, pods=[pod], **options)
    nodes = node.container(claim)[0]
    runtime.run_pod(box := sandbox(pod, netns.path if netns else ""))
    runtime.create_container(box, nodes)
    return claim, box


def allocate(node, unit):
    eventually(lambda: unit in (node.healthy_units(ROCE_RESOURCE) or ()))
    node.kubelet.allocate(ROCE_RESOURCE, [unit], pod := node.running_pod(ROCE_RESOURCE))
    return pod


def bare(texts):
    return {text.partition("/")[0] for text in texts}


def test_pods_of_both_apis_reach_each_other_and_leave_nothing(node, host_netns, new_netns):
    prefix, one, two, three = new_prefix(), new_netns(), new_netns(), new_netns()
    network = {"gateway": f"{prefix}.1", "routes": ["10.200.0.0/16"], "mtu": 1400}
    node.configure(roce_network(subnet=f"{prefix}.0/29", **network))
    runtime = networking.start(node)
    claim, box = run_claimed(node, runtime, one, RDMA0, config=rdma_config(interfaceName="net1"))
    pod = allocate(node, RDMA1)
    runtime.run_pod(unit_box := sandbox(pod, two.path))

    [source], [destination] = one.addresses("net1"), two.addresses("rdma1")
    assert bare([source, destination]) == addresses(node)
    assert delivers(one, source, two, destination)
    assert one.link("net1")["mtu"] == 1400
    assert two.show("route get 10.200.0.1")[0]["gateway"] == f"{prefix}.1"

    # The kubelet hands the unit straight on, and the new pod waits for the old one's sandbox.
    successor = allocate(node, RDMA1)
    with pytest.raises(PluginError, match=f"pod {pod} still has it"):
        runtime.run_pod(sandbox(successor, three.path))
    runtime.stop_pod(unit_box)
    runtime.run_pod(last_box := sandbox(successor, three.path))
    becomes(lambda: addresses(node), bare([source, *three.addresses("rdma1")]))

    for each in (box, last_box):
        runtime.stop_pod(each)
    assert not one.names() | two.names() | three.names()
    assert not node.unprepare(claim).error
    becomes(lambda: len(addresses(node)), 1)
    assert host_netns.names() == {"rdma0", "rdma1"}


def test_a_networked_claim_is_in_one_sandbox_at_a_time(node, new_netns):
    node.configure(roce_network(subnet=f"{new_prefix()}.0/24"))
    runtime, first, second, third = networking.start(node), new_netns(), new_netns(), new_netns()
    claim, box = run_claimed(node, runtime, first, RDMA0, RDMA1)
    before = first.addresses("rdma0"), first.addresses("rdma1")

    # The kubelet does not prepare a claim again for its second pod.
    rival = node.running_pod()
    node.kubelet.listed_claims += [(rival, "main", claim)]
    runtime.run_pod(rival_box := sandbox(rival, second.path))
    with pytest.raises(PluginError, match="several pods"):
        runtime.create_container(rival_box, node.container(claim)[0])

    # A pod's new sandbox takes over, even if the runtime never said that the old one stopped.
    box.id, box.linux.namespaces[1].path = "again", third.path
    runtime.run_pod(box)
    assert (third.addresses("rdma0"), third.addresses("rdma1")) == before
    assert not first.names() | second.names()


def test_a_host_network_pod_is_left_alone(node, host_netns):
    node.configure(roce_network(type="move", subnet=f"{new_prefix()}.0/24"))
    runtime, before = networking.start(node), [host_netns.state(name) for name in NICS]
    run_claimed(node, runtime, None, RDMA0)
    run_claimed(node, runtime, host_netns, RDMA1)  # as a runtime that names the namespace does
    assert [host_netns.state(name) for name in NICS] == before
    becomes(lambda: addresses(node), set())


def test_synchronize_repairs_what_happened_while_the_agent_was_away(node, new_netns):
    node.configure(roce_network(shares=3, subnet=f"{new_prefix()}.0/24"))
    runtime, (ended, damaged, missed) = networking.start(node), (new_netns() for _ in range(3))
    _, ended_box = run_claimed(node, runtime, ended, f"{RDMA0}-s0")
    run_claimed(node, runtime, damaged, f"{RDMA0}-s1")
    address, pod = damaged.addresses("rdma0"), allocate(node, f"{RDMA0}-s2")

    node.agent.kill()
    del runtime.pods[ended_box.id]
    damaged.ip("link del dev rdma0")
    runtime.pods["missed"] = sandbox(pod, missed.path)
    networking.start(node, runtime=runtime)
    assert not ended.names()
    assert damaged.addresses("rdma0") == address
    assert delivers(missed, missed.addresses("rdma0")[0], damaged, address[0])


def test_a_pod_groups_pod_gets_its_interface_and_has_it_repaired(node, new_netns):
    node.configure(roce_network(subnet=f"{new_prefix()}.0/24"))
    runtime, netns, pod = networking.start(node), new_netns(), node.running_pod()
    nodes = node.container(claim := node.reserve_for_group(node.claim(RDMA0)))[0]
    node.kubelet.listed_claims += [(pod, "main", claim)]
    runtime.run_pod(box := sandbox(pod, netns.path))
    runtime.create_container(box, nodes)
    assert (address := netns.addresses("rdma0"))

    node.agent.kill()
    netns.ip("link del dev rdma0")
    networking.start(node, runtime=runtime)
    assert netns.addresses("rdma0") == address


def test_a_stop_succeeds_although_the_kernel_has_not_returned_the_nic(node, host_netns, new_netns):
    """CRI-O removes the namespace first, and fails the stop if a plugin does."""
    node.configure(roce_network(type="move"))
    runtime, netns, limbo = networking.start(node), new_netns(), new_netns()
    _, box = run_claimed(node, runtime, netns, RDMA0)
    node.agent.kill()
    # Only hardware is awaited, since a veth dies with its namespace.
    (path,) = node.ledger.glob("*.json")
    grant = grant_format.decode(path.read_bytes())
    (granted,) = grant.holdings
    attachment = replace(granted.attachment, saved=replace(granted.attachment.saved, kind=""))
    holdings = (replace(granted, attachment=attachment),)
    path.write_bytes(grant_format.encode(replace(grant, holdings=holdings)))
    networking.start(node, runtime=runtime)

    netns.ip(f"link set dev rdma0 netns {limbo.path}")
    netns.destroy()
    runtime.stop_pod(box)
    node.agent.wait_for_log("waiting for the kernel to give")
    limbo.ip(f"link set dev rdma0 netns {host_netns.path}")
    node.agent.wait_for_log(": took ")


def test_a_failed_attach_blocks_the_pod_and_leaves_nothing_in_it(node, host_netns, new_netns):
    node.configure(roce_network(mtu=9000))
    runtime, netns, pod = networking.start(node), new_netns(), node.running_pod()
    node.container(node.claim(RDMA0, pods=[pod]))
    runtime.pods["missed"] = box = sandbox(pod, netns.path)
    runtime.accept()
    with pytest.raises(PluginError, match="MTU 9000"):
        runtime.create_container(box, [], name="sidecar")
    becomes(netns.names, set())
    host_netns.ip("link set dev rdma0 mtu 9000")
    assert runtime.create_container(box, [], name="sidecar") == {}
    assert netns.link("rdma0")["mtu"] == 9000


def test_a_slow_attach_keeps_its_sandbox_and_holds_the_containers_back(node, new_netns):
    node.configure(roce_network())
    runtime, netns, pod = networking.start(node), new_netns(), node.running_pod()
    node.container(node.claim(RDMA0, pods=[pod]))
    with (node.ledger.parent / "serialize.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as a stalled disk would hold it
        runtime.run_pod(box := sandbox(pod, netns.path), timeout=4)
        with pytest.raises(PluginError, match="taking a while"):
            runtime.create_container(box, [], timeout=0.2)
    runtime.create_container(box, [])
    assert netns.names() == {"rdma0"}


@pytest.mark.parametrize("ending", ["stop", "unprepare", "agent down"])
def test_a_moved_netdev_stays_published_and_returns_as_it_was(node, host_netns, new_netns, ending):
    host_netns.ip(
        "link set dev rdma0 mtu 1400",
        "address add 10.1.0.5/24 dev rdma0",
        "route add 10.2.0.0/16 via 10.1.0.1",
    )
    before, netns = host_netns.state("rdma0"), new_netns()
    node.configure(roce_network(type="move"))
    runtime = networking.start(node)
    claim, box = run_claimed(node, runtime, netns, RDMA0, config=rdma_config(interfaceName="net1"))
    assert (host_netns.names(), netns.addresses("net1")) == ({"rdma1"}, ["10.1.0.5/24"])
    assert netns.show("route get 10.2.0.1")[0]["gateway"] == "10.1.0.1"

    if ending == "stop":
        runtime.stop_pod(box)
    elif ending == "unprepare":
        assert not node.unprepare(claim).error
    else:
        node.agent.kill()
        shutil.rmtree(node.host.nics["mlx5_1"].parent / "net")
        node.wipe_slices()
        networking.start(node, runtime=runtime)
        assert node.devices()[RDMA0]["attributes"]["ifName"] == {"string": "rdma0"}
        node.agent.kill()
        runtime.close()
        # A veth would die with the namespace. This is what the kernel does with hardware.
        netns.ip(f"link set dev net1 netns {host_netns.path}")
        netns.destroy()
        node.start(ready=False)
        node.agent.wait_for_log("back from pod")
    assert host_netns.state("rdma0") == before


def test_a_shared_plugin_pool_sets_its_own_links_up_at_start(node, host_netns):
    for name in NICS:
        host_netns.ip(f"link set dev {name} down")
        hosts.write(node.host.sys / "class/net" / name, {"flags": "0x1002"})
    node.configure({"configList": [{"resourceName": "a", "rdmaHcaMax": 9, "devices": ["rdma0"]}]})
    node.start().wait_for_log("set rdma0 up")
    assert ["UP" in host_netns.link(name)["flags"] for name in NICS] == [True, False]


def test_an_interface_that_a_reload_took_returns_and_is_not_ready_meanwhile(
    node, host_netns, new_netns, switch
):
    node.configure(roce_network(subnet=f"{new_prefix()}.0/24"))
    runtime, netns = networking.start(node), new_netns()
    claim, _ = run_claimed(node, runtime, netns, RDMA0)
    before = netns.addresses("rdma0")
    host_netns.ip("link del rdma0")
    becomes(lambda: node.ready(claim), [("False", "Replaced")])
    assert "interfaceName" not in node.device_status(claim)[0]["networkData"]
    host_netns.ip(f"link add name rdma0 up type veth peer name again netns {switch.path}")
    becomes(lambda: node.ready(claim), [("True", "DeviceHealthy")])
    assert netns.addresses("rdma0") == before
    assert (
        node.device_status(claim)[0]["networkData"]["hardwareAddress"]
        == netns.link("rdma0")["address"]
    )


@pytest.mark.parametrize(("prefix", "length"), [("10.81.0.", 24), ("fd81::", 64)])
def test_an_address_that_another_machine_has_is_not_given(node, switch, new_netns, prefix, length):
    machine, first = new_netns(), f"{prefix}8"
    machine.add_nic("eth0", switch)
    machine.ip(f"address add {first}/{length} dev eth0{' nodad' * (length == 64)}")
    subnet = f"{prefix}0/{length}"
    node.configure(roce_network(subnet=subnet, rangeStart=first, rangeEnd=f"{prefix}9"))
    runtime, pod = networking.start(node), new_netns()
    run_claimed(node, runtime, pod, RDMA0)
    assert pod.addresses("rdma0") == [f"{prefix}9/{length}"]
    # If the first claim has skipped an address, that stays reserved until a loop releases it.
    becomes(lambda: addresses(node), {f"{prefix}9"})
    assert machine.link("eth0")["address"] in node.prepare(node.claim(RDMA1)).error
    becomes(lambda: addresses(node), {f"{prefix}9"})
