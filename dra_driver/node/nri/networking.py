"""Builds and starts the parts that give a pod more than its device nodes."""

from collections.abc import Callable
from pathlib import Path
from threading import Event

from dra_driver.kube.client import Client
from dra_driver.node.inventory.tracker import Inventory
from dra_driver.node.kubelet import Kubelet
from dra_driver.node.ledger.store import Ledger
from dra_driver.node.network.attachments import Attachments
from dra_driver.node.network.interfaces import Plumbing
from dra_driver.node.network.ipam import Addresses
from dra_driver.node.nri.connection import Connection
from dra_driver.node.nri.containers import Containers
from dra_driver.node.nri.plugin import Plugin
from dra_driver.node.nri.sandboxes import Sandboxes

_FIRST_CONNECTION_SECONDS = 5


class Networking:
    def __init__(
        self,
        *,
        client: Client | None,
        node_name: str,
        host_root: Path,
        nri_socket: Path,
        memlock: bool,
        inventory: Inventory,
        ledger: Ledger,
        kubelet: Kubelet,
    ) -> None:
        self._inventory = inventory
        self._kernel = Plumbing(host_root)
        self._addresses = Addresses(client, node_name, ledger, kubelet)
        self.attachments = Attachments(
            inventory=inventory,
            ledger=ledger,
            addresses=self._addresses,
            kernel=self._kernel,
            nri_problem=lambda: self._connection.problem,
        )
        self._sandboxes = Sandboxes(
            inventory=inventory,
            ledger=ledger,
            kubelet=kubelet,
            attachments=self.attachments,
            addresses=self._addresses,
            kernel=self._kernel,
        )
        plugin = Plugin(self._sandboxes, Containers(inventory, ledger, kubelet, memlock=memlock))
        # The connection decides which units are healthy, and ListAndWatch follows the inventory.
        self._connection: Connection = Connection(nri_socket, plugin, inventory.changed.send)

    def start(self, loop: Callable[[str, Callable[[Event], None]], None]) -> None:
        """For the active agent alone: the runtime refuses two plugins that set one variable."""
        loop("nri", self._connection.run)
        loop("sandboxes", self._sandboxes.run)
        loop("addresses", self._addresses.run)
        # A refusal costs a claim's pod a minute, and an Unhealthy unit can cost a pod its life.
        groups = self._inventory.snapshot.config.groups
        if self._kernel.exclusive or any(group.network for group in groups):
            self._connection.tried.wait(_FIRST_CONNECTION_SECONDS)
