"""Leader failover, broken watches, an API server restart, and the limits on Events."""

import itertools

from dra_driver.demo import objects
from dra_driver.kube import device_status, fields
from dra_driver.kube.client import CLAIMS, LEASES
from dra_driver.kube.device_status import READY, ReadyStatus
from tests.support import chart
from tests.support.controller import told, wait_told
from tests.support.node import IB0
from tests.support.waiting import becomes, eventually, stays

MISSING = "DeviceClassNotFound"
_numbers = itertools.count()


def mistyped_claim(node):
    metadata = {"namespace": node.namespace, "name": f"typo-{next(_numbers)}"}
    body = {"metadata": metadata, "spec": objects.devices("rdma-bi")}
    return fields.ref(node.client.create(CLAIMS, body))


def explained(cluster, claim):
    return wait_told(cluster, claim, MISSING, "ResourceClaim")


def set_ready(node, claim, ok):
    """Stands in for the agent, whose hold-down would make a test of flapping slow."""
    condition = ReadyStatus(ok, "Probe", f"{IB0} is {'up' if ok else 'down'}").condition(READY, {})
    entry = device_status.identity(node.name, IB0, "") | {"conditions": [condition]}
    device_status.apply(node.client, claim, [entry], device_status.NODE_MANAGER)


def test_a_standby_takes_over_and_repeats_nothing(cluster, node, make_controller):
    first = make_controller("--lease-seconds=4").wait_leading()
    second = make_controller("--lease-seconds=4").wait_ready()
    before, holder = mistyped_claim(node), node.running_pod()
    held = node.claim(IB0, pods=[holder])
    set_ready(node, held, False)
    explained(cluster, before)
    wait_told(cluster, holder, "RdmaDeviceFailed")
    assert second.metric("rdma_dra_controller_leader") == 0
    assert all(r.method == "GET" and "/leases" in r.path for r in second.proxy.requests)

    first.kill()
    set_ready(node, held, True)  # while nobody leads
    explained(cluster, mistyped_claim(node))
    wait_told(cluster, holder, "RdmaDeviceRecovered")
    assert [event["count"] for event in told(cluster, before, "ResourceClaim")] == [1]

    assert second.stop() == 0
    lease = node.client.get(LEASES, "rdma-dra-controller", chart.NAMESPACE)["spec"]
    assert not lease.get("holderIdentity") and lease["leaseTransitions"] >= 1


def test_a_leader_that_cannot_renew_stops_acting(cluster, node, make_controller):
    controller = make_controller("--lease-seconds=3").wait_leading()
    controller.proxy.fault = lambda request: 500 if "/leases" in request.path else None
    becomes(lambda: controller.metric("rdma_dra_controller_leader"), 0)
    assert "cannot use the Lease" in controller.http("/readyz")[1]
    claim = mistyped_claim(node)
    stays(controller.writes, [], 2)
    controller.proxy.fault = lambda request: None
    explained(cluster, claim)


def test_what_an_expired_watch_missed_is_found(cluster, node, controller):
    deleted = mistyped_claim(node)
    explained(cluster, deleted)
    controller.proxy.fault = lambda request: 410 if "/resourceclaims" in request.path else None
    controller.proxy.break_watches(expired=True)
    eventually(lambda: "resourceclaims got 410" in controller.http("/readyz")[1])
    node.client.delete(CLAIMS, deleted.name, deleted.namespace)
    created = mistyped_claim(node)
    controller.proxy.fault = lambda request: None
    explained(cluster, created)
    assert controller.metric("rdma_dra_controller_warnings", reason=MISSING) == 1


def test_a_flapping_device_makes_two_events_and_few_writes(cluster, node, controller):
    pod = node.running_pod()
    claim = node.claim(IB0, pods=[pod])
    for n in range(1, 7):
        set_ready(node, claim, n % 2 == 0)
        becomes(lambda: sum(event["count"] for event in told(cluster, pod)), n)
    set_ready(node, claim, False)
    becomes(lambda: controller.metric("rdma_dra_controller_warnings", reason="RdmaDeviceFailed"), 1)
    stays(lambda: [event["count"] for event in told(cluster, pod)], [3, 3], 1)


def test_it_rides_out_a_restart_of_the_api_server(cluster, node, make_controller):
    controller = make_controller("--lease-seconds=3", "--grace-seconds=3600").wait_leading()
    before = mistyped_claim(node)
    explained(cluster, before)
    cluster.plane.stop_apiserver()
    try:
        becomes(lambda: controller.http("/readyz")[0], 503)
        assert controller.http("/healthz")[0] == 200
    finally:
        cluster.plane.start_apiserver()
    explained(cluster, mistyped_claim(node))
    assert [event["count"] for event in told(cluster, before, "ResourceClaim")] == [1]
