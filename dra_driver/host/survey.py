"""A host's devices as they stand this moment, for commands that look once and exit."""

import time
from pathlib import Path

from dra_driver.host import health, labels, memory, pci, placement, wear
from dra_driver.host.discovery import Host, Reading
from dra_driver.host.memory import Memory
from dra_driver.model import Config, Link, Offer


def survey(host: Host, config: Config, memory_file: Path | None = None) -> list[Offer]:
    """Without the agent's `memory_file`, one look cannot show a flap, errors or a missing NIC."""
    if memory_file:
        config = labels.applied(config, labels.load(memory_file.parent))
    known = memory.load(memory_file, host.identity()) if memory_file else Memory()
    readings, gpus = host.discover(known.used_ports()), pci.gpus(host.sys)
    known.learn(readings, gpus)
    present = {reading.device.name for reading in readings}
    absent = {name: record for name, record in known.records.items() if name not in present}
    readings += [Reading(r.device(name), Link()) for name, r in absent.items() if r.is_expected]
    offers = []
    for name, (offer, norm) in sorted(placement.place(config, readings, known, gpus).items()):
        if name not in absent:
            found = [*health.faults(offer, norm), *wear.worn(offer, known, time.time())]
            offers.append(health.with_faults(offer, found))
        elif offer.offered and not norm.never_used and not host.is_away(offer.device):
            offers.append(health.with_faults(offer, [health.missing(offer.device)]))
    return offers
