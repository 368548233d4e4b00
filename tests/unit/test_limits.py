"""The limits on what input, a clock or a stuck call can cost."""

import errno
import json
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.plugins.nri.connection import Deadline, OverdueError
from dra_driver.config import loader
from dra_driver.config.document import ConfigError
from dra_driver.controller.events import DesiredEvent, EventWriter
from dra_driver.kube import decoding, withheld
from dra_driver.kube.informer import Informer
from dra_driver.kube.work_queue import WorkQueue
from dra_driver.model import ATTRIBUTES, Device, Grant, GrantedDevice, Ref
from tests.support.node import node_config
from tests.support.waiting import becomes


def test_a_grant_whose_read_fails_once_is_read_again_and_is_safe_meanwhile(tmp_path, monkeypatch):
    granted = GrantedDevice(unit="nic", device=Device(name="nic", attributes=ATTRIBUTES))
    Ledger(tmp_path).put(grant := Grant(claim=Ref(uid="u"), holdings=(granted,)))

    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail)
        ledger = Ledger(tmp_path)
        assert ledger.doubt("nic")
        with pytest.raises(Exception, match="cannot be read just now"):
            ledger.remove(grant.id)
    ledger.refresh()
    assert (ledger.grants(), ledger.doubts()) == ([grant], {})


def test_a_long_scalar_with_many_aliases_is_refused():
    """The aliases are names, since each name is checked letter by letter."""
    names = f"[&x {'y' * 900_000}, {'*x,' * 19_000}]"
    config = node_config({"name": "a", "match": {"ifName": "NAMES"}})
    text = json.dumps(config).replace('"NAMES"', names)
    with pytest.raises(ConfigError, match="expands to more than"):
        loader.parse(text.encode(), "file")


@pytest.mark.parametrize("odd", ["[" * 5000 + "]" * 5000, "9" * 5000], ids=["deep", "long"])
def test_json_that_python_cannot_hold_loses_only_that_part(odd):
    text = f'{{"items": [{{"a": "]\\"[", "b": {odd}}}, {{"name": "next"}}]}}'
    items = decoding.loads(text.encode())["items"]
    assert (items[0]["a"], items[1]) == (']"[', {"name": "next"})


def test_an_object_that_cannot_be_digested_stops_no_watch():
    items = [{"metadata": {"name": name}} for name in ("bad", "good")]
    stop = threading.Event()
    client = SimpleNamespace(
        pages=lambda *_: [{"items": items, "metadata": {"resourceVersion": "1"}}],
        watch=lambda *_: stop.set() or (),
    )
    kind = SimpleNamespace(plural="things")
    informer = Informer(client, kind, lambda item: {"good": 1}[item["metadata"]["name"]])
    informer.run(stop)
    assert informer.items() == {("", "good"): 1}


def test_failures_go_first_and_tenants_take_turns():
    queue, stop, seen = WorkQueue("test", lambda key: key[:2]), threading.Event(), []
    for key in [(1, "noisy", 1), (1, "noisy", 2), (1, "noisy", 3), (1, "quiet", 4), (0, "z", 5)]:
        queue.add(key)
    queue.run(stop, lambda key: seen.append(key[2]) or len(seen) < 5 or stop.set())
    assert seen == [5, 1, 4, 2, 3]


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


def test_retries_of_a_stuck_kernel_call_add_no_thread():
    jobs, calls, release = {}, [], threading.Event()
    for _ in range(20):
        with pytest.raises(OverdueError):
            Deadline(0.01, jobs).run("attaching", lambda: calls.append(1) or release.wait(), "pod")
    assert Deadline(60, jobs).run("attaching", lambda: "done", "another pod") == "done"
    release.set()
    assert Deadline(60, jobs).run("attaching", lambda: "done", "pod") == "done"
    assert calls == [1]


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
