"""Slicing, and the choice among device-plugin units."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.agent.allocator.allocate import Units
from dra_driver.agent.monitor.monitor import Snapshot
from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.agent.plugins.dra import prepare
from dra_driver.agent.plugins.dra.allocation import Result
from dra_driver.agent.publish import slices
from dra_driver.config import native
from dra_driver.demo import hosts
from dra_driver.health import checks
from dra_driver.host.discovery import Host
from dra_driver.model import ATTRIBUTES, Device, DeviceState, Error, Fault, Group, Reason

FAULTS = st.sampled_from([None, Fault(Reason.LINK_DOWN, "down"), checks.GONE])


@given(st.lists(st.tuples(st.integers(1, 70), FAULTS), max_size=8), st.booleans(), st.booleans())
def test_every_healthy_share_is_listed_once_and_no_dead_one_is_usable(specs, taints, consumable):
    states = {
        f"d{n}": DeviceState(
            device=Device(name=f"d{n}", attributes=ATTRIBUTES),
            group=Group(name="g", shares=shares),
            fault=fault,
        )
        for n, (shares, fault) in enumerate(specs)
    }
    contents = slices.contents(Snapshot(states=states), {}, slices.Features(taints, consumable))
    devices = [device for content in contents for device in content.devices]
    assert contents
    assert all(len(content.devices) <= 64 for content in contents)
    assert len({device["name"] for device in devices}) == len(devices)
    usable = [d for d in devices if "taints" not in d]
    shares = sum(int(d["capacity"]["shares"]["value"]) if "capacity" in d else 1 for d in usable)
    assert shares == sum(state.shares for state in states.values() if not state.fault)
    withheld = [entry["name"] for content in contents for entry in content.withheld]
    assert withheld == [name for name, state in states.items() if state.fault]


def chooser(tree):
    states = {state.device.name: state for state in scan_once(Host(tree.root), native.DEFAULT)}
    return Units(SimpleNamespace(snapshot=Snapshot(states=states)), None), list(states)


def test_units_are_kept_on_one_numa_node_even_if_the_first_free_one_is_not(tmp_path):
    units, nics = chooser(hosts.gpu_server(tmp_path))
    assert units.preferred(nics[3:], [], 3) == nics[4:7]
    assert units.preferred(nics, [nics[7]], 2) == [nics[7], nics[4]]


def test_units_behind_one_switch_beat_those_that_only_share_a_root(tree):
    for bus, path in (
        ("10", "0000:01:00.0/0000:02:00.0"),
        ("20", "0000:05:00.0/0000:06:00.0"),
        ("30", "0000:05:00.0/0000:06:01.0"),
    ):
        tree.add_nic(f"mlx5_{bus}", f"pci0000:00/0000:00:01.0/{path}/0000:{bus}:00.0")
    units, nics = chooser(tree)
    assert units.preferred(nics, [], 2) == nics[1:]


@pytest.mark.parametrize("hidden", [None, Reason.LINK_DOWN, Reason.SPARE, Reason.EXPOSED])
def test_a_cordon_lists_no_device_that_was_withdrawn(hidden):
    plain = DeviceState(device=Device(name="d", attributes=ATTRIBUTES), group=Group(name="g"))
    faults = [Fault(reason, "why") for reason in (Reason.CORDONED, hidden) if reason]
    state = checks.with_faults(plain, faults)
    [content] = slices.contents(Snapshot(states={"d": state}), {}, slices.Features(taints=True))
    assert len(content.devices) == (hidden in (None, Reason.LINK_DOWN))
    tolerant = Result("n", "d", "nic", "", False, [{"operator": "Exists"}])
    if hidden is Reason.EXPOSED:
        with pytest.raises(Error, match="delete the pod"):
            prepare._check_fit(state, tolerant)
    else:
        prepare._check_fit(state, tolerant)
