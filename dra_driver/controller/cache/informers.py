"""The controller's copy of the cluster: an informer for each kind, and two indexes by node."""

import math
import time
from collections.abc import Callable
from typing import Any

from dra_driver.controller.cache import claims, devices, nodes, pods, rdma_nodes, shapes
from dra_driver.controller.cache.claims import Claim
from dra_driver.controller.cache.nodes import Nic, Slice
from dra_driver.kube import client as api
from dra_driver.kube.client import Client
from dra_driver.kube.informer import Informer, Key, OptionalInformer
from dra_driver.model import DRIVER

OUR_SLICES = f"spec.driver={DRIVER}"  # a field selector
OTHER_SLICES = f"spec.driver!={DRIVER}"
_LOOK_SECONDS = 300.0
_CRD_SECONDS = 10.0  # At an upgrade, the CRD and our permission can come just after we start.


class _ByNode:
    """_ByNode indexes keys by node. One informer's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self._keys: dict[str, set[Key]] = {}

    def update(self, key: Key, old: Claim | Slice | None, new: Claim | Slice | None) -> None:
        before, after = old.node if old else "", new.node if new else ""
        if after:
            self._keys.setdefault(after, set()).add(key)
        if before and before != after:
            self._keys[before].remove(key)
            if not self._keys[before]:
                del self._keys[before]

    def __len__(self) -> int:
        return len(self._keys)

    def keys(self, node: str) -> list[Key]:
        return list(self._keys.get(node, ()))


class Cache:
    """Cache holds every object that the controller follows. It may lag unless it is `current`."""

    def __init__(self, client: Client) -> None:
        self.claims = Informer(client, shapes.CLAIMS, claims.read_claim)
        self.templates = Informer(client, api.CLAIM_TEMPLATES, claims.read_template)
        self.classes = Informer(client, api.DEVICE_CLASSES, claims.read_class)
        self.slices = Informer(client, shapes.SLICES, nodes.read_slice, fieldSelector=OUR_SLICES)
        self.nodes = Informer(client, shapes.NODES, nodes.read_node)
        self.pods = Informer(client, api.PODS, pods.read_pod, fieldSelector=pods.UNSCHEDULED)
        self.others = Informer(
            client, shapes.SLICES, devices.read_listing, fieldSelector=OTHER_SLICES
        )
        self.others.name = "otherresourceslices"
        self.rejected = Informer(client, api.PODS, pods.read_rejected, fieldSelector=pods.FAILED)
        self.on_taint_rule: Callable[[], None] = lambda: None
        self.taint_rules = OptionalInformer(
            client,
            api.TAINT_RULES,
            devices.read_taint_rule,
            lambda: self.on_taint_rule(),
            look_every=_LOOK_SECONDS,
        )
        self.rdma_nodes = OptionalInformer(
            client, [shapes.RDMA_NODES], rdma_nodes.read, lambda: None, look_every=_CRD_SECONDS
        )
        self.kinds: tuple[Informer[Any], ...] = (
            *(self.claims, self.templates, self.classes),
            *(self.slices, self.nodes, self.pods, self.others),
        )
        self._client = client
        self._release, self._release_until = (0, 0), -math.inf
        self._claims, self._slices = _ByNode(), _ByNode()
        self.claims.listen(self._claims.update)
        self.slices.listen(self._slices.update)

    @property
    def current(self) -> bool:
        """While this is false, an object that is not in the cache may still exist."""
        return all(kind.current for kind in self.kinds)

    def release(self) -> tuple[int, int]:
        """Returns the cluster's version of Kubernetes, as it was at most a few minutes ago."""
        if time.monotonic() >= self._release_until:
            self._release = self._client.release()
            self._release_until = time.monotonic() + _LOOK_SECONDS
        return self._release

    def node_count(self) -> int:
        """Returns how many nodes publish slices of ours."""
        return len(self._slices)

    def claim_keys_on(self, node: str) -> list[Key]:
        return self._claims.keys(node)

    def claims_on(self, node: str) -> list[Claim]:
        return list(filter(None, map(self.claims.get, self.claim_keys_on(node))))

    def slices_on(self, node: str) -> list[Slice]:
        return list(filter(None, map(self.slices.get, self._slices.keys(node))))

    def nics(self, node: str) -> dict[str, Nic]:
        return nodes.nics_of(self.slices_on(node))

    def absence(self, node: str) -> tuple[str, str] | None:
        published = bool(self._slices.keys(node))
        return nodes.absence(node, self.nodes.get(("", node)), published=published)
