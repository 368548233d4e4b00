"""NCCL's transport, Mooncake and NIXL between two pods, with only the agent's variables.

The module's name puts it after test_traffic.py, whose config it shares.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.e2e import consumers, test_traffic
from tests.e2e.driver import pod, with_claim
from tests.e2e.lab import topology
from tests.e2e.lab.cluster import CommandError, Lab
from tests.e2e.test_network import NON_ROOT
from tests.e2e.test_traffic import DSCP

ENDS = ("receiver", "sender")
DEVICES = {netdev: device for device, netdev in topology.RDMA_DEVICES.items()}
# Each has the groups of test_traffic.py that a pod claims a NIC of.
CASES = {
    "shared": ["rail0"],
    "default": ["auto"],
    "ipv6": ["ipvlan"],
    "privileged": ["macvlan"],
    "two-shared-rails": ["rail0", "macvlan"],
    "two-default-rails": ["both", "both"],
}
# The pod's addresses have different slots here, and no prefix covers them without the host's.
UNLIKE_RAILS = ["rail0", "auto"]
_NCCL_GID = re.compile(r"NET/IB: .* IbDev (\d+) Port \d+ qp_num \d+ mtu \d+ GID (\d+) ")
_DOCTORS_GID = re.compile(r"NCCL: GID index (?P<slot>\d+)(, this pod's| is) (?P<address>[^ ,]+)")


class Pair(NamedTuple):
    lab: Lab
    addresses: dict[str, dict[str, str]]  # by pod and netdev

    @property
    def devices(self):
        return [DEVICES[netdev] for netdev in sorted(self.addresses["sender"])]

    def packets(self):
        """What each rail carries if both pods use their own address and the group's class."""
        rails = self.addresses["sender"]
        ends = {rail: [self.addresses[name][rail] for name in ENDS] for rail in rails}
        return {(rail, *ends[rail][::way], DSCP) for rail in rails for way in (1, -1)}


def manifests(name, node, groups, privileged):
    manifest = consumers.with_libraries(pod(name, node, **NON_ROOT))
    claims = {f"{name}-{number}": group for number, group in enumerate(groups)}
    manifest["spec"]["resourceClaims"] = [
        {"name": claim, "resourceClaimTemplateName": claim} for claim in claims
    ]
    manifest["spec"]["containers"][0] |= {
        "resources": {"claims": [{"name": claim} for claim in claims]},
        "securityContext": {"privileged": privileged},
    }
    templates = [
        with_claim(pod(claim, node), class_name=f"rdma-{group}")[0]
        for claim, group in claims.items()
    ]
    return [*templates, manifest]


def addresses(lab, name):
    claims = lab.get("pod", name)["status"]["resourceClaimStatuses"]
    statuses = [lab.get("resourceclaim", each["resourceClaimName"])["status"] for each in claims]
    networks = [status["devices"][0]["networkData"] for status in statuses]
    return {each["interfaceName"]: each["ips"][0].partition("/")[0] for each in networks}


@pytest.fixture(
    scope="module",
    params=[pytest.param(case, marks=[pytest.mark.full] * (case != "shared")) for case in CASES],
)
def pair(request, cluster, new_namespace):
    case = request.param
    groups = UNLIKE_RAILS if case == "unlike-rails" else CASES[case]
    test_traffic.install(cluster)
    cluster.kubectl("label", "nodes", "--all", "--overwrite", f"rail1={groups[-1]}")
    with new_namespace(case) as lab:
        for name, node in zip(ENDS, lab.nodes, strict=True):
            lab.apply(manifests(name, node, groups, privileged=case == "privileged"))
        lab.wait_ready(*ENDS)
        yield Pair(lab, lab.wait_for(lambda: {name: addresses(lab, name) for name in ENDS}))


def doctor(lab, name, prefix=""):
    try:
        output = lab.exec(name, f"{prefix} rdma-dra doctor --in-pod -o json")
    except CommandError as error:
        output = error.output
    return json.JSONDecoder().raw_decode(output)[0]["findings"]


def assert_doctor_predicts(pair, outputs, packets, prefix=""):
    """Returns the doctor's findings in both pods."""
    with ThreadPoolExecutor() as pool:
        receivers, senders = pool.map(lambda name: doctor(pair.lab, name, prefix), ENDS)
    findings = [*receivers, *senders]
    sources = {(DEVICES[netdev], source) for netdev, source, *_ in packets}
    assert predicted(findings, "address") == sources, findings
    # Only the end that connects logs its slot.
    slots = {(pair.devices[int(n)], slot) for n, slot in _NCCL_GID.findall(outputs["sender"])}
    assert slots and predicted(senders, "slot") == slots, senders
    return findings


def predicted(findings, part):
    matches = ((each["subjects"], _DOCTORS_GID.match(each["message"])) for each in findings)
    return {(device, match[part]) for devices, match in matches if match for device in devices}


def test_nccl_uses_the_pods_own_address_and_class_as_the_doctor_predicts(pair):
    with consumers.capture(pair.lab, pair.lab.node(1)) as packets:
        outputs = consumers.run(pair.lab, "nccl", *ENDS)
    assert re.findall(r"checked \d+ bytes over (\w+)", outputs["receiver"]) == pair.devices
    findings = assert_doctor_predicts(pair, outputs, packets)
    assert packets == pair.packets()
    assert not [each for each in findings if each["status"] == "problem"]


@pytest.mark.full
@pytest.mark.parametrize("library", ["mooncake", "nixl"])
def test_an_inference_library_uses_the_pods_own_address_and_class(pair, library):
    with consumers.capture(pair.lab, pair.lab.node(1)) as packets:
        outputs = consumers.run(pair.lab, library, *ENDS)
    assert "round 1: checked" in outputs["receiver"]
    # Either library may leave a rail unused.
    assert packets and packets <= pair.packets()


@pytest.mark.full
@pytest.mark.parametrize("pair", ["shared"], indirect=True)
def test_without_the_variables_nccl_takes_the_hosts_address_as_the_doctor_predicts(pair):
    without = "env -u NCCL_IB_ADDR_RANGE -u NCCL_IB_GID_INDEX -u NCCL_IB_TC"
    with consumers.capture(pair.lab, pair.lab.node(1)) as packets:
        outputs = consumers.run(pair.lab, "nccl", *ENDS, prefix=without)
    assert_doctor_predicts(pair, outputs, packets, without)
    # The second node has had its address changed, so its host's may no longer be the first GID.
    assert pair.lab.node(1).address("rdma0") in {source for _, source, *_ in packets}
    assert {dscp for *_, dscp in packets} == {0}


@pytest.mark.full
@pytest.mark.parametrize("pair", ["shared"], indirect=True)
def test_the_nccl_job_goes_on_until_it_is_stopped(pair):
    lab, job = pair.lab, f"{consumers.command(pair.lab, 'nccl')} --forever"
    address = lab.get("pod", "receiver")["status"]["podIP"]
    for name, command in zip(ENDS, (job, f"{job} {address}"), strict=True):
        lab.exec(name, f"{command} >/tmp/job 2>&1 </dev/null & echo $! >/tmp/pid")
    try:
        lab.wait_for(lambda: "round 10: checked" in lab.exec("receiver", "cat /tmp/job"))
    finally:
        for name in ENDS:
            lab.exec(name, "kill $(cat /tmp/pid) || cat /tmp/job")


@pytest.mark.full
@pytest.mark.parametrize("pair", ["unlike-rails"], indirect=True)
def test_the_doctor_objects_where_no_variable_can_give_nccl_its_address_on_both_rails(pair):
    with consumers.capture(pair.lab, pair.lab.node(1)) as packets:
        outputs = consumers.run(pair.lab, "nccl", *ENDS)
    findings = assert_doctor_predicts(pair, outputs, packets)
    about_nccl = [each for each in findings if each["message"].startswith("NCCL: ")]
    verdicts = {(device, each["status"]) for each in about_nccl for device in each["subjects"]}
    assert verdicts == {("rxe0", "problem"), ("rxe1", "ok")}
