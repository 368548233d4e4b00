"""The NICs that an operator has taken out of service, as this node's RdmaNode lists them."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from dra_driver.agent.monitor.rdma_node_watch import RdmaNodeWatch
from dra_driver.kube.objects import Cordon
from dra_driver.model import DeviceState, Fault, Reason
from dra_driver.runtime import files
from dra_driver.runtime.exhaustion import raise_if_ours
from dra_driver.runtime.logs import printable
from dra_driver.runtime.threads import Signal

log = logging.getLogger(__name__)

FILE_NAME = "cordons.json"
VERSION = 1


class Cordons:
    """Cordons is the fault source for them. A copy on disk serves until the API server answers."""

    def __init__(self, watch: RdmaNodeWatch, directory: Path) -> None:
        self.changed = Signal()
        self._watch = watch
        self._path = directory / FILE_NAME
        watch.listeners.append(self._update)
        self._messages = self._saved = _load(self._path)

    def fault(self, state: DeviceState) -> Fault | None:
        """A VF is out of service with its PF, since they have one cable."""
        own, physical = state.device.name, state.device.function_name
        message = self._messages.get(own) or self._messages.get(physical)
        return Fault(Reason.CORDONED, message) if message else None

    def _update(self) -> None:
        item = self._watch.item
        cordons = item.get("spec", {}).get("cordons", {}) if item else {}
        messages = {name: _message(each) for name, each in cordons.items()}
        if messages != self._messages:
            for name in messages.keys() ^ self._messages.keys():
                log.info("%s: %s", name, messages.get(name, "uncordoned"))
            self._messages = messages
            self.changed.send()
        if messages == self._saved:
            return
        try:
            data = json.dumps({"version": VERSION, "cordons": messages}).encode()
            files.replace(str(self._path), data, durable=True)
            self._saved = messages
        except OSError as error:
            log.warning("cannot record the cordons in %s: %s", self._path, error.strerror)


def _load(path: Path) -> Mapping[str, str]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] == VERSION:
            return {name: str(text) for name, text in saved["cordons"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise_if_ours(error)
    return {}


def _message(cordon: Cordon) -> str:
    who = "".join(f" {key} {cordon.get(key)}" for key in ("by", "at") if cordon.get(key))
    return printable(f"cordoned{who}: {cordon.get('reason') or 'no reason was given'}")
