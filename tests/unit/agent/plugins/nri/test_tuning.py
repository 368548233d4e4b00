"""Tuning on a sample host. Plain files stand in for configfs, and a list for the Events."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from dra_driver.agent.ledger.ledger import Holder
from dra_driver.agent.plugins.nri.containers import ContainerDevices
from dra_driver.agent.plugins.nri.traffic_classes import TrafficClasses
from dra_driver.agent.plugins.nri.tuning import Tuning
from dra_driver.agent.state_files import StateFiles
from dra_driver.demo.hosts import write
from dra_driver.host.discovery import Host
from dra_driver.host.net import netns_sysfs
from dra_driver.host.scan import discover
from dra_driver.model import Attachment, Grant, GrantedDevice, Ref, Sandbox
from dra_driver.rpc import nri_pb2
from tests.unit.doctor.test_pod import gid

SANDBOX = Sandbox(
    id="s", pod=Ref(uid="u", namespace="ml", name="p"), netns="/proc/thread-self/ns/net"
)


class Node:
    def __init__(self, tree, directory):
        self.tree, self.directory, self.grants, self.damaged, self.events = (
            tree,
            directory,
            [],
            {},
            [],
        )
        tree.root.mkdir(exist_ok=True)
        (tree.root / "proc").mkdir(exist_ok=True)
        (tree.root / "proc/thread-self").symlink_to("/proc/thread-self")
        self.start()

    def start(self, boot="first"):
        ledger = SimpleNamespace(
            get=lambda _: None, grants=lambda: self.grants, damaged=lambda: self.damaged
        )
        monitor = SimpleNamespace(snapshot=SimpleNamespace(device=lambda granted: granted.device))
        recorder = SimpleNamespace(record=lambda *event, **_: self.events.append(event))
        root, file = self.tree.root, StateFiles(self.directory).rdma_cm
        self.classes = TrafficClasses(root, ledger, file, boot)
        self.tuning = Tuning(root, monitor, ledger, self.classes, recorder)

    def hold(self, name, address=None, **terms):
        devices = {r.device.kernel_name: r.device for r in discover(Host(self.tree.root))}
        device = devices[name]
        attachment = Attachment(sandbox=SANDBOX, addresses=(address,) if address else ())
        granted = GrantedDevice(unit=name, device=device, attachment=attachment, **terms)
        self.grants.append(grant := Grant(holdings=(granted,)))
        return Holder(grant, granted)

    def create(self, *holders):
        adjustment = self.tuning.adjustment(SANDBOX, nri_pb2.Container(), ContainerDevices(holders))
        return {each.key: each.value for each in adjustment.env}


@pytest.fixture
def node(tree, tmp_path):
    for n, slot in enumerate((4, 5)):
        files = gid(3, f"10.0.{n}.1") | gid(slot, f"10.0.{n}.7")
        tree.add_nic(f"mlx5_{n}", f"0000:1{n}:00.0", link_layer="Ethernet", files=files)
    tree.add_nic(
        "mlx5_2", "0000:12:00.0", files={"ports/1/pkeys/0": "0x7fff", "ports/1/pkeys/1": "0x8123"}
    )
    return Node(tree, tmp_path)


@pytest.fixture
def tos(tree):
    path = "sys/kernel/config/rdma_cm/mlx5_0/ports/1/default_roce_tos"
    write(tree.root, {path: "32"})
    return tree.root / path


def test_a_pod_is_told_when_no_variable_can_name_its_gids(node):
    holders = [node.hold(f"mlx5_{n}", f"10.0.{n}.7/24", exclusive=False) for n in (0, 1)]
    assert node.create(holders[0])["MC_GID_INDEX"] == "4"
    assert node.events == []
    assert set(node.create(*holders)) == {"NCCL_IB_HCA", "UCX_IB_ROCE_SUBNETS"}
    [(subject, reason, message)] = node.events
    assert (subject["name"], reason) == ("p", "RdmaAmbiguousGid")
    assert "NCCL, NVSHMEM, Mooncake can send" in message


def test_a_moved_device_is_read_in_its_pods_sysfs(node, tmp_path, monkeypatch):
    """A directory stands in for the sysfs that is mounted in the pod's namespace."""
    roce = node.hold("mlx5_0", "10.0.0.7/24", device_moved=True)
    infiniband = node.hold("mlx5_2", device_moved=True)
    (inside := tmp_path / "inside/class/infiniband").mkdir(parents=True)
    for name in ("mlx5_0", "mlx5_2"):
        link = node.tree.sys / "class/infiniband" / name
        (inside / name).symlink_to(link.resolve())
        link.unlink()
    monkeypatch.setattr(netns_sysfs, "mounted", lambda _: nullcontext(f"{tmp_path}/inside"))
    assert node.create(roce)["UCX_IB_GID_INDEX"] == "4"
    assert node.create(infiniband)["NCCL_IB_PKEY"] == "1"


def test_the_hosts_class_is_put_back_after_the_last_holder_by_a_later_agent(node, tos):
    for traffic_class in (106, 96):
        node.create(node.hold("mlx5_0", traffic_class=traffic_class))
        node.start()
    node.grants.pop(0)
    node.classes.restore_unused()
    assert int(tos.read_text()) == 96
    node.grants, node.damaged = [], {"claim-u": None}
    node.classes.restore_unused()
    assert int(tos.read_text()) == 96
    node.damaged = {}
    node.start()
    node.classes.restore_unused()
    assert int(tos.read_text()) == 32
    tos.write_text("96")
    node.classes.restore_unused()
    assert int(tos.read_text()) == 96


@pytest.mark.parametrize(("boot", "value"), [("first", 8), ("second", 106)])
def test_a_class_that_the_host_has_since_set_stays(node, tos, boot, value):
    node.create(node.hold("mlx5_0", traffic_class=106))
    tos.write_text(str(value))
    node.grants.clear()
    node.start(boot)
    node.classes.restore_unused()
    assert int(tos.read_text()) == value
