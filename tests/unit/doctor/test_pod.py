import ipaddress
import resource
import shutil

import pytest

from dra_driver.demo.hosts import HostTree, write
from dra_driver.doctor import memlock
from tests.support.doctor import doctor, only, statuses

UNLIMITED = resource.RLIM_INFINITY
FIB_TRIE = """Main:
  +-- 0.0.0.0/0 3 0 5
     |-- 10.0.0.1
        /32 link UNICAST
     |-- 10.0.0.7
        /32 link UNICAST
        /32 host LOCAL
"""


def gid(slot, address, kind="RoCE v2"):
    full = ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}")
    return {
        f"ports/1/gids/{slot}": full.packed.hex(":", 2),
        f"ports/1/gid_attrs/types/{slot}": kind,
        f"ports/1/gid_attrs/ndevs/{slot}": "rdma0",
    }


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """It has mlx5_1 and mlx5_10 of the host's three, and the address 10.0.0.7."""
    monkeypatch.delenv("NCCL_IB_HCA", raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (UNLIMITED, UNLIMITED))
    tree = HostTree(tmp_path)
    tree.add_nic("mlx5_0", "0000:10:00.0", state="DOWN")
    tree.add_nic("mlx5_1", "0000:11:00.0", link_layer="Ethernet", files=gid(3, "10.0.0.1"))
    tree.add_nic("mlx5_10", "0000:12:00.0")
    (tmp_path / "dev/infiniband/uverbs0").unlink()
    write(tmp_path, {"proc/net/fib_trie": FIB_TRIE})
    own = gid(10, "10.0.0.7", "IB/RoCE v1") | gid(11, "10.0.0.7") | gid(4, "::")
    write(tree.nics["mlx5_1"].directory, own)
    return tree


def examine(pod):
    return doctor("--in-pod", "--host-root", pod.root)[1]


def indexes(findings):
    return {f["subjects"][0]: f["details"].get("gidIndex") for f in findings if f["check"] == "gid"}


def test_a_library_that_would_take_the_hosts_address_is_a_problem(pod):
    found = [each for each in examine(pod) if each["check"] == "libraries"]
    assert [each["status"] for each in found] == [
        "problem",
        "problem",
        "problem",
        "warning",
        "problem",
    ]
    assert "GID index 3 is 10.0.0.1, the address of the host" in found[0]["message"]
    assert found[2]["cure"] == "set UCX_IB_GID_INDEX=11"


def test_a_good_pod_is_told_of_its_own_devices_and_gid_indexes(pod, monkeypatch):
    for name in ("NCCL_IB_ADDR_RANGE", "NVSHMEM_IB_ADDR_RANGE", "UCX_IB_ROCE_SUBNETS"):
        monkeypatch.setenv(name, "10.0.0.7/32")
    monkeypatch.setenv("FI_VERBS_GID_IDX", "11")
    monkeypatch.setenv("MC_GID_INDEX", "11")
    status, found = doctor("--in-pod", "--host-root", pod.root)
    assert (status, {finding["status"] for finding in found}) == (0, {"ok"})
    assert [f["subjects"] for f in found if f["check"] == "devices"] == [["mlx5_1"], ["mlx5_10"]]
    assert indexes(found) == {"mlx5_1": 11, "mlx5_10": 0}


def about(library, findings):
    return [f for f in findings if f["check"] == "libraries" and f["message"].startswith(library)]


@pytest.mark.parametrize("index", ["3", "4"])
def test_a_fixed_index_that_suits_one_of_two_nics_is_to_be_removed(pod, monkeypatch, index):
    write(pod.nics["mlx5_1"].directory, gid(3, "10.0.0.7") | gid(10, "::") | gid(11, "::"))
    pod.add_nic("mlx5_2", "0000:13:00.0", link_layer="Ethernet", files=gid(4, "10.0.1.7"))
    write(pod.root, {"proc/net/fib_trie": FIB_TRIE + FIB_TRIE.replace("10.0.0.", "10.0.1.")})
    monkeypatch.setenv("NCCL_IB_GID_INDEX", index)
    cures = [f["cure"] for f in about(("NCCL", "Mooncake"), examine(pod)) if f["status"] != "ok"]
    assert cures == ["remove NCCL_IB_GID_INDEX from the pod and its image"] * 2
    monkeypatch.delenv("NCCL_IB_GID_INDEX")
    assert {f["status"] for f in about(("NCCL", "Mooncake"), examine(pod))} == {"ok"}


def test_a_privileged_container_is_judged_by_what_it_holds(pod, monkeypatch):
    write(pod.root, {"dev/infiniband/uverbs0": ""})  # Its link is down.
    monkeypatch.setenv("RDMA_DEVICE_PCI_0000_12_00_0", "mlx5_10:1")
    monkeypatch.setenv("NCCL_IB_HCA", "=mlx5_10:1")
    found = [each for each in examine(pod) if each["status"] != "ok"]
    assert [(f["status"], f["message"].partition(", which")[0]) for f in found] == [
        ("warning", f"{name} also opens mlx5_0, mlx5_1") for name in ("NVSHMEM", "UCX", "Mooncake")
    ]
    monkeypatch.setenv("NVSHMEM_HCA_LIST", "mlx5_10:1")
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_10:1,eth0")
    monkeypatch.setenv("MC_TE_FILTERS", "mlx5_10")
    assert {each["status"] for each in examine(pod)} == {"ok"}


def test_a_pod_that_requested_nothing_is_told_how_to_ask(pod):
    shutil.rmtree(pod.root / "dev/infiniband")
    status, [found] = doctor("--in-pod", "--host-root", pod.root)
    assert status == 1
    assert "nvidia.com/rdma0" in found["cure"]
    assert "ResourceClaimTemplate" in found["cure"]


def test_a_node_that_does_not_open(pod):
    node = pod.root / "dev/infiniband/uverbs1"
    node.unlink()
    node.mkdir()  # which even root cannot open for writing
    found = only(examine(pod), "devices")
    assert (found["status"], found["subjects"]) == ("problem", ["mlx5_1"])


def test_a_device_that_was_not_moved_in(pod):
    (pod.sys / "class/infiniband/mlx5_1").unlink()
    assert "exclusive" in only(examine(pod), "devices")["cure"]


def test_a_granted_device_without_its_node(pod, monkeypatch):
    monkeypatch.setenv("RDMA_DEVICE_PCI_0000_10_00_0", "mlx5_0:1")
    assert only(examine(pod), "devices")["subjects"] == ["mlx5_0"]


def test_a_missing_rdma_cm_and_a_dead_link(pod):
    (pod.root / "dev/infiniband/rdma_cm").unlink()
    pod.nics["mlx5_10"].set_state("DOWN")
    assert "modprobe rdma_ucm" in only(examine(pod), "rdma_cm")["cure"]
    assert only(examine(pod), "link")["subjects"] == ["mlx5_10"]


def test_a_simulated_device_has_no_sysfs_entry(tmp_path, monkeypatch):
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    (tmp_path / "dev/infiniband/uverbs3").symlink_to("/dev/null")
    monkeypatch.setenv("RDMA_DEVICE_PCI_0000_10_00_0", "mlx5_3:1")
    found = only(doctor("--in-pod", "--host-root", tmp_path)[1], "devices")
    assert (found["status"], found["subjects"]) == ("warning", ["mlx5_3"])
    assert "simulated" in found["message"]


def test_ipv4_is_preferred_to_ipv6_and_that_to_link_local(pod):
    write(pod.nics["mlx5_1"].directory, gid(7, "fe80::7") | gid(9, "fd00::7"))
    rows = [f"{prefix}{7:028x} 03 40 00 80 rdma0" for prefix in ("fe80", "fd00")]
    write(pod.root, {"proc/net/if_inet6": "\n".join(rows)})
    assert indexes(examine(pod))["mlx5_1"] == 11
    write(pod.root, {"proc/net/fib_trie": ""})
    assert indexes(examine(pod))["mlx5_1"] == 9
    write(pod.root, {"proc/net/if_inet6": rows[0]})
    found = only(examine(pod), "gid")
    assert (found["status"], found["details"]["gidIndex"]) == ("warning", 7)


def test_the_host_s_gid_is_no_use_to_a_pod_without_a_netdev(pod):
    write(pod.root, {"proc/net/fib_trie": ""})
    found = only(examine(pod), "gid")
    assert (found["status"], found["details"]) == ("problem", {})
    assert "`network`" in found["cure"]


def test_soft_roce_has_no_parent_device(pod):
    files = gid(1, "10.0.0.1")
    rxe = pod.add_nic("rxe0", None, netdev="rdma0", link_layer="Ethernet", files=files)
    found = only(examine(pod), "gid")
    assert found["status"] == "warning"
    assert "host's GID index 1" in found["message"]
    write(rxe.directory, gid(2, "10.0.0.7"))
    assert indexes(examine(pod))["rxe0"] == 2


def test_a_gid_that_cannot_be_judged_is_unknown(pod):
    shutil.rmtree(pod.nics["mlx5_1"].directory / "ports/1/gid_attrs")
    assert only(examine(pod), "gid")["status"] == "unknown"
    shutil.rmtree(pod.root / "proc")
    assert "addresses cannot be read" in only(examine(pod), "gid")["message"]


@pytest.mark.parametrize(
    ("value", "status"),
    [
        ("=mlx5_1:1,mlx5_10:1", "ok"),
        ("=mlx5_1:1:0,mlx5_10:1:1", "ok"),
        ("mlx5", "ok"),
        ("mlx5_1", "ok"),  # as a prefix it selects mlx5_10 too
        ("=mlx5_1", "problem"),
        ("=mlx5_1:2,mlx5_10", "problem"),
        ("mlx5_0", "problem"),
        ("mlx5_0,mlx5_1", "problem"),
        ("^mlx5_0", "ok"),
        ("^mlx5_1", "problem"),
        ("^=mlx5_1", "warning"),
        ("=^mlx5_0", "problem"),  # NCCL takes only the other order
    ],
)
def test_nccl_ib_hca(pod, monkeypatch, value, status):
    monkeypatch.setenv("NCCL_IB_HCA", value)
    found = examine(pod)
    assert statuses(found, "NCCL_IB_HCA") == {status}
    if status != "ok":
        assert only(found, "NCCL_IB_HCA")["cure"].endswith("NCCL_IB_HCA==mlx5_1:1,mlx5_10:1")


@pytest.mark.parametrize(("hard", "cure"), [(2**23, "LimitMEMLOCK"), (UNLIMITED, "ulimit -l")])
def test_a_low_memlock(pod, monkeypatch, hard, cure):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**23, hard))
    monkeypatch.setattr(memlock, "is_exempt", lambda _: False)
    found = only(examine(pod), "memlock")
    assert found["status"] == "problem"
    assert "8 MiB" in found["message"]
    assert cure in found["cure"]
    monkeypatch.setattr(memlock, "is_exempt", lambda _: True)
    assert statuses(examine(pod), "memlock") == {"ok"}


@pytest.mark.parametrize(
    ("effective", "uid_map", "exempt"),
    [
        ("00000000a80465fb", "0 0 4294967295", True),
        ("00000000a80425fb", "0 0 4294967295", False),
        ("000001ffffffffff", "0 65536 65536", False),
    ],
)
def test_cap_ipc_lock_counts_outside_a_user_namespace(tmp_path, effective, uid_map, exempt):
    status = f"CapPrm:\t000001ffffffffff\nCapEff:\t{effective}"
    write(tmp_path, {"status": status, "uid_map": uid_map})
    assert memlock.is_exempt(tmp_path) == exempt
