"""Reads the cluster for a command, which needs no controller."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any, NamedTuple

from dra_driver.controller.cache import claims, devices, nodes, shapes
from dra_driver.controller.cache.informers import OTHER_SLICES, OUR_SLICES
from dra_driver.controller.explain.view import View
from dra_driver.kube import agent_report, cordons
from dra_driver.kube import client as api
from dra_driver.kube.agent_report import ConfigState
from dra_driver.kube.client import ApiError, Client, Resource
from dra_driver.kube.informer import Informer
from dra_driver.kube.objects import Cordon, RdmaNode


class Report(NamedTuple):
    """Report is what the commands need of one RdmaNode."""

    cordons: Mapping[str, Cordon] = {}  # by device
    config: ConfigState | None = None
    devices: nodes.Slice | None = None  # Only a node that offers nothing to claims has these.


class _Source(NamedTuple):
    resource: Resource[Any] | None  # None for a kind that we cannot or need not list.
    digest: Callable[[Any], Any]
    selector: str = ""


@dataclass(frozen=True)
class _Deferred:
    """_Deferred reads the listings only when they are used. Most answers need just the NICs."""

    read: Callable[[], list[devices.Listing]]

    def __iter__(self) -> Iterator[devices.Listing]:
        return iter(self.read())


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

    def view(self, reports: Mapping[str, Report] | None = None) -> View:
        """A caller that has read the `reports` already passes them, which saves a list."""
        reports = self.reports() if reports is None else reports
        return View(
            nodes=self._read("nodes"),
            slices=self._slices(reports),
            claims=self._read("claims").values(),
            others=_Deferred(partial(self._listings, reports)),
            classes=self._read("classes"),
            taint_rules=self._read("taint_rules").values(),
        )

    def nics(self) -> Mapping[str, nodes.Nic]:
        """Returns the NICs of the `only` node, without listing the cluster's claims."""
        return nodes.nics_of(self._slices(self.reports()))

    def reports(self) -> Mapping[str, Report]:
        return self._read("reports")

    def config_digest(self, source: str) -> str:
        """Returns the digest of a ConfigMap's key as it is now, or "" if it cannot be read."""
        if len(parts := source.split("/")) != 3 or not all(parts):
            return ""
        namespace, name, key = parts
        try:
            data = agent_report.content(self._client.get(api.CONFIG_MAPS, name, namespace), key)
        except ApiError as error:
            if error.transient:
                raise
            return ""
        return "" if data is None else agent_report.digest(data)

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
        dra = self._serves_dra()
        every = dra and self._every_driver
        ours = OUR_SLICES + here
        return {
            "nodes": _Source(shapes.NODES, nodes.read_node, named),
            "slices": _Source(shapes.SLICE_NICS if dra else None, nodes.read_nics, ours),
            "listings": _Source(
                shapes.SLICES if every or (dra and rules) else None, devices.read_listing, ours
            ),
            "claims": _Source(shapes.CLAIMS if dra else None, claims.read_claim),
            "others": _Source(shapes.SLICES if every else None, devices.read_listing, OTHER_SLICES),
            "classes": _Source(api.DEVICE_CLASSES if every else classes, claims.read_class),
            "taint_rules": _Source(rules, devices.read_taint_rule),
            "reports": _Source(client.first_served([shapes.REPORTS]), _report, named),
        }

    def _slices(self, reports: Mapping[str, Report]) -> list[nodes.Slice]:
        """A node that reports its devices has slices only for the claims of an earlier config."""
        reported = {name: each.devices for name, each in reports.items() if each.devices}
        listed = (each for each in self._read("slices").values() if each.node not in reported)
        return [*listed, *reported.values()]

    def _listings(self, reports: Mapping[str, Report]) -> list[devices.Listing]:
        reported = {name for name, each in reports.items() if each.devices}
        ours = (each for each in self._read("listings").values() if each.pool not in reported)
        return [*ours, *self._read("others").values()]

    def _serves_dra(self) -> bool:
        """Before Kubernetes 1.34 the device plugin runs alone, and RdmaNodes are all there is."""
        try:
            self._client.request("GET", api.SLICES, f"/apis/{api.SLICES.api_version}")
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return False
        return True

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


def _report(item: RdmaNode) -> Report:
    entries = agent_report.read_devices(item)
    return Report(
        cordons=cordons.of(item),
        config=agent_report.read_config(item),
        devices=None if entries is None else nodes.from_entries(item["metadata"]["name"], entries),
    )
