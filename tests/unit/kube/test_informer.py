"""Objects that cannot be decoded or digested, and watches that break."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dra_driver.kube import decoding
from dra_driver.kube.client import ApiError
from dra_driver.kube.informer import Informer, OptionalInformer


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


def page(*names):
    return [
        {"items": [{"metadata": {"name": n}} for n in names], "metadata": {"resourceVersion": "1"}}
    ]


def test_an_optional_kind_is_followed_to_its_next_version_and_then_dropped():
    old, new = SimpleNamespace(plural="old"), SimpleNamespace(plural="new")
    versions, stop, seen = [old, new, None], threading.Event(), []

    def first_served(_, required):
        if not versions:
            stop.set()
        return versions.pop(0) if versions else None

    client = SimpleNamespace(
        first_served=first_served,
        pages=lambda kind, _: page("kept", kind.plural),
        watch=Mock(side_effect=ApiError(404, "not found")),
    )
    informer = OptionalInformer(client, [new, old], bool, lambda: None, look_every=0)
    informer.listeners.append(lambda key, _, present: seen.append((key[1], bool(present))))
    informer.run(stop)
    assert seen[:4] == [("kept", True), ("old", True), ("new", True), ("old", False)]
    assert seen[4:] == [("kept", False), ("new", False)]
    assert not informer.served and not informer.items()


@pytest.mark.parametrize(
    ("status", "restored", "lists"), [(0, False, 1), (429, False, 1), (410, False, 2), (0, True, 2)]
)
def test_a_broken_watch_lists_again_only_if_its_version_is_of_no_use(
    status, restored, lists, monkeypatch
):
    monkeypatch.setattr("dra_driver.kube.informer._CATCH_UP_SECONDS", 0)
    stop, listed, current = threading.Event(), [], []

    def pages(*_, **query):
        if query and restored:
            raise ApiError(504, "Too large resource version")
        listed.append(not query)
        return page()

    def watch(_, __, ___, seconds):
        current.append(informer.current)
        assert informer.current == bool(seconds)  # It is not current while it catches up.
        if len(current) == 1:
            raise ApiError(status, "broken")
        if seconds:
            stop.set()
        return ()

    informer = Informer(SimpleNamespace(pages=pages, watch=watch), Mock(plural="things"), bool)
    informer.run(stop)
    assert sum(listed) == lists
