"""The config file, followed as it changes."""

import logging
from pathlib import Path

from dra_driver.agent.monitor.config_map import ConfigMapWatch
from dra_driver.config import document, loader, native
from dra_driver.config.document import ConfigError
from dra_driver.kube import agent_report
from dra_driver.kube.agent_report import ConfigState
from dra_driver.model import Config
from dra_driver.runtime import files
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)


class ConfigFile:
    """ConfigFile raises for a bad file at start. A later bad edit keeps the last good config."""

    def __init__(self, path: Path | None, *, allow_pools: bool = True) -> None:
        self.changed = Signal()  # Sent when `config` or `state` may have changed.
        self.last_error = LastError(log)
        self.watch: ConfigMapWatch | None = None
        self._path = path
        self._allow_pools = allow_pools
        self._identity = path and files.identity(path)
        self._watched: bytes | None = None  # What the watch gave, if that was read last.
        data = document.read(path) if path else b""
        self.config = self._parse(data) if path else native.DEFAULT
        self._digest = agent_report.digest(data) if path else ""
        self._problems = ""
        self._warn()

    @property
    def state(self) -> ConfigState:
        return ConfigState(self._digest, self.watch.source if self.watch else "", self._problems)

    def reload(self) -> None:
        if not self._path:
            return
        watched = self.watch.data if self.watch else None
        # A file's identity is that of the link's target, so it shows a ConfigMap's symlink swap.
        identity = files.identity(self._path)
        # The file lags behind the watch, so it counts only if it changes while the watch is down.
        if identity == self._identity if watched is None else watched == self._watched:
            self._identity = identity
            return
        try:
            data = document.read(self._path) if watched is None else watched
            config = self._parse(data)
        except ConfigError as error:
            self._identity, self._watched = identity, watched
            self._problems = problems = "; ".join(error.problems)
            self.last_error.set(f"keeping the last good config, as {self._path} is bad: {problems}")
            self.changed.send()
            return
        self._identity, self._watched = identity, watched
        if config != self.config or self.last_error.problem:
            log.info("applied the new config in %s", self._path)
            self.config = config
            self._warn()
        self._digest, self._problems = agent_report.digest(data), ""
        self.last_error.clear()
        self.changed.send()

    def _parse(self, data: bytes) -> Config:
        config = loader.parse(data, str(self._path))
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
