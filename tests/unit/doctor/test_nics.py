import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from dra_driver.cli.main import main
from dra_driver.demo import samples
from dra_driver.demo.hosts import link, write
from dra_driver.doctor import findings
from dra_driver.host.discovery import SIMULATED_MARKER
from tests.support.doctor import Node, doctor, only, statuses
from tests.support.gpu_switches import add_gpus_with_nics
from tests.support.hosts import add_planes

ADDRESSED = {"ports/1/gids/5": "0000:0000:0000:0000:0000:ffff:0a00:0007"}


@pytest.fixture
def node():
    with tempfile.TemporaryDirectory() as short, Node(Path(short)) as node:  # for socket paths
        yield node


def add_roce(node, **options):
    return node.host.add_nic(
        "mlx5_2", "0000:20:00.0", netdev="rdma0", link_layer="Ethernet", **options
    )


def add_function(node, vendor, device, driver="", kind=0x020000, address="0000:30:00.0"):
    return node.host.add_function(
        f"pci0000:30/{address}", vendor=vendor, device=device, kind=kind, driver=driver
    )


def test_a_good_node_passes_every_check(node):
    add_roce(node, files=ADDRESSED | {f"ports/1/gids/{n}": "::" for n in range(6, 16)})
    node.configure({"name": "a", "shares": 2})
    assert "rangeStart" in node.diagnosis("pod-address")["cure"]
    network = {"type": "ipvlan", "subnet": "10.0.0.0/24"}
    node.configure({"name": "a", "match": {"ifName": "rdma0"}, "network": network}, {"name": "b"})
    found = node.findings()
    assert [finding for finding in found if finding["status"] != "ok"] == []
    assert len({finding["check"] for finding in found}) == 14


@pytest.mark.parametrize(
    ("vendor", "device", "driver", "status", "words"),
    [
        ("15b3", "1021", "", "problem", "has no driver -> run `modprobe -a mlx5_core mlx5_ib`"),
        ("15b3", "1021", "mlx5_core", "problem", "bound to mlx5_core, but has no RDMA device"),
        ("15b3", "1003", "", "problem", "mlx4_ib"),
        ("1d0f", "efa1", "", "problem", "modprobe -a efa"),
        ("8086", "1592", "ice", "warning", "irdma"),
        ("1dd8", "1002", "ionic", "warning", "ionic_rdma"),
    ],
)
def test_a_nic_without_its_driver(node, vendor, device, driver, status, words):
    add_function(node, vendor, device, driver)
    found = node.diagnosis("pci-driver")
    assert (found["status"], found["subjects"]) == (status, ["0000:30:00.0"])
    assert words in found["text"]


@pytest.mark.parametrize(
    "function",
    [("15b3", "101e", "vfio-pci"), ("8086", "1521", "igb"), ("15b3", "1979", "", 0x060400)],
    ids=["passed through", "no RDMA", "a bridge"],
)
def test_functions_that_need_no_rdma_driver(node, function):
    add_function(node, *function)
    assert node.is_fine("pci-driver")


def test_rails_with_only_their_ethernet_driver_are_a_problem(node):
    add_gpus_with_nics(node.host, 8)
    found = node.diagnosis("pci-driver")
    assert (found["status"], len(found["subjects"])) == ("problem", 8)
    assert "modprobe -a ionic ionic_rdma" in found["cure"]


def test_the_second_port_of_a_bond_needs_no_device_of_its_own(node):
    node.host.add_nic("mlx5_bond_0", "0000:30:00.0", netdev="p0", link_layer="Ethernet")
    add_function(node, "15b3", "1021", "mlx5_core", address="0000:30:00.1")
    assert not node.is_fine("pci-driver")
    bond = node.host.add_netdev("bond0", **{"bonding/slaves": "p0 p1"})
    link(node.host.nics["mlx5_bond_0"].parent / "net/p0/master", bond)
    assert node.is_fine("pci-driver")


def test_devices_that_are_away_in_pods_are_not_missing(node):
    write(node.host.sys, {"module/ib_core/parameters/netns_mode": "N"})
    for name, nic in node.host.nics.items():
        (node.host.sys / "class/infiniband" / name).unlink()
        shutil.rmtree(nic.directory)
    assert node.is_fine("pci-driver")
    assert node.diagnosis("devices")["status"] == "unknown"


def test_a_host_with_no_device(node):
    for nic in node.host.nics.values():
        nic.remove()
    assert "load the NIC's RDMA driver" in node.diagnosis("devices")["cure"]


@pytest.mark.parametrize(
    ("module", "entry", "nodes"),
    [("ib_uverbs", "infiniband_verbs", "uverbs*"), ("rdma_ucm", "misc", "rdma_cm")],
)
def test_a_missing_module_is_told_from_a_missing_node(node, module, entry, nodes):
    for path in (node.host.root / "dev/infiniband").glob(nodes):
        path.unlink()
    assert f"{module} is loaded, but" in node.diagnosis(module)["message"]
    shutil.rmtree(node.host.sys / "class" / entry)
    found = node.diagnosis(module)
    assert found["status"] == "problem"
    assert f"modprobe {module}" in found["cure"]


def test_what_a_partial_tree_hides_is_unknown(node):
    nic = add_roce(node)
    for path in ("dev", "proc", "sys/bus", "sys/module"):
        shutil.rmtree(node.host.root / path)
    for path in ("fw_ver", "ports/1/rate", "ports/1/gids/0"):
        (nic.directory / path).unlink()
    node.nri_socket.unlink()
    found = node.findings()
    hidden = "pci-driver ib_uverbs rdma_ucm link-rate firmware roce-address cdi nri netns-mode"
    for check in [*hidden.split(), "memlock"]:
        assert statuses(found, check) == {"unknown"}, check


@pytest.mark.parametrize(
    ("state", "words"), [("DOWN", "Polling -> check the cable"), ("INIT", "start one (opensm)")]
)
def test_a_link_that_is_not_active(node, state, words):
    node.host.nics["mlx5_1"].set_state(state)
    node.host.nics["mlx5_1"].set_rate(10)  # as an idle port reports
    found = node.diagnosis("link")
    assert (found["status"], found["subjects"]) == ("problem", ["mlx5_1"])
    assert words in found["text"]
    assert node.is_fine("link-rate")


def test_a_dead_link_that_the_config_leaves_out_is_a_warning(node):
    node.host.nics["mlx5_1"].set_state("DOWN")
    node.configure({"name": "cabled", "exclude": {"ifName": "ib1"}})
    assert node.diagnosis("link")["status"] == "warning"


def test_a_link_slower_than_its_peers(node):
    for n in (2, 3):
        node.host.add_nic(f"mlx5_{n}", f"0000:{n}c:00.0", netdev=f"ib{n}")
    node.host.nics["mlx5_0"].set_rate(200)
    found = node.diagnosis("link-rate")
    assert (found["status"], found["subjects"]) == ("problem", ["mlx5_0"])
    assert "200 Gb/s, and the other rails at 400" in found["message"]
    node.configure(
        {"name": "storage", "match": {"ifName": "ib0"}, "minRateGbps": 200}, {"name": "a"}
    )
    assert node.is_fine("link-rate")


def test_a_slow_link_that_is_tolerated_is_only_a_warning(node):
    node.host.nics["mlx5_0"].set_rate(200)
    node.configure({"name": "a", "minRateGbps": 400})
    assert node.diagnosis("link")["status"] == "problem"
    node.configure({"name": "a", "minRateGbps": 400, "tolerate": ["SlowLink"]})
    assert node.diagnosis("link")["status"] == "warning"


def test_mixed_firmware_names_the_older(node):
    write(node.host.nics["mlx5_1"].directory, {"fw_ver": "28.9.1000"})
    found = node.diagnosis("firmware")
    assert (found["status"], found["subjects"]) == ("problem", ["mlx5_1"])
    assert "28.9.1000, and its peer mlx5_0 has 28.41.1000" in found["message"]


def test_another_model_is_no_peer(node):
    node.host.add_nic("mlx5_2", "0000:20:00.0", device="101b", rate=100, files={"fw_ver": "20.1"})
    assert node.is_fine("link-rate")
    assert node.is_fine("firmware")


def test_a_roce_port_with_no_address(node):
    add_roce(node, files={"ports/1/gids/1": "0000:" * 7 + "0000"})
    found = node.diagnosis("roce-address")
    assert found["status"] == "problem"
    assert "dev rdma0" in found["cure"]
    node.configure({"name": "all", "network": {"type": "macvlan", "subnet": "10.1.0.0/24"}})
    assert node.is_fine("roce-address")


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([{"match": {"ifName": "rdma*"}}], "wanted ifName rdma*, found ib0, ib1"),
        ([{"match": {"ifName": "ib0"}, "exclude": {"vendorID": "15b3"}}], "`exclude` removes"),
        ([{"match": {"ifName": "ib*"}}, {"match": {"ifName": "ib0"}}], "earlier group g0 takes"),
    ],
)
def test_a_group_that_matches_nothing(node, groups, words):
    node.configure(*({"name": f"g{n}", **group} for n, group in enumerate(groups)))
    found = node.diagnosis("selector")
    assert found["status"] == "problem"
    assert words in found["message"]


def test_groups_by_rack_are_not_judged_without_the_nodes_labels(node):
    every = {"match": {"ifName": "ib*"}}
    racks = ({"name": rack, "nodeSelector": {"rack": rack}, **every} for rack in "ab")
    node.configure(*racks, {"name": "rest", **every})
    assert statuses(node.findings(), "selector") == {"unknown"}


def test_a_pool_that_matches_nothing(node):
    pool = {"resourceName": "hca", "rdmaHcaMax": 9, "selectors": {"deviceIDs": ["1017"]}}
    node.configure(configList=[pool])
    found = node.diagnosis("selector")
    assert found["subjects"] == ["rdma/hca"]
    assert found["message"].endswith("wanted deviceIDs 1017, found 1021")


def test_a_default_group_may_be_empty_when_it_comes_from_a_file(node):
    roce = {"name": "roce", "match": {"linkLayer": ["Ethernet"]}}
    node.configure({**roce, "resourceName": "nvidia.com/rdma0"}, {"name": "other"})
    assert node.is_fine("selector")


def test_a_sample_host_is_said_to_be_one(node):
    write(node.host.root, {SIMULATED_MARKER: ""})
    assert "simulated" in node.diagnosis("devices")["message"]


def test_a_device_that_blocks_is_reported_and_the_command_ends(node):
    state = node.host.nics["mlx5_0"].directory / "ports/1/state"
    state.unlink()
    os.mkfifo(state)
    node.configure({"name": "rail", "match": {"ifName": "ib0"}})
    command = [sys.executable, "-m", "dra_driver", "doctor", *node.arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "mlx5_0: the port's state cannot be read" in result.stdout
    assert "mlx5_1: active at 400 Gb/s" in result.stdout
    assert "unknown  selector" in result.stdout


def test_a_check_that_blocks_is_unknown_and_holds_up_no_other(node, monkeypatch):
    monkeypatch.setattr(findings, "PATIENCE_SECONDS", 2)
    gid = add_roce(node).directory / "ports/1/gids/1"
    os.mkfifo(gid)
    found = node.findings()
    os.close(os.open(gid, os.O_WRONLY))  # ends the read
    assert statuses(found, "roce-address") == {"unknown"}
    assert statuses(found, "netns-mode") == {"ok"}


@pytest.mark.parametrize("terminal", [True, False])
def test_output_is_coloured_only_on_a_terminal_and_never_by_sysfs(
    node, capsys, monkeypatch, terminal
):
    write(node.host.nics["mlx5_1"].directory, {"fw_ver": "1\x1b[2J\x07"})
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert main(["doctor", *node.arguments]) == 1
    output = capsys.readouterr().out
    assert "it has 1[2J," in output
    assert ("\x1b" in output) == ("\x1b[31mproblem" in output) == terminal
    assert "\n1 problem, 0 warnings, 0 unknown" in output


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_no_sample_host_has_a_problem(node, name):
    for nic in node.host.nics.values():
        nic.remove()
    shutil.rmtree(node.host.sys)
    samples.build(name, node.host.root)
    amiss = [f["message"] for f in node.findings() if f["status"] != "ok"]
    assert len(amiss) == 1, amiss
    assert "sample host" in amiss[0]


def test_a_network_that_cannot_work_is_named_before_any_pod_tries_it(node):
    add_roce(node, files={f"ports/1/gids/{n}": "::" for n in range(1, 128)})
    network = {"type": "macvlan", "subnet": "10.78.0.0/16"}
    node.configure({"name": "all", "shares": 100, "network": network})
    found = {f["status"]: f for f in node.findings() if f["check"] == "network"}
    assert found["problem"]["subjects"] == ["mlx5_0", "mlx5_1"]
    assert "128 GID slots hold about 31 pods" in found["warning"]["message"]


def test_efa_cannot_serve_exclusive_netns_mode(node):
    node.host.add_nic("efa_0", "0000:40:00.0", driver="efa", link_layer="Unknown")
    write(node.host.sys, {"module/ib_core/parameters/netns_mode": "N"})
    assert "netns shared" in node.diagnosis("network")["cure"]


def test_a_pod_is_told_the_index_of_its_only_full_partition(node, monkeypatch):
    write(
        node.host.nics["mlx5_0"].directory,
        {"ports/1/pkeys/0": "0x7fff", "ports/1/pkeys/1": "0x8123"},
    )
    arguments = "--in-pod", f"--host-root={node.host.root}"
    found = only(doctor(*arguments)[1], "pkey")
    assert (found["subjects"], found["details"]) == (["mlx5_0"], {"pkeyIndex": 1})
    assert "NCCL_IB_PKEY=1" in found["cure"]
    monkeypatch.setenv("NCCL_IB_PKEY", "1")
    assert "set MC_PKEY_INDEX=1" in [each["cure"] for each in doctor(*arguments)[1]]
    monkeypatch.setenv("MC_PKEY_INDEX", "1")
    assert only(doctor(*arguments)[1], "pkey")["subjects"] == ["mlx5_1"]


def test_a_multi_plane_port_needs_its_sub_device(node):
    nic = node.host.add_nic("mlx5_2", "0000:20:00.0", device="1023", uverbs=9)
    (node.host.root / "dev/infiniband/issm9").unlink()
    found = only(node.findings(), "planes")
    assert found["subjects"] == ["mlx5_2"]
    assert "type SMI" in found["cure"]
    add_planes(node.host, nic)
    assert not statuses(node.findings(), "planes")


@pytest.mark.parametrize(
    ("driver", "abi", "expected"),
    [("bnxt_en", 1, set()), ("bnxt_en", 6, {"unknown"}), ("ionic", 1, {"unknown"})],
)
def test_a_nic_that_the_stock_image_cannot_open(node, driver, abi, expected):
    nic = add_roce(node, driver=driver, uverbs=9)
    write(nic.parent, {"infiniband_verbs/uverbs9/abi_version": abi})
    assert statuses(node.findings(), "provider") == expected
