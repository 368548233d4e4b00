"""The ConfigMap behind the config file. The kubelet takes over a minute to update its volume."""

from functools import partial

from dra_driver.kube import agent_report
from dra_driver.kube.client import CONFIG_MAPS, Client
from dra_driver.kube.informer import Informer


class ConfigMapWatch:
    """ConfigMapWatch follows one key of one ConfigMap, which is given as NAMESPACE/NAME."""

    def __init__(self, client: Client, config_map: str, key: str) -> None:
        namespace, _, name = config_map.partition("/")
        self.source = f"{config_map}/{key}"
        self._key = namespace, name
        self.informer = Informer(
            client,
            CONFIG_MAPS,
            partial(agent_report.content, key=key),
            namespace=namespace,
            fieldSelector=f"metadata.name={name}",
        )

    @property
    def data(self) -> bytes | None:
        """Returns None if the key is gone, or while the API server is away or refuses us."""
        return self.informer.get(self._key) if self.informer.current else None
