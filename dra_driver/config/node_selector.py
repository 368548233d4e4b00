"""A group's `nodeSelector`: the labels that a node must have."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dra_driver.config.schema import JsonSchema, Place, Text, Type
from dra_driver.model import Config, Group

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_KEY = Text(
    "a label's name, such as topology.kubernetes.io/zone", rf"(?:[a-z0-9.-]{{1,253}}/)?{_NAME}"
)
_VALUE = Text("a label's value: up to 63 letters, digits, '-', '_' or '.'", rf"(?:{_NAME})?")


class Labels(Type):
    """Labels accepts a mapping of labels. As for a pod, a node must have every one."""

    def read(self, value: Any, place: Place) -> dict[str, str | None] | None:
        if not isinstance(value, dict):
            place.expected("a mapping such as {topology.kubernetes.io/zone: a}", value)
            return None
        for name in getattr(value, "repeated", ()):
            place.at(name).fail("is given twice. Keep one")
        return {
            name: _KEY.read(name, place.at(name)) and _VALUE.read(item, place.at(name))
            for name, item in value.items()
        }

    def json_schema(self) -> JsonSchema:
        value = {"anyOf": [_VALUE.json_schema(), {"type": ["integer", "boolean"]}]}
        names = _KEY.json_schema()
        return {"type": "object", "propertyNames": names, "additionalProperties": value}


def mismatch(config: Config, group: Group) -> str:
    """Returns the first label that the node lacks, or "". Labels that are not known lack none."""
    for key, wanted in group.node_selector.items():
        if config.labels is not None and config.labels.get(key) != wanted:
            return f"wanted the node label {key}={wanted}, found {config.labels.get(key, 'none')}"
    return ""


def is_undecided(config: Config, group: Group) -> bool:
    return bool(group.node_selector) and config.labels is None


def with_labels(config: Config, labels: Mapping[str, str] | None) -> Config:
    """Keeps only the labels that a group selects by, so that a change of another wakes nothing."""
    keys = {key for group in config.groups for key in group.node_selector}
    if labels is None or not keys:
        return config
    return dataclasses.replace(config, labels={key: labels[key] for key in keys & labels.keys()})
