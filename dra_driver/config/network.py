"""A group's `network` section."""

import ipaddress
from typing import Any

from dra_driver.config.schema import Choice, Field, ListOf, Number, Place, Record, Text
from dra_driver.model import Network, Route

_ADDRESS = Text("an IP address", clean=lambda text: str(ipaddress.ip_address(text)))
_SUBNET = Text(
    "a subnet with no host bits set, such as 10.78.0.0/24",
    r".*/\d+",
    lambda text: str(ipaddress.ip_network(text)),
)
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


def _check(fields: dict[str, Any], place: Place) -> None:
    keys = ["rangeStart", "rangeEnd", "gateway"]
    addresses = {key: fields[key] for key in keys if key in fields}
    routes = {n: route for n, route in enumerate(fields.get("routes", ())) if route}
    addresses |= {f"routes[{n}].gateway": r["gateway"] for n, r in routes.items() if "gateway" in r}
    if "subnet" not in fields:
        if (addresses or routes) and not place.at("subnet").failed:
            place.at("subnet").fail("is required with a range, a gateway or routes")
        return
    subnet = ipaddress.ip_network(fields["subnet"])
    outside = [key for key, text in addresses.items() if ipaddress.ip_address(text) not in subnet]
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
            Choice(("macvlan", "ipvlan", "move")), "macvlan, ipvlan or move", required=True
        ),
        "subnet": Field(_SUBNET, "Where pods' addresses come from. Without it they get none"),
        "rangeStart": Field(_ADDRESS, "The first address to assign"),
        "rangeEnd": Field(_ADDRESS, "The last address to assign"),
        "gateway": Field(_ADDRESS, "The next hop for routes. It is never assigned"),
        "routes": Field(_Routes(_ROUTE), "Other subnets to reach through this interface"),
        "mtu": Field(Number(68, 65535), "By default, the NIC's"),
    },
    _check,
)


def build(fields: dict[str, Any]) -> Network:
    return Network(
        type=fields["type"],
        subnet=fields.get("subnet", ""),
        range_start=fields.get("rangeStart", ""),
        range_end=fields.get("rangeEnd", ""),
        gateway=fields.get("gateway", ""),
        routes=tuple(Route(**route) for route in fields.get("routes", ())),
        mtu=fields.get("mtu", 0),
    )
