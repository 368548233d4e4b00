"""The config file, followed as it changes."""

import logging
from pathlib import Path

from dra_driver.agent.monitor.node_labels import NodeLabels
from dra_driver.config import loader
from dra_driver.config.document import ConfigError
from dra_driver.host import labels
from dra_driver.model import Config
from dra_driver.runtime import files
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)


class ConfigFile:
    """ConfigFile raises for a bad file at start. Later one leaves the last good config in force."""

    def __init__(self, path: Path | None, *, allow_pools: bool = True) -> None:
        self.condition = LastError(log)
        self._path = path
        self._allow_pools = allow_pools
        self._identity = path and files.identity(path)
        self._labels: NodeLabels | None = None
        self.config = self._as_written = self._load()
        self._warn()

    def follow(self, node_labels: NodeLabels) -> None:
        """Has each `reload` from now on apply these labels too."""
        self._labels = node_labels

    def reload(self) -> None:
        self._read_again()
        config = self._as_written
        if self._labels and any(group.node_selector for group in config.groups):
            config = labels.applied(config, self._labels.current())
        if config != self.config:  # A new object, even an equal one, costs a scan of the host.
            self.config = config

    def _read_again(self) -> None:
        # The identity is that of the link's target, so it shows a ConfigMap's symlink swap.
        if not self._path or (identity := files.identity(self._path)) == self._identity:
            return
        try:
            config = self._load()
        except ConfigError as error:
            self._identity = identity
            problems = "; ".join(error.problems)
            self.condition.set(f"keeping the last good config, as {self._path} is bad: {problems}")
            return
        self._identity = identity
        if config != self._as_written or self.condition.problem:
            log.info("applied the new config in %s", self._path)
            self._as_written = config
            self._warn()
        self.condition.clear()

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
        for warning in self._as_written.warnings:
            log.warning("%s: %s", self._path, warning)
