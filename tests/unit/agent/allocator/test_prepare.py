"""Prepares that share a write, and prepares of a claim that was read when its pod was bound."""

import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_driver.agent.ledger.store import LedgerStore
from dra_driver.agent.watches import Pod
from dra_driver.model import Error, Ref
from tests.support.waiting import becomes

NICS = ["a", "b", "c", "d"]
POD = Ref(uid="p1", namespace="ns", name="trainer")
OTHER_POD = Ref(uid="p2", namespace="ns", name="other")


@pytest.fixture
def agent(rig):
    for name in NICS:
        rig.tree.add_nic(f"rxe_{name}", None, netdev=name, link_layer="Ethernet")
    rig.start({"name": "all", "resourceName": "example.com/nic", "match": {"ifName": NICS}})
    return rig.parts


def claim(rig, name, unit, pods=(), uid=""):
    ref = Ref(uid=uid or name, namespace="ns", name=name)
    rig.api.add_claim(ref, [unit], pods)
    return ref


def prepare_together(agent, first, *others):
    """Returns the outcomes of `others`, which all arrive while `first` waits for the ledger."""
    batches = agent.allocator._claims
    with ThreadPoolExecutor(1 + len(others)) as pool, agent.ledger.transaction():
        futures = []
        for ref in (first, *others):
            futures.append(pool.submit(agent.dra.claims.prepare, ref))
            becomes(lambda: (len(batches._waiting), batches._committing), (len(futures), True))
    futures[0].result()
    return [future.exception() or future.result() for future in futures[1:]]


def intercept(monkeypatch, names, before):
    for name in names:
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, n=name, real=real: (before(n, *a), real(*a))[1])


def specs(rig):
    return {path.stem.rpartition("-")[2] for path in (rig.directory / "cdi").glob("*-claim-*")}


def on_disk(rig, directory=None):
    ledger = LedgerStore(directory or rig.parts.kubelet.plugin_directory, rig.clock)
    ledger.close()
    assert not ledger.damaged()
    return {grant.claim.name for grant in ledger.grants()}


def test_waiting_prepares_share_a_directory_sync_and_are_held_only_after_it(
    rig, agent, monkeypatch
):
    steps = []

    def note(name, *arguments):
        if name != "rename" or "/grants/" in arguments[0]:
            steps.append((name, len(agent.ledger.grants())))

    intercept(monkeypatch, ["fdatasync", "rename", "fsync"], note)
    granted = prepare_together(agent, *(claim(rig, name, name) for name in NICS))
    assert [grant.claim.name for grant in granted] == NICS[1:]
    assert steps[3:] == [("fdatasync", 1)] * 3 + [("rename", 1)] * 3 + [("fsync", 1)]
    assert on_disk(rig) == specs(rig) == set(NICS)


def test_a_batch_gives_a_device_once_and_a_refusal_fails_no_other_claim(rig, agent):
    first, winner = claim(rig, "first", "a"), claim(rig, "winner", "b")
    others = claim(rig, "rival", "b"), claim(rig, "lost", "nowhere"), claim(rig, "last", "c")
    won, again, rival, lost, last = prepare_together(agent, first, winner, winner, *others)
    assert won == again == agent.ledger.get("claim-winner")
    assert "is held by claim ns/winner" in str(rival)
    assert "is not on this node" in str(lost)
    assert last == agent.ledger.get("claim-last")
    assert on_disk(rig) == specs(rig) == {"first", "winner", "last"}


@pytest.mark.parametrize(("call", "nth"), [("fdatasync", 3), ("fsync", 2)])
def test_a_failed_sync_refuses_every_new_grant_of_its_batch(rig, agent, monkeypatch, call, nth):
    known, first, *new = (claim(rig, name, name) for name in NICS)
    agent.dra.claims.prepare(known)
    numbers = itertools.count(1)

    def fail(*_):
        if next(numbers) == nth:
            raise OSError(errno.EIO, "Input/output error")

    intercept(monkeypatch, [call], fail)
    *refused, repeated = prepare_together(agent, first, *new, known)
    assert ["Input/output error" in str(each) for each in refused] == [True, True]
    assert repeated == agent.ledger.get("claim-a")
    assert on_disk(rig) == specs(rig) == {"a", "b"}
    for ref in new:
        agent.dra.claims.prepare(ref)
    assert on_disk(rig) == set(NICS)


def test_a_crash_at_any_step_of_a_batch_leaves_only_whole_grants(rig, agent, monkeypatch):
    """A copy of the directory stands for the crash. Files that were not synced lose their data."""
    source, crashes, synced = agent.kubelet.plugin_directory / "grants", [], set()

    def crash(name, *arguments):
        crashes.append(rig.directory / f"crash-{len(crashes)}")
        shutil.copytree(source, crashes[-1] / "grants")
        for path in source.iterdir():
            if path.stat().st_ino not in synced:
                (crashes[-1] / "grants" / path.name).write_bytes(b"")
        if name == "fdatasync":
            synced.add(os.fstat(*arguments).st_ino)

    with monkeypatch.context() as patch:
        intercept(patch, ["fdatasync", "rename", "fsync"], crash)
        prepare_together(agent, *(claim(rig, name, name) for name in NICS))
    found = [on_disk(rig, each) for each in crashes]
    assert sorted(set(map(len, found))) == [0, 1, 2, 3, 4]
    assert not [path for each in crashes for path in each.rglob("*.tmp")]


def bind(rig, pod, ref):
    waiting = Pod(pod, finished=False, resources={}, claim_names=(ref.name,))
    rig.api_pods = (rig.api_pods or {}) | {pod.uid: waiting}


def bound_claim(rig, *, pods=(POD,), from_template=True):
    ref = claim(rig, "c", "a", pods)
    if from_template:
        annotations = {"resource.kubernetes.io/pod-claim-name": "rdma"}
        rig.api.claims["c"]["metadata"]["annotations"] = annotations
    bind(rig, POD, ref)
    rig.parts.reservations.reconcile()
    return ref


def prepared_unit(agent, ref):
    return agent.dra.claims.prepare(ref).holdings[0].unit


def test_a_claim_that_was_read_at_the_binding_is_not_read_again(rig, agent):
    ref = bound_claim(rig)
    rig.api.claims.clear()
    grant = agent.dra.claims.prepare(ref)
    assert (grant.holdings[0].unit, grant.pods, grant.pod_claim_name) == ("a", (POD,), "rdma")


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda rig, ref: rig.clock.advance(11), id="read long ago"),
        pytest.param(lambda rig, ref: rig.api_pods.clear(), id="pod gone, or watch broken"),
        pytest.param(lambda rig, ref: bind(rig, OTHER_POD, ref), id="second pod"),
        pytest.param(
            lambda rig, ref: (rig.api_pods.clear(), bind(rig, OTHER_POD, ref)), id="pod replaced"
        ),
        pytest.param(lambda rig, ref: rig.parts.dra.claims.prepare(ref), id="prepared before"),
    ],
)
def test_a_copy_that_may_be_stale_is_not_used(rig, agent, change):
    ref = bound_claim(rig)
    change(rig, ref)
    claim(rig, "c", "b", [OTHER_POD])
    assert prepared_unit(agent, ref) == "b"


@pytest.mark.parametrize(
    "kind", [{"from_template": False}, {"pods": ()}, {"pods": (POD, OTHER_POD)}], ids=str
)
def test_a_claim_that_is_not_its_pods_alone_is_read_again(rig, agent, kind):
    ref = bound_claim(rig, **kind)
    claim(rig, "c", "b", [POD])
    assert prepared_unit(agent, ref) == "b"


def test_a_copy_does_not_answer_for_another_uid(rig, agent):
    old = bound_claim(rig)
    new = claim(rig, "c", "b", [POD], uid="new")
    assert prepared_unit(agent, new) == "b"
    rig.clock.advance(11)
    with pytest.raises(Error, match="was replaced"):
        agent.dra.claims.prepare(old)


def test_a_metadata_file_is_rewritten_in_place_and_only_when_its_content_changes(rig, agent):
    ref = claim(rig, "c", "a")
    agent.dra.claims.prepare(ref)
    path = agent.kubelet.plugin_directory / "metadata/claim-c/r"
    first, inode = json.loads(path.read_text()), path.stat().st_ino
    path.write_text(indented := json.dumps(first, indent=2))  # as earlier releases wrote it
    agent.dra.claims.prepare(ref)
    assert path.read_text() == indented

    claim(rig, "c", "b")
    agent.dra.claims.prepare(ref)
    second = json.loads(path.read_text())
    assert (first["metadata"]["generation"], second["metadata"]["generation"]) == (1, 2)
    assert (second["requests"][0]["devices"][0]["name"], path.stat().st_ino) == ("b", inode)
