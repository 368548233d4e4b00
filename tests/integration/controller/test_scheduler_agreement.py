"""`explain` against the real scheduler. $RDMA_DRA_SOAK_SCENARIOS says how many seeds to try."""

import os
import time
import uuid
from collections import Counter

import pytest

from dra_driver.agent.publish.slices import Features
from dra_driver.controller import pod_report
from dra_driver.demo import objects
from dra_driver.demo.control_plane import ControlPlane
from dra_driver.kube.client import CLAIMS, DEVICE_CLASSES, NODES, PODS, SLICES, TAINT_RULES
from dra_driver.model import DRIVER
from tests.support.cluster import ALPHA_GATES, Cluster
from tests.support.scenarios import GPUS, Scenario, nic_slices, offer
from tests.support.waiting import eventually

SCENARIOS = int(os.environ.get("RDMA_DRA_SOAK_SCENARIOS", "25"))
BATCH = 25
RULES = TAINT_RULES[-1]


@pytest.fixture
def private_cluster(tmp_path):
    with ControlPlane(tmp_path, feature_gates=ALPHA_GATES) as plane:
        cluster = Cluster(plane, alpha=True)
        cluster.client.create(DEVICE_CLASSES, objects.device_class(GPUS, GPUS))
        yield cluster


def build(cluster, scenario):
    client, namespace = cluster.client, scenario.name
    cluster.add_namespace(namespace)
    for name, labels, spec in scenario.nodes:
        objects.add_node(client, name)
        client.merge(NODES, {"metadata": {"name": name, "labels": labels}, "spec": spec})
    for item in scenario.slices:
        client.create(SLICES, item)
    for n, selector in enumerate(scenario.rules):
        taint = {"key": "repair", "value": "x", "effect": "NoSchedule"}
        spec = {"deviceSelector": selector, "taint": taint}
        client.create(RULES, {"metadata": {"name": f"{namespace}-{n}"}, "spec": spec})
    if scenario.taken:
        metadata = {"namespace": namespace, "name": "earlier"}
        claim = client.create(CLAIMS, {"metadata": metadata, "spec": objects.devices()})
        results = [
            {"request": "nic", **key}
            | (
                {"shareID": str(uuid.uuid4()), "consumedCapacity": {"shares": "1"}}
                if shared
                else {}
            )
            for key, shared in scenario.taken
        ]
        claim["status"] = {"allocation": {"devices": {"results": results}}}
        client.replace(CLAIMS, claim, "status")
    for n, spec in enumerate(scenario.claims):
        client.create(CLAIMS, {"metadata": {"namespace": namespace, "name": f"c{n}"}, "spec": spec})


def decision(cluster, scenario):
    """None until the scheduler has tried the pod."""
    cluster.plane.check()
    pod = cluster.client.get(PODS, "pod", scenario.name)
    if pod["spec"].get("nodeName"):
        return "placed"
    return next((each.get("message") for each in pod["status"].get("conditions", ())), None)


def compare(cluster, scenarios):
    """Yields each scenario, what `explain` foretold, and whether the scheduler placed the pod."""
    client = cluster.client
    for scenario in scenarios:
        build(cluster, scenario)
    drafts = [client.create(PODS, each.pod, dryRun="All") for each in scenarios]
    reports = [pod_report.describe(client, pod) for pod in drafts]
    for scenario in scenarios:
        client.create(PODS, scenario.pod)
    for scenario in scenarios:
        eventually(lambda each=scenario: decision(cluster, each), f"a decision on {scenario.name}")
    time.sleep(2)  # The scheduler tries a pod again if its caches were behind the first time.
    for scenario, report in zip(scenarios, reports, strict=True):
        yield scenario, report, decision(cluster, scenario)
        for resource in (PODS, CLAIMS):
            path = resource.path(scenario.name)
            client.request("DELETE", resource, path, body={"gracePeriodSeconds": 0})
    for resource in (SLICES, RULES, NODES):
        client.request("DELETE", resource, resource.path())


@pytest.mark.timeout(300 + 3 * SCENARIOS)
def test_in_a_soak_explain_agrees_with_the_scheduler_whenever_it_is_certain(private_cluster):
    counts, wrong = Counter(), []
    for first in range(0, SCENARIOS, BATCH):
        batch = [Scenario(seed) for seed in range(first, min(first + BATCH, SCENARIOS))]
        for scenario, report, decided in compare(private_cluster, batch):
            counts[report["placeable"]] += 1
            print(f"{scenario.name}: {report['placeable']}: {report['message']}")
            if report["placeable"] not in (None, decided == "placed"):
                wrong.append(f"{scenario.name}: {report['message']}; the scheduler: {decided}")
    print(
        f"{SCENARIOS} scenarios: {counts[True]} can be placed, {counts[False]} cannot, "
        f"{counts[None]} are uncertain; the scheduler disagrees on {len(wrong)}"
    )
    assert not wrong, "\n".join(wrong)
    assert counts[None] <= 0.05 * SCENARIOS
    assert min(counts[True], counts[False]) >= 0.2 * SCENARIOS


def fallback_to_all(seed, count, held):
    """A pod wants `count` NICs of a kind that no node has, or else all four of its node's."""
    scenario = Scenario(seed)
    node = f"{scenario.name}-0"
    scenario.nodes, scenario.rules = [(node, {"scenario": scenario.name}, {})], []
    scenario.slices = nic_slices(node, list(map(offer, range(4))), Features())
    scenario.taken = [({"driver": DRIVER, "pool": node, "device": name}, False) for name in held]
    choices = [
        {"name": "a", "deviceClassName": "rdma-roce", "count": count},
        {"name": "b", "deviceClassName": "rdma", "allocationMode": "All"},
    ]
    scenario.claims = [{"devices": {"requests": [{"name": "nic", "firstAvailable": choices}]}}]
    scenario.pod = objects.pod(
        scenario.name,
        "pod",
        nodeSelector={"scenario": scenario.name},
        resourceClaims=[{"name": "c0", "resourceClaimName": "c0"}],
    )
    return scenario


def test_a_later_choice_of_all_devices_is_certain_only_where_no_scheduler_errs(private_cluster):
    scenarios = [
        fallback_to_all(0, count=1, held=[]),
        fallback_to_all(1, count=2, held=[]),
        fallback_to_all(2, count=1, held=["nic3"]),
        fallback_to_all(3, count=1, held=[f"nic{n}" for n in range(4)]),
    ]
    outcomes = [
        (report["placeable"], decided == "placed")
        for _, report, decided in compare(private_cluster, scenarios)
    ]
    assert outcomes == [(True, True), (None, False), (None, True), (False, False)]
