"""When the map is drawn again, and which Nodes are told. The cache and the clock are stand-ins."""

from types import SimpleNamespace

from dra_driver.controller.cache.rdma_nodes import RdmaNode
from dra_driver.controller.reconcilers import fabric_map
from dra_driver.fabric.api import ProbeSpec, State
from tests.support import fabrics


def test_a_wide_fault_is_told_to_some_nodes_after_one_pass_however_long_it_waits(monkeypatch):
    statuses = fabrics.rails(8, 32, 1, probed=True)
    fabrics.set_paths(statuses, State.LOST, lambda *_: True)
    items = {("", name): RdmaNode(name, status, ProbeSpec()) for name, status in statuses.items()}
    passes, told, listeners, seconds = [], [], [], [0]
    nodes = dict.fromkeys(items, SimpleNamespace(labels={}))
    cache = SimpleNamespace(
        rdma_nodes=SimpleNamespace(
            current=True, listeners=listeners, items=lambda: passes.append(1) or items
        ),
        nodes=SimpleNamespace(current=True, listen=lambda _: None, items=lambda: nodes),
    )
    events = SimpleNamespace(set=lambda _, each: told.append((seconds[0], len(each))))
    monkeypatch.setattr(fabric_map, "time", SimpleNamespace(monotonic=lambda: seconds[0]))
    drawn, first = fabric_map.FabricMap(None, cache, events, 10), items["", "n0"]
    listeners[0](("", "n0"), None, first)

    def wait(_):
        seconds[0] += 1
        tested = first.status._replace(test_results={str(seconds[0]): {}})
        listeners[0](("", "n0"), first, first._replace(status=tested))
        return seconds[0] > 30

    drawn.draw(SimpleNamespace(wait=wait))
    assert (len(passes), told) == (1, [(1, 0), (11, 64)])
