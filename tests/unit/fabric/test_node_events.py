"""The agent leaves the Node's Events for the probes' faults to the controller."""

import logging
from types import SimpleNamespace

import pytest

from dra_driver.agent.publish.events import NodeEvents
from dra_driver.model import Reason


class Conditions(list):
    """A stand-in, in which every condition alerts."""

    alerting = property(list)


@pytest.mark.parametrize(
    ("reason", "events"),
    [
        (Reason.UNREACHABLE, []),
        (Reason.PACKET_LOSS, []),
        (Reason.LINK_DOWN, ["LinkDown", "DeviceHealthy"]),
    ],
)
def test_a_probes_fault_and_its_end_are_only_logged(reason, events, caplog):
    caplog.set_level(logging.INFO)
    written, monitor = [], SimpleNamespace()
    recorder = SimpleNamespace(record=lambda _, reason, *__, **___: written.append(reason))
    ledger = SimpleNamespace(holders=lambda _: (), damaged=dict)
    config = SimpleNamespace(last_error=SimpleNamespace(problem=""))
    node = NodeEvents(recorder, "n0", monitor, ledger, config, SimpleNamespace(required=True), 0)
    device = SimpleNamespace(name="nic0", label="nic0", function="nic0", uverbs="uverbs0")
    for found in ([SimpleNamespace(reason=reason, description="broken")], []):
        state = SimpleNamespace(device=device, conditions=Conditions(found), offered=True, role="")
        monitor.snapshot = SimpleNamespace(states={"nic0": state})
        node.reconcile()
    assert (written, caplog.messages) == (events, ["nic0: broken", "nic0 is healthy again"])
