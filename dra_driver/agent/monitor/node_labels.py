"""The labels that groups select this node by, which outlast a loss of the API server."""

import logging
from collections.abc import Mapping
from pathlib import Path

from dra_driver.agent.monitor.node_watch import NodeWatch
from dra_driver.host import labels
from dra_driver.runtime import files
from dra_driver.runtime.logs import LastError

log = logging.getLogger(__name__)


class NodeLabels:
    """NodeLabels answers from the watch, and until that has synced from the agent's last run."""

    def __init__(self, watch: NodeWatch | None, directory: Path) -> None:
        self._watch = watch
        self._directory = directory
        self._saved: Mapping[str, str] | None = labels.load(directory)
        self._condition = LastError(log)

    def current(self) -> Mapping[str, str] | None:
        if not (node := self._watch.node if self._watch else None):
            return self._saved
        if node.labels != self._saved:
            try:
                files.replace(
                    str(self._directory / labels.FILE), labels.encode(node.labels), durable=True
                )
            except OSError as error:
                self._condition.set(f"cannot save the node's labels: {error}")
            else:
                self._saved = node.labels
                self._condition.clear()
        return node.labels
