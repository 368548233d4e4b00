"""Finds a config inside the Kubernetes objects and the Helm values that people keep it in."""

from collections.abc import Iterator, Sequence
from typing import Any

from dra_driver.config import document
from dra_driver.config.parameters import API_VERSION

_POLICIES = ("NicClusterPolicy", "NicNodePolicy")
_USUAL_KEYS = ("config.json", "config.yaml")


def unwrap(documents: Sequence[Any], source: str) -> tuple[Any, str]:
    """Returns the one config among a file's documents, and the name of the place where it was."""
    objects = [item for each in documents for item in _items(each)]
    if not any(_kind(each) in ("ConfigMap", *_POLICIES) for each in objects):
        return _from_values(document.only(documents, source), source)
    found = [place for each in objects for place in _embedded(each)]
    if len(found) > 1:  # Other ConfigMaps and other keys often travel with the one that we want.
        found = [
            each for each in found if "configlist" in each[1].lower() or "NodeConfig" in each[1]
        ]
    if len(found) != 1:
        raise document.ConfigError(source, [_why_not_one(objects, [where for where, _ in found])])
    inside = f"{source}, in {found[0][0]}"
    return document.parse(found[0][1].encode(errors="replace"), inside), inside


def _from_values(tree: Any, source: str) -> tuple[Any, str]:
    """Returns the `config` of the chart's values as the chart completes it, or else the tree."""
    config = _below(tree, "config")
    if not isinstance(config, document.Fields) or tree.keys() & {"kind", "groups", "configList"}:
        return tree, source
    head = {"apiVersion": API_VERSION, "kind": "NodeConfig"}
    whole = document.Fields(list((head | config).items()))
    whole.repeated = config.repeated
    return whole, f"{source}, in config"


def _items(tree: Any) -> list[Any]:
    items = tree.get("items") if _kind(tree).endswith("List") else None
    return items if isinstance(items, list) else [tree]


def _kind(tree: Any) -> str:
    return str(tree.get("kind")) if isinstance(tree, dict) else ""


def _below(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _embedded(tree: Any) -> Iterator[tuple[str, str]]:
    name = f"{_kind(tree)} {_below(tree, 'metadata', 'name') or ''}".strip()
    if _kind(tree) in _POLICIES:
        if isinstance(text := _below(tree, "spec", "rdmaSharedDevicePlugin", "config"), str):
            yield f"spec.rdmaSharedDevicePlugin.config of {name}", text
    elif _kind(tree) == "ConfigMap" and isinstance(data := tree.get("data"), dict):
        for key in [key for key in _USUAL_KEYS if key in data] or data:
            if isinstance(data[key], str):
                yield f"{key} of {name}", data[key]


def _why_not_one(objects: Sequence[Any], places: Sequence[str]) -> str:
    if places:
        return f"it holds {len(places)} configs ({', '.join(places[:4])}). Give one at a time"
    if any(_kind(each) in _POLICIES for each in objects):
        return (
            "this policy has no spec.rdmaSharedDevicePlugin.config, so it does not run the shared "
            "plugin. Start from `rdma-dra config init`"
        )
    return "this ConfigMap has no config under its `data`. Give the one that the plugin mounts"
