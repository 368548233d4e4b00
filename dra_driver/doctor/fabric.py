"""What the agent has recorded of the fabric: which NICs it probes, and what is off."""

from collections.abc import Iterator

from dra_driver.agent.state_files import FabricCache, StateFiles
from dra_driver.doctor import findings
from dra_driver.doctor.findings import Finding, Status
from dra_driver.fabric.api import POD, without_pod
from dra_driver.host.discovery import Host

_NO_SWITCH = (
    "turn on LLDP at its switch port, and off in the NIC's firmware. On InfiniBand, a VF or an "
    "M_Key keeps us from asking"
)


def neighbours(files: StateFiles) -> Iterator[Finding]:
    """Has nothing to say on a node where no agent has run with an API server."""
    cache = files.fabric.value or FabricCache()
    for name in dict.fromkeys(map(without_pod, cache.unprobed)):
        if neighbour := cache.neighbour(name):
            yield findings.ok(f"its cable leads to {neighbour}").about(name)
        else:
            yield findings.unknown("its switch has not made itself known", _NO_SWITCH).about(name)


def probes(host: Host, files: StateFiles) -> Iterator[Finding]:
    cache = files.fabric_cache(host.boot_id())
    if cache.off:
        yield findings.from_message(Status.UNKNOWN, f"nothing is probed, as {cache.off}")
        return
    faulty = {without_pod(name) for name, _ in cache.all_faults}
    for name, why in cache.unprobed.items():
        device, source = without_pod(name), " from its pod's address" * name.endswith(POD)
        if messages := [cache.why_faulty(n, fault) for n, fault in cache.all_faults if n == name]:
            yield from (findings.from_message(Status.PROBLEM, m).about(device) for m in messages)
        elif why:
            message = f"not probed{source}, as {why}"
            yield findings.from_message(Status.UNKNOWN, message).about(device)
        elif device not in faulty:
            yield findings.ok(f"probed{source}").about(device)
