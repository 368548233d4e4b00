"""The controller's Prometheus metrics, worked out at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.controller.leader import Leader
from dra_driver.fabric.findings import Kind

_PREFIX = "rdma_dra_controller"


class ControllerCollector(Collector):
    """ControllerCollector reports whether this replica leads, and if so the state of its work."""

    def __init__(self, term: Callable[[], Leader | None]) -> None:
        self._term = term

    def collect(self) -> Iterator[Metric]:
        term = self._term()
        yield GaugeMetricFamily(f"{_PREFIX}_leader", "1 while this replica leads", bool(term))
        synced = bool(term and not term.problems())
        yield GaugeMetricFamily(f"{_PREFIX}_synced", "1 while its copy is current", synced)
        if term:
            yield from _of_leader(term)


def _of_leader(term: Leader) -> Iterator[Metric]:
    objects = GaugeMetricFamily(f"{_PREFIX}_objects", "Objects in its copy", labels=["resource"])
    for kind in term.cache.kinds:
        objects.add_metric([kind.name], len(kind.items()))
    depth = GaugeMetricFamily(f"{_PREFIX}_queue_depth", "Keys that are due", labels=["queue"])
    retries = CounterMetricFamily(f"{_PREFIX}_retries", "Failed reconciles", labels=["queue"])
    for queue in term.queues:
        depth.add_metric([queue.name], len(queue))
        retries.add_metric([queue.name], queue.retries)
    warnings = GaugeMetricFamily(
        f"{_PREFIX}_warnings", "Warnings whose cause holds now", labels=["kind", "reason"]
    )
    for labels, count in Counter((n.kind, n.reason) for n in term.events.warnings()).items():
        warnings.add_metric(labels, count)
    faults = GaugeMetricFamily(
        f"{_PREFIX}_fabric_faults", "Faults that `rdma-dra fabric` lists", labels=["kind"]
    )
    found = Counter(each.kind for each in term.fabric.findings)
    for name in Kind:
        faults.add_metric([name], found[name])
    yield from (objects, depth, retries, warnings, faults)
