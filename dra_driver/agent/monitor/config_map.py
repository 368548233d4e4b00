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
        self.data: bytes | None = None  # The last that was seen, even if the key is gone since.
        self.informer = Informer(
            client,
            CONFIG_MAPS,
            partial(agent_report.content, key=key),
            self._on_change,
            namespace=namespace,
            fieldSelector=f"metadata.name={name}",
        )

    def _on_change(self, _key: object, _old: bytes | None, new: bytes | None) -> None:
        if new is not None:
            self.data = new
