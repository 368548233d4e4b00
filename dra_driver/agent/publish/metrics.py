"""The node agent's Prometheus metrics. Those of devices are worked out at each scrape."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.config_file import ConfigFile
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.health import holder_health
from dra_driver.host import ports
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.discovery import Host
from dra_driver.model import Conditions, DeviceState, Ref
from dra_driver.runtime.logs import LastError

PREPARE_SECONDS = Histogram(
    "rdma_dra_prepare_duration_seconds",
    "Time to prepare one claim",
    buckets=(0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 45),
)
PREPARE_ERRORS = Counter("rdma_dra_prepare_errors", "Claims that could not be prepared")
UNPREPARE_ERRORS = Counter("rdma_dra_unprepare_errors", "Claims that could not be unprepared")
ALLOCATE_ERRORS = Counter("rdma_dra_allocate_errors", "Device-plugin Allocate calls refused")

# Metric, sysfs counter and scale. The data counters count 4-byte words.
_TRAFFIC = (
    ("transmit_bytes", "port_xmit_data", 4),
    ("receive_bytes", "port_rcv_data", 4),
    ("transmit_packets", "port_xmit_packets", 1),
    ("receive_packets", "port_rcv_packets", 1),
)
# Drivers that keep no standard counters, such as EFA and Soft-RoCE, have these in hw_counters.
_TRAFFIC_ALIASES = {
    "transmit_bytes": ("tx_bytes", "sent_bytes"),
    "receive_bytes": ("rx_bytes", "rcvd_bytes"),
    "transmit_packets": ("tx_pkts", "sent_pkts"),
    "receive_packets": ("rx_pkts", "rcvd_pkts"),
}
_ERROR_WORDS = ("err", "discard", "drop", "downed", "out_of_", "timeout")
# Congestion and retries depend on the traffic and the peers, so no health check reads them.
_CONGESTION_WORDS = ("cnp", "ecn", "xmit_wait", "cc_rx_ce", "slow_restart")
_RETRY_WORDS = ("retr", "duplicate_request", "dup_req", "rnr", "seq_err", "ack_timeout")
# Intel's driver counts each IP version apart.
_TRAFFIC_PARTS = {
    "transmit_bytes": "OutOctets",
    "receive_bytes": "InOctets",
    "transmit_packets": "OutPkts",
    "receive_packets": "InPkts",
}


@dataclass(eq=False)
class NodeCollector(Collector):
    """NodeCollector works out the node's metrics at each scrape. No stuck device can stall it."""

    host: Host
    monitor: Monitor
    ledger: Ledger
    config_file: ConfigFile
    readiness: Callable[[], Sequence[str]]
    writers: Mapping[str, LastError]

    def __post_init__(self) -> None:
        self._reads = BlockingReads[dict[tuple[int, str], int]]()
        self._scraping = threading.Lock()

    def describe(self) -> list[Metric]:
        return []  # Otherwise registering would read every counter at start.

    def collect(self) -> Iterator[Metric]:
        states = list(self.monitor.snapshot.states.values())
        yield from self._agent()
        yield from self._states(states)
        yield from self._counters([state for state in states if self._is_watched(state)])
        yield self._holders()

    def _is_watched(self, state: DeviceState) -> bool:
        """Each read can ask the firmware, so a device that nobody may use is left alone."""
        in_use = state.offered or self.ledger.holders(state.device.name)
        resting = state.conditions and not state.conditions.alerting  # Cordoned, or a spare.
        return bool(in_use) and not state.gone and not resting

    def _conditions(self, state: DeviceState) -> Conditions:
        """Adds what only a holder of the device has, such as Replaced."""
        boot, holders = self.monitor.snapshot.boot, self.ledger.holders(state.device.name)
        failures = (holder_health.failure(*each, state, boot) for each in holders)
        return Conditions.of([*state.conditions, *filter(None, failures)])

    def _agent(self) -> Iterator[Metric]:
        for name, text, value in (
            ("ready", "1 if /readyz passes", not self.readiness()),
            ("config_valid", "0 if the last edit was bad", not self.config_file.last_error.problem),
            ("ledger_writable", "0 if its disk is full or read-only", not self.ledger.problem),
            ("ledger_damaged_files", "Damaged grants not yet repaired", len(self.ledger.damaged())),
        ):
            yield GaugeMetricFamily(f"rdma_dra_{name}", text, value=value)
        text = "0 while the API server refuses or misses a write that is due"
        current = GaugeMetricFamily("rdma_dra_writes_current", text, labels=["resource"])
        for resource, last_error in self.writers.items():
            current.add_metric([resource], not last_error.problem)
        yield current

    def _states(self, states: list[DeviceState]) -> Iterator[Metric]:
        info = _gauge(
            "info",
            "Its names",
            "rdma_device",
            "netdev",
            "group",
            "link_layer",
            "firmware",
            "role",
            "rail",
        )
        offered = _gauge("offered", "1 if it is in a group or pool, and has a uverbs node")
        healthy = _gauge("healthy", "1 if it has no condition")
        condition = _gauge("condition", "1 for each thing that is wrong", "reason", "effect")
        fault = _gauge("fault", "Its gravest fault, even if that is tolerated", "reason")
        port = _gauge("port_state", "1 DOWN, 2 INIT, 3 ARMED, 4 ACTIVE, 0 unknown")
        rate = _gauge("rate_bits_per_second", "Its link's rate")
        shares = _gauge("shares", "How many holders it can have")
        holders = _gauge("holders", "How many holders it has")
        for state in states:
            name, attributes = state.device.name, state.device.attributes
            keys = ("rdmaDevice", "ifName", "group", "linkLayer", "firmware")
            place = [state.role, str(attributes.get("rail", ""))]
            info.add_metric([name, *(str(attributes[key]) for key in keys), *place], 1)
            offered.add_metric([name], state.offered)
            healthy.add_metric([name], not state.conditions)
            if state.offered or self.ledger.holders(name):
                found = self._conditions(state)
                for reason, effect in {each.reason: each.effect for each in found}.items():
                    condition.add_metric([name, reason, effect.name.lower()], 1)
                # Alerts join this metric with the holders, so a device has at most one series.
                if first := next((each for each in found.alerting if each.rule.affects_pods), None):
                    fault.add_metric([name, first.reason], 1)
            port.add_metric([name], state.link.state or 0)
            rate.add_metric([name], state.link.rate_gbps * 1e9)
            shares.add_metric([name], state.shares)
            holders.add_metric([name], len(self.ledger.holders(name)))
        yield from (info, offered, healthy, condition, fault, port, rate, shares, holders)

    def _counters(self, states: list[DeviceState]) -> Iterator[Metric]:
        directories = {o.device.name: self.host.directory(o.device.kernel_name) for o in states}
        jobs = {
            name: partial(ports.counters, path, self.host.counters.number)
            for name, path in directories.items()
        }
        with self._scraping:
            readings = self._reads.run(jobs, linger=1)
        traffic = {name: _counter(name, f"The port's {source}") for name, source, _ in _TRAFFIC}
        kinds = {
            _ERROR_WORDS: _counter(
                "errors", "The port's error counters, which saturate", "counter"
            ),
            _CONGESTION_WORDS: _counter("congestion", "Signs of congestion at the port", "counter"),
            _RETRY_WORDS: _counter("retries", "The port's retries, and their causes", "counter"),
        }
        for device, counters in readings.items():
            for (port, counter), value in counters.items():
                for words, family in kinds.items():
                    if any(word in counter.lower() for word in words):
                        family.add_metric([device, str(port), counter], value)
            for port in {port for port, _ in counters}:
                for name, source, scale in _TRAFFIC:
                    sources = {source: scale} | dict.fromkeys(_TRAFFIC_ALIASES[name], 1)
                    values = [
                        counters[port, s] * n for s, n in sources.items() if (port, s) in counters
                    ]
                    parts = [counters.get((port, f"ip{v}{_TRAFFIC_PARTS[name]}")) for v in (4, 6)]
                    if values or parts != [None, None]:
                        total = values[0] if values else sum(filter(None, parts))
                        traffic[name].add_metric([device, str(port)], total)
        yield from (*traffic.values(), *kinds.values())

    def _holders(self) -> Metric:
        info = _gauge("holder_info", "Who holds it", "namespace", "pod", "claim", "resource")
        series = set()
        for device, holders in self.ledger.held().items():
            for grant, _ in holders:
                claim = grant.claim or Ref()
                for pod in grant.pods or [Ref(namespace=claim.namespace)]:
                    series.add((device, pod.namespace, pod.name, claim.name, grant.resource_name))
        for labels in sorted(series):
            info.add_metric(labels, 1)
        return info


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"rdma_dra_device_{name}", text, labels=["device", *labels])


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"rdma_dra_device_{name}", text, labels=["device", "port", *labels])
