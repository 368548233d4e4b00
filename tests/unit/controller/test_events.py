"""The controller's Event writer."""

import threading
import time
from types import SimpleNamespace

from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.model import Ref
from tests.support.waiting import becomes


def test_a_clock_that_steps_back_holds_up_no_event(monkeypatch):
    written, stop = [], threading.Event()
    events = EventWriter(SimpleNamespace(create=lambda _, event: written.append(event)))
    threading.Thread(target=events.run, args=[stop], daemon=True).start()
    for count, message in enumerate(["first", "second"], 1):
        events.set("me", [DesiredEvent("Pod", Ref(uid="u", name="p"), "nic", "Failed", message)])
        becomes(lambda: len(written), count)
        monkeypatch.setattr(time, "time", lambda real=time.time: real() - 2400)
    stop.set()
    stamps = [e["metadata"]["annotations"]["rdma.dra.internal/told-at"] for e in written]
    assert float(stamps[0]) < float(stamps[1])


def test_grave_events_go_first_and_past_the_namespaces_limit(monkeypatch):
    monkeypatch.setattr("dra_driver.controller.events._PER_SECOND", 1e6)
    written, stop = [], threading.Event()
    events = EventWriter(SimpleNamespace(create=lambda _, event: written.append(event["reason"])))
    nodes = [Ref(uid=f"n{number}", name=f"n{number}") for number in range(400)]
    events.set("minor", [DesiredEvent("Node", node, "a", "Minor", "text") for node in nodes])
    events.set("grave", [DesiredEvent("Node", n, "b", "Grave", "text", grave=True) for n in nodes])
    (writer := threading.Thread(target=events.run, args=[stop], daemon=True)).start()
    becomes(lambda: written[:400], ["Grave"] * 400)
    stop.set()
    writer.join()
