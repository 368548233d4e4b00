"""What a check reports, and how checks are run."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from dra_driver.host.blocking_reads import BlockingReads
from dra_driver.model import Value

PATIENCE_SECONDS = 20.0


class Status(StrEnum):
    """Status is how bad a finding is. Only PROBLEM makes doctor fail."""

    OK = "ok"
    UNKNOWN = "unknown"  # the evidence is out of reach
    WARNING = "warning"  # amiss, but harmless with this config or likely to be meant
    PROBLEM = "problem"


@dataclass(frozen=True, slots=True)
class Finding:
    """Finding is one result of a check, with the cure unless all is well."""

    status: Status
    message: str
    cure: str = ""  # for an unknown, how to find out
    subjects: tuple[str, ...] = ()  # the devices, groups or resources that it is about
    details: Mapping[str, Value] = field(default_factory=dict)  # for scripts

    def about(self, *subjects: str) -> "Finding":
        return dataclasses.replace(self, subjects=subjects)


ok = partial(Finding, Status.OK)
unknown = partial(Finding, Status.UNKNOWN)
warning = partial(Finding, Status.WARNING)
problem = partial(Finding, Status.PROBLEM)

Check = Callable[[], Iterable[Finding]]
Report = dict[str, list[Finding]]  # by check; one that does not apply has no findings

_UNFINISHED = unknown(
    "this check failed, or a read that it needs is blocked",
    "check dmesg for a driver or firmware fault",
)


def from_message(status: Status, message: str) -> Finding:
    """Splits one of the agent's messages, which read "cause: cure"."""
    cause, _, cure = message.partition(": ")
    return Finding(status, cause, cure)


def run(checks: Mapping[str, Check]) -> Report:
    """A check that blocks is left behind, and holds up no other."""
    jobs = {name: partial(_merged, check) for name, check in checks.items()}
    done = BlockingReads[list[Finding]]().run(jobs, linger=PATIENCE_SECONDS)
    return {name: done.get(name, [_UNFINISHED]) for name in checks}


def _merged(check: Check) -> list[Finding]:
    """Returns one line for all the devices of which the same is true."""
    merged: dict[tuple[Status, str, str], Finding] = {}
    for finding in check():
        key = finding.status, finding.message, finding.cure
        earlier = merged[key].subjects if key in merged else ()
        merged[key] = finding.about(*earlier, *finding.subjects)
    return list(merged.values())
