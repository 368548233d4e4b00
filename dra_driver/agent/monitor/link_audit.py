"""The slow loop that reads each port's lossless settings and link quality, for the monitor.

One reading is about 125 firmware commands on mlx5, so a port is read every 5 minutes. It is read
sooner after its link or its switch's PFC has changed.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.dscp_maps import DscpMaps
from dra_driver.agent.monitor.snapshot import Snapshot
from dra_driver.agent.state_files import UsualLinks
from dra_driver.health import qos
from dra_driver.health.link_trend import LinkTrend, Sample, Usual
from dra_driver.health.qos import PortQos
from dra_driver.host import link_quality
from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.host.link_quality import Calls, Quality
from dra_driver.host.net import netns
from dra_driver.host.net.devlink import Reporter
from dra_driver.model import Condition, DeviceState, Reason
from dra_driver.runtime.clock import Clock
from dra_driver.runtime.signals import Signal
from dra_driver.runtime.state_file import StateFile

PERIOD_SECONDS = 300.0
_LEAST_SECONDS = 30.0  # Neither a flapping link nor a switch can cause more reads than this allows.
_LINGER_SECONDS = 1.0


class Findings(NamedTuple):
    """Findings has what the health checks need, by the device name of each PF."""

    qos: Mapping[str, PortQos] = {}
    link_errors: Mapping[str, Condition] = {}


class _Occasion(NamedTuple):
    """_Occasion is how a port stood as its reading began. A change outdates the reading."""

    namespace: str
    netdev: str
    downs: object
    rate_gbps: float
    switch_pfc: int | None


@dataclass
class _Port:
    identity: object
    calls: Calls
    trend: LinkTrend
    asked_at: float = -math.inf
    occasion: _Occasion | None = None  # That of `quality`.
    quality: Quality = field(default_factory=Quality)


class LinkAudit:
    """LinkAudit's public values are replaced whole, so any thread may read them."""

    def __init__(
        self, root: Path, ledger: Ledger, maps: DscpMaps, file: StateFile[UsualLinks], clock: Clock
    ) -> None:
        self.changed = Signal()
        self.findings = Findings()
        self.readings: Mapping[str, Quality] = {}
        self.reporters: Mapping[str, list[Reporter]] = {}
        # The fabric's loop sets these two.
        self.switch_pfc: Mapping[str, int] = {}
        self.usual_qos: Mapping[str, str] = {}
        self._root, self._ledger, self._maps, self._clock = root, ledger, maps, clock
        self._file = file
        self._ports: dict[str, _Port] = {}
        self._reads = BlockingReads[tuple[_Occasion, Sample]]()
        self._dumps = BlockingReads[dict[str, list[Reporter]]]()
        self._devlink, self._dump_at = Calls("devlink"), -math.inf
        self._by_address: Mapping[str, list[Reporter]] = {}

    def summary(self, name: str) -> str:
        """Returns a port's settings for the controller to compare, or "" if they are unknown."""
        settings = self.readings.get(name, Quality()).settings
        return qos.summary(settings) if settings else ""

    def reconcile(self, snapshot: Snapshot) -> None:
        states = _functions(snapshot) if netns.has_host(self._root) else {}
        now = self._clock.now()
        self._ports = {name: self._port(name, state) for name, state in states.items()}
        occasions = {name: self._occasion(name, state) for name, state in states.items()}
        self._read(occasions, now)
        if states and now >= self._dump_at:
            self._dump_at = now + PERIOD_SECONDS
            jobs = {"devlink": partial(link_quality.reporters, self._root, self._devlink)}
        else:
            jobs = {}
        self._by_address = self._dumps.run(jobs, _LINGER_SECONDS).get("devlink", self._by_address)
        self.readings = {name: port.quality for name, port in self._ports.items()}
        self.reporters = {
            name: self._by_address.get(self.readings[name].bus_address or state.device.function, [])
            for name, state in states.items()
        }
        findings = Findings(self._qos(), self._link_errors(now))
        if findings != self.findings:
            self.findings = findings
            self.changed.send()

    def _port(self, name: str, state: DeviceState) -> _Port:
        """A new driver or firmware may have the calls that the old one lacked."""
        identity = state.device.kernel_name, state.device.attributes["firmware"]
        known, usual = self._ports.get(name), self._usual().get(name)
        if not (known and known.identity == identity):
            return _Port(identity, Calls(name), LinkTrend(usual))
        if not usual:  # Each reading is stored, so `rdma-dra forget` has erased this port's past.
            known.trend = LinkTrend()
        return known

    def _usual(self) -> Mapping[str, Usual]:
        return (self._file.value or UsualLinks()).ports

    def _occasion(self, name: str, state: DeviceState) -> _Occasion | None:
        """Returns None for a port that cannot be read now."""
        device, link = state.device, state.link
        stuck = state.conditions.find(Reason.UNRESPONSIVE)
        if device.attributes["linkLayer"] != "Ethernet" or not link.active or stuck:
            return None
        namespace, netdev = "", device.cabled_netdev
        for _, granted in self._ledger.holders(device.name):
            if granted.netdev_moved:
                inside = granted.attachment
                if not (inside and inside.ready):
                    return None
                namespace = netns.find(self._root, inside.sandbox.netns) or ""
                netdev = inside.interface if namespace else ""
        occasion = _Occasion(
            namespace, netdev, link.downs, link.rate_gbps, self.switch_pfc.get(name)
        )
        return occasion if netdev else None

    def _read(self, occasions: Mapping[str, _Occasion | None], now: float) -> None:
        jobs: dict[str, Callable[[], tuple[_Occasion, Sample]]] = {}
        for name, occasion in occasions.items():
            port = self._ports[name]
            wait = PERIOD_SECONDS if occasion == port.occasion else _LEAST_SECONDS
            if occasion and now >= port.asked_at + wait:
                port.asked_at = now
                jobs[name] = partial(self._sample, occasion, port.calls)
        for name, (occasion, sample) in self._reads.run(jobs, _LINGER_SECONDS).items():
            if known := self._ports.get(name):
                known.occasion, known.quality = occasion, sample.quality
                if settings := sample.quality.settings:
                    settings = self._maps.checked(name, settings, in_pod=bool(occasion.namespace))
                    known.quality = replace(sample.quality, settings=settings)
                known.trend.add(sample)
                self._file.set(UsualLinks({**self._usual(), name: known.trend.usual}))

    def _sample(self, occasion: _Occasion, calls: Calls) -> tuple[_Occasion, Sample]:
        quality = link_quality.read(self._root, occasion.namespace, occasion.netdev, calls)
        training = occasion.namespace, occasion.downs
        return occasion, Sample(self._clock.now(), quality, occasion.rate_gbps, training)

    def _qos(self) -> dict[str, PortQos]:
        """A NIC may follow its switch, so it is compared with what that said as it was read."""
        return {
            name: PortQos(
                settings,
                port.quality.has_vlan,
                port.occasion.switch_pfc,
                self.usual_qos.get(name, ""),
            )
            for name, port in self._ports.items()
            if port.occasion and (settings := port.quality.settings)
        }

    def _link_errors(self, now: float) -> dict[str, Condition]:
        rates = {name: p.occasion.rate_gbps for name, p in self._ports.items() if p.occasion}
        found = {}
        for name, rate in rates.items():
            peers = (self._ports[n].trend.ratio for n in rates if n != name and rates[n] == rate)
            ratios = [ratio for ratio in peers if ratio is not None]
            if condition := self._ports[name].trend.condition(ratios, now):
                found[name] = condition
        return found


def _functions(snapshot: Snapshot) -> dict[str, DeviceState]:
    """Returns the PF of each offered device. In a VM, which has no PF, a VF stands for it."""
    if snapshot.node.driver_loading or snapshot.node.driver_upgrading:
        return {}
    found: dict[str, DeviceState] = {}
    for state in snapshot.states.values():
        if state.offered and not (state.gone or state.device.simulated):
            name = state.device.function_name
            found.setdefault(name, snapshot.states.get(name, state))
    return {name: s for name, s in found.items() if not s.conditions.find(Reason.CORDONED)}
