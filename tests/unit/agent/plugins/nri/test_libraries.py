from ipaddress import ip_address

from hypothesis import given
from hypothesis import strategies as st

from dra_driver.agent.plugins.nri.libraries import device_lists, misled, variables
from dra_driver.doctor import libraries as doctor
from dra_driver.host.gids import ROCE_V2, Gid
from dra_driver.host.libraries import Nic


def roce(own, *table, **fields):
    """As on NVIDIA's NICs, each address has a slot for both versions of RoCE."""
    entries = [(a, kind) for a in ("fe80::1", *table) for kind in ("IB/RoCE v1", ROCE_V2)]
    gids = [Gid(slot, ip_address(a), kind, "") for slot, (a, kind) in enumerate(entries)]
    return Nic("roce", ip_address(own), gids, **fields)


def test_one_nic_is_told_its_exact_address():
    assert variables([roce("10.0.0.7", "10.0.0.1", "10.0.0.7", traffic_class=106)], ()) == {
        "NCCL_IB_ADDR_RANGE": "10.0.0.7/32",
        "NVSHMEM_IB_ADDR_RANGE": "10.0.0.7/32",
        "UCX_IB_GID_INDEX": "5",
        "FI_VERBS_GID_IDX": "5",
        "MC_GID_INDEX": "5",
        "MC_IB_TC": "106",
        "NCCL_IB_TC": "106",
        "NVSHMEM_IB_TRAFFIC_CLASS": "106",
        "UCX_IB_TRAFFIC_CLASS": "106",
    }


def test_ipv6_names_its_family_and_a_bond_gets_no_index():
    found = variables([roce("fd00::7", "10.0.0.1", "fd00::7", steady=False)], ())
    assert found["NCCL_IB_ADDR_FAMILY"] == found["NVSHMEM_IB_ADDR_FAMILY"] == "AF_INET6"
    assert found["UCX_IB_ROCE_SUBNETS"] == found["NCCL_IB_ADDR_RANGE"] == "fd00::7/128"
    assert not any("GID" in name for name in found)


def test_rails_on_their_own_subnets_get_the_index_that_they_have_in_common():
    rails = [roce(f"10.0.{n}.130", f"10.0.{n}.1", f"10.0.{n}.130") for n in range(8)]
    assert variables(rails, ())["NCCL_IB_GID_INDEX"] == "5"
    rails[3] = roce("10.0.3.130", "10.0.3.1", "10.0.3.200", "10.0.3.130")
    assert set(variables(rails, ())) == {"UCX_IB_ROCE_SUBNETS"}


def test_the_pods_own_value_wins_for_that_library_alone():
    found = variables([roce("10.0.0.7", "10.0.0.7")], {"NCCL_IB_GID_INDEX", "UCX_IB_ROCE_SUBNETS"})
    assert set(found) == {"NVSHMEM_IB_ADDR_RANGE", "FI_VERBS_GID_IDX", "MC_GID_INDEX"}


def test_what_suits_only_some_of_the_nics_is_not_set():
    own = roce("10.0.0.7", "10.0.0.7", traffic_class=106)
    assert variables([own, Nic("roce", traffic_class=96)], ()) == {}
    mixed = variables([own, Nic("ib", pkey_slot=1)], ())
    assert set(mixed) == {"NCCL_IB_ADDR_RANGE", "NVSHMEM_IB_ADDR_RANGE", "UCX_IB_ROCE_SUBNETS"}


def test_infiniband_is_told_of_the_partition_that_it_can_use():
    assert variables([Nic("ib")], ()) == variables([Nic("ib", pkey_slot=None)], ()) == {}
    assert variables([Nic("ib", pkey_slot=1)] * 2, ()) == {
        "NCCL_IB_PKEY": "1",
        "MC_PKEY_INDEX": "1",
    }
    named = variables([Nic("ib", pkey=0x12, pkey_slot=2)], ())
    assert named == {"NCCL_IB_PKEY": "2", "MC_PKEY_INDEX": "2", "UCX_IB_PKEY": "0x12"}


@given(st.data(), st.sampled_from(["10.0.{}.{}", "fd00:{}::{}"]), st.integers(1, 4))
def test_a_library_that_is_told_anything_chooses_the_pods_address_on_every_nic(data, form, count):
    nics = []
    for _ in range(count):
        rail = data.draw(st.integers(0, 2))
        hosts = data.draw(st.lists(st.integers(1, 250), min_size=1, max_size=4, unique=True))
        table = [form.format(rail, host) for host in hosts]
        nics.append(
            roce(data.draw(st.sampled_from(table)), *table, steady=data.draw(st.booleans()))
        )
    found = variables(nics, ())
    chosen = [name for name in found if not name.endswith("FAMILY")]
    told = tuple(
        {"FI": "libfabric", "MC": "Mooncake"}.get(p, p)
        for p in (name.split("_")[0] for name in chosen)
    )
    assert "UCX" in told
    warned = tuple(misled(nics, ()))
    for finding in doctor.check(nics, {nic.address for nic in nics}, found):
        assert finding.status == "ok" or not finding.message.startswith(told)
        if "the address of the host" in finding.message:
            assert finding.message.startswith((*warned, "libfabric"))


def test_the_libraries_that_cannot_be_told_are_named():
    first = roce("10.0.0.7", "10.0.0.1", "10.0.0.7", shared=True)
    second = roce("10.0.1.7", "10.0.1.1", "10.0.1.2", "10.0.1.7", shared=True)
    assert misled([first, second], ()) == ["NCCL", "NVSHMEM", "Mooncake"]
    assert misled([first, second], {"NCCL_IB_GID_INDEX"}) == ["NVSHMEM", "Mooncake"]
    assert misled([first], ()) == misled([first, first], ()) == misled([Nic("ib")], ()) == []
    # Each library finds the only address of a NIC that the pod has to itself.
    assert misled([roce("10.0.0.7", "10.0.0.7"), roce("10.0.1.7", "fd00::1", "10.0.1.7")], ()) == []


def test_a_privileged_container_keeps_to_its_nics_and_ucx_keeps_tcp():
    nics = [Nic("ib", name="mlx5_1", rail=0), Nic("ib", name="mlx5_4", rail=3)]
    assert device_lists(nics, (), privileged=False) == {"NCCL_IB_HCA": "=mlx5_1:1:0,mlx5_4:1:3"}
    assert device_lists(nics, (), privileged=True, netdevs=["lo", "eth0"]) == {
        "NCCL_IB_HCA": "=mlx5_1:1:0,mlx5_4:1:3",
        "NVSHMEM_HCA_LIST": "mlx5_1:1,mlx5_4:1",
        "UCX_NET_DEVICES": "mlx5_1:1,mlx5_4:1,lo,eth0",
        "MC_TE_FILTERS": "mlx5_1,mlx5_4",
    }
    own = {"NVSHMEM_HCA_PE_MAPPING", "MC_TE_FILTERS"}
    assert device_lists(nics[:1], own, privileged=True) == {
        "NCCL_IB_HCA": "=mlx5_1:1",
        "FI_VERBS_DEVICE_NAME": "mlx5_1",
    }


def test_a_list_has_every_port_and_fits_its_library():
    nics = [Nic("ib", name="mlx4_0", ports=(1, 2), rail=0), Nic("ib", name="mlx5_0", rail=1)]
    found = device_lists(nics, (), privileged=True, netdevs=[f"veth{n}" for n in range(99)])
    assert found["NCCL_IB_HCA"] == "=mlx4_0,mlx5_0:1"
    assert found["UCX_NET_DEVICES"].startswith("mlx4_0:1,mlx4_0:2,mlx5_0:1,veth0,")
    assert len(found["UCX_NET_DEVICES"].split(",")) == 64
    many = [Nic("ib", name=f"mlx5_{n}") for n in range(33)]
    assert set(device_lists(many, (), privileged=True)) == {"MC_TE_FILTERS"}
