"""Builds the parts that give a pod more than its device nodes."""

from pathlib import Path

from dra_driver.agent.kubelet import Kubelet
from dra_driver.agent.ledger.store import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.network.attachments import Attachments
from dra_driver.agent.network.host_addresses import HostAddresses
from dra_driver.agent.network.interfaces import Interfaces
from dra_driver.agent.network.ipam import Ipam
from dra_driver.agent.network.sandboxes import Sandboxes
from dra_driver.agent.plugins.nri.connection import Connection, Status
from dra_driver.agent.plugins.nri.containers import Containers
from dra_driver.agent.plugins.nri.plugin import Plugin
from dra_driver.agent.plugins.nri.tuning import Tuning
from dra_driver.kube.client import Client

_FIRST_CONNECTION_SECONDS = 5


class Networking:
    """Networking wires NRI to the pod's network. Only the active agent may run its loops."""

    def __init__(
        self,
        *,
        client: Client | None,
        node_name: str,
        host_root: Path,
        nri_socket: Path,
        memlock: bool,
        monitor: Monitor,
        ledger: Ledger,
        kubelet: Kubelet,
    ) -> None:
        self._monitor = monitor
        self._kernel = Interfaces(host_root)
        self.ipam = Ipam(client, node_name, ledger, kubelet, self._kernel.host_addresses)
        self.host_addresses = HostAddresses(client, node_name, monitor, ledger, self._kernel)
        status = Status()
        self.attachments = Attachments(
            monitor=monitor,
            ledger=ledger,
            addresses=self.ipam,
            kernel=self._kernel,
            nri=status,
        )
        self.sandboxes = Sandboxes(
            monitor=monitor,
            ledger=ledger,
            kubelet=kubelet,
            attachments=self.attachments,
            addresses=self.ipam,
            kernel=self._kernel,
        )
        containers = Containers(monitor, ledger, kubelet, memlock=memlock)
        plugin = Plugin(self.sandboxes, containers, Tuning(host_root, monitor, ledger))
        # The connection decides which units are healthy, and ListAndWatch follows the inventory.
        self.connection = Connection(nri_socket, plugin, monitor.changed.send, status)

    def wait_for_runtime(self) -> None:
        """Waits briefly for NRI where pods need it, since a refusal costs a pod a minute."""
        groups = self._monitor.snapshot.config.groups
        if self._kernel.exclusive or any(group.needs_nri for group in groups):
            self.connection.tried.wait(_FIRST_CONNECTION_SECONDS)
