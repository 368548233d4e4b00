"""`doctor --bundle`, read back through --host-root."""

import gzip
import io
import json
import os
import subprocess
import sys
import tarfile

import pytest

from dra_driver.agent.state_files import FabricCache, NeighbourEntry, StateFiles, plugin_directory
from dra_driver.demo import samples
from dra_driver.demo.hosts import write
from dra_driver.doctor import bundle, capture
from dra_driver.doctor.aliases import Aliases
from dra_driver.fabric.api import Neighbour, ProbeFault
from dra_driver.host import nic_history, sysfs
from dra_driver.host.discovery import Host
from dra_driver.host.scan import discover
from tests.support import hosts

REPLACED = ("nodeGUID", "subnetPrefix")


def cli(*arguments):
    command = [sys.executable, "-m", "dra_driver", *map(str, arguments)]
    return subprocess.run(command, capture_output=True)


def devices(root, *flags):
    found = json.loads(cli("devices", "--host-root", root, "-o", "json", *flags).stdout)["devices"]
    for device in found:
        device["attributes"] |= {key: bool(device["attributes"][key]) for key in REPLACED}
    return found


def store(directory, name, value):
    file = getattr(StateFiles(plugin_directory(directory / "kubelet")), name)
    write(directory, {file.path: file.encode(value).decode()})


def save(root, file, *flags):
    result = cli("doctor", "--host-root", root, "--bundle", "-", *flags)
    assert result.returncode == 0, result.stderr
    file.write_bytes(result.stdout)
    return file


@pytest.mark.parametrize("sample", samples.SAMPLES)
def test_every_sample_machine_reads_back_the_same(tmp_path, sample):
    root = tmp_path / "host"
    assert cli("demo", f"--sample-host={root}", f"--sample={sample}").returncode == 0
    original = devices(root)
    assert original and devices(save(root, tmp_path / "bundle.tgz")) == original


def test_bonds_vfs_planes_and_faults_read_back_the_same(tree, tmp_path):
    rails = hosts.add_rails(tree, 4)
    hosts.add_vf(tree, "mlx5_9", "0000:20:00.2", rails[0])
    hosts.add_planes(tree, rails[1], ("ACTIVE", "DOWN"))
    rails[2].set_pcie(width=4)
    rails[3].set_state("INIT")
    hosts.add_bond(tree, 0, "41")("down")
    tree.add_nic("rxe0", None, netdev="eth0", **hosts.ETHERNET)
    tree.set_default_route("eth0")
    original = json.dumps(devices(tree.root))
    assert all(words in original for words in ("plane 2", "x4", "bond member e0p1", "INIT"))
    copy = json.dumps(devices(save(tree.root, tmp_path / "bundle.tgz")))
    assert sum("bond member nic" in each["reason"] for each in json.loads(copy)) == 1
    assert [each for each in json.loads(copy) if "bond" not in each["attributes"]["ifName"]] == [
        each for each in json.loads(original) if "bond" not in each["attributes"]["ifName"]
    ]


def test_no_address_or_telling_name_is_saved(tree, tmp_path):
    secrets = {
        "node_desc": "acme-gpu-7 mlx5_0",
        "ports/1/gids/1": "2001:0db8:7777:0001:" + "0:" * 3 + "5",
    }
    nic = tree.add_nic(
        "acme_hca", "0000:1a:00.0", netdev="enxa088c2031234", files=secrets, **hosts.ETHERNET
    )
    nic.set_address("10.77.3.9")
    write(nic.parent, {"vpd": "SN MT2233X", "net/enxa088c2031234/address": "a0:88:c2:03:12:34"})
    tree.set_default_route("enxa088c2031234")
    lost = tree.add_nic("mlx5_1", "0000:3b:00.0", netdev="acmestorage")
    known = nic_history.NodeHistory("tree")
    known.learn(discover(Host(tree.root)), [])
    store(tmp_path, "nics", known)
    lost.remove()

    file = save(tree.root, tmp_path / "bundle.tgz", "--kubelet-dir", tmp_path / "kubelet")
    content = gzip.decompress(file.read_bytes()).decode().lower()
    for secret in ("acme", "a088", "a0:88", "10.77", "0a4d:0309", "7777", "mt2233x", "010200c0"):
        assert secret not in content
    assert "it has the address 198.18." in content or "it has the address fd00" in content
    root = bundle.unpack(file)
    kept, missing = devices(root, "--kubelet-dir", root / "kubelet")
    assert kept["attributes"]["defaultRoute"] and kept["attributes"]["ifName"].startswith("nic")
    assert (missing["name"], missing["healthy"]) == ("pci-0000-3b-00-0", False)


@pytest.mark.parametrize(
    "end",
    [
        Neighbour("x", "leaf7.acme.com", "Ethernet3"),
        Neighbour("0x1070fd0300acbbcc", "", "1"),
        Neighbour("10:70:fd:ac:bb:cc", "", 'to: "acme" in Zürich (7)'),
    ],
    ids=["name", "GUID", "description"],
)
def test_no_switch_or_other_node_is_named(tree, tmp_path, end):
    hosts.add_rails(tree, 1)
    cache = FabricCache(
        boot=Host(tree.root).boot_id(),
        neighbours={"nic": NeighbourEntry(*end)},
        faults={"nic": ProbeFault("e", ("gpu-17.acme.com/pci-1", "ip-10-2-3-4/pci-1"))},
        unprobed={"nic": ""},
    )
    store(tmp_path, "fabric", cache)

    file = save(tree.root, tmp_path / "bundle.tgz", "--kubelet-dir", tmp_path / "kubelet")
    saved = (bundle.unpack(file) / "doctor.json").read_text()
    assert not [word for word in ("acme", "acbbcc", "ac:bb:cc", "10-2-3-4") if word in saved]
    said = {each["check"]: each["message"] for each in json.loads(saved)["findings"]}
    assert said["neighbour"].startswith("its cable leads to switch")
    assert "reach each other but not this NIC" in said["probes"]


def test_an_alias_is_the_same_everywhere_and_spares_what_is_no_address():
    aliases = Aliases()
    guid = aliases.addresses("a088:c203:0000:0001")
    assert (
        aliases.addresses("fe80:0000:0000:0000:a088:c203:0000:0001")
        == f"fe80:0000:0000:0000:{guid}"
    )
    harmless = "0000:1a:00.0 has firmware 28.41.1000, uverbs 231:192, since 12:30:05"
    assert aliases.addresses(harmless) == harmless
    assert "db8" not in aliases.addresses("from 2001:db8::7, in 2001:db8:1::/48.")


def test_a_stuck_nic_is_named_and_the_rest_is_saved(tree, tmp_path, monkeypatch):
    stuck, _ = hosts.add_rails(tree, 2)
    (stuck.directory / "fw_ver").unlink()
    os.mkfifo(stuck.directory / "fw_ver")  # Opening it blocks, as a read of a wedged NIC does.
    monkeypatch.setattr(capture, "_STUCK_SECONDS", 1)
    saved = bundle.pack(tree.root, tmp_path, "")
    os.close(os.open(stuck.directory / "fw_ver", os.O_WRONLY))
    (tmp_path / "bundle.tgz").write_bytes(saved.archive)
    assert saved.stuck == ["rail0"]
    assert [each["healthy"] for each in devices(tmp_path / "bundle.tgz")] == [False, True]


def test_the_counters_of_a_port_that_is_down_are_left_alone(tree, tmp_path, monkeypatch):
    hosts.add_rails(tree, 2)[1].set_state("DOWN")
    paths, read = [], sysfs._read
    monkeypatch.setattr(sysfs, "_read", lambda path: paths.append(path) or read(path))
    bundle.pack(tree.root, tmp_path, "")
    assert [path.split("/")[-5] for path in paths if path.endswith("symbol_error")] == ["rail0"]


def test_a_file_that_is_no_bundle_is_refused(tmp_path):
    with tarfile.open(tmp_path / "escape.tgz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    for file in (__file__, tmp_path / "escape.tgz"):
        result = cli("devices", "--host-root", file)
        assert result.returncode == 2 and b"doctor --bundle" in result.stderr


@pytest.mark.parametrize("then", [[], ["rdma-dra-bundle/sys/kept"]], ids=["read", "written"])
def test_no_link_in_a_bundle_leads_to_a_file_outside_it(tmp_path, then):
    (kept := tmp_path / "kept").write_text("mine")
    link = tarfile.TarInfo("rdma-dra-bundle/sys")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "linked.tgz", "w:gz") as archive:
        for entry in (link, *map(tarfile.TarInfo, then)):
            archive.addfile(entry, io.BytesIO())
    with pytest.raises(ValueError, match="doctor --bundle"):
        bundle.unpack(tmp_path / "linked.tgz")
    assert kept.read_text() == "mine"
