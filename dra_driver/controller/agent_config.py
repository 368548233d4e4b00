"""The agents' config, which tells the controller which extended resources are this driver's."""

import logging
from pathlib import Path

from dra_driver.config import loader
from dra_driver.model import Error
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)


class AgentConfig:
    """AgentConfig reads the file at each call, and keeps the last good one through a bad edit."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._last_error = LastError(log, "the config can be read again")
        self._resources: dict[str, set[str]] = {}

    def resources(self) -> dict[str, set[str]]:
        """Maps each extended resource to the names of its groups. A pool's resource has none."""
        try:
            config = loader.load(self._path)
        except Error as error:
            self._last_error.set(f"keeping the last good config: {error}")
            return self._resources
        self._last_error.clear()
        found = {pool.resource_name: set[str]() for pool in config.pools}
        for group in config.groups:
            if group.resource_name:
                found.setdefault(group.resource_name, set()).add(group.name)
        self._resources = found
        return found
