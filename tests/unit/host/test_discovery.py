"""Discovery, on synthetic sysfs trees."""

import os
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.config import native
from dra_driver.demo import hosts
from dra_driver.demo.hosts import link, write
from dra_driver.host import names
from dra_driver.host.discovery import Host
from dra_driver.host.scan import discover, with_unique_names
from dra_driver.model import ATTRIBUTES, NUMA_NODE, PCI_BUS_ID, PCIE_ROOT, device_of

SWITCH = "pci0000:3a/0000:3a:00.0/0000:3b:00.0"


def states(tree):
    return {state.device.kernel_name: state for state in scan_once(Host(tree.root), native.DEFAULT)}


def only(tree):
    (state,) = states(tree).values()
    return state


def has(state, **expected):
    assert {key: state.device.attributes[key] for key in expected} == expected


def test_an_infiniband_nic_has_every_attribute(tree):
    tree.add_gpu(f"{SWITCH}/0000:3c:00.0/0000:3d:00.0", numa=1)
    pkeys = {"ports/1/pkeys/1": "0x0000", "ports/1/pkeys/2": "0x8000", "ports/1/pkeys/10": "0x8001"}
    tree.add_nic("mlx5_0", f"{SWITCH}/0000:3c:01.0/0000:3e:00.0", netdev="ib0", numa=1, files=pkeys)
    state = only(tree)
    assert state.device.name == "pci-0000-3e-00-0"
    assert state.device.attributes == {
        "rdmaDevice": "mlx5_0",
        "ifName": "ib0",
        "linkLayer": "InfiniBand",
        "transport": "ib",
        "rateGbps": 400,
        "mtu": 4092,
        "ports": 1,
        "vendorID": "15b3",
        "deviceID": "1021",
        "kernelDriver": "mlx5_core",
        "firmware": "28.41.1000",
        "nodeGUID": "a088:c203:0000:0000",
        "subnetPrefix": "fe80:0000:0000:0000",
        "pkeys": "0xffff,0x8001",
        "isVF": False,
        "pfAddress": "",
        "defaultRoute": False,
        "pcieSwitch": "0000:3b:00.0",
        "nearestGPU": "0000:3d:00.0",
        "role": "compute",
        "rail": 0,
        "gpuDistance": "switch",
        "group": "ib",
        "shared": False,
        PCIE_ROOT: "pci0000:3a",
        PCI_BUS_ID: "0000:3e:00.0",
        NUMA_NODE: 1,
    }


@pytest.mark.parametrize(
    ("driver", "layer", "node_type", "transport", "group"),
    [
        ("bnxt_en", "Ethernet", "1: CA", "roce", "roce"),
        ("ice", "Ethernet", "4: RNIC", "iwarp", "roce"),
        ("efa", "Unknown", "7: unspecified", "efa", "other"),
    ],
)
def test_other_vendors_are_offered(tree, driver, layer, node_type, transport, group):
    tree.add_nic(
        "dev0", "0000:3b:00.0", driver=driver, link_layer=layer, files={"node_type": node_type}
    )
    has(only(tree), transport=transport, group=group, ifName="")
    assert only(tree).offered


def test_soft_roce_is_named_for_its_netdev_and_has_no_standard_attributes(tree):
    tree.add_nic("rxe0", None, netdev="Eth_0.100", link_layer="Ethernet", rate=2.5)
    state = only(tree)
    assert state.device.name == "eth-0-100"
    has(state, ifName="Eth_0.100", rateGbps=2, mtu=9000, vendorID="")
    assert state.device.attributes.keys() == {*ATTRIBUTES, "role", "rail"}


def test_virtual_functions_and_sub_functions(tree):
    physical = tree.add_nic("mlx5_0", "0000:3b:00.0", netdev="p0", link_layer="Ethernet")
    tree.add_netdev("eth0", physical.parent, phys_port_name="pf0vf0")  # a representor
    link(tree.add_nic("mlx5_1", "0000:3b:00.2", numa=-1).parent / "physfn", physical.parent)
    write(physical.parent, {"mlx5_core.sf.2/sfnum": 7})
    tree.add_nic("mlx5_2", physical.parent / "mlx5_core.sf.2", netdev="sf7", link_layer="Ethernet")
    found = states(tree)
    has(found["mlx5_0"], ifName="p0", isVF=False)
    has(found["mlx5_1"], isVF=True, pfAddress="0000:3b:00.0")
    assert NUMA_NODE not in found["mlx5_1"].device.attributes
    has(found["mlx5_2"], ifName="sf7", vendorID="15b3", kernelDriver="mlx5_core")
    assert found["mlx5_2"].device.name == "pci-0000-3b-00-0-sf7"


@pytest.mark.parametrize("kernel_names_it", [True, False])
def test_a_bond_is_one_device_and_a_vlan_on_it_carries_the_default_route(tree, kernel_names_it):
    files = {"ports/1/gid_attrs/ndevs/0": "bond0"} if kernel_names_it else {}
    nic = tree.add_nic(
        "mlx5_bond_0", "0000:3b:00.0", netdev="p0", link_layer="Ethernet", files=files
    )
    bond = tree.add_netdev("bond0", mtu=4200, **{"bonding/slaves": "p0 p1"})
    link(nic.parent / "net/p0/master", bond)
    link(bond / "upper_bond0.7", tree.add_netdev("bond0.7"))
    write(
        tree.root, {"proc/net/route": "Iface\nbond0.7 00000000 0100000A 0003 0 0 0 00000000 0 0 0"}
    )
    has(only(tree), ifName="bond0", mtu=4200, defaultRoute=True)
    assert only(tree).device.bonded
    assert only(tree).device.netdevs == ("bond0", "p0", "p1")


def test_a_two_port_nic_is_described_by_its_lowest_active_port(tree):
    nic = tree.add_nic("mlx4_0", "0000:3b:00.0", netdev="ib0", ports=2)
    tree.add_netdev("ib1", nic.parent, dev_port=1)
    tree.add_netdev("ib1.8001", nic.parent, dev_port=1)
    write(nic.parent, {"net/ib1.8001/parent": "ib1"})
    nic.set_state("DOWN", port=1)
    nic.set_rate(56, port=2)
    has(only(tree), ifName="ib1", rateGbps=56, ports=2)
    assert only(tree).device.variable[1] == "mlx4_0:2"
    assert not only(tree).conditions.blocking
    nic.set_state("DOWN", port=2)
    has(only(tree), ifName="ib0")
    assert "link down on port 1, physical state Polling" in only(tree).conditions.blocking.message


def test_uverbs_is_found_through_ibdev_and_is_the_only_node_needed(tree):
    tree.add_nic("mlx5_0", "0000:3b:00.0", uverbs=11, link_layer="Ethernet")
    tree.add_nic("mlx5_11", "0000:5c:00.0", uverbs=0)
    (tree.root / "dev/infiniband/by-ibdev").mkdir()
    for name in ("rdma_cm", "umad11", "uverbs0"):
        (tree.root / "dev/infiniband" / name).unlink()
    found = states(tree)
    assert [node.path for node in found["mlx5_0"].device.nodes(management=True)] == [
        "/dev/infiniband/uverbs11"
    ]
    assert "no uverbs node" in found["mlx5_11"].unavailable_reason


def test_uverbs_is_found_below_the_function_when_the_class_is_missing(tree):
    tree.add_nic("mlx4_0", "0000:82:00.0")
    shutil.rmtree(tree.sys / "class/infiniband_verbs")
    assert only(tree).offered


def test_a_bare_class_directory_with_no_newlines_is_read(tree):
    for name, text in {
        "fw_ver": "28.41.1000",
        "ports/1/state": "4: ACTIVE",
        "ports/1/rate": "400 Gb/sec (4X NDR)",
    }.items():
        path = tree.sys / "class/infiniband/mlx5_bond_0" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    has(only(tree), firmware="28.41.1000", rateGbps=400)
    assert (only(tree).device.name, only(tree).conditions.blocking) == ("mlx5-bond-0", None)


def test_gpus_are_told_apart_by_switch_then_numa_node(tree):
    tree.add_function(
        f"{SWITCH}/0000:3c:03.0", vendor="1a03", device="2000", kind=0x030000
    )  # a BMC
    tree.add_gpu("pci0000:3a/0000:3a:01.0/0000:40:00.0/0000:41:00.0/0000:42:00.0")
    tree.add_gpu(f"{SWITCH}/0000:3c:02.0/0000:4f:00.0")
    tree.add_nic("same_switch", f"{SWITCH}/0000:3c:01.0/0000:3e:00.0")
    tree.add_nic("same_socket", "pci0000:10/0000:10:00.0/0000:11:00.0")
    tree.add_nic("other_socket", "pci0000:90/0000:90:00.0/0000:91:00.0", numa=1)
    found = states(tree)
    has(found["same_switch"], nearestGPU="0000:4f:00.0")
    has(found["same_socket"], nearestGPU="0000:42:00.0", pcieSwitch="")
    has(found["other_socket"], nearestGPU="")


def test_a_function_outside_a_pci_root_has_no_pcie_root(tree):
    tree.add_nic("mlx5_0", "LNXSYSTM:00/VMBUS:01/pci0101:00/0101:00:00.0")
    assert PCIE_ROOT not in only(tree).device.attributes
    assert only(tree).device.name == "pci-0101-00-00-0"


@pytest.mark.parametrize("harm", ["remove", "directory", "garbage", "huge"])
def test_no_single_bad_file_hides_a_device(tree, harm):
    nic = tree.add_nic("mlx5_0", "0000:3b:00.0", netdev="ib0")
    tree.add_nic("mlx5_1", "0000:5c:00.0")
    (tree.sys / "class/infiniband/dangling").symlink_to("nowhere")
    for path in [path for path in nic.parent.rglob("*") if path.is_file()]:
        original = path.read_bytes()
        path.unlink()
        if harm == "directory":
            path.mkdir()
        elif harm != "remove":
            path.write_bytes(b"\xff\x00\x1b[2J" if harm == "garbage" else b"9" * 9000)
        found = states(tree)
        assert found.keys() == {"mlx5_0", "mlx5_1"}, path
        assert found["mlx5_1"].offered
        for value in found["mlx5_0"].device.attributes.values():
            assert len(value.encode()) <= 64 if isinstance(value, str) else 0 <= value < 2**63, path
        if path.is_dir():
            path.rmdir()
        path.write_bytes(original)


def test_a_blocked_device_is_listed_by_name(tree):
    nic = tree.add_nic("mlx5_0", "0000:3b:00.0")
    tree.add_nic("mlx5_1", "0000:5c:00.0")
    (nic.directory / "ports/1/state").unlink()
    os.mkfifo(nic.directory / "ports/1/state")
    found = states(tree)
    assert (found["mlx5_0"].device.name, found["mlx5_0"].conditions.blocking.reason) == (
        "pci-0000-3b-00-0",
        "Unresponsive",
    )
    assert not found["mlx5_1"].conditions.blocking


def test_two_devices_on_one_function_get_two_names_and_a_newcomer_takes_neither(tree):
    first = tree.add_nic("siw0", "0000:3b:00.0")
    tree.add_nic("rxe0", first.parent)
    readings = discover(Host(tree.root))
    assert len({reading.device.name for reading in readings}) == 2
    clashing = [
        type(r)(type(r.device)(name="same", attributes=r.device.attributes), r.link)
        for r in readings
    ]
    renamed = {
        r.device.kernel_name: r.device.name for r in with_unique_names(clashing, {"siw0": "same"})
    }
    assert renamed["siw0"] == "same" != renamed["rxe0"]


def test_pkeys_stop_at_what_fits(tree):
    tree.add_nic(
        "mlx5_0", "0000:3b:00.0", files={f"ports/1/pkeys/{n}": hex(0x8001 + n) for n in range(128)}
    )
    assert only(tree).device.attributes["pkeys"].split(",") == [hex(0x8001 + n) for n in range(9)]


def test_the_sample_host_pairs_each_nic_with_its_own_gpu(tmp_path):
    found = states(hosts.gpu_server(tmp_path)).values()
    assert len({state.device.attributes["nearestGPU"] for state in found}) == 8
    assert all(state.device.simulated for state in found)


@given(st.text() | st.from_regex(r"[a-z]{1,70}-s[0-9]{1,3}", fullmatch=True))
def test_any_text_makes_a_label_that_leaves_room_for_a_share(text):
    name = names.label(text)
    assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", f"{name}-s1023")
    assert device_of(name) == device_of(f"{name}-s1023") == name
