"""Finds lossless settings that contradict a NIC's traffic class, its switch or its fabric.

A fabric with no PFC at all is a valid design, so that alone is never a fault.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from dra_driver.fabric.usual_qos import SEPARATOR
from dra_driver.host.net.dcb import Settings
from dra_driver.model import Condition, DeviceState, Reason


class PortQos(NamedTuple):
    """PortQos is a physical port's settings, and what they are compared with."""

    settings: Settings
    has_vlan: bool = False
    switch_pfc: int | None = None  # From the switch's LLDP.
    usual: str = ""  # The `summary` of most of its fabric, if the controller has told it.


def summary(settings: Settings) -> str:
    """Returns equal text for NICs on which the same traffic is lossless."""
    if not settings.pfc or settings.dscp is None:
        return _pfc(settings.pfc)
    lossless = f"for DSCP {_ranges(_lossless_dscp(settings)) or 'none'}"
    return _pfc(settings.pfc) + SEPARATOR + (lossless if settings.dscp else "with DSCP not trusted")


def mismatch(state: DeviceState, port: PortQos) -> Condition | None:
    """Returns one condition, which names every contradiction."""
    if not (found := [*_of_class(state, port), *_of_peers(port)]):
        return None
    causes, cures = zip(*found, strict=True)
    return Condition(Reason.QOS_MISMATCH, f"{', and '.join(causes)}: {'; '.join(cures)}")


def _of_class(state: DeviceState, port: PortQos) -> Iterator[tuple[str, str]]:
    """Without a `trafficClass` each pod chooses its own, which the agent cannot know."""
    settings, chosen = port.settings, state.group.traffic_class if state.group else None
    if chosen is None or not settings.pfc or state.device.attributes["transport"] != "roce":
        return
    if settings.dscp is None:
        return
    dscp, lossless = chosen >> 2, _lossless_dscp(settings)
    priorities = [priority for value, priority in settings.dscp if value == dscp]
    if priorities and dscp not in lossless:
        yield (
            f"trafficClass {chosen} (DSCP {dscp}) falls in the lossy priority "
            f"{_ranges(priorities)}, while the NIC has {summary(settings)}",
            "change the group's trafficClass, or its DSCP's priority with `dcb app`",
        )
    # The PF can tag a VF's packets with a VLAN that no netdev shows.
    elif not (settings.dscp or settings.other_rules or port.has_vlan or state.device.virtual):
        yield (
            f"trafficClass {chosen} does not choose a priority, as the NIC does not trust DSCP "
            "and has no VLAN",
            f"map DSCP {dscp} to a lossless priority with `dcb app`",
        )


def _of_peers(port: PortQos) -> Iterator[tuple[str, str]]:
    own = port.settings
    if port.switch_pfc not in (None, own.pfc):
        yield (
            f"the NIC has {_pfc(own.pfc)}, while its switch port has {_pfc(port.switch_pfc or 0)}",
            "give both ends the same priorities, with `dcb pfc` on the NIC",
        )
    parts = zip(port.usual.split(SEPARATOR), summary(own).split(SEPARATOR), strict=False)
    if port.usual and any(usual != its for usual, its in parts):
        yield (
            f"it has {summary(own)}, while most of its fabric has {port.usual}",
            "compare `dcb pfc show` and `dcb app show` with another node's",
        )


def _lossless_dscp(settings: Settings) -> list[int]:
    return [value for value, priority in settings.dscp or () if settings.pfc >> priority & 1]


def _pfc(mask: int) -> str:
    return f"PFC on priority {_ranges(n for n in range(8) if mask >> n & 1)}" if mask else "no PFC"


def _ranges(numbers: Iterable[int]) -> str:
    """Returns text such as "3,24-31"."""
    numbered = enumerate(sorted(set(numbers)))
    runs = ([n for _, n in run] for _, run in groupby(numbered, lambda each: each[1] - each[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
