"""The agent's wiring."""

import errno
import threading
from unittest import mock

import pytest

from dra_driver.agent import loops
from dra_driver.agent.active_lock import ActiveLock
from dra_driver.agent.allocator import gc
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.main import Agent
from dra_driver.model import Attachment, Grant, GrantedDevice, Ref, Sandbox
from dra_driver.runtime.runner import Runner
from tests.support.agent import options


def test_building_an_agent_starts_nothing(rig):
    before = set(threading.enumerate())
    Agent(options(rig.directory), Runner())
    assert set(threading.enumerate()) <= before
    assert not list(rig.directory.rglob("*.sock"))
    rival = ActiveLock(rig.kubelet.paths.plugin_directory)
    rival.try_acquire()
    assert rival.held


def test_an_agent_that_runs_out_of_descriptors_just_before_it_advertises_tries_again(rig):
    agent = Agent(options(rig.directory, mode="device-plugin"), Runner())
    passes = mock.Mock(side_effect=[None, OSError(errno.EMFILE, "Too many open files"), None])
    rig.patch(agent.parts.monitor, "reconcile", passes)
    rig.patch(agent.parts, "watches", None)
    rig.patch(loops, "start_advertising", advertised := mock.Mock())
    for name in ("start_watches", "start_finding_holders", "start_monitoring"):
        rig.patch(loops, name, mock.Mock())
    agent.parts.nri.tried.set()
    agent.start()
    assert (passes.call_count, advertised.call_count) == (3, 1)


def test_the_kernels_lock_cannot_be_taken_under_the_ledgers(rig):
    rig.start()
    with rig.parts.ledger.transaction(), pytest.raises(AssertionError, match="before the ledger's"):
        rig.parts.attachments.attach("claim-1", 0, Sandbox(id="s", pod=Ref()), lambda: True)


@pytest.mark.parametrize(
    ("directory", "finished", "attached", "released"),
    [
        ("pods/other", [], False, True),
        ("pods/p", [], False, False),
        ("pods/p", ["p"], False, True),
        ("no-pods-folder", [], False, False),
        ("pods/other", [], True, False),
    ],
)
def test_only_proof_releases_a_grant(tmp_path, directory, finished, attached, released):
    (tmp_path / directory).mkdir(parents=True)
    attachment = Attachment(sandbox=Sandbox(id="s", pod=Ref())) if attached else None
    granted = GrantedDevice(unit="nic", device=None, attachment=attachment)
    grant = Grant(holdings=(granted,), pods=(Ref(uid="p"),))
    assert gc.may_release(grant, Kubelet(tmp_path), finished) is released
