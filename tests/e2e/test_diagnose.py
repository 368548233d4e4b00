"""`kubectl rdma diagnose` and recovery, for real Jobs on two of three nodes and default values."""

import json
import time
from contextlib import contextmanager

import pytest
import yaml

from dra_driver.kube.evict_after import ANNOTATION
from tests.e2e import driver
from tests.e2e.fabric import BESIDE, black_hole, nics, wait_sound, wait_withheld
from tests.e2e.lab import cache, images
from tests.e2e.lab.cluster import CommandError
from tests.e2e.test_health import events

EXAMPLE = cache.PROJECT / "deploy/examples/nccl-two-nodes.yaml"
JOB, RAIL = "nccl", "rdma0"
CALM_SECONDS = 30  # Three times the example's `evict-after`.
# The lab has no DNS, so rank 1 tries each address of the rail until it finds rank 0. The delay
# holds the two to some 20 round trips a second, and leaves the emulated CPUs to the agents.
RANK = """
trap exit TERM
tc qdisc add dev rdma0 root netem delay 25ms
gid=$(cd /sys/class/infiniband/rxe0/ports/1/gids; grep -ls ffff:0a4e ?)
if [ $JOB_COMPLETION_INDEX = 0 ]; then
  {serve} & echo $! >/tmp/pid
else
  while :; do for n in 1 2 3; do peer=10.78.0.$n; {call}; done; sleep 1; done &
fi
sleep infinity & wait
"""
# Each side waits for the other, as in a collective. The retries last for minutes, so that a fault
# hangs the job as it hangs NCCL, and the traffic goes on once the fault has passed.
PING_PONG = "ib_send_lat --events -F -x $gid -u 22 -s 64 -n 100000"
OVER_RDMA = RANK.format(serve=PING_PONG, call=f"{PING_PONG} $peer")


def start(lab, script, *, annotated=False):
    """Runs the example's Job, with its rail and its restart policy, and without its GPUs."""
    driver.install(lab)
    if lab.size > 2:  # An earlier test may have left a NIC withheld.
        wait_sound(lab)
    template, _, job = yaml.safe_load_all(EXAMPLE.read_text())
    [nic] = [r for r in template["spec"]["spec"]["devices"]["requests"] if r["name"] == "nic"]
    template["spec"]["spec"]["devices"] = {"requests": [nic]}
    pod = job["spec"]["template"]
    if not annotated:
        del pod["metadata"]["annotations"][ANNOTATION]
    pod["spec"] |= {"automountServiceAccountToken": False, "volumes": []}
    pod["spec"]["containers"][0] |= {
        "image": images.VERBS,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},  # for the delay
        "volumeMounts": [],
    }
    lab.apply([template, job])
    return lab.wait_for(lambda: ranks(lab), "both ranks to run")


def ranks(lab):
    """Returns the pod and the node of each rank, once both run."""
    found = sorted(
        (each["metadata"]["name"], each["spec"]["nodeName"])
        for each in lab.get("pods", "--field-selector=status.phase=Running")["items"]
        if "deletionTimestamp" not in each["metadata"]
    )
    assert len(found) == 2, found
    return [(name, lab.node(node)) for name, node in found]


def is_moving(lab, pod):
    """Asks iproute2, and not the driver, whether the pod's connection has received anything."""
    show = "rdma -j resource show qp link rxe0/1 type RC"
    dumps = lab.exec(pod, f"{show}; sleep 1; echo ---; {show}").split("---")
    before, after = ({qp["lqpn"]: qp["rq-psn"] for qp in json.loads(dump)} for dump in dumps)
    return any(before.get(number, now) != now for number, now in after.items())


def wait_moving(lab, pod):
    lab.wait_for(lambda: is_moving(lab, pod), f"traffic in {pod}")


def wait_probed(lab):
    """A NIC is not probed for a moment after it has moved into its pod."""
    wait_sound(lab)
    lab.wait_for(lambda: all(nic["neighbour"] for nic in nics(lab).values()), "every switch port")


def diagnose(lab):
    """Returns the exit status, the first sentence and the table below it."""
    started = time.monotonic()
    try:
        status, output = 0, driver.plugin(lab, "diagnose", f"job/{JOB}", "-n", lab.namespace)
    except CommandError as error:
        status, output = error.status, error.output
    print(f"diagnose exited with {status} after {time.monotonic() - started:.1f} s:\n{output}")
    sentence, _, rest = output.partition("\n\n")
    return status, " ".join(sentence.split()), rest


def assert_blamed(lab, pod, node, reason):
    status, sentence, _ = diagnose(lab)
    assert status == 1 and sentence.startswith(f"The network is at fault: {pod} holds")
    for words in (f"{node.name}/{RAIL}", f"leaf-{RAIL} port {RAIL}-{node.number}", reason):
        assert words in sentence


@contextmanager
def stopped(lab, pod):
    lab.exec(pod, "kill -STOP $(cat /tmp/pid)")
    try:
        yield
    finally:
        lab.exec(pod, "kill -CONT $(cat /tmp/pid)")


@contextmanager
def dead_link(node):
    node.run(BESIDE.format(RAIL, f"ip link set {RAIL} down"))
    try:
        yield "LinkDown"
    finally:
        node.run(BESIDE.format(RAIL, f"ip link set {RAIL} up"))


@pytest.fixture(scope="class")
def started(fabric_class_lab):
    return start(fabric_class_lab, OVER_RDMA)


class TestOneJob:
    @pytest.fixture
    def lab(self, fabric_class_lab, started):
        wait_moving(fabric_class_lab, started[0][0])
        wait_probed(fabric_class_lab)
        return fabric_class_lab

    def test_it_is_healthy_then_has_a_stopped_rank_and_then_a_black_hole(self, lab, started):
        (first, _), (second, node) = started
        status, sentence, _ = diagnose(lab)
        assert status == 0 and sentence.startswith("Look elsewhere: no connection has failed")
        assert "traffic is moving on 2 of 2 ranks" in sentence

        with stopped(lab, first):
            status, sentence, _ = diagnose(lab)
        assert status == 0 and sentence.startswith("Look elsewhere: a process is stopped")
        assert first in sentence and second not in sentence and "no traffic is moving" in sentence

        with black_hole(lab, node, RAIL) as reason:
            wait_withheld(lab, node, RAIL, reason)
            assert_blamed(lab, second, node, reason)

        def left_over():
            parts = (i[part] for i in lab.get("rdmanodes")["items"] for part in ("spec", "status"))
            return [each["inspections"] for each in parts if each.get("inspections")]

        lab.wait_for(lambda: not left_over(), "the requests and their answers to go")

    @pytest.mark.full
    def test_without_the_annotation_it_is_told_of_a_black_hole_and_left_alone(self, lab, started):
        pod, node = started[0]
        with black_hole(lab, node, RAIL) as reason:
            assert not is_moving(lab, pod)
            diagnose(lab)  # Shows what is said before witnesses have confirmed the fault.
            wait_withheld(lab, node, RAIL, reason)
            lab.wait_for(lambda: f"{RAIL}-{node.number}" in events(lab, JOB), "an Event on the Job")
            deadline = time.monotonic() + CALM_SECONDS
            while time.monotonic() < deadline:
                assert ranks(lab) == started
                time.sleep(2)

    @pytest.mark.full
    def test_it_has_a_dead_link(self, lab, started):
        pod, node = started[1]
        with dead_link(node) as reason:
            wait_withheld(lab, node, RAIL, reason)
            assert_blamed(lab, pod, node, reason)


@pytest.mark.full
def test_an_annotated_job_leaves_a_black_hole_and_moves_traffic_again(fabric_lab):
    lab = fabric_lab
    before = (first, _), (_, holed) = start(lab, OVER_RDMA, annotated=True)
    wait_moving(lab, first)
    wait_probed(lab)

    def replaced():
        now = ranks(lab)
        return not dict(now).keys() & dict(before).keys() and now

    with black_hole(lab, holed, RAIL):
        started = time.monotonic()
        after = lab.wait_for(replaced, "both ranks to be replaced")
        print(f"both ranks run again after {time.monotonic() - started:.1f} s")
        wait_moving(lab, after[0][0])
        print(f"traffic moves again after {time.monotonic() - started:.1f} s")
        print(lab.kubectl("get", "events", "--sort-by=.metadata.creationTimestamp"))
        assert holed not in dict(after).values()
        assert [driver.verbs_devices(lab, pod) for pod, _ in after] == [["rxe0"]] * 2
        assert not lab.get("job", JOB)["status"].get("failed")
        status, sentence, _ = diagnose(lab)
        assert status == 0 and "traffic is moving on 2 of 2 ranks" in sentence
    wait_sound(lab)


@pytest.mark.full
def test_on_a_shared_nic_only_host_pid_tells_whose_each_queue_pair_is(fabric_lab):
    lab, names = fabric_lab, ("one", "other")
    config = {"groups": [{"name": "roce", "shares": 2, "network": {"type": "none"}}]}
    driver.install(lab, config=config)
    lab.apply([o for n in names for o in driver.with_claim(driver.pod(n, lab.node(1)), RAIL)])
    lab.wait_ready(*names)
    for name in names:
        driver.open_queue_pair(lab, name)
    both = driver.inspected(lab, "one")
    assert both["opened"] and not both["attributed"] and len(both["queuePairs"]) == 2, both

    driver.install(lab, config=config, node={"hostPID": True})
    uses = [driver.inspected(lab, name) for name in names]
    assert [(use["attributed"], len(use["queuePairs"])) for use in uses] == [(True, 1)] * 2, uses
    assert sorted((use["queuePairs"][0] for use in uses), key=str) == sorted(
        both["queuePairs"], key=str
    )
