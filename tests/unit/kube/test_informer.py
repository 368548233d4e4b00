"""Objects that cannot be decoded or digested."""

import threading
from types import SimpleNamespace

import pytest

from dra_driver.kube import decoding
from dra_driver.kube.informer import Informer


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
