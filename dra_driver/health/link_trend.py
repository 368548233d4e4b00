"""Finds a link that is getting worse, from its FEC counts and its optics.

No message has a measured value in it, since each new message rewrites the NIC's slices.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from dra_driver.health.link_history import rise_of
from dra_driver.host.link_quality import Quality
from dra_driver.host.net.ethtool_netlink import Fec
from dra_driver.host.optics import Optics
from dra_driver.model import Condition, Reason

_PAST_READINGS, _LEAST_PAST = 2016, 12  # A week's, and an hour's.
_BURSTS, _BURST_SECONDS = 2, 3600.0
# Corrections are normal on PAM4 links, whose FEC gives out near a ratio of 2e-4.
_HARMLESS_RATIO, _RATIO_FACTOR, _RATIO_READINGS = 1e-6, 100, 3
_DARK_WATTS = 1e-5  # A lane with less light than this, on a link that is up, is not in use.
_FADED_SHARE, _OPTICS_READINGS = 0.5, 2
_CURE = "clean or replace the cable and its transceivers before the link fails"


class Sample(NamedTuple):
    """Sample is a reading of a link that is up."""

    at: float
    quality: Quality
    rate_gbps: float
    training: object  # It changes whenever the link has dropped.


@dataclass(frozen=True)
class Usual:
    """Usual is what is normal for one module at one rate. It is stored in links.json."""

    serial: str = ""  # In hexadecimal.
    rate_gbps: float = 0
    ratio: float | None = None
    light: Mapping[int, float] = field(default_factory=dict)  # In watts, by lane.


class LinkTrend:
    """LinkTrend remembers one port's past, until its module or its rate changes."""

    def __init__(self, usual: Usual | None = None) -> None:
        """With `usual`, a fault that began before a restart is not learned as normal."""
        usual = usual or Usual()
        self._last: Sample | None = None
        self._serial, self._rate_gbps = usual.serial, usual.rate_gbps
        self._forget()
        if usual.ratio is not None:
            self._past_ratios.extend([usual.ratio] * _LEAST_PAST)
        for lane, watts in usual.light.items():
            self._past_light[lane] = deque([watts] * _LEAST_PAST, _PAST_READINGS)

    @property
    def usual(self) -> Usual:
        ratio = median(self._past_ratios) if len(self._past_ratios) >= _LEAST_PAST else None
        light = {
            n: median(past) for n, past in self._past_light.items() if len(past) >= _LEAST_PAST
        }
        return Usual(self._serial, self._rate_gbps, ratio, light)

    @property
    def ratio(self) -> float | None:
        """Returns the latest share of its bits that FEC corrected."""
        return self._ratios[-1] if self._ratios else None

    def add(self, sample: Sample) -> None:
        last, self._last = self._last, sample
        optics = sample.quality.optics
        serial = optics.serial.hex() if optics else self._serial
        changed = self._serial not in ("", serial) or self._rate_gbps not in (0, sample.rate_gbps)
        self._serial, self._rate_gbps = serial, sample.rate_gbps
        if changed:
            self._forget()
        elif last and last.training == sample.training:  # A link makes errors as it trains.
            self._add_fec(last, sample)
        self._add_optics(optics)

    def condition(self, peer_ratios: Sequence[float], now: float) -> Condition | None:
        """`peer_ratios` are those of the node's other ports of this rate."""
        causes = []
        if sum(now - at < _BURST_SECONDS for at in self._bursts) >= _BURSTS:
            causes.append("FEC has repeatedly failed to correct blocks in the last hour")
        ratio = min(self._ratios) if len(self._ratios) == _RATIO_READINGS else 0
        if self._is_far_above(ratio) and ratio > _RATIO_FACTOR * median(peer_ratios or [0]):
            peers = ", and as on this node's other ports" * bool(peer_ratios)
            causes.append(f"FEC corrects over {_RATIO_FACTOR} times as much as before{peers}")
        if len(self._signs) == _OPTICS_READINGS:
            causes += [sign for sign in self._signs[-1] if all(sign in s for s in self._signs)]
        return (
            Condition(Reason.LINK_ERRORS, f"{', and '.join(causes)}: {_CURE}") if causes else None
        )

    def _forget(self) -> None:
        self._bursts: deque[float] = deque(maxlen=_BURSTS)
        self._ratios: deque[float] = deque(maxlen=_RATIO_READINGS)
        self._signs: deque[list[str]] = deque(maxlen=_OPTICS_READINGS)
        # A bad reading stays out of the past, or a lasting fault would become the norm.
        self._past_ratios: deque[float] = deque(maxlen=_PAST_READINGS)
        self._past_light: dict[int, deque[float]] = {}

    def _add_fec(self, last: Sample, sample: Sample) -> None:
        old, new = last.quality.fec or Fec(), sample.quality.fec or Fec()
        if rise_of(old.uncorrected_blocks, new.uncorrected_blocks):
            self._bursts.append(sample.at)
        corrected = rise_of(old.corrected_bits, new.corrected_bits)
        bits = sample.rate_gbps * 1e9 * (sample.at - last.at)
        if corrected is None or bits <= 0:
            self._ratios.clear()
            return
        self._ratios.append(ratio := corrected / bits)
        if not self._is_far_above(ratio):
            self._past_ratios.append(ratio)

    def _is_far_above(self, ratio: float) -> bool:
        past = self._past_ratios
        known = len(past) >= _LEAST_PAST
        return known and ratio > _HARMLESS_RATIO and ratio > _RATIO_FACTOR * median(past)

    def _add_optics(self, optics: Optics | None) -> None:
        self._signs.append(list(self._judge(optics)) if optics else [])

    def _judge(self, optics: Optics) -> Iterator[str]:
        if 0 < optics.high_celsius < optics.celsius:
            yield "its module is hotter than its own warning level"
        for lane, watts in enumerate(optics.received, 1):
            past = self._past_light.setdefault(lane, deque(maxlen=_PAST_READINGS))
            if watts < _DARK_WATTS:
                continue
            if watts < optics.low_received:
                yield f"lane {lane} receives less light than its module's warning level"
            elif len(past) >= _LEAST_PAST and watts < _FADED_SHARE * median(past):
                yield f"lane {lane} receives less than half of the light that it used to"
            else:
                past.append(watts)
