"""Released classes and functions whose successors are built or started in another way.

Those of 828e34b began their work when they were constructed, or started their own threads.
"""

from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import Any

from dra_driver.host.discovery import Host
from dra_driver.kube.client import Client
from dra_driver.node.active_lock import ActiveLock
from dra_driver.node.device_plugin.pod_watch import Pod, PodWatch
from dra_driver.node.dra import slice_publisher
from dra_driver.node.dra.stale_resources import StaleResources
from dra_driver.node.inventory import tracker
from dra_driver.node.inventory.config_file import ConfigFile
from dra_driver.node.inventory.node_watch import NodeWatch
from dra_driver.node.ledger.store import Ledger
from dra_driver.node.network import attachments
from dra_driver.node.nri import networking
from dra_driver.service.threads import Supervisor


class Turn(ActiveLock):
    """Turn is an ActiveLock that is tried at once."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.try_acquire()

    @property
    def ours(self) -> bool:
        return self.held


class Inventory(tracker.Inventory):
    """This Inventory reads the host at once."""

    def __init__(self, host: Host, config_file: ConfigFile, ledger: Ledger) -> None:
        super().__init__(host, config_file, ledger)
        self.read_first()


class Pods(PodWatch):
    """Pods is a PodWatch that starts its own thread at the first question."""

    def __init__(self, client: Client | None, node_name: str, supervisor: Supervisor) -> None:
        super().__init__(client, node_name)
        self._idle: Supervisor | None = supervisor

    def by_uid(self) -> dict[str, Pod] | None:
        supervisor, self._idle = self._idle, None
        if supervisor:
            supervisor.loop("pod-watch", self.run)
        return super().by_uid()


class SlicePublisher(slice_publisher.SlicePublisher):
    """This SlicePublisher starts its own watch."""

    def run(self, supervisor: Supervisor) -> None:
        supervisor.loop("slice-watch", self.watch)
        self.publish(supervisor.stopping)


class _Asked:
    def __init__(self, ask: Callable[[], str]) -> None:
        self._ask = ask

    @property
    def problem(self) -> str:
        return self._ask()


class Attachments(attachments.Attachments):
    """These Attachments ask a function whether NRI is connected."""

    def __init__(self, *, nri_problem: Callable[[], str], **parts: Any) -> None:
        super().__init__(nri=_Asked(nri_problem), **parts)


class Networking(networking.Networking):
    """This Networking starts its own loops."""

    def start(self, loop: Callable[[str, Callable[[Event], None]], None]) -> None:
        loop("nri", self.connection.run)
        loop("sandboxes", self.sandboxes.run)
        loop("addresses", self.ipam.run)
        self.wait_for_runtime()


def remove_stale_resources(
    client: Client, node_name: str, inventory: tracker.Inventory, supervisor: Supervisor
) -> None:
    node = NodeWatch(client, node_name)
    supervisor.loop("node-watch", node.run)
    StaleResources(client, node, inventory).run(supervisor.stopping)
