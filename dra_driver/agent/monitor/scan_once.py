"""A host's devices as they stand this moment, for commands that look once and exit."""

import time
from pathlib import Path

from dra_driver.health import checks, error_history
from dra_driver.host import classification, labels, nic_history, pci
from dra_driver.host.discovery import Host, Reading
from dra_driver.host.nic_history import NodeHistory
from dra_driver.model import Config, DeviceState, Link


def scan_once(host: Host, config: Config, memory_file: Path | None = None) -> list[DeviceState]:
    """Without the agent's `memory_file`, one look cannot show a flap, errors or a missing NIC."""
    if memory_file:
        config = labels.applied(config, labels.load(memory_file.parent))
    known = nic_history.load(memory_file, host.identity()) if memory_file else NodeHistory()
    readings, gpus = host.discover(known.used_ports()), pci.gpus(host.sys)
    known.learn(readings, gpus)
    present = {reading.device.name for reading in readings}
    absent = {name: record for name, record in known.records.items() if name not in present}
    readings += [Reading(r.device(name), Link()) for name, r in absent.items() if r.is_expected]
    states = []
    for name, (state, baseline) in sorted(
        classification.place(config, readings, known, gpus).items()
    ):
        if name not in absent:
            found = [
                *checks.faults(state, baseline),
                *error_history.worn(state, known, time.time()),
            ]
            states.append(checks.with_faults(state, found))
        elif state.offered and not baseline.never_used and not host.is_away(state.device):
            states.append(checks.with_faults(state, [checks.missing(state.device)]))
    return states
