"""A group's `network` section."""

import ipaddress
from typing import Any

from dra_driver.config.schema import (
    Choice,
    Field,
    JsonSchema,
    ListOf,
    Number,
    Place,
    Record,
    Text,
    Type,
)
from dra_driver.model import HOST_SUBNET, Network, Route

_BOUNDS = ("rangeStart", "rangeEnd")
_ADDRESS = Text("an IP address", clean=lambda text: str(ipaddress.ip_address(text)))
_SUBNET = Text(
    "a subnet with no host bits set, such as 10.78.0.0/24",
    r".*/\d+",
    lambda text: str(ipaddress.ip_network(text)),
)
_OFFSET = Number(0, 2**53)
_SUBNET_OR_HOST = Text(
    f"{_SUBNET.wanted}, or {HOST_SUBNET}",
    rf"{HOST_SUBNET}|{_SUBNET.pattern}",
    lambda text: text if text == HOST_SUBNET else _SUBNET.clean(text),
)
_NOT_FOR_INTERFACES = {
    "127.0.0.0/8": "loopback",
    "224.0.0.0/4": "multicast",
    "::1/128": "loopback",
    "ff00::/8": "multicast",
}
_ROUTE = Record(
    {
        "destination": Field(_SUBNET, "The subnet to reach", required=True),
        "gateway": Field(_ADDRESS, "The next hop. By default, the network's gateway"),
    }
)


class _Routes(ListOf):
    """A subnet alone is short for a route to it."""

    def read(self, value: Any, place: Place) -> tuple[Any, ...]:
        items = value if isinstance(value, list) else [value]
        routes = [{"destination": item} if isinstance(item, str) else item for item in items]
        return super().read(routes, place)

    def json_schema(self) -> dict[str, Any]:
        route = {"anyOf": [_SUBNET.json_schema(), self.item.json_schema()]}
        return {"anyOf": [{"type": "array", "items": route}, route]}


class _Bound(Type):
    """_Bound accepts an address, or a whole number, which is an offset in the host's subnet."""

    def read(self, value: Any, place: Place) -> Any:
        is_number = isinstance(value, str) and value.isdecimal()
        return (_OFFSET if is_number else _ADDRESS).read(value, place)

    def json_schema(self) -> JsonSchema:
        return {"anyOf": [_ADDRESS.json_schema(), _OFFSET.json_schema()]}


class _Pkey(Type):
    """_Pkey accepts hex, as subnet managers write it, and the number that Helm makes of that."""

    def read(self, value: Any, place: Place) -> int | None:
        try:
            key = int(value, 0)
        except (TypeError, ValueError):
            key = 0
        # Tools print keys in hex, where a full member's starts with 8 or more.
        if 8000 <= key <= 9999 and value.isdecimal():
            place.fail(
                f'{key} could be hex or decimal. Write "0x{key}", or "{key:#06x}" for the decimal, '
                "with the quotes"
            )
            return None
        if 0 < key <= 0xFFFF and key & 0x7FFF:
            return key & 0x7FFF
        place.expected("a partition key from 0x0001 to 0xffff, such as 0x8012", value)
        return None

    def json_schema(self) -> JsonSchema:
        text = {"type": "string", "pattern": "^0[xX][0-9a-fA-F]{1,4}$"}
        return {"anyOf": [text, Number(1, 0xFFFF).json_schema()]}


def _check(fields: dict[str, Any], place: Place) -> None:
    kind = fields.get("type")
    if kind == "none":
        for key in sorted(fields.keys() - {"type"}):
            place.at(key).fail("has no effect with type none. Remove it, or change the type")
        return
    if "vlan" in fields and kind in ("auto", "move", "ipoib"):
        place.at("vlan").fail(f"is for macvlan and ipvlan, not {kind}. Change one of the two")
    if "pkey" in fields and kind not in ("auto", "ipoib", None):
        place.at("pkey").fail(f"is for type ipoib, not {kind}. Change one of the two")
    offsets = [key for key in _BOUNDS if isinstance(fields.get(key), int)]
    if fields.get("subnet") == HOST_SUBNET:
        _check_offsets(fields, offsets, place)
    elif not offsets:
        _check_addresses(fields, place)
    elif not place.at("subnet").failed:
        place.at(offsets[0]).fail("is an offset, which needs `subnet: host`. Write an address")


def _check_offsets(fields: dict[str, Any], offsets: list[str], place: Place) -> None:
    for key in _BOUNDS:
        if key not in offsets and not place.at(key).failed:
            place.at(key).fail(
                "must be an offset with `subnet: host`, such as 128 for 10.1.2.128 in "
                "10.1.2.0/24. Choose a range that no host or switch uses"
            )
    if len(offsets) == 2 and fields["rangeStart"] > fields["rangeEnd"]:
        place.at("rangeEnd").fail(f"comes before rangeStart {fields['rangeStart']}. Swap them")
    routes = enumerate(fields.get("routes", ()))
    named = [f"routes[{n}].gateway" for n, route in routes if route and "gateway" in route]
    for key in ["gateway"] * ("gateway" in fields) + named:
        place.at(key).fail("comes from each host, with `subnet: host`. Remove it")


def _is_on_link(key: str, text: str, subnet: ipaddress.IPv4Network | ipaddress.IPv6Network) -> bool:
    """An IPv6 router is usually known by its link-local address."""
    address = ipaddress.ip_address(text)
    router = key.endswith("gateway") and address.version == subnet.version == 6
    return "%" not in text and (address in subnet or (router and address.is_link_local))


def _check_addresses(fields: dict[str, Any], place: Place) -> None:
    keys = ["rangeStart", "rangeEnd", "gateway"]
    addresses = {key: fields[key] for key in keys if key in fields}
    routes = {n: route for n, route in enumerate(fields.get("routes", ())) if route}
    addresses |= {f"routes[{n}].gateway": r["gateway"] for n, r in routes.items() if "gateway" in r}
    if "subnet" not in fields:
        if (addresses or routes) and not place.at("subnet").failed:
            place.at("subnet").fail("is required with a range, a gateway or routes")
        return
    subnet = ipaddress.ip_network(fields["subnet"])
    for block, use in _NOT_FOR_INTERFACES.items():
        if subnet.overlaps(ipaddress.ip_network(block)):
            place.at("subnet").fail(f"overlaps {block}, which is for {use}. Choose another subnet")
            return
    outside = [key for key, text in addresses.items() if not _is_on_link(key, text, subnet)]
    for key in outside:
        place.at(key).fail(f"{addresses[key]} is outside the subnet {subnet}")
    if not outside and {"rangeStart", "rangeEnd"} <= addresses.keys():
        start, end = (int(ipaddress.ip_address(fields[key])) for key in ("rangeStart", "rangeEnd"))
        if start > end:
            place.at("rangeEnd").fail(f"comes before rangeStart {fields['rangeStart']}. Swap them")
    for n, route in routes.items():
        if ipaddress.ip_network(route.get("destination", subnet)).version != subnet.version:
            place.at("routes").at(n).fail(f"must be IPv{subnet.version}, like the subnet")


SCHEMA = Record(
    {
        "type": Field(
            Choice(("auto", "none", "macvlan", "ipvlan", "ipoib", "move")),
            "auto, none, macvlan, ipvlan, ipoib or move",
            required=True,
        ),
        "subnet": Field(
            _SUBNET_OR_HOST, "Where pods' addresses come from. `host` is the NIC's own subnet"
        ),
        "rangeStart": Field(_Bound(), "The first address to assign, or with `host` its offset"),
        "rangeEnd": Field(_Bound(), "The last address to assign, or with `host` its offset"),
        "gateway": Field(_ADDRESS, "The next hop for routes. It is never assigned"),
        "routes": Field(_Routes(_ROUTE), "Other subnets to reach through this interface"),
        "mtu": Field(Number(68, 65535), "By default, the NIC's"),
        "vlan": Field(Number(1, 4094), "The VLAN that the interface is on"),
        "pkey": Field(_Pkey(), "The partition of an ipoib interface. By default, the NIC's"),
    },
    _check,
)


def required(fields: dict[str, Any] | None) -> Network | None:
    """Returns the network that the group names outright."""
    if not fields or fields["type"] in ("auto", "none"):
        return None
    return _build(fields["type"], fields)


def auto(fields: dict[str, Any] | None) -> Network | None:
    """Returns the group's `auto_network`, which a group that names no network has too."""
    return _build("macvlan", fields or {}) if not fields or fields["type"] == "auto" else None


def _build(kind: str, fields: dict[str, Any]) -> Network:
    return Network(
        type=kind,
        subnet=fields.get("subnet", ""),
        range_start=str(fields.get("rangeStart", "")),
        range_end=str(fields.get("rangeEnd", "")),
        gateway=fields.get("gateway", ""),
        routes=tuple(Route(**route) for route in fields.get("routes", ())),
        mtu=fields.get("mtu", 0),
        vlan=fields.get("vlan", 0),
        pkey=fields.get("pkey", 0),
    )
