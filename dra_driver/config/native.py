"""NodeConfig: the administrator's groups."""

import re
from typing import Any

from dra_driver.config import network, node_selector, selector_values
from dra_driver.config.document import Bare
from dra_driver.config.parameters import API_VERSION
from dra_driver.config.schema import (
    Boolean,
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
from dra_driver.model import (
    ATTRIBUTES,
    COMPUTE,
    ERRORS_PER_HOUR,
    FRONTEND,
    LATER_ATTRIBUTES,
    MAX_ATTRIBUTE_LENGTH,
    MAX_ATTRIBUTES,
    PCI_BUS_ID,
    STANDARD_ATTRIBUTES,
    Config,
    Group,
    Reason,
    Value,
    Vfs,
    VfSettings,
)

MAX_SHARES = 1024
_MANY_REPLICAS = 128
_MAX_OWN_ATTRIBUTES = 6  # With the attributes that every device has, these fill the API's limit.
_RESERVED = {*ATTRIBUTES, "simulated", "replica", "shares"}
_GLOB = selector_values.GLOB
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,%d}[a-z0-9])?"
_ROLE = Choice((COMPUTE, FRONTEND))
_TOLERABLE = tuple(reason.value for reason in Reason if reason.rule.tolerable)

DEFAULT = Config(
    groups=(
        Group(name="ib", match={"linkLayer": ("InfiniBand",)}, resource_name="nvidia.com/ib0"),
        Group(name="roce", match={"linkLayer": ("Ethernet",)}, resource_name="nvidia.com/rdma0"),
        Group(name="other"),
    )
)


def pci_id(text: str) -> str:
    """Returns a vendor or device ID as sysfs and the attributes spell it."""
    digits = text.lower().removeprefix("0x")
    if _GLOB.search(digits) or not digits:
        return digits
    if not re.fullmatch(r"[0-9a-f]{1,4}", digits):
        raise ValueError(text)
    return digits.zfill(4)


class _Pattern(Type):
    """A glob, or else a value that the attribute can have. Reads as text."""

    def __init__(self, exact: Type) -> None:
        self._exact = exact

    def read(self, value: Any, place: Place) -> str | None:
        if isinstance(value, str) and _GLOB.search(value):
            return str.__str__(value)
        exact = self._exact.read(Bare(value) if isinstance(value, str) else value, place)
        return str(exact).lower() if isinstance(exact, bool) else str(exact)

    def json_schema(self) -> JsonSchema:
        return {"anyOf": [self._exact.json_schema(), {"type": "string", "pattern": _GLOB.pattern}]}


def _pattern(name: str, unknown: Value) -> Type:
    if name in ("vendorID", "deviceID"):
        pattern = rf"(?:0[xX])?[0-9a-fA-F]{{0,4}}|.*{_GLOB.pattern}.*"
        return Text("four hex digits such as 15b3, or a glob", pattern, pci_id)
    if name == "linkLayer":
        return _Pattern(Choice(("InfiniBand", "Ethernet", "Unknown")))
    if name == "role":
        return _Pattern(_ROLE)
    if name == "gpuDistance":
        return _Pattern(Choice(("switch", "root", "numa")))
    if name == "transport":
        return _Pattern(Choice(("ib", "roce", "iwarp", "efa")))
    if isinstance(unknown, bool):
        return _Pattern(Boolean())
    if isinstance(unknown, int):
        return _Pattern(Number(0, 2**31))
    return selector_values.PKEYS if name == "pkeys" else selector_values.TEXT


def _values(name: str, unknown: Value) -> Type:
    if name in ("ifName", "netdevs", "rdmaDevice", "kernelDriver"):
        return selector_values.NAMES
    if name in (PCI_BUS_ID, "pfAddress", "pcieSwitch", "nearestGPU"):
        return selector_values.PCI_ADDRESSES
    return ListOf(_pattern(name, unknown), selector_values.EMPTY)


_SELECTOR = Record(
    {
        name: Field(_values(name, unknown), strict=True)
        for name, unknown in {
            **ATTRIBUTES,
            **STANDARD_ATTRIBUTES,
            **LATER_ATTRIBUTES,
            "netdevs": "",
        }.items()
        if name not in ("group", "shared", "leafSwitch")  # These are not known at the match.
    },
)


class _OwnAttributes(Type):
    _NAME = Text("a name of up to 32 letters, digits or '_'", r"[A-Za-z_][A-Za-z0-9_]{0,31}")

    def read(self, value: Any, place: Place) -> dict[str, Value | None] | None:
        if not isinstance(value, dict):
            place.expected("a mapping such as {rail: 0}", value)
            return None
        if len(value) > _MAX_OWN_ATTRIBUTES:
            place.fail(f"has {len(value)} entries, and a device has room for {_MAX_OWN_ATTRIBUTES}")
        for name in getattr(value, "repeated", ()):
            place.at(name).fail("is given twice. Keep one")
        for name in value:
            if self._NAME.read(name, place.at(name)) in _RESERVED:
                place.at(name).fail("is one of the driver's own attributes. Choose another name")
        return {name: self._value(item, place.at(name)) for name, item in value.items()}

    def _value(self, value: Any, place: Place) -> Value | None:
        if isinstance(value, Bare) and value.lower() in ("true", "false"):
            return value.lower() == "true"
        if isinstance(value, Bare) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
            return int(value)
        if isinstance(value, str) and len(value.encode(errors="replace")) <= MAX_ATTRIBUTE_LENGTH:
            return str.__str__(value)
        place.expected(f"a whole number, true, false or up to {MAX_ATTRIBUTE_LENGTH} bytes", value)
        return None

    def json_schema(self) -> JsonSchema:
        value = {"type": ["string", "integer", "boolean"], "maxLength": MAX_ATTRIBUTE_LENGTH}
        return {
            "type": "object",
            "maxProperties": _MAX_OWN_ATTRIBUTES,
            "propertyNames": self._NAME.json_schema() | {"not": {"enum": sorted(_RESERVED)}},
            "additionalProperties": value,
        }


def _check_group(group: dict[str, Any], place: Place) -> None:
    has_resource = "resourceName" in group or place.at("resourceName").failed
    if group.get("dra") is False and not has_resource:
        place.at("dra").fail("false leaves no way to ask for these devices. Add a resourceName")
    if group.get("shares", 1) > _MANY_REPLICAS and group.get("dra", True):
        place.at("shares").warn(
            "is high for claims. Without the gate DRAConsumableCapacity each share is listed as a "
            "device, at a cost in memory and API writes. Lower it, or set dra: false"
        )
    if group.get("shares", 1) > 1 and group.get("network", {}).get("type") == "move":
        place.at("network.type").fail("move gives the netdev to one pod. Use macvlan, or shares: 1")
    kind, match = group.get("network", {}).get("type"), group.get("match", {})
    infiniband = match.get("linkLayer") == ("InfiniBand",) or match.get("transport") == ("ib",)
    if kind in ("macvlan", "ipvlan") and infiniband:
        place.at("network.type").warn(
            f"{kind} needs Ethernet, so no pod with these InfiniBand NICs would start. Use ipoib"
        )
    if "vfs" in group and match.get("isVF") == ("true",):
        place.at("match.isVF").fail("leaves `vfs` no PF. Match the PFs, and their VFs follow them")
    own = group.get("attributes", {})
    used = len(ATTRIBUTES) + len(STANDARD_ATTRIBUTES) + len(own) + (group.get("shares", 1) > 1)
    if crowded := [name for name in LATER_ATTRIBUTES if name not in own][MAX_ATTRIBUTES - used :]:
        place.at("attributes").warn(
            f"leaves no room for {', '.join(crowded)}, as a device can have {MAX_ATTRIBUTES} "
            "attributes. Remove one of yours for each that you need"
        )


def _check_groups(config: dict[str, Any], place: Place) -> None:
    first: dict[str, int] = {}
    for n, group in enumerate(config.get("groups", ())):
        if group and "name" in group and first.setdefault(group["name"], n) != n:
            other = f"groups[{first[group['name']]}]"
            place.at("groups").at(n).at("name").fail(f"{other} has that name too. Rename one")
    groups = [group or {} for group in config.get("groups", ())]
    for n, group in enumerate(groups[:-1]):
        if not any(map(group.get, ("match", "exclude", "nodeSelector"))):
            place.at("groups").at(n).warn("matches every device, so the groups after it get none")


def _unreserved(name: str) -> str:
    """Applies the kubelet's own rules, which a pattern for Helm's regex engine cannot express."""
    if "kubernetes.io/" in name or name.startswith("requests.") or name.index("/") > 244:
        raise ValueError(name)
    return name


RESOURCE_NAME = Text(
    "an extended resource name such as nvidia.com/rdma0, outside kubernetes.io",
    rf"{_LABEL % 61}(?:\.{_LABEL % 61})*/[A-Za-z0-9](?:[A-Za-z0-9_.-]{{0,61}}[A-Za-z0-9])?",
    _unreserved,
)
# A cut-through switch passes another link's CRC errors on, so that counter has no default.
_ERROR_LIMITS = Record(
    {counter: Field(Number(0, 2**53)) for counter in (*ERRORS_PER_HOUR, "rx_crc_errors")}
)
# A cgroup that goes with `rdma.max` set leaves freed memory on the device's list in the kernel,
# and nothing can lift the limit in time while the agent is down. So it is never set.
_LIMITS = Record(
    {key: Field(Number(1, 2**31 - 2)) for key in ("handles", "objects")},
    lambda _, place: place.warn(
        "has no effect, since it let Linux crash when a NIC is removed. Remove it, and reboot each "
        "node on which 0.1.0 applied it before that node's next driver reload"
    ),
)
_VFS = Record(
    {
        "count": Field(Number(1, 1024), "How many VFs each PF gets", required=True),
        "trust": Field(Boolean(), "true lets a holder change its MAC and be promiscuous"),
        "spoofCheck": Field(Boolean(), "Drops frames from another MAC. On, except for macvlans"),
        "vlan": Field(Number(0, 4094), "The VLAN that the NIC tags each VF's frames with"),
        "mtu": Field(Number(68, 65535), "By default, the PF's"),
    }
)
_GROUP = Record(
    {
        "name": Field(
            Text("up to 58 lower-case letters, digits or '-'", _LABEL % 56),
            "It becomes the `group` attribute and the DeviceClass rdma-<name>",
            required=True,
        ),
        "match": Field(
            _SELECTOR, "Attributes and globs: AND across keys, OR within one", strict=True
        ),
        "exclude": Field(_SELECTOR, "Devices to leave out, written like match", strict=True),
        "nodeSelector": Field(
            node_selector.Labels(), "Node labels. Elsewhere the group matches nothing", strict=True
        ),
        "resourceName": Field(RESOURCE_NAME, "The extended resource. Leave it out for DRA only"),
        "dra": Field(Boolean(), "false offers the devices as an extended resource only"),
        "shares": Field(Number(1, MAX_SHARES), "How many holders a device can have at once"),
        "minRateGbps": Field(Number(0, 100_000, whole=False), "A slower link is unhealthy"),
        "role": Field(_ROLE, "Overrides the role that is inferred"),
        "tolerate": Field(
            ListOf(Choice(_TOLERABLE)), "Reasons that are reported, and do not withhold"
        ),
        "errorsPerHour": Field(
            _ERROR_LIMITS, "The most that each link counter may rise in an hour"
        ),
        "management": Field(Boolean(), "true also gives holders the umad device nodes"),
        "attributes": Field(_OwnAttributes(), "Attributes of your own, such as rail: 0"),
        "trafficClass": Field(
            Number(0, 255), "For holders' packets: four times the DSCP, plus ECN"
        ),
        "limits": Field(_LIMITS, "It has no effect. Remove it"),
        "network": Field(network.SCHEMA, "Each holder's interface. By default, type auto"),
        "vfs": Field(_VFS, "Makes VFs on each PF that the group matches, and offers those"),
    },
    _check_group,
)
SCHEMA = Record(
    {
        "apiVersion": Field(Choice((API_VERSION,)), f"Write {API_VERSION}", required=True),
        "kind": Field(Choice(("NodeConfig",)), "Write NodeConfig", required=True),
        "groups": Field(
            ListOf(_GROUP), "A device joins the first group that it matches", required=True
        ),
    },
    _check_groups,
)


def build(fields: dict[str, Any], warnings: list[str]) -> Config:
    return Config(groups=tuple(map(_group, fields["groups"])), warnings=tuple(warnings))


def _group(fields: dict[str, Any]) -> Group:
    return Group(
        name=fields["name"],
        match=fields.get("match", {}),
        exclude=fields.get("exclude", {}),
        resource_name=fields.get("resourceName", ""),
        dra=fields.get("dra", True),
        shares=fields.get("shares", 1),
        min_rate_gbps=fields.get("minRateGbps", 0),
        role=fields.get("role", ""),
        tolerate=frozenset(fields.get("tolerate", ())),
        errors_per_hour={**ERRORS_PER_HOUR, **fields.get("errorsPerHour", {})},
        management=fields.get("management", False),
        attributes=fields.get("attributes", {}),
        network=network.required(fields.get("network")),
        auto_network=network.auto(fields.get("network")),
        node_selector=fields.get("nodeSelector", {}),
        traffic_class=fields.get("trafficClass"),
        vfs=_vfs(fields) if "vfs" in fields else None,
    )


def _vfs(group: dict[str, Any]) -> Vfs:
    fields = group["vfs"]
    # A macvlan sends from a MAC of its own, which the check would drop.
    macvlan = group.get("shares", 1) > 1 or group.get("network", {}).get("type") == "macvlan"
    settings = VfSettings(
        trust=fields.get("trust", False),
        spoof_check=fields.get("spoofCheck", False if macvlan else None),
        vlan=fields.get("vlan", 0),
        mtu=fields.get("mtu", 0),
    )
    return Vfs(count=fields["count"], settings=settings)
