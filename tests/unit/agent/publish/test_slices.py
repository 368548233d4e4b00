"""Slicing, and the choice among device-plugin units."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.agent.allocator import preference
from dra_driver.agent.allocator.availability import CLAIMS, availability
from dra_driver.agent.monitor.scan_once import scan_once
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.publish import slices
from dra_driver.config import native
from dra_driver.demo import hosts
from dra_driver.health import holder_health
from dra_driver.host.discovery import Host
from dra_driver.model import (
    ATTRIBUTES,
    Condition,
    Conditions,
    Device,
    DeviceState,
    Group,
    Reason,
)

FAULTS = st.sampled_from([None, Condition(Reason.LINK_DOWN, "down"), holder_health.GONE])


@given(st.lists(st.tuples(st.integers(1, 70), FAULTS), max_size=8), st.booleans(), st.booleans())
def test_every_healthy_share_is_listed_once_and_no_dead_one_is_usable(specs, taints, consumable):
    states = {
        f"d{n}": DeviceState(
            device=Device(name=f"d{n}", attributes=ATTRIBUTES),
            group=Group(name="g", shares=shares),
            conditions=Conditions([fault] if fault else []),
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
    assert shares == sum(state.shares for state in states.values() if not state.conditions)
    withheld = [entry["name"] for content in contents for entry in content.withheld]
    assert withheld == [name for name, state in states.items() if state.conditions]


def chooser(tree):
    states = {state.device.name: state for state in scan_once(Host(tree.root), native.DEFAULT)}
    return partial(preference.choose, states), list(states)


def test_units_are_kept_on_one_numa_node_even_if_the_last_free_one_is_not(tmp_path):
    preferred, nics = chooser(hosts.gpu_server(tmp_path))
    assert preferred(nics[:5], [], 3) == nics[3:0:-1]
    assert preferred(nics, [nics[7]], 2) == [nics[7], nics[6]]


def test_units_behind_one_switch_beat_those_that_only_share_a_root(tree):
    for bus, path in (
        ("10", "0000:01:00.0/0000:02:00.0"),
        ("20", "0000:05:00.0/0000:06:00.0"),
        ("30", "0000:05:00.0/0000:06:01.0"),
    ):
        tree.add_nic(f"mlx5_{bus}", f"pci0000:00/0000:00:01.0/{path}/0000:{bus}:00.0")
    preferred, nics = chooser(tree)
    assert preferred(nics, [], 2) == nics[:0:-1]


@pytest.mark.parametrize("hidden", [None, Reason.LINK_DOWN, Reason.SPARE, Reason.EXPOSED])
def test_a_cordon_lists_no_device_that_was_withdrawn(hidden):
    plain = DeviceState(device=Device(name="d", attributes=ATTRIBUTES), group=Group(name="g"))
    state = plain.with_conditions(Condition(r, "why") for r in (Reason.CORDONED, hidden) if r)
    snapshot = Snapshot(states={"d": state})
    [content] = slices.contents(snapshot, {}, slices.Features(taints=True))
    assert len(content.devices) == (hidden in (None, Reason.LINK_DOWN))
    assert availability(snapshot, state, (), CLAIMS, lambda _: True).room == len(content.devices)
