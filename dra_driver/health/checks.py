"""Whether a link is fit for work, now and given its recent past."""

import dataclasses
from collections import deque
from collections.abc import Iterable

from dra_driver.host.classification import Baseline
from dra_driver.model import Device, DeviceState, Fault, Link, PortState, Reason

RECOVERY_SECONDS = 5.0
FLAP_DROPS = 3
FLAP_WINDOW_SECONDS = 60.0
FLAP_RECOVERY_SECONDS = 30.0
UNRESPONSIVE_SECONDS = 5.0

GONE = Fault(
    Reason.GONE,
    "the device is gone from /sys/class/infiniband: check dmesg for a driver or PCI error",
)
UNRESPONSIVE = Fault(
    Reason.UNRESPONSIVE,
    "the port's state cannot be read from sysfs: check dmesg for a firmware fault",
)
_FLAPPING = Fault(
    Reason.FLAPPING,
    f"the link is flapping, with {FLAP_DROPS} or more drops in {FLAP_WINDOW_SECONDS:g} s: reseat "
    f"or replace the cable. It returns after {FLAP_RECOVERY_SECONDS:g} steady seconds",
)
_BOUNCED = Fault(
    Reason.RECOVERING,
    f"the link dropped and came back. It returns after {RECOVERY_SECONDS:g} steady seconds",
)


def judge(link: Link, min_rate_gbps: float = 0, device: Device | None = None) -> Fault | None:
    """Returns what one reading of a link shows. With `device`, the cure fits its kind."""
    if link.state is None:
        return UNRESPONSIVE
    if link.state in (PortState.INIT, PortState.ARMED):
        state = f"port {link.port} is in {PortState(link.state).name}"
        if device and device.attributes["transport"] == "iwarp":
            message = f"{state}, as its netdev has no IPv4 address: give {device.netdev} one"
            return Fault(Reason.LINK_DOWN, message)
        return Fault(
            Reason.NO_SUBNET_MANAGER,
            f"{state}, so no subnet manager has configured it: start one (opensm) or check the "
            "fabric's",
        )
    if not link.active:
        detail = f", physical state {link.physical_state}" if link.physical_state else ""
        return Fault(
            Reason.LINK_DOWN, f"link down on port {link.port}{detail}: {_cure(link, device)}"
        )
    if link.rate_gbps < min_rate_gbps:
        return Fault(
            Reason.SLOW_LINK,
            f"the link runs at {link.rate_gbps:g} Gb/s, below minRateGbps {min_rate_gbps:g}: "
            "check the cable and the switch port's speed",
        )
    return None


def faults(state: DeviceState, baseline: Baseline, *, held: bool = False) -> list[Fault]:
    """Returns all that one reading of a placed device shows, with the root cause first."""
    device, link = state.device, state.link
    fault = judge(link, state.min_rate_gbps, device)
    if fault and not link.active:
        idle = baseline.never_used or (
            device.virtual and (link.switched_off or _lacks_guid(device))
        )
        if idle and not held and fault.reason is Reason.LINK_DOWN:
            return [_spare(link, device)]
        return [fault]
    found = []
    if link.lost:
        cure = "check that cable and its switch port"
        found.append(Fault(Reason.DEGRADED, f"it has lost {' and '.join(link.lost)}: {cure}"))
    if baseline.pcie_fault:
        cure = "reseat the card, and compare LnkSta with LnkCap in `lspci -vv`"
        found.append(Fault(Reason.DEGRADED, f"{baseline.pcie_fault}: {cure}"))
    if 0 < link.rate_gbps < baseline.rate_gbps and not state.min_rate_gbps and not link.lost:
        fault = Fault(
            Reason.SLOW_LINK,
            f"the link runs at {link.rate_gbps:g} Gb/s, and {baseline.rate_source}: check the "
            "cable and the switch port's speed. If it is meant, give its group a minRateGbps",
        )
    return [*found, fault] if fault else found


def missing(device: Device) -> Fault:
    return Fault(
        Reason.MISSING,
        "this node had it before, and it is not in /sys/class/infiniband: check dmesg and lspci. "
        f"If it was removed on purpose, run `rdma-dra forget {device.name}` in the agent's pod",
    )


def with_faults(state: DeviceState, found: Iterable[Fault]) -> DeviceState:
    """Withholds the offer for the first fault that its group does not tolerate."""
    tolerate = state.group.tolerate if state.group else frozenset()
    ranked = sorted(found, key=lambda f: (f.reason is not Reason.CORDONED, f.reason in tolerate))
    if not ranked:
        return state
    if ranked[0].reason is Reason.CORDONED:
        masked = with_faults(state, ranked[1:]).fault
        return dataclasses.replace(state, fault=ranked[0], masked=masked)
    if ranked[0].reason in tolerate:
        return dataclasses.replace(state, tolerated=ranked[0])
    return dataclasses.replace(state, fault=ranked[0])


def _cure(link: Link, device: Device | None) -> str:
    if device and device.virtual and device.attributes["linkLayer"] == "InfiniBand":
        if _lacks_guid(device):
            return "this VF has no GUID. Set its node_guid and port_guid with `ip link set PF vf N`"
        if link.physical_state == "LinkUp":
            return (
                "the link is good, but this VF is not on the fabric. Check that its GUID is "
                "unique, that its state is auto, and that the subnet manager has virtualization on"
            )
    if device and link.switched_off:
        return f"its interface is switched off. Run `ip link set {device.netdev} up`"
    return "check the cable, the switch port and that the interface is up"


def _lacks_guid(device: Device) -> bool:
    guid = str(device.attributes["nodeGUID"])
    return device.attributes["linkLayer"] == "InfiniBand" and bool(guid) and not guid.strip("0:")


def _spare(link: Link, device: Device) -> Fault:
    if device.virtual and (link.switched_off or _lacks_guid(device)):
        return Fault(Reason.SPARE, f"it is an idle VF: {_cure(link, device)}")
    return Fault(Reason.SPARE, "it is a spare port, which has never been up: connect it to use it")


class History:
    """History gives one device's verdicts.

    A fault counts at once, and recovery after a steady spell.
    """

    def __init__(self) -> None:
        self._link: Link | None = None
        # A poll misses short drops and the counter saturates, so both are kept. They are not
        # added up, because most drops show in both.
        self._seen: deque[float] = deque(maxlen=FLAP_DROPS)
        self._counted: deque[float] = deque(maxlen=FLAP_DROPS)
        self._fault: Fault | None = None
        self._steady_since: float | None = None
        self._flapping = False
        self.dropped = False  # The last reading showed a drop.

    def observe(self, link: Link, fault: Fault | None, now: float) -> Fault | None:
        """`fault` is what is wrong at this moment, if anything."""
        self.dropped = dropped = self._count_drops(link, now)
        if dropped:
            self._flapping |= any(
                len(drops) == FLAP_DROPS and now - drops[0] <= FLAP_WINDOW_SECONDS
                for drops in (self._seen, self._counted)
            )
        if fault or dropped:
            self._steady_since = None if fault else now
            # Between two drops the reason stays as it was, so that a bad cable is one transition.
            flapping = self._flapping and fault is not GONE
            self._fault = _FLAPPING if flapping else fault or self._fault or _BOUNCED
            if fault and not dropped and self._down_for_good(now):
                self._fault = fault
        elif self._steady_since is None:
            self._steady_since = now
        elif now - self._steady_since >= (
            FLAP_RECOVERY_SECONDS if self._flapping else RECOVERY_SECONDS
        ):
            self._fault, self._flapping = None, False
        return self._fault

    def _down_for_good(self, now: float) -> bool:
        return now - max([*self._seen, *self._counted], default=now) > FLAP_WINDOW_SECONDS

    def _count_drops(self, link: Link, now: float) -> bool:
        before, self._link = self._link, link
        if before is None:  # an old total is no flap
            return False
        seen = before.active and not link.active and link.state is not None
        pairs = zip(before.downs, link.downs, strict=False) if before.port == link.port else ()
        rises = [new - old for old, new in pairs if old is not None and new is not None]
        counted = max([0, *rises])  # a lower total is a reset
        self._seen.extend([now] * seen)
        self._counted.extend([now] * min(counted, FLAP_DROPS))
        return seen or counted > 0
