"""The agent's wiring."""

import threading

import pytest

from dra_driver.agent.active_lock import ActiveLock
from dra_driver.agent.allocator import gc
from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.main import Agent, Options
from dra_driver.model import Attachment, Grant, GrantedDevice, Ref, Sandbox
from dra_driver.runtime.threads import Supervisor


@pytest.fixture
def options(tmp_path, tree, monkeypatch):
    tree.add_nic("mlx5_0", "0000:1a:00.0")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    return Options(
        node_name="n",
        mode="device-plugin",
        host_root=tree.root,
        config=None,
        kubeconfig=None,
        kubelet_dir=tmp_path / "k",
        cdi_dir=tmp_path / "cdi",
        nri_socket=tmp_path / "nri.sock",
        unlimited_memlock=True,
        http_address=None,
        use_cdi=False,
    )


def test_building_an_agent_starts_nothing(options):
    before = set(threading.enumerate())
    agent = Agent(options, Supervisor())
    assert set(threading.enumerate()) <= before
    assert not list(options.kubelet_dir.rglob("*.sock"))
    rival = ActiveLock(Kubelet(options.kubelet_dir).plugin_directory)
    rival.try_acquire()
    assert rival.held
    running = {loop.name for loop in agent.loops() if loop.run}
    assert "device-plugin" in running
    assert "slices" not in running


def test_the_kernels_lock_cannot_be_taken_under_the_ledgers(options):
    agent = Agent(options, Supervisor())
    with agent._ledger.transaction(), pytest.raises(AssertionError, match="before the ledger's"):
        agent._networking.attachments.attach("claim-1", Sandbox(id="s", pod=Ref()), lambda: True)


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
