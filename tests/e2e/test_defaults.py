"""The chart with no values but the image, as a new user installs it."""

import json
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dra_driver.demo import binaries
from tests.e2e import driver
from tests.e2e.driver import pod, with_claim, with_resource
from tests.e2e.lab import cache, images

METADATA = "/var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/rdma/nic"
AGENT = "pkill -{} -f 'rdma-dra nod[e]'"
NICS_OF_A_NODE = 2


@pytest.fixture(autouse=True)
def chart(cluster):
    driver.install(cluster)


def network_of(node):
    """Leaves out what a pod's own primary network adds to the host."""
    shows = (
        "-brief address show",
        "-brief link show",
        "route show table all",
        "-6 route show table all",
    )
    commands = [f"ip {show} dev {nic}" for show in shows for nic in ("rdma0", "rdma1")]
    return sorted(node.run("; ".join([*commands, "ip rule"])).splitlines())


def as_job(manifests, **spec):
    *templates, plain = manifests
    plain["spec"]["restartPolicy"] = "Never"
    plain["spec"]["containers"][0]["command"] = ["ibv_devinfo"]
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": plain["metadata"]}
    return [*templates, job | {"spec": {"template": {"spec": plain["spec"]}, **spec}}]


@pytest.mark.parametrize("example", ["two-pods.yaml", "two-pods-extended-resource.yaml"])
def test_the_manuals_verification_passes_and_the_host_gets_its_network_back(lab, example):
    before = [network_of(node) for node in lab.nodes]
    manifest = Path(cache.PROJECT, "deploy/examples", example).read_text()
    lab.apply(manifest.replace("debian:trixie-slim", images.VERBS))
    lab.wait_ready("rdma-server", "rdma-client")
    server = lab.exec("rdma-server", "cat /tmp/address").strip()
    lab.wait_for(lambda: "rdma-ping-2" in lab.exec("rdma-client", f"rping -c -v -C 3 -a {server}"))
    if example == "two-pods.yaml":
        described = json.loads(lab.exec("rdma-server", f"cat {METADATA}/*-metadata.json"))
        assert f"{server}/24" in described["requests"][0]["devices"][0]["networkData"]["ips"]
    lab.kubectl("delete", "pods", "--all")
    lab.wait_for(lambda: [network_of(node) for node in lab.nodes] == before, "the hosts' networks")


def held_by_init(name, node):
    """Its main container starts once /run/pod/go exists, and logs what each of its runs had."""
    manifest = pod(
        name, node, volumes=[{"name": "pod", "emptyDir": {}}], terminationGracePeriodSeconds=0
    )
    (main,) = manifest["spec"]["containers"]
    main["volumeMounts"] = [{"name": "pod", "mountPath": "/run/pod"}]
    wait = "until [ -e /run/pod/go ]; do sleep 1; done"
    manifest["spec"]["initContainers"] = [main | {"name": "init", "command": ["sh", "-c", wait]}]
    note = 'echo "$(ulimit -l) ${NCCL_IB_HCA:+variables} $(ls /sys/class/net | grep -c rdma)"'
    main["command"] = ["sh", "-c", f"{note} >>/run/pod/runs; exec sleep infinity"]
    return manifest


@pytest.mark.parametrize(
    "signal",
    [
        "KILL",
        pytest.param("TERM", marks=pytest.mark.full),
        pytest.param("STOP", marks=pytest.mark.full),
    ],
)
def test_both_apis_share_a_node_and_no_container_starts_without_the_agent(lab, signal):
    node, names = lab.node(1), ("claimed", "legacy")
    lab.apply(
        [*with_claim(held_by_init("claimed", node)), *with_resource(held_by_init("legacy", node))]
    )
    for name in names:
        lab.wait_for(
            lambda name=name: lab.exec(name, "echo up", "init"), f"{name}'s init container"
        )
    flags = " ".join(
        f"/var/lib/kubelet/pods/{lab.get('pod', name)['metadata']['uid']}/volumes/*empty-dir/pod"
        for name in names
    )
    node.run(f"{AGENT.format(signal)}; for each in {flags}; do touch $each/go; done")

    def held_back():
        events = lab.get("events", "--field-selector=reason=Failed")["items"]
        return {event["involvedObject"]["name"] for event in events} == set(names)

    lab.wait_for(held_back, "both containers to be held back")
    print(lab.kubectl("get", "events", "--field-selector=reason=Failed"))
    node.run(f"{AGENT.format('CONT')} || true")
    lab.wait_ready(*names)
    for name in names:
        runs = lab.wait_for(lambda name=name: lab.exec(name, "cat /run/pod/runs"))
        assert runs.splitlines() == ["unlimited variables 1"]
    driver.wait_rolled_out(lab)


@pytest.mark.full
def test_a_job_whose_link_dies_before_its_pod_starts_completes(lab):
    node = lab.node(2)
    evicted = {"type": "DisruptionTarget", "status": "True"}
    ignore = {"action": "Ignore", "onPodConditions": [evicted]}
    job = as_job(with_claim(pod("job", node)), backoffLimit=0, podFailurePolicy={"rules": [ignore]})
    node.run("pkill -STOP -x kubelet")
    try:
        lab.apply(job)
        lab.wait_for(lambda: any(p["spec"].get("nodeName") for p in lab.get("pods")["items"]))
        node.run("ip link set rdma0 down; pkill -CONT -x kubelet")
        lab.kubectl("wait", "--for=condition=Complete", "job/job", "--timeout=230s")
        print(lab.kubectl("get", "events"))
    finally:
        node.run("pkill -CONT -x kubelet; ip link set rdma0 up")


def follow_pods(stream):
    """Returns each bound pod's node, when it was bound and when it ended, and how it lost if so."""
    pods = {}
    for line in stream:
        name, node, phase, reason, disruption = line.rstrip("\n").split(",")
        if node:
            life = pods.setdefault(name, {"node": node, "bound": time.monotonic(), "lost": ""})
            if "ended" not in life and (phase in ("Succeeded", "Failed") or disruption):
                life["ended"] = time.monotonic()
                life["lost"] = disruption or (phase == "Failed" and (reason or phase))
    return pods


@pytest.mark.full
@pytest.mark.timeout(3600, func_only=True)
def test_100_job_pods_over_both_apis_complete_and_none_loses_beside_a_spare_nic(lab):
    fields = "{.metadata.name},{.spec.nodeName},{.status.phase},{.status.reason},"
    disruption = '{.status.conditions[?(@.type=="DisruptionTarget")].reason}{"\\n"}'
    watch = [
        binaries.find("kubectl"),
        "-n",
        lab.namespace,
        "get",
        "pods",
        "-w",
        "-o",
        f"jsonpath={fields}{disruption}",
    ]
    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen(lab.command(*watch), stdout=subprocess.PIPE, text=True) as stream,
    ):
        followed = pool.submit(follow_pods, stream.stdout)
        try:
            for burst in range(10):
                manifests = []
                for n in range(10):
                    manifest = pod(f"job-{burst}-{n}", lab.node(1), nodeSelector={})
                    manifests += as_job((with_resource if n % 2 else with_claim)(manifest))
                lab.apply(manifests)
                wait = ["wait", "--for=condition=Complete", "jobs", "--all", "--timeout=600s"]
                lab.kubectl(*wait, timeout=660)
        finally:
            stream.terminate()
    pods = followed.result()
    winners = [life for life in pods.values() if not life["lost"]]
    losers = {name: life for name, life in pods.items() if life["lost"]}
    print(len(winners), "completed. Not:", Counter(each["lost"] for each in losers.values()))
    assert len(winners) == 100

    def had_a_spare(loser):
        """A finished pod's NIC is held for up to 10 s more, until the agent has seen it end."""
        near = (w for w in winners if w["node"] == loser["node"] and w["bound"] < loser["ended"])
        return sum(w["ended"] + 10 > loser["bound"] for w in near) < NICS_OF_A_NODE

    assert not {name: life for name, life in losers.items() if had_a_spare(life)}
