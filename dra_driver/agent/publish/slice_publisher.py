"""Makes the API server's ResourceSlices equal to what `slices` says, with the fewest writes."""

import dataclasses
import hashlib
import logging
import threading
from dataclasses import dataclass
from http import HTTPStatus

from dra_driver.agent.ledger.ledger import Ledger
from dra_driver.agent.monitor.monitor import Monitor
from dra_driver.agent.publish import slices
from dra_driver.agent.publish.slices import Content, Features
from dra_driver.kube import fields, withheld
from dra_driver.kube.client import NODES, SLICES, ApiError, Client, Object
from dra_driver.kube.dra_objects import ResourceSlice, SliceDevice
from dra_driver.kube.informer import Informer
from dra_driver.model import DRIVER, WITHHELD_ANNOTATION
from dra_driver.runtime.logs import LastError
from dra_driver.runtime.signals import Signal

log = logging.getLogger(__name__)


@dataclass
class SlicePublisher:
    """SlicePublisher is the one writer of this node's slices.

    It writes nothing while they are right.
    """

    client: Client
    node_name: str
    monitor: Monitor
    ledger: Ledger
    registered: Signal

    def __post_init__(self) -> None:
        self.changed = Signal()
        self.last_error = LastError(log, "the API server takes our ResourceSlices again")
        self.published = False  # At least once since the start.
        self.served = True  # Until the cluster is seen to lack resource.k8s.io/v1.
        self._selector = f"spec.driver={DRIVER},spec.nodeName={self.node_name}"
        self._watchable = threading.Event()
        self._informer = Informer(
            self.client,
            SLICES,
            _version,
            lambda *_: self.changed.send(),
            fieldSelector=self._selector,
        )
        self._features: Features | None = None
        self._features_unknown = LastError(log)
        # A kubelet wipes the slices before it registers us, and the watch may not show that.
        self._list_again = threading.Event()
        self.registered.connect(self._list_again)
        self._owner: Object = {}
        self._generation = 0
        self._stored: dict[str, ResourceSlice] | None = None  # As last read or written.
        # What we last sent and what the server made of it. Were the two compared instead, a
        # mutating webhook would draw us into a write loop.
        self._accepted: dict[str, tuple[Content, Content]] = {}
        self._memory = slices.Memory()
        self._matched: dict[str, tuple[ResourceSlice, Content]] = {}  # A cache of `_matches`.

    def reconcile(self) -> None:
        if self.has_work() or self.published:
            self._sync()
            if self.served:
                self._watchable.set()

    def watch(self, stop: threading.Event) -> None:
        """Sends `changed` when someone else changes a slice, as a restarting kubelet does."""
        self._watchable.wait()
        self._informer.run(stop)

    def has_work(self) -> bool:
        """A shared-plugin config offers nothing to claims, but earlier ones may still be held."""
        only_pools = bool(self.monitor.snapshot.config.pools)
        return not only_pools or any(grant.claim for grant in self.ledger.grants())

    def check_served(self) -> None:
        """Finds out whether the cluster has slices, for a standby agent, which publishes none."""
        self._existing()

    def _sync(self) -> None:
        existing = self._existing()
        if existing is None:
            return
        self._stored = None  # A failed write leaves the state unknown.
        self._stored = self._write(existing, self._wanted(existing))
        self.published = True

    def _existing(self) -> dict[str, ResourceSlice] | None:
        if self._list_again.is_set():
            self._list_again.clear()
            self._stored = None
        if self._stored is not None and self._informer.current:
            ours = {("", name): _version(item) for name, item in self._stored.items()}
            if ours == self._informer.items():
                return self._stored
        try:
            items = list(self.client.list(SLICES, fieldSelector=self._selector))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            if self.served:
                log.warning(
                    "this cluster does not serve resource.k8s.io/v1 (Kubernetes 1.34 or later), "
                    "so claims are not available and the device plugin runs alone"
                )
            self.served = False
            return None
        self.served = True
        return {item["metadata"]["name"]: item for item in items}

    def _wanted(self, existing: dict[str, ResourceSlice]) -> dict[str, Content]:
        snapshot = self.monitor.snapshot
        if self._features is None and slices.needs_features(snapshot):
            try:
                self._features = self._detect_features()
                self._features_unknown.clear()
            except ApiError as error:  # Withdrawing a device needs no feature, and must not wait.
                self._features_unknown.set(
                    f"cannot learn whether this cluster keeps taints: {error}"
                )
        devices = (each for item in existing.values() for each in item["spec"].get("devices") or ())
        known = Features(consumable_capacity=any("capacity" in device for device in devices))
        features = self._features or known
        contents = slices.contents(snapshot, self.ledger.held(), features, self._memory)
        return {self._name(n): content for n, content in enumerate(contents)}

    def _detect_features(self) -> Features:
        """Asks by a dry run, so that a dead link is never published as usable to find out."""
        device = slices.shared({"name": "probe", "taints": [slices.taint("Probe")]}, 2)
        body = self._body(f"{self._name(0)}-probe", Content([device]), count=1)
        (kept,) = _content(self.client.create(SLICES, body, dryRun="All")).devices
        features = Features("taints" in kept, "allowMultipleAllocations" in kept)
        log.info(
            "on this cluster unhealthy devices are %s, and shared ones are published as %s",
            "tainted" if features.taints else "withdrawn",
            "consumable capacity" if features.consumable_capacity else "replicas",
        )
        return features

    def _write(
        self, existing: dict[str, ResourceSlice], wanted: dict[str, Content]
    ) -> dict[str, ResourceSlice]:
        if not self._owner or wanted.keys() - existing.keys():
            self._owner = self._fetch_owner()  # Slices also vanish when their Node is replaced.
        pools = [item["spec"]["pool"] for item in existing.values()]
        newest = max((pool["generation"] for pool in pools), default=0)
        whole = existing.keys() == wanted.keys() and all(
            pool == self._pool(newest, len(wanted)) for pool in pools
        )
        stale = [name for name in wanted if not self._matches(existing.get(name), wanted[name])]
        # A new generation means a write of every slice. It is needed only to hide the moment in
        # which a device that changes slices would be listed twice.
        if whole and not _any_moves(existing, wanted, stale):
            self._generation = newest
        else:
            self._generation, stale = max(newest, self._generation) + 1, list(wanted)
        stored = dict(existing)
        for name, item in existing.items():
            if name not in wanted or item["spec"]["pool"]["name"] != self.node_name:
                self.client.delete(SLICES, name, uid=stored.pop(name)["metadata"]["uid"])
        for name in stale:
            stored[name] = self._send(name, wanted[name], len(wanted), stored.get(name))
        if stale:
            devices = sum(len(content.devices) for content in wanted.values())
            log.info("published %d devices, generation %d", devices, self._generation)
        return stored

    def _matches(self, item: ResourceSlice | None, content: Content) -> bool:
        if item is None or item["metadata"].get("ownerReferences") != [self._owner]:
            return False
        name = item["metadata"]["name"]
        if self._matched.get(name) != (item, content):
            stored = _content(item)
            if stored != content and self._accepted.get(name) != (content, stored):
                return False
        self._matched[name] = item, content
        return True

    def _send(
        self, name: str, content: Content, count: int, old: ResourceSlice | None
    ) -> ResourceSlice:
        body = self._body(name, content, count)
        if old:
            annotations = dict(old["metadata"].get("annotations", {}))
            annotations.pop(WITHHELD_ANNOTATION, None)
            body["metadata"]["annotations"] |= annotations
            body["metadata"] = {**old["metadata"], **body["metadata"]}
            body["spec"]["devices"] = _with_taint_times(content.devices, old)
        reply = self.client.replace(SLICES, body) if old else self.client.create(SLICES, body)
        stored = _content(reply)
        if stored != content:
            self._accepted[name] = content, stored
            self._note_dropped(content, stored)
        return reply

    def _note_dropped(self, sent: Content, stored: Content) -> None:
        """A gate can be turned off after the dry run."""
        for key, feature in (
            ("taints", "taints"),
            ("allowMultipleAllocations", "consumable_capacity"),
        ):
            uses = [any(key in device for device in each.devices) for each in (sent, stored)]
            if self._features and uses == [True, False]:
                log.warning("the API server no longer keeps %s, so it is not used", key)
                self._features = dataclasses.replace(self._features, **{feature: False})
                self.changed.send()

    def _fetch_owner(self) -> Object:
        node = self.client.find(NODES, self.node_name)
        if node is None:
            message = f"there is no Node {self.node_name}: correct --node-name or NODE_NAME"
            raise ApiError(HTTPStatus.NOT_FOUND, message)
        return {**fields.node_owner(self.node_name, node["metadata"]["uid"]), "controller": True}

    def _name(self, index: int) -> str:
        """Returns a fixed name, so that a repeated create conflicts and lists no device twice."""
        node = self.node_name
        if len(node) > 200:
            node = f"{node[:190].rstrip('.-')}-{hashlib.sha256(node.encode()).hexdigest()[:8]}"
        return f"{node}-{DRIVER}-{index:03d}"

    def _pool(self, generation: int, count: int) -> Object:
        return {"name": self.node_name, "generation": generation, "resourceSliceCount": count}

    def _body(self, name: str, content: Content, count: int) -> Object:
        notes = {WITHHELD_ANNOTATION: withheld.encode(content.withheld)} if content.withheld else {}
        owners = [self._owner] if self._owner else []
        return {
            "apiVersion": SLICES.api_version,
            "kind": "ResourceSlice",
            "metadata": {"name": name, "annotations": notes, "ownerReferences": owners},
            "spec": {
                "driver": DRIVER,
                "nodeName": self.node_name,
                "pool": self._pool(self._generation, count),
                "devices": content.devices,
            },
        }


def _any_moves(
    existing: dict[str, ResourceSlice], wanted: dict[str, Content], stale: list[str]
) -> bool:
    homes = {d["name"]: name for name in stale for d in existing[name]["spec"].get("devices") or ()}
    return any(homes.get(d["name"], name) != name for name in stale for d in wanted[name].devices)


def _version(item: ResourceSlice) -> str:
    return item["metadata"]["resourceVersion"]


def _content(item: ResourceSlice) -> Content:
    """Returns a stored slice in the form that we would write, which has no times on its taints."""
    devices = []
    for device in item["spec"].get("devices") or ():
        taints = [taint.copy() for taint in device.get("taints", ())]
        for taint in taints:
            taint.pop("timeAdded", None)
        devices.append(device | {"taints": taints} if taints else device)
    entries = withheld.decode(item["metadata"])
    if not entries and WITHHELD_ANNOTATION in item["metadata"].get("annotations", {}):
        devices.append({"name": ""})  # No wanted slice has this, so the damage is written over.
    return Content(devices, entries)


def _with_taint_times(devices: list[SliceDevice], old: ResourceSlice) -> list[SliceDevice]:
    """Keeps the time on each taint that stays: it tells since when a device has been down."""
    before = {device["name"]: device.get("taints") for device in old["spec"].get("devices") or ()}
    result = []
    for device in devices:
        taints = before.get(device["name"]) or []
        same = [each.get("value") for each in taints] == [
            t["value"] for t in device.get("taints", ())
        ]
        result.append(device | {"taints": taints} if taints and same else device)
    return result
