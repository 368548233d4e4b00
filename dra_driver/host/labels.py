"""The node's labels as the agent last saw them, for its next start and for commands on the node."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from dra_driver.model import Config
from dra_driver.runtime.exhaustion import raise_if_ours

FILE = "labels.json"
_VERSION = 1


def encode(labels: Mapping[str, str]) -> bytes:
    return json.dumps({"version": _VERSION, "labels": labels}, sort_keys=True).encode()


def load(directory: Path) -> dict[str, str] | None:
    """Returns None if there is no whole file in the plugin's directory."""
    try:
        document = json.loads((directory / FILE).read_bytes())
        return dict(document["labels"]) if document["version"] == _VERSION else None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise_if_ours(error)
        return None


def applied(config: Config, labels: Mapping[str, str] | None) -> Config:
    """Keeps only the labels that a group selects by, so that a change of another wakes nothing."""
    keys = {key for group in config.groups for key in group.node_selector}
    if labels is None or not keys:
        return config
    return dataclasses.replace(config, labels={key: labels[key] for key in keys & labels.keys()})
