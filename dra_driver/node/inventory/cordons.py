"""The NICs that an operator has taken out of service, as this node's RdmaNode lists them."""

import contextlib
import json
import logging
import threading
from collections.abc import Mapping
from pathlib import Path

from dra_driver.kube.client import RDMA_NODES, Client
from dra_driver.kube.informer import OptionalInformer
from dra_driver.kube.objects import Cordon, RdmaNode
from dra_driver.model import Fault, Offer, Reason
from dra_driver.node import files
from dra_driver.service.logs import printable
from dra_driver.service.threads import Signal

log = logging.getLogger(__name__)

FILE_NAME = "cordons.json"
VERSION = 1
_LOOK_SECONDS = 30.0
_FIRST_LIST_SECONDS = 1.0


class Cordons:
    """Cordons is the fault source for them. A copy on disk serves until the API server answers."""

    def __init__(self, client: Client, node_name: str, directory: Path) -> None:
        self.changed = Signal()
        self._key = "", node_name
        self._path = directory / FILE_NAME
        self._informer = OptionalInformer(
            client,
            [RDMA_NODES],
            _digest,
            self._update,
            look_every=_LOOK_SECONDS,
            fieldSelector=f"metadata.name={node_name}",
        )
        self._messages: Mapping[str, str] = {}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            saved = json.loads(self._path.read_bytes())
            if saved["version"] == VERSION:
                self._messages = {name: str(text) for name, text in saved["cordons"].items()}

    def run(self, stop: threading.Event) -> None:
        self._informer.run(stop)

    def wait_for_first(self) -> None:
        self._informer.settled.wait(_FIRST_LIST_SECONDS)

    def fault(self, offer: Offer) -> Fault | None:
        """A VF is out of service with its PF, since they have one cable."""
        own, physical = offer.device.name, offer.device.function_name
        message = self._messages.get(own) or self._messages.get(physical)
        return Fault(Reason.CORDONED, message) if message else None

    def _update(self) -> None:
        messages = self._informer.items().get(self._key, {})
        if messages == self._messages:
            return
        for name in messages.keys() ^ self._messages.keys():
            log.info("%s: %s", name, messages.get(name, "uncordoned"))
        self._messages = messages
        self.changed.send()
        try:
            data = json.dumps({"version": VERSION, "cordons": messages}).encode()
            files.replace(str(self._path), data, durable=True)
        except OSError as error:
            log.warning("cannot record the cordons in %s: %s", self._path, error.strerror)


def _digest(item: RdmaNode) -> dict[str, str]:
    return {name: _message(each) for name, each in item.get("spec", {}).get("cordons", {}).items()}


def _message(cordon: Cordon) -> str:
    who = "".join(f" {key} {cordon.get(key)}" for key in ("by", "at") if cordon.get(key))
    return printable(f"cordoned{who}: {cordon.get('reason') or 'no reason was given'}")
