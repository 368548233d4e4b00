"""The metrics of the node's probes and neighbours."""

from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from dra_driver.agent.fabric.reconciler import FabricReconciler
from dra_driver.fabric.api import OFF, UNREACHABLE, device_in, node_of, without_pod
from dra_driver.fabric.bandwidth import rates

_PREFIX = "rdma_dra_probe"
_PATH = ("device", "peer_node", "peer_device")


class FabricCollector(Collector):
    """FabricCollector reads only the reconciler's memory, so a scrape never waits."""

    def __init__(self, reconciler: FabricReconciler) -> None:
        self._reconciler = reconciler

    def collect(self) -> Iterator[Metric]:
        status, cache = self._reconciler.status, self._reconciler.saved.latest
        text = "The switch port at the far end of its cable"
        ends = GaugeMetricFamily(
            "rdma_dra_device_neighbour_info", text, labels=["device", "switch", "switch_port"]
        )
        text = "1 while it is probed, and otherwise 0 with the reason"
        active = GaugeMetricFamily(f"{_PREFIX}_active", text, labels=["device", "reason"])
        text = "1 while witnesses have shown that it reaches nobody, withheld or not"
        unreachable = GaugeMetricFamily(f"{_PREFIX}_unreachable", text, labels=["device"])
        cut_off = {without_pod(n) for n, each in cache.faults.items() if each.reason == UNREACHABLE}
        for name, nic in status.nics.items():
            if nic.neighbour:
                ends.add_metric([name, nic.neighbour.switch, nic.neighbour.port], 1)
            if name in cache.unprobed and status.mode != OFF:
                why = cache.unprobed[name]
                active.add_metric([name, why.partition(": ")[0]], not why)
                unreachable.add_metric([name], name in cut_off)
        yield from (ends, active, unreachable, self._bandwidth(), *self._paths())

    def _bandwidth(self) -> Metric:
        name, text = "rdma_dra_device_bandwidth_bits_per_second", "The best of its latest tests"
        family = GaugeMetricFamily(name, text, labels=["device", "direction"])
        for device, nic in self._reconciler.status.nics.items():
            if found := rates.best(nic.bandwidth):
                family.add_metric([device, "send"], found.sent)
                family.add_metric([device, "receive"], found.received)
        return family

    def _paths(self) -> Iterator[Metric]:
        sized = [*_PATH, "size"]
        answered = CounterMetricFamily(f"{_PREFIX}_answered", "Probes that came back", labels=sized)
        lost = CounterMetricFamily(f"{_PREFIX}_lost", "Probes unanswered for 5 s", labels=sized)
        text = "The time for a probe to come back, with both probers' own"
        trips = SummaryMetricFamily(f"{_PREFIX}_round_trip_seconds", text, labels=_PATH)
        for name, paths in self._reconciler.prober.totals.items():
            for peer, totals in paths.items():
                labels = [name, node_of(peer), device_in(peer)]
                for index, size in enumerate(("small", "full")):
                    answered.add_metric([*labels, size], totals.answered[index])
                    lost.add_metric([*labels, size], totals.lost[index])
                trips.add_metric(labels, sum(totals.answered), totals.seconds)
        yield from (answered, lost, trips)
