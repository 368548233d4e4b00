"""Late calls, driver reloads, refused writes, hostile tenants and our own lack of means."""

import contextlib
import json
import os
import resource
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from dra_driver.cli.main import main
from dra_driver.demo import objects
from dra_driver.demo.hosts import write
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS, PODS
from dra_driver.model import WITHHELD_ANNOTATION, Ref
from dra_driver.rpc import device_plugin_pb2
from tests.support import hosts, networking
from tests.support.networking import addresses, new_prefix, rdma_config, roce_network, sandbox
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE, node_config
from tests.support.waiting import becomes, eventually, stays

HEALTHY, REPLACED = [("True", "DeviceHealthy")], [("False", "Replaced")]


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


def test_after_a_reload_a_holder_is_replaced_and_what_it_can_open_is_withheld(node):
    runtime, pod = networking.start(node), node.running_pod()
    claim = node.claim(RDMA0, pods=[pod])
    node.kubelet.listed_claims += [(pod, name, claim) for name in ("main", "sidecar")]
    assert node.container(claim)[0][0] == "/dev/infiniband/uverbs1"
    runtime.run_pod(box := sandbox(pod))
    hosts.reload_driver(node.host, {"mlx5_1": 2, "mlx5_2": 1})

    for _ in range(2):  # It lasts through a restart of the agent.
        becomes(lambda: node.ready(claim), REPLACED)
        becomes(lambda: node.withheld().get(RDMA1, {}).get("exactReason"), "Exposed")
        assert (
            "can open it through /dev/infiniband/uverbs1" in node.prepare(node.claim(RDMA1)).error
        )
        becomes(lambda: node.healthy_units(ROCE_RESOURCE), set())
        node.agent.kill()
        networking.start(node, runtime=runtime)

    nodes = node.container(claim)[0]
    runtime.create_container(box, nodes, name="main")
    stays(lambda: (node.ready(claim), RDMA1 in node.schedulable()), (REPLACED, False), 2)
    runtime.create_container(box, nodes, name="sidecar")
    becomes(lambda: node.ready(claim), HEALTHY)
    becomes(lambda: RDMA1 in node.schedulable(), True)


def test_a_holder_is_told_when_another_can_open_its_nic_and_a_reboot_ends_that(node):
    boot = {"proc/sys/kernel/random/boot_id": "first"}
    write(node.host.root, boot)
    node.start()
    node.prepare(claim := node.claim(RDMA1))
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    node.kubelet.allocate(ROCE_RESOURCE, [RDMA0], node.running_pod(ROCE_RESOURCE))
    hosts.reload_driver(node.host, {"mlx5_1": 2, "mlx5_2": 1})
    becomes(lambda: node.ready(claim), REPLACED)
    becomes(lambda: [h.get("reason") for h in node.withheld()[RDMA0]["holders"]], ["Replaced"])
    request = device_plugin_pb2.PreStartContainerRequest(devices_ids=[RDMA0])
    with pytest.raises(Exception, match="would get the wrong NIC"):
        node.kubelet.call_plugin(ROCE_RESOURCE, "PreStartContainer", request)

    node.agent.kill()
    write(node.host.root, dict.fromkeys(boot, "second"))
    node.start()
    assert not node.prepare(claim).error
    becomes(lambda: node.ready(claim), HEALTHY)


def test_a_reload_that_changes_nothing_needs_no_restart_and_a_rename_does(node):
    node.start()
    same, renamed = node.claim(RDMA0), node.claim(RDMA1)
    for claim in (same, renamed):
        node.prepare(claim)
    hosts.reload_driver(node.host, {"mlx5_1": 1, "mlx5_2": 2}, {"mlx5_2": "rocep92s0"})
    becomes(lambda: node.ready(renamed), REPLACED)
    becomes(lambda: node.ready(same), HEALTHY)


def test_a_holder_is_not_healthy_while_its_device_has_no_uverbs_node(node):
    node.start()
    claim = node.claim(RDMA0)
    node.prepare(claim)
    becomes(lambda: node.ready(claim), HEALTHY)
    uverbs = node.host.root / "dev/infiniband/uverbs1"
    uverbs.unlink()
    becomes(lambda: node.ready(claim), [("False", "DeviceGone")])
    uverbs.touch()
    becomes(lambda: node.ready(claim), HEALTHY)


def test_a_dead_link_is_withdrawn_although_a_dry_run_is_refused(alpha_node):
    alpha_node.proxy.fault = lambda request: 403 if "dryRun" in request.path else None
    alpha_node.start()
    alpha_node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: set(alpha_node.devices()), {RDMA0, RDMA1})


def test_a_lasting_refusal_of_the_slice_fails_readiness(node):
    agent = node.start()
    node.proxy.fault = lambda request: 403 if request.method == "PUT" else None
    node.host.nics["mlx5_0"].set_state("DOWN")
    eventually(lambda: "got 403" in agent.http("/readyz")[1])
    assert agent.metric("rdma_dra_writes_current", resource="resourceslices") == 0
    node.proxy.fault = lambda request: None
    agent.wait_ready()
    assert IB0 not in node.schedulable()


def test_no_pod_can_make_the_slice_too_large_to_write(alpha_node):
    node = alpha_node
    node.configure(node_config({"name": "all", "shares": 1000, "resourceName": ROCE_RESOURCE}))
    node.start()
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    manifest = objects.pod(node.namespace, "p" * 253, nodeName=node.name)
    pod = fields.ref(node.client.create(PODS, manifest))
    node.kubelet.allocate(ROCE_RESOURCE, [f"{RDMA0}-s{n}" for n in range(800)], pod)
    becomes(
        lambda: (
            [h.get("units") for h in node.withheld()[RDMA0]["holders"]] if node.withheld() else []
        ),
        [800],
    )
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(lambda: IB0 in node.schedulable(), False)
    assert len(node.slices()[0]["metadata"]["annotations"][WITHHELD_ANNOTATION]) < 10_000


def test_slices_return_at_registration_although_the_watch_is_silent(node):
    node.start()
    watch = eventually(lambda: [h for h in list(node.proxy.watches) if "resourceslices" in h.path])
    watch[0].chunk = lambda data: None
    node.restart_kubelet()
    eventually(node.devices, timeout=45)  # The periodic look would come after 60 s.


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
    becomes(lambda: node.ready(claim), HEALTHY)


def test_a_pf_with_many_vfs_has_one_event_for_one_cause(make_node, cluster):
    def populate(host):
        physical = host.add_nic("pf", "0000:3b:00.0")
        for n in range(64):
            hosts.add_vf(host, f"vf{n}", f"0000:3b:{1 + n // 8:02x}.{n % 8}", physical)

    node = make_node(cluster, populate=populate)
    agent = node.start()
    for state, reason in (("DOWN", "LinkDown"), ("ACTIVE", "DeviceHealthy")):
        agent.send_signal(19)  # SIGSTOP makes the change one event, as a pulled cable is.
        for nic in node.host.nics.values():
            nic.set_state(state)
        agent.send_signal(18)
        becomes(lambda: [e["reason"] for e in cluster.events(node.name)][-1:], [reason])
    assert len(cluster.events(node.name)) <= 4


def test_a_tenants_text_stays_text_and_short(node):
    node.start()
    keys = {"\x1b[2J\nforged \ud83d": 1, **{f"k{n}": 1 for n in range(800)}}
    error = node.prepare(node.claim(RDMA0, config=rdma_config(**keys) * 32)).error
    assert "unknown key" in error
    assert error.isprintable()
    assert len(error) <= 1024
    assert len(node.agent.output()) < 20_000


def test_the_probe_port_answers_through_a_flood_and_keeps_few_threads(lone_node):
    agent = lone_node.start("--mode=device-plugin")
    host, _, port = agent.address.partition(":")
    before = len(os.listdir(f"/proc/{agent.pid}/fd"))  # noqa: PTH208
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            flood = stack.enter_context(socket.create_connection((host, int(port))))
            flood.sendall(b"GET /metrics HTTP/1.1\r\nA: b")
        assert agent.http("/healthz")[0] == 200
        assert len(os.listdir(f"/proc/{agent.pid}/fd")) < before + 70  # noqa: PTH208
        large = stack.enter_context(socket.create_connection((host, int(port))))
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                large.sendall(b"X-Pad: " + b"a" * 60_000 + b"\r\n")


def test_running_out_of_descriptors_withdraws_nothing_and_kills_no_loop(node):
    agent = node.start()
    node.prepare(claim := node.claim(RDMA0))
    becomes(lambda: node.ready(claim), HEALTHY)
    limits = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    agent.wait_for_log("inventory is held up")
    stays(lambda: (len(node.schedulable()), node.ready(claim)), (3, HEALTHY), 4)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, limits)
    agent.wait_ready()
    assert agent.http("/healthz")[0] == 200
    assert not node.cluster.events(node.name)
    node.host.nics["mlx5_0"].set_state("DOWN")
    becomes(node.schedulable, {RDMA0, RDMA1})


def test_a_call_that_lacks_descriptors_names_that_and_logs_no_traceback(node):
    agent = node.start()
    node.prepare(claim := node.claim(RDMA0))
    eventually(lambda: node.healthy_units(ROCE_RESOURCE))
    pod = node.running_pod(ROCE_RESOURCE)
    limits = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    # A write that fails has the next call read the ledger again, which fails elsewhere.
    refusals = [node.unprepare(claim).error for _ in range(2)]
    with pytest.raises(grpc.RpcError) as refusal:
        node.kubelet.allocate(ROCE_RESOURCE, [RDMA1], pod)
    refusals += [refusal.value.details(), node.prepare(claim).error]
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, limits)
    assert all("run short (Too many open files)" in each for each in refusals), refusals
    assert "Traceback" not in agent.output()


def test_the_threads_of_a_burst_end(node):
    agent = node.start()

    def threads():
        return len(list(Path(f"/proc/{agent.pid}/task").iterdir()))

    idle, gate = threads(), threading.Event()
    node.proxy.fault = lambda request: "resourceclaims/" in request.path and gate.wait(5) and None
    with ThreadPoolExecutor(100) as pool:
        calls = [
            pool.submit(node.prepare, Ref(uid=f"u{n}", namespace="n", name="c")) for n in range(100)
        ]
        eventually(lambda: threads() > idle + 50)
        gate.set()
        assert all("does not exist" in call.result().error for call in calls)
    eventually(lambda: threads() < idle + 10)
