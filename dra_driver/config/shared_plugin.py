"""The config.json of k8s-rdma-shared-dev-plugin, and its translation into groups."""

import re
from pathlib import Path
from typing import Any

from dra_driver.config import native, selector_values
from dra_driver.config.parameters import API_VERSION
from dra_driver.config.schema import Field, ListOf, Number, Place, Record, Text, did_you_mean
from dra_driver.model import Config, Pool

DEFAULT_PATH = Path("/k8s-rdma-shared-dev-plugin/config.json")
LINK_LAYERS = {"ether": "Ethernet", "infiniband": "InfiniBand"}
ATTRIBUTE_OF = {
    "vendors": "vendorID",
    "deviceIDs": "deviceID",
    "drivers": "kernelDriver",
    "ifNames": "ifName",
    "linkTypes": "linkLayer",
}
# A pool knows a NIC by any of its netdevs, where `ifName` is only one port's, or the bond.
_GROUP_KEYS = {**ATTRIBUTE_OF, "ifNames": "netdevs"}
_MAX_UNITS = 100_000  # a longer device list would pass the kubelet's 4 MiB message limit
_PREFIX = Text(
    "a lower-case DNS name such as example.com, with no '_', and outside kubernetes.io",
    clean=lambda text: native.RESOURCE_NAME.check(f"{text}/a"),
)


def _lenient_pci_id(text: str) -> str:
    try:
        return native.pci_id(text)
    except ValueError:  # that plugin starts with such a value, and matches nothing with it
        return text


def _resource_name(pool: dict[str, Any]) -> str:
    return f"{pool.get('resourcePrefix') or 'rdma'}/{pool['resourceName']}"


def _check_pool(pool: dict[str, Any], place: Place) -> None:
    selectors = pool.get("selectors", {})
    if pool.get("devices") and any(selectors.values()):
        place.fail("has both devices and selectors. Move devices into selectors.ifNames")
    elif not pool.get("devices") and not any(selectors.values()):
        place.fail('selects nothing. Add selectors, such as {"ifNames": ["ib0"]}')
    for n, kind in enumerate(selectors.get("linkTypes", ())):
        if kind and kind not in LINK_LAYERS:
            hint = did_you_mean(kind, LINK_LAYERS) or ". Use ether or infiniband"
            place.at("selectors.linkTypes").at(n).warn(f'"{kind}" matches no NIC{hint}')
    for name in (*pool.get("devices", ()), *selectors.get("ifNames", ())):
        if name and (selector_values.GLOB.search(name) or not selector_values.is_name(name)):
            place.warn(f"{name[:80]!a} matches no NIC. List each netdev by its exact name")
    if not pool.get("rdmaHcaMax") and not place.at("rdmaHcaMax").failed:
        place.at("rdmaHcaMax").warn("is 0 or absent, so no pod can get this resource")
    if prefix := pool.get("resourcePrefix"):
        _PREFIX.read(prefix, place.at("resourcePrefix"))
    if "resourceName" in pool and not place.at("resourcePrefix").failed:
        native.RESOURCE_NAME.read(_resource_name(pool), place.at("resourceName"))


def _check_pools(config: dict[str, Any], place: Place) -> None:
    first: dict[str, int] = {}
    for n, pool in enumerate(config.get("configList", ())):
        if pool and "resourceName" in pool and first.setdefault(pool["resourceName"], n) != n:
            other = f"configList[{first[pool['resourceName']]}]"
            place.at("configList").at(n).at("resourceName").fail(f"{other} has it too. Rename one")


_SELECTORS = Record(
    {
        name: Field(ListOf(Text(clean=_lenient_pci_id if attribute.endswith("ID") else str)))
        for name, attribute in ATTRIBUTE_OF.items()
    },
    lenient=True,
)
_POOL = Record(
    {
        "resourceName": Field(
            Text("letters, digits or '_'", r"[a-zA-Z0-9_]+"),
            "Pods ask for <resourcePrefix>/<resourceName>",
            required=True,
        ),
        "resourcePrefix": Field(Text()),
        "rdmaHcaMax": Field(Number(0, _MAX_UNITS)),
        "devices": Field(ListOf(Text())),
        "selectors": Field(_SELECTORS),
    },
    _check_pool,
    lenient=True,
)
SCHEMA = Record(
    {
        "configList": Field(
            ListOf(_POOL, "is empty. Add a resource"), "It lists the resources", required=True
        ),
        "periodicUpdateInterval": Field(Number(0, 2**31)),
    },
    _check_pools,
    lenient=True,
)


def recognises(tree: Any) -> bool:
    return isinstance(tree, dict) and any(key.lower() == "configlist" for key in tree)


def is_bare_pool(tree: Any) -> bool:
    """Returns whether this is a pool or a list of them, which that plugin's README shows alone."""
    first = tree[0] if isinstance(tree, list) and tree else tree
    keys = {key.lower() for key in first} if isinstance(first, dict) else set()
    return "resourcename" in keys and not keys.isdisjoint(("rdmahcamax", "selectors", "devices"))


def build(fields: dict[str, Any], warnings: list[str]) -> Config:
    pools = []
    for pool in fields["configList"]:
        given = {"ifNames": pool["devices"]} if pool.get("devices") else pool["selectors"]
        pools.append(
            Pool(
                resource_name=_resource_name(pool),
                units=pool.get("rdmaHcaMax", 0),
                selectors={name: values for name, values in given.items() if values},
            )
        )
    # periodicUpdateInterval is checked but not needed: changes are picked up as they happen.
    return Config(pools=tuple(pools), warnings=tuple(warnings))


def convert(config: Config) -> tuple[dict[str, Any], list[str]]:
    """Returns the nearest NodeConfig, and the ways in which it behaves differently."""
    groups: list[dict[str, Any]] = []
    differences = [
        "A request for 1 gets one NIC, where it got every NIC of the pool. Ask for as many as "
        "the pod needs.",
        "`shares` counts holders of each NIC, where rdmaHcaMax counted them for the whole pool.",
        "Unit IDs change, so drain a node before it switches to this config.",
        "A NIC whose link is down is not handed out, and links are not set up at start.",
        "issm and ucm device nodes are not given. `management: true` keeps umad.",
        "To let claims get these NICs too, remove `dra: false`, and lower `shares` to what you "
        "need: a cluster without consumable capacity lists each share as a device.",
    ]
    for n, pool in enumerate(config.pools):
        if not pool.units:
            differences.append(f"{pool.resource_name} is left out: it has no units.")
            continue
        match = {_GROUP_KEYS[key]: _values(key, values) for key, values in pool.selectors.items()}
        if not all(match.values()):
            differences.append(f"{pool.resource_name} is left out: its selectors match no NIC.")
            continue
        if pool.units > native.MAX_SHARES:
            differences.append(f"{pool.resource_name} is cut to {native.MAX_SHARES} shares a NIC.")
        differences += [
            f"A NIC that matches both {other.resource_name} and {pool.resource_name} serves "
            "only the first: groups do not overlap."
            for other in config.pools[:n]
            if other.units and _may_overlap(other, pool)
        ]
        groups.append(
            {
                "name": _group_name(pool, {group["name"] for group in groups}),
                "match": match,
                "resourceName": pool.resource_name,
                "dra": False,
                "shares": min(pool.units, native.MAX_SHARES),
                "management": True,
            }
        )
    return {"apiVersion": API_VERSION, "kind": "NodeConfig", "groups": groups}, differences


def _values(selector: str, values: tuple[str, ...]) -> list[str]:
    """Returns the values that can match a NIC, as a group spells them."""
    if selector == "linkTypes":
        return [LINK_LAYERS[value] for value in values if value in LINK_LAYERS]
    if selector in ("vendors", "deviceIDs"):
        return [value for value in values if re.fullmatch(r"[0-9a-f]{4}", value)]
    escaped = (re.sub(r"[*?\[]", r"[\g<0>]", value) for value in values)
    return list(filter(selector_values.is_name, escaped))


def _may_overlap(one: Pool, other: Pool) -> bool:
    common = one.selectors.keys() & other.selectors.keys()
    return all(set(one.selectors[key]) & set(other.selectors[key]) for key in common)


def _group_name(pool: Pool, taken: set[str]) -> str:
    name = pool.resource_name.partition("/")[2].lower().replace("_", "-")[:52].strip("-") or "pool"
    return f"{name}-{len(taken)}" if name in taken else name
