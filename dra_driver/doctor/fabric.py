"""What the agent has recorded of the fabric: which NICs it probes, and what is off."""

from collections.abc import Iterator
from pathlib import Path

from dra_driver.agent.monitor import fabric_cache
from dra_driver.doctor import findings
from dra_driver.doctor.findings import Finding, Status
from dra_driver.fabric.findings import why_unreachable
from dra_driver.host.discovery import Host

_NO_SWITCH = (
    "turn on LLDP at its switch port, and off in the NIC's firmware. On InfiniBand, a VF or an "
    "M_Key keeps us from asking"
)


def neighbours(host: Host, directory: Path) -> Iterator[Finding]:
    """Has nothing to say on a node where no agent has run with an API server."""
    facts = fabric_cache.load(directory, host.boot_id())
    for name in facts.unprobed if facts else ():
        if facts and (heard := facts.neighbours.get(name)):
            yield findings.ok(f"its cable leads to {heard.neighbour}").about(name)
        else:
            yield findings.unknown("its switch has not made itself known", _NO_SWITCH).about(name)


def probes(host: Host, directory: Path) -> Iterator[Finding]:
    if not (facts := fabric_cache.load(directory, host.boot_id())):
        return
    if facts.off:
        yield findings.from_message(Status.UNKNOWN, f"nothing is probed, as {facts.off}")
        return
    for name, why in facts.unprobed.items():
        if verdict := facts.verdicts.get(name):
            heard = facts.neighbours.get(name)
            message = why_unreachable(verdict, heard.neighbour if heard else None)
            yield findings.from_message(Status.PROBLEM, message).about(name)
        elif why:
            yield findings.from_message(Status.UNKNOWN, f"not probed, as {why}").about(name)
        else:
            yield findings.ok("probed").about(name)
