"""`status.agent` of an RdmaNode: the config in force, and the devices that no slice lists.

The agent writes it, and `kubectl rdma` reads it. They may be of different releases.
"""

import hashlib
from typing import NamedTuple

from dra_driver.kube import withheld
from dra_driver.kube.client import Object
from dra_driver.kube.objects import ConfigMap, RdmaNode
from dra_driver.model import WITHHELD_ANNOTATION
from dra_driver.runtime.logs import one_line

_MAX_PROBLEM = 1024  # The CRD's schema sets this length.


class ConfigState(NamedTuple):
    """ConfigState says which config an agent has in force."""

    digest: str = ""  # Empty for the built-in default.
    source: str = ""  # NAMESPACE/NAME/KEY, if the agent follows a ConfigMap.
    problem: str = ""  # Why the agent refused a later config.


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def content(item: ConfigMap, key: str) -> bytes | None:
    """Returns what the kubelet would write to the key's file."""
    text = item.get("data", {}).get(key)
    return None if text is None else text.encode()


def write(config: ConfigState, devices: list[withheld.Entry] | None) -> Object:
    config = config._replace(problem=one_line(config.problem)[:_MAX_PROBLEM])
    report: Object = {"config": config._asdict()}
    if devices is not None:
        report["devices"] = withheld.encode(withheld.fit(devices))
    return report


def read_config(item: RdmaNode) -> ConfigState | None:
    found = item.get("status", {}).get("agent", {}).get("config")
    return ConfigState(*(found.get(key, "") for key in ConfigState._fields)) if found else None


def read_devices(item: RdmaNode) -> list[withheld.Entry] | None:
    """Returns None for a node whose slices list its devices."""
    if (text := item.get("status", {}).get("agent", {}).get("devices")) is None:
        return None
    return withheld.decode({**item["metadata"], "annotations": {WITHHELD_ANNOTATION: text}})
