"""Reads a node's config file, in whichever format it is."""

from pathlib import Path
from typing import Any

from dra_driver.config import document, manifests, native, shared_plugin
from dra_driver.config.schema import Place, did_you_mean
from dra_driver.model import Config


def load(path: Path | None) -> Config:
    return parse(document.read(path), str(path)) if path else native.DEFAULT


def parse(data: bytes, source: str) -> Config:
    return from_tree(*manifests.unwrap(document.parse_all(data, source), source))


def from_tree(tree: Any, source: str) -> Config:
    tree, source = manifests.unwrap([tree], source)
    if problem := _wrong_document(tree):
        raise document.ConfigError(source, [problem])
    dialect = shared_plugin if shared_plugin.recognises(tree) else native
    place = Place()
    fields = dialect.SCHEMA.read(tree, place)
    if place.problems:
        # An ignored key is often the cause of a problem, so it is shown beside them.
        ignored = place.warnings if dialect is shared_plugin else []
        raise document.ConfigError(source, place.problems + ignored)
    config: Config = dialect.build(fields, place.warnings)
    return config


def _wrong_document(tree: Any) -> str:
    if tree is None:
        return "it is empty. Write a NodeConfig, or give no file to get the default groups"
    if shared_plugin.is_bare_pool(tree):
        wrapped = "..." if isinstance(tree, list) else "[...]"
        return f'it has a shared-plugin pool with no configList. Write {{"configList": {wrapped}}}'
    if not isinstance(tree, dict) or shared_plugin.recognises(tree):
        return ""
    for key in tree:
        if hint := did_you_mean(key, ["configList"]) if "kind" not in tree else "":
            return f"{key}: unknown key{hint}"
    return ""
