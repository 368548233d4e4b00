"""Keeps the import paths of earlier releases working. Code in this project uses the new ones."""

import functools
import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ROOT = "dra_driver."

# Where each released module is now. "module:name" is a name that did not go with its module.
MOVED = {
    "controller.addresses": "controller.reconcile.addresses",
    "controller.cache": "controller.cache.informers",
    "controller.claims": "controller.cache.claims",
    "controller.configs": "controller.reconcile.invalid_configs",
    "controller.explanations": "controller.explain.explanations",
    "controller.holders": "controller.reconcile.failed_devices",
    "controller.nodes": "controller.cache.nodes",
    "controller.notices": "controller.events",
    "controller.outages": "controller.reconcile.outages",
    "controller.pending": "controller.explain.pending",
    "controller.pods": "controller.cache.pods",
    "controller.selectors": "controller.cache.selectors",
    "controller.supply": "controller.explain.supply",
    "controller.term": "controller.leader",
    "host.links": "host.net.links",
    "host.moved_links": "host.net.moved_links",
    "host.netns": "host.net.netns",
    "host.pod_links": "host.net.pod_links",
    "host.prober": "host.blocking_reads",
    "host.rdma_netlink": "host.net.rdma_netlink",
    "host.rtnetlink": "host.net.rtnetlink",
    "node.addresses": "node.network.ipam",
    "node.announcer": "node.inventory.events",
    "node.attachments": "node.network.attachments",
    "node.capacity": "node.ledger.limits",
    "node.claim_status": "node.dra.claim_status",
    "node.claims": "node.dra.prepare",
    "node.config_file": "node.inventory.config_file",
    "node.device_plugin": "node.device_plugin.registration",
    "node.dra": "node.dra.service",
    "node.grant_format": "node.ledger.format",
    "node.holders": "node.device_plugin.release",
    "node.inventory": "node.inventory.tracker",
    "node.ledger": "node.ledger.store",
    "node.networking": "node.nri.networking",
    "node.node_status": "node.dra.stale_resources",
    "node.plumbing": "node.network.interfaces",
    "node.pods": "node.device_plugin.pod_watch",
    "node.pools": "node.inventory.shared_pools",
    "node.recovery": "node.dra.recovery",
    "node.resources": "node.device_plugin.service",
    "node.slice_publisher": "node.dra.slice_publisher",
    "node.slices": "node.dra.slices",
    "node.turn": "node.active_lock",
    "node.units": "node.device_plugin.allocate",
    "controller.holders:Holders": "controller.reconcile.failed_devices:FailedDevices",
    "controller.term:Term": "controller.leader:Leader",
    "host.prober:Prober": "host.blocking_reads:BlockingReads",
    "node.addresses:Addresses": "node.network.ipam:Ipam",
    "node.announcer:Announcer": "node.inventory.events:NodeEvents",
    "node.attachments:Attachments": "released.adapters:Attachments",
    "node.holders:Holders": "node.device_plugin.release:UnitReleaser",
    "node.inventory:Inventory": "released.adapters:Inventory",
    "node.networking:Networking": "released.adapters:Networking",
    "node.node_status:remove_stale_resources": "released.adapters:remove_stale_resources",
    "node.plumbing:Plumbing": "node.network.interfaces:Interfaces",
    "node.pods:Pods": "released.adapters:Pods",
    "node.slice_publisher:SlicePublisher": "released.adapters:SlicePublisher",
    "node.turn:Turn": "released.adapters:Turn",
}


def install() -> None:
    sys.meta_path.append(_Finder())


def forward(package: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` for a package that has taken the path of a released module."""

    def find(name: str) -> Any:
        if name.startswith("__") or importlib.util.find_spec(f"{package}.{name}"):
            raise AttributeError(name)  # The import system then loads the submodule.
        return getattr(_successor(package.removeprefix(_ROOT)), name)

    return find


class _Finder:
    """Answers an old path with the new module itself, so that there is one copy of its state."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        moved = name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED
        return ModuleSpec(name, _Loader()) if moved else None


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _successor(module.__name__.removeprefix(_ROOT))


@functools.cache
def _successor(old: str) -> ModuleType:
    module = importlib.import_module(_ROOT + MOVED[old])
    names = {
        key.partition(":")[2]: pkgutil.resolve_name(_ROOT + place)
        for key, place in MOVED.items()
        if key.startswith(f"{old}:")
    }
    if names.keys() & vars(module).keys():  # An adapter must not replace the class that it adapts.
        names = {**vars(module), **names}
        module = ModuleType(_ROOT + old)
    vars(module).update(names)
    return module
