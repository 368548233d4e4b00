"""Roles, rails and GPU pairing."""

from collections import Counter

import pytest

from dra_driver.demo import samples
from dra_driver.demo.hosts import write
from tests.support.gpu_switches import POLLARA, add_gpus_with_nics
from tests.support.hosts import ETHERNET, add_card, add_rails, add_vf, frontend, look, reasons

FRONT = {"fe0", "fe1"}


def rails(states):
    return {n: o.device.attributes["rail"] for n, o in states.items() if o.role == "compute"}


def gpus(states):
    return [o.device.attributes["nearestGPU"] for o in states.values() if o.role == "compute"]


@pytest.mark.parametrize(
    "card",
    [{}, {"device": "1021"}, {"device": "1021", "rate": 200}, {"device": "a2dc", "rate": 200}],
    ids=str,
)
@pytest.mark.parametrize("layer", ["Ethernet", "InfiniBand"])
def test_storage_ports_between_the_rails_are_front_end(tree, card, layer):
    add_rails(tree, first=0x20, link_layer=layer)
    add_card(tree, "fe", "1b", **card)
    states = look(tree)
    assert frontend(states) == FRONT
    assert rails(states) == {f"rail{n}": n for n in range(8)}
    assert not reasons(states)


@pytest.mark.parametrize(("harm", "reason"), [("slow", "SlowLink"), ("dead", "LinkDown")])
@pytest.mark.parametrize("count", [1, 2])
def test_rails_that_are_slow_or_dead_from_the_start_are_faults(tree, harm, reason, count):
    nics = add_rails(tree, **ETHERNET)
    add_card(tree, "fe", "1b")
    for nic in nics[:count]:
        nic.set_rate(100)
        nic.set_state("DOWN" if harm == "dead" else "ACTIVE")
    states = look(tree)
    assert frontend(states) == FRONT
    assert reasons(states) == {f"rail{n}": reason for n in range(count)}


@pytest.mark.parametrize("layer", ["Ethernet", "InfiniBand"])
def test_the_uplink_does_not_become_compute_when_every_rail_is_down(tree, layer):
    add_rails(tree, state="DOWN", rate=10, link_layer=layer)
    add_card(tree, "fe", "1b")
    tree.set_default_route("fe0")
    assert frontend(look(tree)) == FRONT
    assert set(reasons(look(tree)).values()) == {"LinkDown"}


def test_spare_ports_are_quiet_and_a_dead_rail_is_not(tree):
    add_rails(tree)[3].set_state("DOWN")
    add_card(tree, "fe", "40", ("ACTIVE", "DOWN"), rate=400)
    add_card(tree, "unused", "50", ("DOWN", "DOWN"), rate=400)
    tree.set_default_route("fe0")
    spares = dict.fromkeys(("fe1", "unused0", "unused1"), "Spare")
    assert reasons(look(tree)) == {"rail3": "LinkDown", **spares}


def test_a_front_end_port_that_has_been_up_is_no_spare(tree):
    add_rails(tree)
    _, second = add_card(tree, "fe", "40", ("ACTIVE", "DOWN"))
    write(second.parent / "net/fe1", {"carrier_up_count": 1})
    assert reasons(look(tree)) == {"fe1": "LinkDown"}


def test_second_ports_are_spare_only_if_no_card_uses_its_own(tree):
    cards = [add_card(tree, f"c{n}p", f"2{n}", ("ACTIVE", "DOWN")) for n in range(4)]
    assert set(reasons(look(tree)).values()) == {"Spare"}
    assert sorted(rails(look(tree)).values()) == [0, 1, 2, 3]
    for _, second in cards[1:]:
        second.set_state("ACTIVE")
    assert reasons(look(tree)) == {"c0p1": "LinkDown"}


def test_a_nodes_only_nic_is_compute_even_as_its_uplink(tree):
    add_card(tree, "p", "3b", ("ACTIVE", "DOWN"))
    tree.set_default_route("p0")
    assert rails(look(tree)) == {"p0": 0}


def test_a_rail_that_was_replaced_by_another_model_is_a_rail(tree):
    add_rails(tree, 7)
    tree.add_nic("other", "0000:30:00.0", device="101b", rate=200)
    assert not frontend(look(tree))


def test_a_rail_whose_gpu_fell_off_the_bus_is_a_rail(tmp_path):
    tree = samples.build("dgx-h100", tmp_path)
    before = rails(look(tree))
    (tree.sys / "bus/pci/devices/0000:1b:00.0").unlink()
    assert rails(look(tree)) == before


def test_routers_that_advertise_on_every_rail_make_none_an_uplink(tree):
    add_rails(tree, 4, **ETHERNET)
    tree.add_nic("uplink", "0000:30:00.0", netdev="eth0", **ETHERNET)
    tree.set_default_route("eth0")
    zeros = "0" * 32
    route = f"{zeros} 00 {zeros} 00 fe80{'0' * 27}1 00000400 00000001 00000000 00450003"
    write(tree.root, {"proc/net/ipv6_route": "\n".join(f"{route} rail{n}" for n in range(4))})
    with (tree.root / "proc/net/route").open("a") as table:  # This one is from DHCP.
        table.write("rail0 00000000 0100000A 0003 0 0 200 00000000 0 0 0\n")
    states = look(tree, {"name": "rails", "exclude": {"defaultRoute": True}})
    assert {name for name, state in states.items() if not state.offered} == {"uplink"}
    assert frontend(states) == {"uplink"}


def test_a_vf_has_the_role_and_rail_of_its_pf(tree):
    nics = add_rails(tree, 4)
    add_vf(tree, "vf", "0000:22:00.2", nics[2], device="101e")
    add_vf(tree, "fevf", "0000:1b:00.4", add_card(tree, "fe", "1b")[0], device="101e", **ETHERNET)
    states = look(tree)
    assert rails(states) == {"rail0": 0, "rail1": 1, "rail2": 2, "vf": 2, "rail3": 3}
    assert frontend(states) == {*FRONT, "fevf"}


def test_a_groups_role_and_own_attributes_win_and_the_rails_close_up(tree):
    add_rails(tree, 3)
    states = look(
        tree,
        {"name": "storage", "match": {"ifName": "rail0"}, "role": "frontend"},
        {"name": "own", "match": {"ifName": "rail1"}, "attributes": {"rail": 7}},
        {"name": "rest", "match": {"role": "compute"}},
    )
    assert rails(states) == {"rail1": 7, "rail2": 1}
    assert "rail" not in states["rail0"].device.attributes


def test_attributes_that_do_not_fit_are_left_out_in_order(tmp_path):
    tree = samples.build("generic", tmp_path)
    (tree.root / "rdma-dra-simulated").unlink()
    group = {"name": "full", "shares": 2, "attributes": dict.fromkeys("abcdef", 1)}
    attributes = look(tree, group)["mlx5_0"].device.attributes
    assert len(attributes) == 31  # `replica` or the capacity is the last.
    assert attributes.keys() & {"role", "rail", "gpuDistance"} == {"role"}


@pytest.mark.parametrize(
    ("name", "compute", "front", "gpu_count", "distance"),
    [
        ("generic", 8, 0, 8, "switch"),
        ("dgx-h100", 8, 4, 8, "switch"),
        ("dgx-h100-roce", 8, 4, 8, "switch"),
        ("hgx-b200", 8, 4, 8, "switch"),
        ("gb200", 4, 4, 4, "numa"),
        ("azure-ndv5", 8, 1, 8, "numa"),
        ("aws-p5", 32, 0, 8, "switch"),
        ("mi300x", 8, 2, 8, "switch"),
    ],
)
def test_each_sample_host(tmp_path, name, compute, front, gpu_count, distance):
    states = {n: o for n, o in look(samples.build(name, tmp_path)).items() if o.offered}
    assert list(rails(states).values()) == list(range(compute))
    assert len(frontend(states)) == front
    assert list(Counter(gpus(states)).values()) == [compute // gpu_count] * gpu_count
    assert {states[name].device.attributes["gpuDistance"] for name in rails(states)} == {distance}


@pytest.mark.parametrize(
    ("nics", "expected"), [(8, [0, 0, 1, 1, 2, 2, 3, 3]), (4, [0, 1, 2, 3]), (2, [0, 2])]
)
def test_equally_near_nics_are_spread_over_the_gpus_in_order(tree, nics, expected):
    for n in range(4):
        tree.add_gpu(f"pci000{n + 1}:00/000{n + 1}:00:00.0")
    add_rails(tree, nics)
    assert gpus(look(tree)) == [f"000{n + 1}:00:00.0" for n in expected]


@pytest.mark.parametrize("driven", [0, 1, 3])
@pytest.mark.parametrize("cards", [1, 2])
def test_front_end_cards_do_not_replace_rails_that_lack_their_rdma_driver(tree, driven, cards):
    add_gpus_with_nics(tree, 8, driven)
    for n in range(cards):
        tree.add_nic(f"fe{n}", f"0000:1{n}:00.0", netdev=f"fe{n}", **ETHERNET)
    tree.set_default_route("fe0")
    assert rails(look(tree)) == {f"rail{n}": n for n in range(driven)}


@pytest.mark.parametrize(
    ("count", "gpus", "far", "model"),
    [
        (2, 4, 1, POLLARA),
        (4, 4, 4, POLLARA),
        (8, 8, 2, {"vendor": "8086", "device": "1521", "driver": "igb"}),
    ],
    ids=["too few for rails", "a whole set elsewhere", "no RDMA"],
)
def test_other_ethernet_cards_beside_gpus_take_no_role(tree, count, gpus, far, model):
    add_gpus_with_nics(tree, count, gpus=gpus, model=model)
    add_rails(tree, far)
    assert len(rails(look(tree))) == far
