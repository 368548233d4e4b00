"""The config file, followed as it changes."""

import logging
from pathlib import Path

from dra_driver.config import loader
from dra_driver.config.document import ConfigError
from dra_driver.node import files
from dra_driver.service.logs import Condition

log = logging.getLogger(__name__)


class ConfigFile:
    """A bad file is an error at start. Later it leaves the last good config in force."""

    def __init__(self, path: Path | None) -> None:
        self.condition = Condition(log)
        self._path = path
        self._identity = path and files.identity(path)
        self.config = loader.load(path)
        self._warn()

    def reload(self) -> None:
        # The identity is that of the link's target, so it shows a ConfigMap's symlink swap.
        if not self._path or (identity := files.identity(self._path)) == self._identity:
            return
        self._identity = identity
        try:
            config = loader.load(self._path)
        except ConfigError as error:
            problems = "; ".join(error.problems)
            self.condition.set(f"keeping the last good config, as {self._path} is bad: {problems}")
            return
        if config != self.config or self.condition.problem:
            log.info("applied the new config in %s", self._path)
            self.config = config
            self._warn()
        self.condition.clear()

    def _warn(self) -> None:
        for warning in self.config.warnings:
            log.warning("%s: %s", self._path, warning)
