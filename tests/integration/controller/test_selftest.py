"""`kubectl rdma selftest` with real agents and a real scheduler. No pod can start here.

tests/e2e/test_selftest.py has the pods that do.
"""

import json
import signal
import threading

import pytest

from dra_driver.demo import objects
from dra_driver.kube import fields
from dra_driver.kube.client import CLAIMS, EVENTS, NODES, PODS
from tests.support.cluster import NAMESPACES
from tests.support.node import IB0, RDMA0, RDMA1, ROCE_RESOURCE
from tests.support.plugin import Plugin
from tests.support.waiting import eventually

IMAGE = "registry.acme.example/rdma-dra:7"
OURS = "app.kubernetes.io/name=rdma-dra-selftest"


class Pair:
    """Two nodes with agents' pods. A thread ends deleted pods, as their kubelets would."""

    def __init__(self, nodes):
        self.nodes, self.names = nodes, [node.name for node in nodes]
        self.client, self.namespace = nodes[0].client, nodes[0].namespace
        self.seen = {}  # Each pod of the test, as it last was.
        self.warning = ""  # Each pod gets this Event.
        self.stop = threading.Event()

    def left(self):
        kinds = (PODS, CLAIMS)
        return [i for k in kinds for i in self.client.list(k, self.namespace, labelSelector=OURS)]

    def act_as_kubelets(self):
        while not self.stop.wait(0.1):
            for pod in self.client.list(PODS, self.namespace, labelSelector=OURS):
                ref = fields.ref(pod)
                if self.warning and ref.name not in self.seen:
                    about = {"namespace": ref.namespace, "name": ref.name}
                    event = {"metadata": about, "involvedObject": about | {"uid": ref.uid}}
                    self.client.create(EVENTS, event | {"type": "Warning", "message": self.warning})
                self.seen[ref.name] = pod
                if pod["metadata"].get("deletionGracePeriodSeconds"):
                    self.nodes[0].delete_pod(ref)


@pytest.fixture
def mode():
    """The mode in the agents' pods. No kubelet reports their extended resources here."""
    return "dra"


@pytest.fixture
def pair(cluster, make_node, mode):
    pair = Pair([make_node(cluster), make_node(cluster)])
    labels = {"app.kubernetes.io/name": "rdma-dra", "app.kubernetes.io/component": "node"}
    for node in pair.nodes:
        node.start(ready=False)
        spec = {"imagePullSecrets": [{"name": "acme"}], "tolerations": [{"operator": "Exists"}]}
        pod = objects.pod(node.namespace, "agent", nodeName=node.name, **spec)
        pod["metadata"]["labels"], pod["spec"]["containers"][0]["image"] = labels, IMAGE
        pod["spec"]["containers"][0]["env"] = [{"name": "RDMA_DRA_MODE", "value": mode}]
        pair.client.replace(
            PODS, pair.client.create(PODS, pod) | {"status": {"phase": "Running"}}, "status"
        )
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    pair.client.merge(NAMESPACES, {"metadata": {"name": pair.namespace, "labels": restricted}})
    eventually(lambda: all(len(node.schedulable()) == 3 for node in pair.nodes))
    thread = threading.Thread(target=pair.act_as_kubelets)
    thread.start()
    yield pair
    pair.stop.set()
    thread.join()


def failing(plugin, pair, *flags):
    """Returns the steps of a self-test that fails, after a check of what its report gives away."""
    output = plugin.report("selftest", *pair.names, "-o", "json", *flags, exits=1)
    assert not [secret for secret in (*pair.names, "acme", "10.1.2.3") if secret in output]
    assert not pair.left()
    return {step["name"]: step for step in json.loads(output)["steps"]}


def test_pods_that_stay_pending_are_explained_and_deleted(pair, plugin):
    pair.warning = f"cannot prepare on {pair.names[0]}: 10.1.2.3 is held by acme/trainer"
    steps = failing(plugin, pair, "--timeout=6")
    assert "is still Pending after 6 s" in steps["claim"]["message"]
    assert "Its last warning is: cannot prepare on node A" in steps["claim"]["message"]
    assert steps["claim, clean-up"]["result"] == "pass"
    assert steps["extended resource"]["result"] == "skip"
    assert sorted(pod["spec"]["nodeName"] for pod in pair.seen.values()) == sorted(pair.names)
    for spec in (pod["spec"] for pod in pair.seen.values()):
        assert spec["containers"][0]["image"] == IMAGE
        assert spec["imagePullSecrets"] == [{"name": "acme"}]
        assert {"operator": "Exists"} in spec["tolerations"]


def test_an_extended_resource_is_asked_for_once_for_each_free_rail(pair, plugin):
    for name in pair.names:
        room = {ROCE_RESOURCE: "2", "pods": "1"}  # The agent's pod takes the only place.
        status = {"capacity": room, "allocatable": room}
        pair.client.merge(NODES, {"metadata": {"name": name}, "status": status}, "status")
    message = failing(plugin, pair, "--timeout=4")["extended resource"]["message"]
    assert "The scheduler says" in message and "Too many pods" in message
    limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in pair.seen.values()]
    assert [each[ROCE_RESOURCE] for each in limits if ROCE_RESOURCE in each] == ["2", "2"]


@pytest.mark.parametrize("mode", ["both"])
def test_a_resource_that_the_kubelet_has_yet_to_report_is_waited_for_and_not_skipped(pair, plugin):
    step = failing(plugin, pair, "--timeout=4")["extended resource"]
    assert step["result"] == "fail" and "is still Pending" in step["message"]


def test_a_signal_leaves_nothing_behind(pair, plugin):
    for number in (signal.SIGINT, signal.SIGTERM):
        # A shell's background job ignores SIGINT, and the command would inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with plugin.start("selftest", *pair.names) as process:
            signal.signal(signal.SIGINT, before)
            process.wait_until(lambda: len(pair.left()) == 4)
            process.send_signal(number)
            assert process.wait() == 128 + number
        eventually(lambda: not pair.left())


def test_busy_and_withheld_nics_start_no_pod(pair, plugin):
    one, two = pair.nodes
    two.claim(IB0, RDMA0, RDMA1)
    steps = failing(plugin, pair)
    assert steps["rail 0"]["message"] == "the NIC of node B is busy, with 1 holder"
    assert steps["nodes"]["message"] == "no rail is free on both nodes"

    one.host.nics["mlx5_1"].set_state("DOWN")
    eventually(lambda: RDMA0 not in one.schedulable())
    text = plugin.report("selftest", *pair.names, exits=1)
    [line] = [line for line in text.splitlines() if line.startswith("fail")]
    assert line.endswith("the NIC of node A is withheld, for the reason LinkDown")
    assert "mlx5_core" in text and one.name not in text and not pair.seen

    assert "two different" in plugin("selftest", one.name, one.name, exits=2)
    assert f'Did you mean "{two.name}"' in plugin("selftest", one.name, two.name + "x", exits=2)


def test_a_user_who_could_not_clean_up_creates_nothing(cluster, pair, tmp_path):
    kubectl, name = cluster.plane.kubectl, pair.namespace
    kinds = "pods,nodes,resourceslices,resourceclaims,deviceclasses,rdmanodes"
    kubectl("create", "clusterrole", name, "--verb=get,list,create", f"--resource={kinds}")
    account = f"--serviceaccount={name}:default"
    kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", account)
    token = kubectl("create", "token", "default", "-n", name).strip()
    plugin = Plugin(cluster.plane.write_kubeconfig(tmp_path / "kubeconfig", token), tmp_path)
    [step] = failing(plugin, pair).values()
    assert step["message"] == "you may not delete pods" and "selftest needs" in step["cure"]
    assert not pair.seen
