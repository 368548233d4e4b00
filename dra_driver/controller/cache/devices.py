"""The devices of every driver as the scheduler sees them, and the rules that taint them."""

import functools
from collections.abc import Mapping
from sys import intern
from types import MappingProxyType
from typing import NamedTuple

from dra_driver.controller.cache import placement, selectors
from dra_driver.controller.cache.placement import Taint
from dra_driver.kube import fields
from dra_driver.kube.dra_objects import Capacity, DeviceTaintRule, ResourceSlice, SliceDevice
from dra_driver.model import DRIVER, device_of

# A version is held as bytes and a capacity as a float, so that CEL can tell them from the rest.
Fact = str | int | bool | bytes | float
REPLICA = f"{DRIVER}/replica"
_SHARES = f"{DRIVER}/shares"
_NOTHING: Mapping[str, float] = MappingProxyType({})


class Device(NamedTuple):
    """Device is one entry of a ResourceSlice. Attribute and capacity names include their domain."""

    driver: str
    pool: str
    name: str
    attributes: Mapping[str, Fact]  # A NIC's replicas have one copy, which leaves `replica` out.
    replica: int | None = None
    capacity: Mapping[str, float] = _NOTHING
    taints: tuple[Taint, ...] = ()
    shared: bool = False  # It allows multiple allocations.
    unread: str = ""  # A feature of the device that only the scheduler evaluates.
    place: int = 0  # The device's index in its slice.
    lists: tuple[str, ...] = ()  # The attributes that are lists, which match by overlap.

    def attribute(self, name: str) -> Fact | None:
        return self.replica if name == REPLICA else self.attributes.get(name)

    @property
    def shares(self) -> int | None:
        """Returns how many claims can have it, or None if that depends on what they ask for."""
        if not self.shared:
            return 1
        return int(self.capacity[_SHARES]) if _SHARES in self.capacity else None


class Listing(NamedTuple):
    """Listing is one ResourceSlice of any driver. Its node is "" if several can reach it."""

    node: str
    driver: str
    pool: str
    generation: int
    slices: int
    devices: tuple[Device, ...]


class TaintRule(NamedTuple):
    """TaintRule is a DeviceTaintRule that forbids scheduling. An empty field matches any device."""

    taint: Taint
    driver: str
    pool: str
    device: str
    class_name: str
    expressions: tuple[str, ...]
    unselective: bool = False  # It has no selector, and so by the API's text matches no device.

    def names(self, driver: str, pool: str, device: str) -> bool:
        return not self.unselective and (
            self.driver in ("", driver) and self.pool in ("", pool) and self.device in ("", device)
        )


def read_listing(item: ResourceSlice) -> Listing:
    spec = item["spec"]
    driver, pool = intern(spec.get("driver", DRIVER)), intern(spec["pool"]["name"])
    devices: list[Device] = []
    replicas: dict[str, Device] = {}  # The first of each NIC.
    for place, entry in enumerate(spec.get("devices") or ()):
        device = _device(driver, pool, entry, place)
        first = replicas.setdefault(device_of(device.name), device)
        if first is not device and first.attributes == device.attributes:
            device = device._replace(attributes=first.attributes)
        devices.append(device)
    generation, slices = spec["pool"]["generation"], spec["pool"].get("resourceSliceCount", 1)
    return Listing(intern(spec.get("nodeName", "")), driver, pool, generation, slices, (*devices,))


def read_taint_rule(item: DeviceTaintRule) -> TaintRule | None:
    selector = item["spec"].get("deviceSelector")
    taints = placement.taints([item["spec"]["taint"]], item["metadata"]["name"])
    if not taints:
        return None
    if selector is None:
        return TaintRule(taints[0], "", "", "", "", (), unselective=True)
    return TaintRule(
        taints[0],
        selector.get("driver", ""),
        selector.get("pool", ""),
        selector.get("device", ""),
        selector.get("deviceClassName", ""),
        selectors.expressions(selector.get("selectors")),
    )


def _device(driver: str, pool: str, entry: SliceDevice, place: int) -> Device:
    typed, amounts = entry.get("attributes", {}), entry.get("capacity")
    attributes: dict[str, Fact] = {}
    lists: tuple[str, ...] = ()
    # This loop runs millions of times in a large cluster, so the common types come first.
    for name, tagged in zip(_full_names(driver, *typed), typed.values(), strict=True):
        if "string" in tagged:
            attributes[name] = intern(tagged["string"])
        elif "int" in tagged:
            attributes[name] = tagged["int"]
        elif "bool" in tagged:
            attributes[name] = tagged["bool"]
        else:
            attributes[name] = _rare_fact(tagged)
            lists += (name,) * (list in map(type, tagged.values()))
    replica = attributes.pop(REPLICA, None)
    return Device(
        driver,
        pool,
        intern(entry["name"]),
        attributes,
        replica if isinstance(replica, int) else None,
        _capacity(driver, amounts) if amounts else _NOTHING,
        placement.taints(entry["taints"]) if "taints" in entry else (),
        bool(entry.get("allowMultipleAllocations")),
        "list attributes" if lists else _unread(entry),
        place,
        lists,
    )


@functools.lru_cache(256)
def _full_names(driver: str, *names: str) -> tuple[str, ...]:
    """Adds the driver's domain to each name that has none. Most devices have the same names."""
    return tuple(intern(name if "/" in name else f"{driver}/{name}") for name in names)


def _capacity(driver: str, amounts: Mapping[str, Capacity]) -> dict[str, float]:
    values = (fields.quantity(each["value"]) for each in amounts.values())
    return dict(zip(_full_names(driver, *amounts), values, strict=True))


def _unread(entry: SliceDevice) -> str:
    if "consumesCounters" in entry:
        return "shared counters"
    return "binding conditions" if "bindingConditions" in entry else ""


def _rare_fact(tagged: Mapping[str, object]) -> Fact:
    """Reads a version, a list, or a type that Kubernetes adds later."""
    kind, value = next(iter(tagged.items()), ("", ""))
    return str(value).partition("+")[0].encode() if kind == "version" else intern(str(value))
