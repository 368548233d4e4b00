"""The metrics of pauses, FEC, optics and firmware health. A scrape reads nothing for them."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_driver.agent.monitor.link_audit import LinkAudit
from dra_driver.fabric.api import plain


@dataclass(eq=False)
class LinkCollector(Collector):
    """LinkCollector exports the audit's latest readings. What is unknown has no series."""

    audit: LinkAudit

    def collect(self) -> Iterator[Metric]:
        yield from (*self._pauses(), *self._fec(), *self._optics(), *self._firmware())

    def _pauses(self) -> tuple[Metric, ...]:
        lossless = _gauge("pfc_enabled", "1 if the priority is lossless", "priority")
        enabled = _gauge("pause_enabled", "1 if the whole link can be paused", "direction")
        frames = _counter("pause_frames", "Pause frames for the whole link", "direction")
        seconds = _counter("pause_seconds", "Time that pauses lasted", "direction", "priority")
        for name, quality in self.audit.readings.items():
            if settings := quality.settings:
                for priority in range(8):
                    lossless.add_metric([name, str(priority)], settings.pfc >> priority & 1)
            if pause := quality.pause:
                for direction, on in pause.enabled.items():
                    enabled.add_metric([name, direction], on)
                for direction, count in pause.frames.items():
                    frames.add_metric([name, direction], count)
            for labels, value in quality.pause_seconds.items():
                seconds.add_metric([name, *labels], value)
        return lossless, enabled, frames, seconds

    def _fec(self) -> tuple[Metric, ...]:
        families = (
            _counter("fec_corrected_blocks", "Blocks that FEC corrected"),
            _counter("fec_uncorrected_blocks", "Blocks that FEC could not correct"),
            _counter("fec_corrected_bits", "Bits that FEC corrected"),
        )
        for name, quality in self.audit.readings.items():
            for family, count in zip(families, quality.fec or (), strict=False):
                if count is not None:
                    family.add_metric([name], count)
        return families

    def _optics(self) -> tuple[Metric, ...]:
        heat = _gauge("module_temperature_celsius", "Its transceiver's temperature")
        power = _gauge("optical_power_watts", "The light on each lane", "direction", "lane")
        for name, quality in self.audit.readings.items():
            if optics := quality.optics:
                heat.add_metric([name], optics.celsius)
                for direction, lanes in (("receive", optics.received), ("send", optics.sent)):
                    for lane, watts in enumerate(lanes, 1):
                        power.add_metric([name, direction, str(lane)], watts)
        return heat, power

    def _firmware(self) -> tuple[Metric, ...]:
        healthy = _gauge("firmware_healthy", "0 while a devlink reporter is in error", "reporter")
        errors = _counter("firmware_errors", "Errors that a devlink reporter saw", "reporter")
        for name, reporters in self.audit.reporters.items():
            for reporter in sorted({plain(each.name) for each in reporters}):
                same = [each for each in reporters if plain(each.name) == reporter]  # One a port.
                healthy.add_metric([name, reporter], all(each.healthy for each in same))
                errors.add_metric([name, reporter], sum(each.errors for each in same))
        return healthy, errors


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"rdma_dra_device_{name}", text, labels=["device", *labels])


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"rdma_dra_device_{name}", text, labels=["device", *labels])
