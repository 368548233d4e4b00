"""Which claims are stuck, when their pods go, and how fast."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dra_driver.agent.publish.slices import Features
from dra_driver.controller import evictor
from dra_driver.controller.cache import nodes, placement
from dra_driver.controller.cache.claims import Claim, Result
from dra_driver.controller.cache.placement import Toleration
from dra_driver.controller.reconcilers.eviction import StuckPods, obstacle
from dra_driver.kube.client import ApiError
from dra_driver.kube.device_status import ReadyStatus
from dra_driver.model import Condition, Reason, Ref
from tests.support import scenarios

DOWN, CORDONED = Condition(Reason.LINK_DOWN, "down"), Condition(Reason.CORDONED, "cordoned")
PREPARED = {"healthy": ReadyStatus(True, "DeviceHealthy", "")}
TOLERANT = {"tolerations": (Toleration("", None, ""),)}


def nics(fault, *, taints=False):
    items = scenarios.nic_slices("n", [scenarios.offer(0, fault=fault)], Features(taints))
    return nodes.nics_of(map(nodes.read_slice, items))


def claim(unit="nic0", **result):
    results, pods = (Result("n", unit, **result),), (Ref(uid="p", namespace="a", name="p"),)
    return Claim(Ref(uid="c", name="c"), results, pods, owner_uid="p")


def pod(node="n", owner="job"):
    owners = [{"apiVersion": "v1", "kind": "Job", "name": owner, "uid": owner, "controller": True}]
    metadata = {"namespace": "a", "name": "p", "uid": "p", "resourceVersion": "7"}
    return {
        "metadata": metadata | {"ownerReferences": owners},
        "spec": {"nodeName": node, "containers": []},
        "status": {"phase": "Pending"},
    }


@pytest.mark.parametrize(
    ("fault", "taints", "result", "reason"),
    [
        (None, False, {}, None),
        (None, False, {"unit": "absent"}, "DeviceGone"),
        (DOWN, False, {}, "LinkDown"),
        (DOWN, True, {}, "LinkDown"),
        (DOWN, False, PREPARED, "LinkDown"),
        (DOWN, True, TOLERANT, None),
        (DOWN, False, {"admin": True}, None),
        (CORDONED, False, {}, "Cordoned"),
        (CORDONED, False, PREPARED, None),
        (Condition(Reason.NRI_UNAVAILABLE, ""), True, TOLERANT, "NriUnavailable"),
        (Condition(Reason.SLOW_LINK, "", tolerated=True), False, {}, None),
        (Condition(Reason.UNREACHABLE, "", report_only=True), False, PREPARED, None),
    ],
)
def test_what_stops_a_claim(fault, taints, result, reason):
    found = obstacle(claim(**result), nics(fault, taints=taints), {"nic0": 1})
    assert (found and found.reason) == reason


def test_only_an_unbroken_wait_on_a_node_with_an_agent_ends_in_eviction():
    clock, cache, evicts = Mock(), Mock(), Mock(**{"evict.return_value": 0})
    cache.claims_on.return_value = [claim()]
    stuck = StuckPods(SimpleNamespace(find=lambda *_: pod()), cache, evicts, 60, clock)
    for now, fault, absence, current, evictions in (
        (0, DOWN, None, True, 0),
        (59, None, None, True, 0),
        (60, DOWN, None, True, 0),
        (120, DOWN, ("AgentGone", ""), True, 0),
        (121, DOWN, None, True, 0),
        (180, CORDONED, None, True, 0),
        (181, DOWN, None, False, 0),
        (182, DOWN, None, True, 1),
        (999, DOWN, None, True, 1),
    ):
        clock.now.return_value, cache.nics.return_value = now, nics(fault)
        cache.absence.return_value, cache.current = absence, current
        stuck.reconcile("n")
        assert evicts.evict.call_count == evictions, now


def test_a_daemon_sets_pod_is_pinned_and_one_with_two_nodes_is_not():
    def pinned(*names):
        named = [{"key": "metadata.name", "operator": "In", "values": [name]} for name in names]
        terms = placement.terms({"nodeSelectorTerms": [{"matchFields": [each]} for each in named]})
        return placement.Placement(affinity=terms).pinned

    assert pinned("a") and not pinned("a", "b") and not placement.Placement().pinned


@pytest.mark.parametrize(
    ("limit", "nth"),
    [
        (evictor.NODE, lambda n: pod(owner=str(n))),
        (evictor.OWNER, lambda n: pod(node=str(n))),
        (evictor.CLUSTER, lambda n: pod(str(n), str(n))),
    ],
)
def test_each_limit_allows_a_burst_and_then_a_steady_rate(limit, nth):
    client, clock = Mock(), Mock(**{"now.return_value": 0})
    evict = evictor.Evictor(client, Mock(), clock).evict
    waits = [evict(nth(n), "LinkDown", "") for n in range(limit.burst + 1)]
    assert waits == [0] * limit.burst + [limit.interval]
    clock.now.return_value = limit.interval
    assert [evict(nth(-n), "LinkDown", "") for n in (1, 2)] == [0, limit.interval]
    assert client.request.call_count == limit.burst + 1


def test_a_pod_that_changed_after_it_was_judged_is_not_reported_as_evicted():
    client, events = Mock(**{"request.side_effect": ApiError(409, "changed")}), Mock()
    assert evictor.Evictor(client, events, Mock(now=lambda: 0)).evict(pod(), "LinkDown", "") > 0
    options = client.request.call_args.kwargs["body"]["deleteOptions"]
    assert options == {"preconditions": {"uid": "p", "resourceVersion": "7"}}
    assert not events.write_once.called
