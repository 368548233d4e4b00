"""The withheld annotation, between an agent and a reader of different releases."""

import json

import pytest

from dra_driver.agent.monitor.monitor import Snapshot
from dra_driver.agent.publish import slices
from dra_driver.controller.cache import nodes
from dra_driver.controller.explain.supply import Capacity
from dra_driver.model import (
    ATTRIBUTES,
    WITHHELD_ANNOTATION,
    Device,
    DeviceState,
    Fault,
    Group,
    Reason,
)

NO_FAULT = (Reason.HELD, Reason.EXTENDED_RESOURCE_ONLY)
# 828e34b drops the whole annotation if one `reason` is not among these.
FIRST_RELEASE_FAULTS = {
    *("LinkDown", "NoSubnetManager", "SlowLink", "Flapping"),
    *("Recovering", "Unresponsive", "DeviceGone"),
}


def published(*reasons):
    states = {
        f"nic{n}": DeviceState(
            device=Device(name=f"nic{n}", attributes=ATTRIBUTES),
            group=Group(name="g"),
            fault=Fault(reason, "why"),
        )
        for n, reason in enumerate(reasons)
    }
    (content,) = slices.contents(Snapshot(states=states), {}, slices.Features(taints=True))
    return content


def read(content):
    metadata = {"name": "s", "annotations": {WITHHELD_ANNOTATION: json.dumps(content.withheld)}}
    spec = {"pool": {"name": "n", "generation": 1}, "devices": content.devices}
    return nodes.nics_of([nodes.read_slice({"metadata": metadata, "spec": spec})])


@pytest.mark.parametrize("reason", [each for each in Reason if each not in NO_FAULT])
def test_each_fault_reads_back_and_is_a_fault_to_the_first_release_too(reason):
    content = published(reason)
    assert content.withheld[0]["reason"] in FIRST_RELEASE_FAULTS or reason is Reason.CORDONED
    assert read(content)["nic0"].fault == Fault(reason, "why")
    assert Capacity("n", read(content).values(), {}).usable("") == 0


@pytest.mark.parametrize("field", ["reason", "exactReason"])
def test_an_unknown_reason_means_unavailable_and_hides_no_other_entry(field):
    content = published(Reason.LINK_DOWN, Reason.FLAPPING)
    content.withheld[0][field] = "Molten"
    nics = read(content)
    assert [nic.fault.reason for nic in nics.values()] == ["Unavailable", "Flapping"]
    assert Capacity("n", nics.values(), {}).describe("") == "0 free, 1 flapping, 1 unavailable"


def test_a_tainted_device_is_not_free_even_if_its_entry_is_mangled():
    content = published(Reason.LINK_DOWN, Reason.FLAPPING)
    content.withheld[0] = ["nonsense"]
    assert [nic.fault.reason for nic in read(content).values()] == ["LinkDown", "Flapping"]
