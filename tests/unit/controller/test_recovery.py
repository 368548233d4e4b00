"""Which running pods a failed NIC evicts, when, and what they and their owners are told."""

from collections import defaultdict
from unittest.mock import Mock

import pytest

from dra_driver.controller.cache import pods
from dra_driver.controller.cache.claims import Claim, Result
from dra_driver.controller.cache.nodes import Holder, Nic, Slice
from dra_driver.controller.cache.placement import Toleration
from dra_driver.controller.events import EventWriter
from dra_driver.controller.evictor import OWNER, Evictor
from dra_driver.controller.reconcilers.recovery.failed_pods import (
    INVALID,
    LIMITED,
    SKIPPED,
    FailedPods,
)
from dra_driver.controller.reconcilers.recovery.owners import OwnerEvents
from dra_driver.controller.reconcilers.recovery.restarts import REFUSED
from dra_driver.controller.reconcilers.recovery.share import WINDOW_SECONDS, Share
from dra_driver.kube import evict_after, fields
from dra_driver.kube.client import ApiError
from dra_driver.kube.device_status import ReadyStatus
from dra_driver.model import Condition, Conditions, Reason, Ref

DOWN = Condition(Reason.LINK_DOWN, "link down")
REPORTED = Condition(Reason.UNREACHABLE, "no answer", report_only=True)
BOTH_APIS = pytest.mark.parametrize("api", ["claim", "extended"])


class World:
    """Stands in for the API server and the cache. Each pod has a node of its name, with one NIC."""

    def __init__(self, size=10):
        self.pods, self.claims, self.nics, self.refusals = {}, {}, {}, {}
        self.evicted, self.size, self.time = [], size, 0
        self.cache = Mock(current=True, **{"absence.return_value": None})
        self.cache.claims_on = lambda node: [self.claims[node]] if node in self.claims else []
        self.cache.nics = lambda node: {"nic0": self.nics[node]} if node in self.nics else {}
        self.client = Mock(request=self._evict)
        self.client.find.side_effect = lambda _, name, namespace: self.pods.get(name)
        self.client.list.side_effect = lambda *_, **query: list(self.pods.values())
        self.elect()

    def elect(self, *, evicts=True):
        clock = Mock(now=lambda: self.time)
        self.events = EventWriter(self.client)
        self.events.write_once = Mock()
        self.owners = OwnerEvents(self.events)
        evictor = Evictor(self.client, self.events, clock) if evicts else None
        share = Share(10, lambda: self.size, clock)
        self.failed = FailedPods(
            self.client, self.cache, self.events, self.owners, evictor, share, clock
        )
        self.keys = defaultdict(dict)
        for queue in (self.failed.queue, self.owners.queue):
            queue.add = queue.add_after = lambda key, *_, q=queue, **__: self.keys[q].update(
                {key: None}
            )

    def add(self, name, *, api="claim", after="60s", job="", index=None, labels=(), **result):
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job or name, "uid": job or name}
        ranked = {} if index is None else {"batch.kubernetes.io/job-completion-index": str(index)}
        metadata = {"namespace": "ml", "name": name, "uid": name, "resourceVersion": "1"}
        metadata["ownerReferences"] = [owner | {"controller": True}]
        metadata["labels"] = ranked | dict(labels)
        metadata["annotations"] = {} if after is None else {evict_after.ANNOTATION: after}
        spec = {"nodeName": name, "containers": []}
        pod = self.pods[name] = {"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}
        self.nics[name] = Nic("nic0", "mlx5_0", units=(("nic0", 1),))
        if api == "claim":
            results, ref = (Result(name, "nic0", **result),), Ref(uid="c", name="c")
            self.claims[name] = Claim(ref, results, (fields.ref(pod),), owner_uid=name)
        else:
            holder = Holder("nvidia.com/ib0", (Ref(namespace="ml", name=name),))
            self.nics[name] = self.nics[name]._replace(holders=(holder,))
        return pod

    def fail(self, *names, fault=DOWN):
        for name in names:
            self.nics[name] = self.nics[name]._replace(conditions=Conditions(filter(None, [fault])))
            self.failed._on_slice(("", name), None, Slice(name, 1, (self.nics[name],)))

    def at(self, *times):
        """Runs every queued key at each time, and returns the pods evicted so far."""
        for self.time in times:
            for reconciler in (self.failed, self.failed, self.owners):
                for key in self.keys.pop(reconciler.queue, ()):
                    reconciler.reconcile(key)
        return self.evicted

    def told(self, reason):
        once = [call.args[0] for call in self.events.write_once.call_args_list]
        return [each for each in self.events.warnings() + once if each.reason == reason]

    def _evict(self, *_, body):
        name = body["metadata"]["name"]
        if name in self.refusals:
            raise self.refusals[name]
        self.evicted.append(name)
        self.pods[name]["metadata"]["deletionTimestamp"] = "now"


@pytest.fixture
def world():
    return World()


@BOTH_APIS
def test_a_pod_goes_once_its_nic_has_failed_for_that_long_without_a_break(world, api):
    world.add("a", api=api, after="1m30s")
    world.fail("a")
    assert not world.at(0, 89)
    world.fail("a", fault=None)
    world.at(89)
    world.fail("a")
    assert not world.at(100, 189)
    assert world.at(190, 999) == ["a"]


@BOTH_APIS
@pytest.mark.parametrize(
    "fault",
    [None, Condition(Reason.CORDONED, ""), Condition(Reason.SLOW_LINK, "", tolerated=True)],
)
def test_a_nic_that_has_not_failed_costs_no_request(world, api, fault):
    world.add("a", api=api)
    world.fail("a", fault=fault)
    assert not world.keys
    world.failed.reconcile("a")
    assert not world.at(0, 999) and not world.client.find.called


@pytest.mark.parametrize(
    ("pod", "fault", "words"),
    [
        ({}, REPORTED, "could get the same NIC"),
        ({"api": "extended"}, REPORTED, "could get the same NIC"),
        ({"tolerations": (Toleration("", None, ""),)}, DOWN, "tolerates"),
        ({"admin": True}, DOWN, "adminAccess"),
    ],
)
def test_a_pod_that_would_gain_nothing_stays_and_hears_why(world, pod, fault, words):
    world.add("a", **pod)
    world.fail("a", fault=fault)
    assert not world.at(0, 999)
    assert words in world.told(SKIPPED)[0].message


def test_a_pod_with_a_named_claim_stays(world):
    world.add("a")
    world.claims["a"] = world.claims["a"]._replace(owner_uid="")
    world.fail("a")
    assert not world.at(0, 999)
    assert "ResourceClaimTemplate" in world.told(SKIPPED)[0].message


@pytest.mark.parametrize("reason", ["Replaced", "DeviceGone"])
def test_a_failure_that_only_the_claim_shows_evicts(world, reason):
    world.add("a", healthy=ReadyStatus(False, reason, "nic0: reloaded"))
    world.failed._on_claim(("", "c"), None, world.claims["a"])
    assert world.at(0, 60) == ["a"]


def test_no_time_counts_without_an_agent_and_nothing_goes_while_the_cache_is_behind(world):
    world.add("a")
    world.fail("a")
    world.at(0)
    world.cache.absence.return_value = ("AgentGone", "")
    assert not world.at(60, 500)
    world.cache.absence.return_value = None
    assert not world.at(501, 560)
    world.cache.current = False
    assert not world.at(600)
    world.cache.current = True
    assert world.at(601) == ["a"]


def test_a_new_leader_starts_the_wait_again(world):
    world.add("a")
    world.fail("a")
    world.at(0, 59)
    world.elect()
    world.fail("a")
    assert not world.at(60, 119)
    assert world.at(120) == ["a"]


def test_a_new_pod_of_an_old_holders_name_waits_its_own_time(world):
    pod = world.add("a", api="extended")
    world.fail("a")
    world.at(0)
    pod["metadata"]["uid"] = "another"
    assert not world.at(60, 119)


def test_a_pod_is_left_alone_until_it_is_annotated(world):
    pod = world.add("a", after=None)
    world.fail("a")
    assert not world.at(0, 999) and not world.told(SKIPPED) + world.told(INVALID)
    pod["metadata"]["annotations"][evict_after.ANNOTATION] = "60s"
    assert world.at(1059) == ["a"]


def test_a_pod_hears_that_eviction_is_turned_off(world):
    world.add("a")
    world.elect(evicts=False)
    world.fail("a")
    assert not world.at(0, 999)
    assert "evictAnnotatedPods" in world.told(SKIPPED)[0].message


@pytest.mark.parametrize("text", ["", "60", "-5s", "1.5m", "soon", "9" * 400 + "h"])
def test_a_bad_value_gets_one_event_and_evicts_nothing(world, text):
    world.add("a", after=text)
    world.fail("a")
    assert not world.at(0, 100, 999)
    (event,) = world.told(INVALID)
    assert "such as 60s" in event.message and len(event.message) < 300


def test_a_bad_value_is_reported_before_the_pod_is_scheduled(world):
    pod = world.add("a", after="60")
    pod["spec"]["resourceClaims"] = [{"resourceClaimName": "c"}]
    digest = pods.read_pod(pod)
    world.failed._on_new_pod(("ml", "a"), None, digest)
    world.failed._on_new_pod(("ml", "a"), digest, digest._replace(tried=True))
    assert len(world.told(INVALID)) == 1


def test_an_indexed_job_goes_as_a_whole_whatever_its_size(world):
    names = [f"r{n}" for n in range(2 * OWNER.burst)]
    for n, name in enumerate(names):
        world.add(name, job="train", index=n)
    world.add("unasked", job="train", index=99, after=None)
    world.add("stranger", job="other", index=1)
    world.fail("r0")
    assert world.at(0, 60) == names
    assert [each.kind for each in world.told("RdmaPodEvicted")].count("Job") == 1


def test_the_pods_of_a_job_without_indexes_go_alone(world):
    for name in "ab":
        world.add(name, job="queue")
    world.fail("a")
    assert world.at(0, 60, 999) == ["a"]


def test_a_refusal_is_said_and_retried_and_no_replacement_is_evicted(world):
    for n, name in enumerate("abc"):
        world.add(name, job="train", index=n)
    world.refusals = dict.fromkeys("ac", ApiError(429, "it would violate the disruption budget"))
    world.fail("a")
    assert not world.at(0, 60)
    assert "disruption budget" in world.told(REFUSED)[0].message
    del world.refusals["a"]
    assert world.at(70) == ["a", "b"]
    assert [each.kind for each in world.told(REFUSED)] == ["Job"]
    world.add("b2", job="train", index=1)
    world.refusals.clear()
    assert world.at(80, 999) == ["a", "b", "c"] and not world.told(REFUSED)


@pytest.mark.parametrize("granted", [True, False])
def test_the_other_ranks_follow_an_unanswered_eviction_only_if_it_happened(world, granted):
    pod, _ = (world.add(name, job="train", index=n) for n, name in enumerate("ab"))
    world.refusals["a"] = ApiError(0, "no answer")
    world.fail("a")
    with pytest.raises(ApiError):
        world.at(0, 60)
    if granted:
        pod["metadata"]["deletionTimestamp"] = "now"
    assert world.at(61) == ["b"] * granted


def test_a_wide_fault_evicts_one_share_however_long_it_lasts():
    world, names = World(size=50), [f"p{n}" for n in range(40)]
    for name in names:
        world.add(name)
    world.fail(*names)
    assert len(world.at(0, 60, 2 * WINDOW_SECONDS, 4 * WINDOW_SECONDS)) == 5
    assert len(world.told(LIMITED)) == 35
    world.fail(*names[:-1], fault=None)
    assert world.at(5 * WINDOW_SECONDS, 5 * WINDOW_SECONDS + 10)[5:] == names[-1:]
    assert not world.told(LIMITED)


@pytest.mark.parametrize(("faults", "jobs"), [(3, 3), (10, 1)])
def test_whole_jobs_count_towards_the_share_only_when_the_fault_is_wide(faults, jobs):
    world = World(size=50)
    for n in range(50):
        world.add(f"p{n}", job=f"job{n // 5}", index=n % 5)
    world.fail(*(f"p{5 * n}" for n in range(faults)))
    assert len(world.at(0, 60, 70, 80)) == 5 * jobs


def test_a_job_and_its_jobset_get_one_event_each_for_many_ranks(world):
    labels = {"jobset.sigs.k8s.io/jobset-name": "set", "jobset.sigs.k8s.io/jobset-uid": "set-uid"}
    names = [f"r{n:03}" for n in range(100)]
    for n, name in enumerate(names):
        world.add(name, api=("claim", "extended")[n % 2], after=None, job="train", labels=labels)
    world.fail(*names)
    world.at(0)
    told = {(each.kind, each.subject.uid): each.message for each in world.events.warnings()}
    assert told == {
        subject: f"a NIC has failed under 100 pods: run `kubectl rdma diagnose {target} -n ml`. "
        "Pod r000 on r000 holds nic0 (mlx5_0): link down"
        for subject, target in (
            (("Job", "train"), "job/train"),
            (("JobSet", "set-uid"), "jobset/set"),
        )
    }
    world.fail(*names, fault=None)
    world.at(1)
    assert not world.events.warnings()
