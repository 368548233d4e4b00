"""What can be wrong with a device, and what each reason means for pods and for operators."""

import dataclasses
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple, Self


class Effect(Enum):
    """Effect is what a condition does to new pods. No condition evicts a running one."""

    REPORT = auto()  # They still get the device.
    TAINT = auto()  # Only a claim that tolerates the taint gets it.
    WITHDRAW = auto()  # None gets it.


class Scope(Enum):
    """Scope is where the cause of a condition lies."""

    LINK = auto()  # In a reading of the link. The condition stays until the link has been steady.
    DEVICE = auto()  # In something else about this device.
    NODE = auto()  # In the node, so one Event covers all devices.
    AGENT = auto()  # In the agent or its config. The allocator checks these again at each call.


class Rule(NamedTuple):
    """Rule is one row of the table in `Reason`."""

    phrase: str  # How `explain` counts such devices, as in "2 link down".
    effect: Effect
    scope: Scope
    affects_pods: bool = True  # A pod that already holds the device is told that it has failed.
    alerts: bool = True  # An operator has something to repair.
    tolerable: bool = False  # A group's `tolerate` may list it.


_TAINT, _WITHDRAW = Effect.TAINT, Effect.WITHDRAW
_LINK, _DEVICE, _NODE, _AGENT = Scope
_UNKNOWN = Rule("unavailable", _TAINT, _DEVICE)


class Reason(StrEnum):
    """Reason is the table of all conditions, in order of precedence.

    To add a health check, add its row here and its function to `health/checks.py`.
    """

    rule: Rule

    def __new__(cls, name: str, rule: Rule = _UNKNOWN) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.rule = name, rule
        return member

    CORDONED = "Cordoned", Rule("cordoned", _TAINT, _DEVICE, affects_pods=False, alerts=False)
    RECONFIGURING = (
        "Reconfiguring",
        Rule("being reconfigured", _WITHDRAW, _DEVICE, affects_pods=False, alerts=False),
    )
    # Only a holder is ever Replaced: its container started before a driver reload.
    REPLACED = "Replaced", Rule("replaced", Effect.REPORT, _DEVICE)
    EXPOSED = "Exposed", Rule("open to an earlier holder", _WITHDRAW, _DEVICE)
    GONE = "DeviceGone", Rule("gone", _WITHDRAW, _LINK)
    MISSING = "Missing", Rule("missing", _WITHDRAW, _DEVICE)
    SPARE = "Spare", Rule("spare", _WITHDRAW, _LINK, alerts=False)
    DRIVER_NOT_READY = (
        "DriverNotReady",
        Rule("waiting for the driver", _TAINT, _NODE, tolerable=True),
    )
    UNRESPONSIVE = "Unresponsive", Rule("unresponsive", _TAINT, _LINK)
    FLAPPING = "Flapping", Rule("flapping", _TAINT, _DEVICE, tolerable=True)
    LINK_DOWN = "LinkDown", Rule("link down", _TAINT, _LINK)
    NO_SUBNET_MANAGER = (
        "NoSubnetManager",
        Rule("with no subnet manager", _TAINT, _LINK, tolerable=True),
    )
    UNREACHABLE = "Unreachable", Rule("unreachable", _TAINT, _DEVICE, tolerable=True)
    PACKET_LOSS = "PacketLoss", Rule("losing packets", _TAINT, _DEVICE, tolerable=True)
    ERROR_RATE = "ErrorRate", Rule("with link errors", _TAINT, _DEVICE, tolerable=True)
    DEGRADED = "Degraded", Rule("degraded", _TAINT, _LINK, tolerable=True)
    SLOW_LINK = "SlowLink", Rule("too slow", _TAINT, _LINK, tolerable=True)
    LOW_BANDWIDTH = "LowBandwidth", Rule("with low bandwidth", _TAINT, _DEVICE, tolerable=True)
    RECOVERING = "Recovering", Rule("recovering", _TAINT, _DEVICE)
    MTU_MISMATCH = (
        "MtuMismatch",
        Rule("with a small MTU", Effect.REPORT, _DEVICE, affects_pods=False, tolerable=True),
    )
    QOS_MISMATCH = (
        "QosMismatch",
        Rule("with unfit QoS settings", Effect.REPORT, _DEVICE, affects_pods=False, tolerable=True),
    )
    LINK_ERRORS = (
        "LinkErrors",
        Rule("with a worsening link", Effect.REPORT, _DEVICE, affects_pods=False, tolerable=True),
    )
    UNAVAILABLE = "Unavailable", _UNKNOWN  # A reader's name for a reason from a later release.
    LEDGER_UNWRITABLE = (
        "LedgerUnwritable",
        Rule("on a failing disk", _WITHDRAW, _AGENT, affects_pods=False),
    )
    LEDGER_DAMAGED = (
        "LedgerDamaged",
        Rule("with a damaged grant", _WITHDRAW, _AGENT, affects_pods=False),
    )
    MISCONFIGURED = "Misconfigured", Rule("misconfigured", _WITHDRAW, _AGENT, affects_pods=False)
    NRI_UNAVAILABLE = (
        "NriUnavailable",
        Rule("waiting for NRI", _WITHDRAW, _AGENT, affects_pods=False),
    )


_PRECEDENCE = {reason: rank for rank, reason in enumerate(Reason)}


@dataclass(frozen=True, slots=True)
class Condition:
    """Condition is one thing that is wrong with a device. Its message reads "cause: cure"."""

    reason: Reason
    message: str
    tolerated: bool = False  # The device's group accepts it, so it withholds and fails nothing.
    report_only: bool = False  # Holders are told, but its source may not withhold the device.

    @property
    def rule(self) -> Rule:
        return self.reason.rule

    @property
    def effect(self) -> Effect:
        return Effect.REPORT if self.tolerated or self.report_only else self.rule.effect

    @property
    def withholds(self) -> bool:
        return self.effect is not Effect.REPORT

    @property
    def description(self) -> str:
        """Returns the message, and says so if the device stays on offer in spite of it."""
        if self.tolerated:
            return f"{self.message} (tolerated, so it stays on offer)"
        return self.message + " (only reported, so it stays on offer)" * self.report_only

    def as_json(self) -> dict[str, object]:
        """Returns the form that the commands print with `-o json`."""
        effect, message = self.effect.name.lower(), self.message
        return {
            "reason": self.reason,
            "message": message,
            "effect": effect,
            "tolerated": self.tolerated,
        }


class Conditions(tuple[Condition, ...]):
    """Conditions is all that is wrong with one device, with the most important first."""

    __slots__ = ()

    @classmethod
    def of(cls, found: Iterable[Condition], tolerate: Collection[str] = ()) -> Self:
        """Marks the reasons in `tolerate`. Conditions that withhold come before all others."""
        marked = dict.fromkeys(
            dataclasses.replace(each, tolerated=True) if each.reason in tolerate else each
            for each in found
        )
        return cls(
            sorted(marked, key=lambda c: (not c.withholds, c.tolerated, _PRECEDENCE[c.reason]))
        )

    def find(self, *reasons: Reason) -> Condition | None:
        return next((each for each in self if each.reason in reasons), None)

    @property
    def blocking(self) -> Condition | None:
        """Returns the condition that keeps new pods off the device, and names its taint."""
        return self[0] if self and self[0].withholds else None

    @property
    def affecting_pods(self) -> Condition | None:
        """Returns why the device has failed for a pod that already holds it."""
        return next((c for c in self if c.rule.affects_pods and not c.tolerated), None)

    @property
    def alerting(self) -> tuple[Condition, ...]:
        """Returns what an operator should repair. A cordoned or spare device has nothing."""
        if self and not self[0].rule.alerts:
            return ()
        return tuple(each for each in self if each.rule.alerts)
