"""What a device is, and the faults that leave its port active."""

import re
import shutil
from pathlib import Path

import pytest

from dra_driver.demo.hosts import write
from dra_driver.health import checks, error_history
from dra_driver.health.observation import Observation
from dra_driver.host import sysfs
from dra_driver.host.nic_history import NicHistory
from dra_driver.model import (
    ATTRIBUTES,
    Device,
    DeviceState,
    Link,
    PortState,
    Reason,
)
from tests.support.hosts import ETHERNET, add_bond, add_planes, add_rails, add_vf, look, reasons


def test_every_function_of_an_nvswitch_bridge_is_refused(tree):
    bridge = [tree.add_nic(f"bridge{n}", f"0000:05:00.{n}", rate=100) for n in range(4)]
    (bridge[1].parent / "vpd").write_bytes(b"\x82\x04\x00mezz\x90\x13\x00VA\x10MLX:SMDL=SW_MNG x")
    add_rails(tree, 2)
    states = look(tree)
    assert [n for n, state in states.items() if state.offered] == ["rail0", "rail1"]
    assert "NVSwitches" in states["bridge3"].unavailable_reason
    assert states["rail0"].device.attributes["rail"] == 0


@pytest.mark.parametrize("remove", ["gids", "gids/0"])
def test_a_pf_with_no_gid_table_is_refused_and_its_vf_is_not(tree, remove):
    physical = tree.add_nic("pf", "0000:04:00.0", netdev="p0", **ETHERNET)
    target = physical.directory / "ports/1" / remove
    shutil.rmtree(target) if target.is_dir() else target.unlink()
    add_vf(tree, "vf", "0000:04:00.2", physical, **ETHERNET)
    states = look(tree)
    assert "no GID table" in states["pf"].unavailable_reason
    assert states["vf"].offered


def test_in_switchdev_mode_only_the_uplink_is_judged(tree):
    nic = tree.add_nic("pf", "0000:04:00.0", netdev="p0", ports=3, **ETHERNET)
    tree.add_netdev("rep0", nic.parent, phys_port_name="pf0vf0")
    nic.set_state("DOWN", port=1)
    assert not reasons(look(tree))
    nic.set_state("ACTIVE", port=1)
    nic.set_state("DOWN", port=3)
    assert reasons(look(tree)) == {"pf": "LinkDown"}


def test_a_management_sub_device_is_part_of_its_parent(tree):
    planes = add_planes(tree, tree.add_nic("mlx5_0", "0000:0b:00.0", netdev="ib0"))
    (state,) = look(tree).values()
    assert not state.conditions.blocking
    nodes = {node.path.rpartition("/")[2] for node in state.device.pool_nodes}
    assert nodes == {"uverbs0", "umad0", "issm0", "umad40", "issm40", "rdma_cm"}
    planes.set_rate(2.5, port=3)  # The kernel still shows it in the state of the whole port.
    assert "lost plane 3" in look(tree)["mlx5_0"].conditions.blocking.message


def test_a_bond_has_the_rate_of_all_its_members_and_is_degraded_without_one(tree):
    add_bond(tree, 0, "20")
    add_bond(tree, 1, "21")("down")
    states = look(tree, {"name": "rails", "minRateGbps": 400})
    assert reasons(states) == {"mlx5_bond_1": "Degraded"}
    assert "e1p1" in states["mlx5_bond_1"].conditions.blocking.message
    assert states["mlx5_bond_0"].device.attributes["rateGbps"] == 400
    tolerant = look(tree, {"name": "rails", "tolerate": ["Degraded"]})["mlx5_bond_1"]
    assert [(each.reason, each.withholds) for each in tolerant.conditions] == [("Degraded", False)]


@pytest.mark.parametrize(
    ("second", "reason"), [("Ethernet", "LinkDown"), ("InfiniBand", "Degraded")]
)
def test_a_card_that_lost_one_of_two_ports_keeps_its_group(tree, second, reason):
    nic = tree.add_nic("mlx4_0", "0000:82:00.0", ports=2, files={"ports/2/link_layer": second})
    nic.set_state("DOWN")
    nic.set_counter("link_downed", 1)
    state = look(tree)["mlx4_0"]
    assert (state.conditions.blocking.reason, state.group.name) == (reason, "ib")


@pytest.mark.parametrize(
    ("trained", "slot", "words"),
    [
        ({"width": 4}, {}, "runs at x4, and can do x16"),
        ({"speed": 16}, {}, "runs at 16 GT/s, and can do 32 GT/s"),
        ({"speed": 16}, {"max_link_speed": "16.0 GT/s PCIe"}, None),
        ({"width": 8}, {"max_link_width": 8}, None),
        ({"speed": 16}, {"max_link_speed": "Unknown"}, None),
        ({"width": 8}, {"max_link_width": 0}, "runs at x8"),
        ({"width": 0}, {}, None),
    ],
    ids=str,
)
def test_a_pcie_link_is_judged_by_both_of_its_ends(tree, trained, slot, words):
    nics = [tree.add_nic(f"n{n}", f"pci0000:{n}0/0000:{n}0:01.0/0000:{n}1:00.0") for n in (1, 2)]
    nics[0].set_pcie()
    nics[1].set_pcie(**trained)
    write(nics[1].parent.parent, slot)
    states = look(tree)
    assert reasons(states) == ({"n2": "Degraded"} if words else {})
    assert not words or words in states["n2"].conditions.blocking.message


def test_a_pcie_width_that_every_rail_has_is_how_the_machine_is_built(tree):
    for n in (1, 2):
        tree.add_nic(f"n{n}", f"pci0000:{n}0/0000:{n}0:01.0/0000:{n}1:00.0").set_pcie(width=8)
    assert not reasons(look(tree))


def test_a_down_vf_gets_its_own_cure_and_an_idle_one_raises_no_alarm(tree):
    physical = tree.add_nic("pf", "0000:3b:00.0")
    down = {"ports/1/state": "1: DOWN"}
    add_vf(tree, "lost", "0000:3b:00.1", physical, files=down)
    add_vf(
        tree, "blank", "0000:3b:00.2", physical, files={**down, "node_guid": "0000:" * 3 + "0000"}
    )
    idle = add_vf(tree, "idle", "0000:3b:00.3", physical, state="DOWN", **ETHERNET)
    write(idle.parent / "net/idle", {"flags": "0x1002"})
    states = look(tree)
    assert reasons(states) == {"lost": "LinkDown", "blank": "Spare", "idle": "Spare"}
    assert "subnet manager" in states["lost"].conditions.blocking.message
    assert "GUID" in states["blank"].conditions.blocking.message
    assert not any(
        "cable" in state.conditions.blocking.message
        for state in states.values()
        if state.conditions.blocking
    )


def test_iwarp_in_init_lacks_an_address_and_not_a_subnet_manager(tree):
    tree.add_nic("cxgb4_0", "0000:3b:00.0", netdev="e0", files={"node_type": "4: RNIC"}, **ETHERNET)
    fault = checks.why_inactive(Link(state=PortState.INIT), device=look(tree)["cxgb4_0"].device)
    assert "no IPv4 address: give e0 one" in fault.message


def test_a_refused_counter_is_not_read_again_until_its_device_is_new(tmp_path):
    counters, path = sysfs.Counters(), tmp_path / "link_downed"
    path.mkdir()
    assert counters.number(str(path)) is None
    path.rmdir()
    path.write_text("3")
    assert counters.number(str(path)) is None
    counters.forget(str(tmp_path))
    assert counters.number(str(path)) == 3


def long_term_reasons(record, now):
    device = Device(name="nic", attributes=ATTRIBUTES)
    state = DeviceState(device=device, link=Link(state=PortState.ACTIVE))
    return [each.reason for each in checks.run(Observation(state=state, history=record, now=now))]


@pytest.mark.parametrize(
    ("minutes", "flapping"),
    [([0, 60, 120], True), ([0, 1, 2, 3, 60], False), ([0, 300, 600], False)],
    ids=["hourly", "one swap and one drop", "rare"],
)
def test_a_link_that_drops_hourly_is_flapping(minutes, flapping):
    record = NicHistory()
    for minute in minutes:
        error_history.note_drop(record, minute * 60)
    last = minutes[-1] * 60
    assert long_term_reasons(record, last + 3600) == ["Flapping"] * flapping
    assert not long_term_reasons(record, last + 3 * 3600)


def test_errors_count_by_the_hour_and_an_old_total_or_a_reset_is_none():
    record, before = NicHistory(), {}
    for now, total, expected in [
        (0, 5000, []),
        (10, 5100, []),
        (20, 0, []),
        (1000, 21, ["ErrorRate"]),
        (3700, 21, []),
    ]:
        error_history.note_errors(record, before, before := {"symbol_error": total}, now)
        assert long_term_reasons(record, now) == expected, now


def test_a_counter_that_errors_drove_to_its_ceiling_keeps_the_fault():
    record, full = NicHistory(), {"symbol_error": 0xFFFF}
    error_history.note_errors(record, {"symbol_error": 0}, full, 0)
    for now in range(600, 10_000, 600):
        error_history.note_errors(record, full, full, now)
    assert long_term_reasons(record, 10_000) == ["ErrorRate"]


@pytest.mark.parametrize(("least", "expected"), [(2.5, {}), (3, {"rail0": "SlowLink"})])
def test_a_fractional_rate_is_compared_unrounded(tree, least, expected):
    add_rails(tree, 1, rate=2.5)
    assert reasons(look(tree, {"name": "all", "minRateGbps": least})) == expected


def test_a_device_keeps_all_of_its_conditions_in_the_tables_order(tree):
    add_bond(tree, 0, "20")("down")
    group = {
        "name": "all",
        "minRateGbps": 999,
        "network": {"type": "move"},
        "tolerate": ["Degraded"],
    }
    (state,) = look(tree, group).values()
    assert [each.reason for each in state.conditions] == ["SlowLink", "Misconfigured", "Degraded"]


def test_the_manual_lists_every_reason_that_an_agent_gives():
    manual = (Path(__file__).parents[3] / "docs/health.md").read_text()
    rows = re.findall(r"^\| `([A-Z]\w+)` \|", manual, re.MULTILINE)
    assert rows == [reason for reason in Reason if reason is not Reason.UNAVAILABLE]
