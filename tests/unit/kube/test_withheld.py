"""The withheld annotation, between an agent and a reader of different releases."""

import json

import pytest

from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.publish import slices
from dra_driver.controller.cache import nodes
from dra_driver.controller.explain.supply import Capacity
from dra_driver.kube import withheld
from dra_driver.model import (
    ATTRIBUTES,
    WITHHELD_ANNOTATION,
    Condition,
    Conditions,
    Device,
    DeviceState,
    Effect,
    Group,
    Reason,
)


def published(*reasons):
    states = {
        f"nic{n}": DeviceState(
            device=Device(name=f"nic{n}", attributes=ATTRIBUTES),
            group=Group(name="g"),
            conditions=Conditions([Condition(reason, "why")]),
        )
        for n, reason in enumerate(reasons)
    }
    (content,) = slices.contents(Snapshot(states=states), {}, slices.Features(taints=True))
    return content


def read(content):
    metadata = {"name": "s", "annotations": {WITHHELD_ANNOTATION: json.dumps(content.withheld)}}
    spec = {"pool": {"name": "n", "generation": 1}, "devices": content.devices}
    return nodes.nics_of([nodes.read_slice({"metadata": metadata, "spec": spec})])


@pytest.mark.parametrize("reason", [r for r in Reason if r.rule.effect is not Effect.REPORT])
def test_each_reason_is_written_as_it_is_and_reads_back(reason):
    content = published(reason)
    assert content.withheld[0]["reason"] == reason
    assert read(content)["nic0"].conditions == (Condition(reason, "why"),)
    assert Capacity("n", read(content).values(), {}).usable("") == 0


def test_conditions_that_do_not_withhold_read_back_and_leave_the_device_free():
    found = [
        Condition(Reason.SLOW_LINK, "slow"),
        Condition(Reason.UNREACHABLE, "cut off", report_only=True),
    ]
    group = Group(name="g", tolerate=frozenset(["SlowLink"]))
    state = DeviceState(
        device=Device(name="nic", attributes=ATTRIBUTES), group=group
    ).with_conditions(found)
    (content,) = slices.contents(Snapshot(states={"nic": state}), {}, slices.Features(taints=True))
    assert read(content)["nic"].conditions == state.conditions
    assert Capacity("n", read(content).values(), {}).usable("") == 1


def test_a_slice_that_the_last_release_wrote_gives_its_exact_reason():
    content = published(Reason.CORDONED)
    content.withheld[0] |= {"reason": "Held", "exactReason": "Cordoned", "forClaims": False}
    assert read(content)["nic0"].conditions.blocking.reason == "Cordoned"


def test_an_unknown_reason_means_unavailable_and_hides_no_other_entry():
    content = published(Reason.LINK_DOWN, Reason.FLAPPING)
    content.withheld[0]["reason"] = "Molten"
    nics = read(content)
    assert [nic.conditions.blocking.reason for nic in nics.values()] == ["Unavailable", "Flapping"]
    assert Capacity("n", nics.values(), {}).describe("") == "0 free, 1 flapping, 1 unavailable"


def test_a_tainted_device_is_not_free_even_if_its_entry_is_mangled():
    content = published(Reason.LINK_DOWN, Reason.FLAPPING)
    content.withheld[0] = ["nonsense"]
    assert [nic.conditions.blocking.reason for nic in read(content).values()] == [
        "LinkDown",
        "Flapping",
    ]


def test_the_withheld_annotation_fits_whoever_holds_what():
    entries = [
        {
            "name": f"nic{n}",
            "message": "m" * 1024,
            "holders": [
                {"unit": f"nic{n}-s{s}", "resourceName": "a/b", "pods": [f"{s}{'p' * 300}"]}
                for s in range(1024)
            ],
        }
        for n in range(64)
    ]
    fitted = withheld.fit(entries)
    assert len(json.dumps(fitted)) <= withheld.MAX_BYTES
    assert all(entry["holders"] for entry in fitted)
