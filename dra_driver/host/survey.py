"""A host's devices as they stand this moment, for commands that look once and exit."""

import dataclasses

from dra_driver.config import matching
from dra_driver.host import health
from dra_driver.host.discovery import Host
from dra_driver.model import Config, Offer


def survey(host: Host, config: Config) -> list[Offer]:
    """One reading cannot show a flap: only the running agent does."""
    offers = [matching.offer(config, *reading) for reading in host.discover()]
    return [dataclasses.replace(o, fault=health.judge(o.link, o.min_rate_gbps)) for o in offers]
