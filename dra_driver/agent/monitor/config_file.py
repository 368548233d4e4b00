"""The config file, followed as it changes."""

import logging
from pathlib import Path

from dra_driver.config import loader
from dra_driver.config.document import ConfigError
from dra_driver.model import Config
from dra_driver.runtime import files
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)


class ConfigFile:
    """ConfigFile raises for a bad file at start. A later bad edit keeps the last good config."""

    def __init__(self, path: Path | None, *, allow_pools: bool = True) -> None:
        self.changed = Signal()
        self.last_error = LastError(log)
        self._path = path
        self._allow_pools = allow_pools
        self._identity = path and files.identity(path)
        self.config = self._load()
        self._warn()

    def reload(self) -> None:
        # The identity is that of the link's target, so it shows a ConfigMap's symlink swap.
        if not self._path or (identity := files.identity(self._path)) == self._identity:
            return
        try:
            config = self._load()
        except ConfigError as error:
            self._identity = identity
            problems = "; ".join(error.problems)
            self.last_error.set(f"keeping the last good config, as {self._path} is bad: {problems}")
            return
        self._identity = identity
        if config != self.config or self.last_error.problem:
            log.info("applied the new config in %s", self._path)
            self.config = config
            self._warn()
            self.changed.send()
        self.last_error.clear()

    def _load(self) -> Config:
        config = loader.load(self._path)
        if config.pools and not self._allow_pools:
            problem = (
                "it is a shared-plugin config, which --mode dra cannot serve. "
                "Use --mode both, or convert it with `rdma-dra config convert`"
            )
            raise ConfigError(str(self._path), [problem])
        return config

    def _warn(self) -> None:
        for warning in self.config.warnings:
            log.warning("%s: %s", self._path, warning)
