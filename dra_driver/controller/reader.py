"""Reads the cluster for a command, which needs no controller."""

import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from dra_driver.controller.cache import claims, devices, nodes
from dra_driver.controller.cache.informers import OTHER_SLICES, OUR_SLICES
from dra_driver.controller.explain.view import View
from dra_driver.kube import client as api
from dra_driver.kube.client import Client, Resource
from dra_driver.kube.informer import Informer
from dra_driver.kube.objects import Cordon, RdmaNode

Cordons = Mapping[str, Mapping[str, Cordon]]  # by node, and then by device


class _Source(NamedTuple):
    resource: Resource[Any] | None  # None for a kind that we cannot or need not list.
    digest: Callable[[Any], Any]
    selector: str = ""


class Reader:
    """Reader lists the cluster, or `only` one node, at each call until it is told to `watch`.

    With `every_driver` it reads all that the scheduler's allocator does.
    """

    def __init__(
        self, client: Client, only: str | None = None, *, every_driver: bool = False
    ) -> None:
        self._client = client
        self._only = only
        self._every_driver = every_driver
        self._informers: dict[str, Informer[Any]] = {}

    def view(self) -> View:
        return View(
            nodes=self._read("nodes"),
            slices=self._read("slices").values(),
            claims=self._read("claims").values(),
            others=self._read("others").values(),
            classes=self._read("classes"),
            taint_rules=self._read("taint_rules").values(),
        )

    def cordons(self) -> Cordons:
        return self._read("cordons")

    def watch(self, on_change: Callable[[], None]) -> None:
        """Follows the cluster until the process ends. It retries for ever, so read once before."""
        for name, (resource, digest, selector) in self._sources.items():
            if resource:
                self._informers[name] = informer = Informer(
                    self._client, resource, digest, lambda *_: on_change(), fieldSelector=selector
                )
                threading.Thread(target=informer.run, args=[threading.Event()], daemon=True).start()
                informer.synced.wait()

    @cached_property
    def _sources(self) -> dict[str, _Source]:
        client, only = self._client, self._only
        named, here = (f"metadata.name={only}", f",spec.nodeName={only}") if only else ("", "")
        rules = client.first_served(api.TAINT_RULES)
        # Only a DeviceTaintRule makes `status` need the classes, so it must work without them.
        classes = client.first_served([api.DEVICE_CLASSES]) if rules else None
        every = self._every_driver
        return {
            "nodes": _Source(api.NODES, nodes.read_node, named),
            "slices": _Source(api.SLICES, nodes.read_slice, OUR_SLICES + here),
            "claims": _Source(api.CLAIMS, claims.read_any_claim),
            "others": _Source(api.SLICES if every else None, devices.read_listing, OTHER_SLICES),
            "classes": _Source(api.DEVICE_CLASSES if every else classes, claims.read_class),
            "taint_rules": _Source(rules, devices.read_taint_rule),
            "cordons": _Source(client.first_served([api.RDMA_NODES]), cordons_of, named),
        }

    def _read(self, kind: str) -> dict[str, Any]:
        """Returns the digests by name, with the namespace before any that has one."""
        if informer := self._informers.get(kind):
            return {"/".join(filter(None, key)): each for key, each in informer.items().items()}
        resource, digest, selector = self._sources[kind]
        found = {}
        for item in self._client.list(resource, fieldSelector=selector) if resource else ():
            key = item["metadata"].get("namespace"), item["metadata"]["name"]
            if (each := digest(item)) is not None:
                found["/".join(filter(None, key))] = each
        return found


def cordons_of(item: RdmaNode | None) -> dict[str, Cordon]:
    return item.get("spec", {}).get("cordons", {}) if item else {}
