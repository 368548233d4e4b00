import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from dra_driver.agent.plugins.device_plugin.registration import socket_name
from dra_driver.demo.hosts import write
from dra_driver.doctor import kubelet
from dra_driver.rpc import registration_pb2, sockets
from tests.support.doctor import CONTAINERD_CONFIG, Node

CRI_1 = '[plugins."io.containerd.grpc.v1.cri"]\n'
CRI_2 = '[plugins."io.containerd.cri.v1.runtime"]\n'
NRI = '[plugins."io.containerd.nri.v1.nri"]\n'


@pytest.fixture
def node():
    with tempfile.TemporaryDirectory() as short, Node(Path(short)) as node:  # for socket paths
        yield node


def test_a_kubelet_with_another_root(node):
    node.add_process(10, "kubelet", "--v=2", "--root-dir", "/data/kubelet")
    found = node.diagnosis("kubelet-dir")
    assert found["status"] == "problem"
    assert found["cure"].endswith("to /data/kubelet")
    node.mount("data/kubelet/plugins_registry", node.kubelet_dir / "plugins_registry")
    assert node.is_fine("kubelet-dir")


def test_a_nested_cluster_s_kubelet_is_not_the_node_s(node):
    node.add_process(10, "kubelet", "--root-dir=/nested", status="NSpid:\t10\t7")
    assert node.is_fine("kubelet-dir")


def test_a_directory_in_which_no_kubelet_answers(node, monkeypatch):
    shutil.rmtree(node.host.root / "proc/10")
    node.kubelet_dir = node.directory / "elsewhere"
    assert node.diagnosis("kubelet-dir")["status"] == "problem"
    assert node.diagnosis("other-plugin")["status"] == "unknown"
    monkeypatch.setattr(kubelet, "DEFAULT_ROOT", str(node.kubelet_dir))  # then it may be no node
    assert node.diagnosis("kubelet-dir")["status"] == "unknown"


def test_a_moved_root_lacks_the_device_plugin_socket(node):
    (node.kubelet_dir / "device-plugins/kubelet.sock").unlink()
    assert "/var/lib/kubelet/device-plugins" in node.diagnosis("kubelet-dir")["cure"]
    node.flags += ["--mode=dra"]
    assert node.is_fine("kubelet-dir")


def register(node, resources):
    checkpoint = json.dumps({"Data": {"RegisteredDevices": resources}})
    write(node.kubelet_dir, {"device-plugins/kubelet_internal_checkpoint": checkpoint})


def test_the_shared_plugin_serves_our_name_until_it_stops(node):
    rival = node.listen(node.kubelet_dir / "device-plugins/ib0.sock")
    found = node.diagnosis("other-plugin")
    assert (found["status"], found["subjects"]) == ("problem", ["nvidia.com/ib0"])
    rival.close()  # its socket file stays
    assert node.is_fine("other-plugin")


def test_the_same_name_under_another_prefix_is_no_rival(node):
    node.listen(node.kubelet_dir / "device-plugins/ib0.sock")
    register(node, {"rdma/ib0": ["0"]})
    assert node.is_fine("other-plugin")


@pytest.mark.parametrize(("name", "fine"), [("nvidia.com/ib0", False), ("other.io/ib0", True)])
def test_a_plugin_in_the_registry_is_asked_its_name(node, name, fine):
    info = registration_pb2.PluginInfo(type="DevicePlugin", name=name)
    plugin = SimpleNamespace(GetInfo=lambda *_: info, NotifyRegistrationStatus=None)
    handler = sockets.handler(registration_pb2.DESCRIPTOR.services_by_name["Registration"], plugin)
    node.callback(sockets.Server([node.kubelet_dir / "plugins_registry/ib0.sock"], [handler]).stop)
    assert node.is_fine("other-plugin") == fine


def test_our_own_sockets_and_a_gpu_plugin_are_no_rivals(node):
    for name in (socket_name("nvidia.com/ib0"), "nvidia-gpu.sock"):
        node.listen(node.kubelet_dir / "device-plugins" / name)
    register(node, {"nvidia.com/ib0": ["pci-0000-10-00-0"], "nvidia.com/gpu": ["GPU-1"]})
    assert node.is_fine("other-plugin")


def test_a_nameless_plugin_is_known_by_the_ids_that_the_kubelet_has(node):
    node.configure({"name": "ib", "resourceName": "nvidia.com/ib0"})
    node.listen(node.kubelet_dir / "device-plugins/vendor.sock")
    register(node, {"nvidia.com/ib0": ["pci-0000-10-00-0"]})
    assert node.diagnosis("other-plugin")["status"] == "unknown"
    register(node, {"nvidia.com/ib0": ["1", "0"]})
    found = node.diagnosis("other-plugin")
    assert found["status"] == "problem"
    assert "IDs 0, 1" in found["message"]
    assert "vendor.sock" in found["message"]


@pytest.mark.parametrize(
    ("major", "config", "status", "words"),
    [
        (1, None, "problem", CRI_1.strip()),
        (1, "version = 2", "problem", "`enable_cdi = true`"),
        (2, f"version = 2\n{CRI_1}enable_cdi = false", "problem", CRI_1.strip()),
        (2, f"version = 3\n{CRI_2}enable_cdi = false", "problem", CRI_2.strip()),
        (2, f"version = 3\n{CRI_2}cdi_spec_dirs = ['/etc/cdi']", "problem", "from /etc/cdi"),
        (None, "version = 2", "unknown", "its version cannot be read"),
        (2, "version = ", "unknown", "is not valid TOML"),
        (2, "plugins = 3", "unknown", "wrong type"),
    ],
)
def test_cdi_is_off_or_unknown(node, major, config, status, words):
    node.set_containerd(major, config)
    found = node.diagnosis("cdi")
    assert found["status"] == status
    assert words in found["text"]
    node.flags += ["--mode=device-plugin"]
    assert node.is_fine("cdi")


@pytest.mark.parametrize(
    ("major", "config"),
    [(1, f"version = 2\n{CRI_1}enable_cdi = true"), (2, "version = 2"), (None, "version = 3")],
)
def test_cdi_is_on(node, major, config):
    node.set_containerd(major, config)
    assert node.is_fine("cdi")


def test_an_import_replaces_a_section_in_containerd_1_and_merges_in_2(node):
    write(node.files, {"etc/containerd/conf.d/gpu.toml": f"{CRI_1}sandbox_image = 'pause'"})
    config = f"version = 2\nimports = ['conf.d/*.toml', 'config.toml']\n{CRI_1}enable_cdi = "
    node.set_containerd(1, config + "true")
    assert "in /etc/containerd/conf.d/gpu.toml" in node.diagnosis("cdi")["cure"]
    node.set_containerd(2, config + "false")
    assert node.diagnosis("cdi")["status"] == "problem"


def test_the_config_is_the_one_that_the_node_s_containerd_was_given(node):
    node.add_process(15, "containerd", "--config", "/var/run/docker/containerd/containerd.toml")
    write(node.files, {"run/own.toml": f"version = 3\n{CRI_2}enable_cdi = false"})
    node.set_containerd(2, "version = 3", "-c", "/var/run/own.toml")
    assert "/var/run/own.toml" in node.diagnosis("cdi")["cure"]


def test_a_cdi_directory_that_is_mounted_from_elsewhere(node):
    node.mount("opt/cdi", node.cdi_dir)
    assert "cdiDir" in node.diagnosis("cdi")["cure"]


def test_a_config_that_is_newer_than_the_runtime_proves_nothing(node):
    node.set_containerd(2, "version = 3")
    written = int((node.files / CONTAINERD_CONFIG).stat().st_mtime)
    write(node.host.root, {"proc/20/stat": "20 (containerd) S" + " 0" * 30})
    write(node.host.root, {"proc/stat": f"btime {written + 60}"})
    assert node.is_fine("cdi")
    write(node.host.root, {"proc/stat": f"btime {written - 60}"})
    assert node.diagnosis("cdi")["status"] == "unknown"


@pytest.mark.parametrize(
    ("major", "config", "words"),
    [
        (1, None, "NRI is off in containerd"),
        (2, f"{NRI}disable = true", "set `disable = false`"),
        (2, "disabled_plugins = ['io.containerd.nri.v1.nri']", "from disabled_plugins"),
        (1, f"{NRI}disable = false", "-> restart containerd"),
    ],
)
def test_nri_is_off(node, major, config, words):
    node.nri_socket.unlink()
    node.set_containerd(major, config)
    found = node.diagnosis("nri")
    assert found["status"] == "warning"
    assert words in found["text"]
    node.configure({"name": "all", "network": {"type": "move"}})
    assert node.diagnosis("nri")["status"] == "problem"


def test_nri_is_on_but_not_where_the_agent_looks(node):
    node.nri_socket.unlink()
    node.listen(node.files / "run/nri/nri.sock")
    assert "serves NRI at /var/run/nri/nri.sock" in node.diagnosis("nri")["message"]


def test_crio_s_drop_ins_override_its_config(node):
    node.add_process(30, "/usr/bin/crio")
    write(node.files, {"etc/crio/crio.conf": "[crio.nri]\nenable_nri = true"})
    assert node.is_fine("cdi")
    drop_in = "[crio.nri]\nenable_nri = false\n[crio.runtime]\ncdi_spec_dirs = ['/etc/cdi']"
    write(node.files, {"etc/crio/crio.conf.d/10-site.conf": drop_in})
    node.nri_socket.unlink()
    assert "CRI-O reads CDI specs from /etc/cdi" in node.diagnosis("cdi")["message"]
    assert "NRI is off in CRI-O" in node.diagnosis("nri")["message"]


def test_exclusive_mode_needs_nri(node):
    write(node.host.sys, {"module/ib_core/parameters/netns_mode": "N"})
    assert node.is_fine("netns-mode")
    node.nri_socket.unlink()
    found = node.diagnosis("netns-mode")
    assert found["status"] == "problem"
    assert "netns_mode=1" in found["cure"]


def test_without_nri_pods_inherit_the_runtime_s_memlock(node):
    node.nri_socket.unlink()
    found = node.diagnosis("memlock")
    assert found["status"] == "problem"
    assert "8 MiB" in found["message"]
    assert "LimitMEMLOCK=infinity" in found["cure"]
    node.set_containerd(2, memlock="unlimited")
    assert node.is_fine("memlock")


def test_an_agent_that_is_told_not_to_lift_memlock(node):
    node.flags += ["--unlimited-memlock=false"]
    assert "nri.unlimitedMemlock" in node.diagnosis("memlock")["cure"]
