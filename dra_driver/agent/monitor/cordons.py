"""Decides which cordons are in force. Only an uncordon ends one, and never its mere absence."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from dra_driver.agent.state_files import Cordons
from dra_driver.agent.watches import Watches
from dra_driver.kube import cordons
from dra_driver.kube.objects import Cordon
from dra_driver.runtime.logs import printable
from dra_driver.runtime.state_file import StateFile

log = logging.getLogger(__name__)

LOST = "RdmaCordonLost"
_AT = re.compile(r" at (\d{4}-\S+): ")  # The file has a cordon's time only in its message.


class _EveryDevice(Mapping[str, str]):
    """_EveryDevice has a cordon for any name."""

    def __getitem__(self, _: str) -> str:
        return (
            "it may be cordoned: cordons.json cannot be read, and the API server has not answered"
        )

    def __iter__(self) -> Iterator[str]:
        return iter(["*"])

    def __len__(self) -> int:
        return 1


@dataclass
class CordonKeeper:
    """CordonKeeper joins the RdmaNode's cordons with the copy on the node's disk."""

    file: StateFile[Cordons]
    watches: Watches
    _lost: set[str] = field(default_factory=set)

    def in_force(self) -> Mapping[str, str]:
        """Maps each cordoned device to its message."""
        saved, unreadable = (self.file.value or Cordons({})).cordons, self.file.unreadable
        if not self.watches.rdma_nodes.settled.is_set():
            return _EveryDevice() if unreadable else saved
        item = self.watches.rdma_node
        recorded = {name: _message(each) for name, each in cordons.of(item).items()}
        lost = {
            name: message
            for name, message in saved.items()
            if name not in recorded
            and not _ends(cordons.uncordoned_at(item, name), message)
            and not _ends(self.watches.removed_cordons.get(name, ""), message)
        }
        if (messages := lost | recorded) != saved or unreadable:
            for name in messages.keys() ^ saved.keys():
                log.info("%s: %s", name, messages.get(name, "uncordoned"))
            self.file.set(Cordons(messages))
        node = self.watches.node_name
        notices = {name: f"{cordons.lost_notice(node, name)}. It was {lost[name]}" for name in lost}
        new, self._lost = lost.keys() - self._lost, set(lost)
        for name in new:
            self.watches.warn(LOST, f"{name}: {notices[name]}")
        return recorded | notices


def _ends(uncordoned_at: str, message: str) -> bool:
    """A restore of etcd can bring back the uncordon of an earlier cordon."""
    at = _AT.search(message)
    since = cordons.seconds(at[1]) if at else 0
    return bool(uncordoned_at) and cordons.seconds(uncordoned_at) >= int(since)


def _message(cordon: Cordon) -> str:
    who = "".join(f" {key} {cordon.get(key)}" for key in ("by", "at") if cordon.get(key))
    return printable(f"cordoned{who}: {cordon.get('reason') or 'no reason was given'}")
