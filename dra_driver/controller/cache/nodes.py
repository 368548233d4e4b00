"""The little that the controller keeps of Nodes, and of the NICs in their ResourceSlices."""

from collections.abc import Iterable, Mapping
from sys import intern
from typing import NamedTuple

from dra_driver.controller.cache import devices, placement
from dra_driver.controller.cache.devices import Listing
from dra_driver.controller.cache.placement import Taint
from dra_driver.kube import fields, objects, withheld
from dra_driver.kube.dra_objects import ResourceSlice, SliceDevice
from dra_driver.model import UNHEALTHY_TAINT, Condition, Conditions, Ref, Value, device_of

# Why a node cannot speak for its devices.
NODE_GONE, AGENT_GONE = "NodeGone", "AgentGone"

_ONLY_TAINTED = "its agent has tainted it: run `rdma-dra doctor` on the node"
_HEALTHY = Conditions()
_MULTIPLIERS = {"k": 1000, "Ki": 1024}


class Node(NamedTuple):
    """Node is what matters of a Node, without the fields that change at every heartbeat."""

    reachable: bool  # false once its kubelet has stopped reporting
    labels: Mapping[str, str]
    resource_names: frozenset[str]  # the extended resources that it has
    taints: tuple[Taint, ...] = ()


class Holder(NamedTuple):
    """Holder has a device through an extended resource. Its pods are known by name alone."""

    resource_name: str
    pods: tuple[Ref, ...]
    failure: Condition | None = None  # A failure that only this holder has, such as Replaced.

    def __str__(self) -> str:
        pods = ", ".join(map(str, self.pods))
        return f"{f'pod {pods}' if pods else 'a pod'} through {self.resource_name}"


class Nic(NamedTuple):
    """Nic is one device of a node, put together from its replicas and its withheld entry."""

    name: str
    rdma_device: str = ""
    netdev: str = ""
    group: str = ""
    link_layer: str = ""
    rate_gbps: int = 0
    simulated: bool = False
    shares: int = 1
    units: tuple[tuple[str, int], ...] = ()  # each name in the slice, and how many may hold it
    for_claims: bool = True
    conditions: Conditions = _HEALTHY
    holders: tuple[Holder, ...] = ()
    role: str = ""
    rail: str = ""
    leaf_switch: str = ""
    pf_address: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} ({', '.join(filter(None, (self.rdma_device, self.netdev)))})"

    def failure_of(self, holder: Holder) -> Condition | None:
        return holder.failure or self.conditions.affecting_pods


class Slice(NamedTuple):
    """Slice is one ResourceSlice of ours, with the NICs that it lists or withholds."""

    node: str
    generation: int
    nics: tuple[Nic, ...]
    listing: Listing | None = None


def read_node(item: objects.Node) -> Node:
    status = item.get("status", {})
    conditions = {each["type"]: each["status"] for each in status.get("conditions") or ()}
    labels = item["metadata"].get("labels", {})
    amounts = fields.amounts(item)
    return Node(
        # False would mean that the kubelet is there, and unhappy about something else.
        reachable=conditions.get("Ready") != "Unknown",
        labels=dict(zip(map(intern, labels), map(intern, labels.values()), strict=True)),
        resource_names=frozenset(intern(n) for n in amounts if "/" in n and amounts[n] != "0"),
        taints=placement.node_taints(item),
    )


def read_slice(item: ResourceSlice) -> Slice:
    return read_nics(item)._replace(listing=devices.read_listing(item))


def read_nics(item: ResourceSlice) -> Slice:
    """Leaves out the `listing`, which costs more than all the rest."""
    spec, nics = item["spec"], list[Nic]()
    for device in spec.get("devices") or ():
        unit, shares = intern(device["name"]), _capacity(device)
        attributes, units = fields.attributes(device), ((unit, shares),)
        nics.append(_nic(device_of(unit), attributes, shares, _tainted(device), units))
    nics += map(_from_entry, withheld.decode(item["metadata"]))
    node, generation = intern(spec["pool"]["name"]), spec["pool"]["generation"]
    return Slice(node, generation, _merge(nics))


def from_entries(node: str, entries: Iterable[withheld.Entry]) -> Slice:
    """Stands in for the slice of a node that offers nothing to claims."""
    return Slice(node, 0, _merge(map(_from_entry, entries)))


def nics_of(slices: Iterable[Slice]) -> dict[str, Nic]:
    """Returns the NICs of one node. As for the scheduler, only the newest generation counts."""
    slices = list(slices)
    newest = max((each.generation for each in slices), default=0)
    nics = [nic for each in slices if each.generation == newest for nic in each.nics]
    return {nic.name: nic for nic in (_merge(nics) if len(slices) > 1 else nics)}


def absence(name: str, node: Node | None, *, published: bool) -> tuple[str, str] | None:
    """Returns the reason and the message, if the node cannot speak for its devices."""
    if node is None:
        return NODE_GONE, f"node {name} no longer exists: delete the pod to get another device"
    if not node.reachable:
        return NODE_GONE, f"node {name} has stopped reporting: check the machine and its kubelet"
    if not published:
        cure = "check the agent's pod on that node"
        return AGENT_GONE, f"the rdma-dra agent on node {name} publishes nothing: {cure}"
    return None


def _nic(
    name: str,
    attributes: Mapping[str, Value],
    shares: int,
    conditions: Conditions,
    units: tuple[tuple[str, int], ...] = (),
) -> Nic:
    rate = attributes.get("rateGbps")
    return Nic(
        name=intern(name),
        shares=shares,
        units=units,
        conditions=conditions,
        rdma_device=intern(str(attributes.get("rdmaDevice", ""))),
        netdev=intern(str(attributes.get("ifName", ""))),
        group=intern(str(attributes.get("group", ""))),
        link_layer=intern(str(attributes.get("linkLayer", ""))),
        rate_gbps=rate if isinstance(rate, int) else 0,
        role=intern(str(attributes.get("role", ""))),
        rail=intern(str(attributes.get("rail", ""))),
        simulated=bool(attributes.get("simulated")),
        leaf_switch=intern(str(attributes.get("leafSwitch", ""))),
        pf_address=intern(str(attributes.get("pfAddress", ""))),
    )


def _capacity(device: SliceDevice) -> int:
    if "capacity" not in device:
        return 1
    quantity = device["capacity"].get("shares", {}).get("value", "1")
    digits = quantity.rstrip("kKi")
    return int(digits) * _MULTIPLIERS.get(quantity[len(digits) :], 1) if digits.isdecimal() else 1


def _tainted(device: SliceDevice) -> Conditions:
    """Keeps a device from looking free when its entry in the annotation cannot be read."""
    if "taints" not in device:
        return _HEALTHY
    ours = (taint for taint in device["taints"] if taint["key"] == UNHEALTHY_TAINT)
    found = [Condition(withheld.reason(each.get("value", "")), _ONLY_TAINTED) for each in ours]
    return Conditions(found) if found else _HEALTHY


def _detail(conditions: Conditions) -> int:
    return 0 if not conditions else 1 if conditions[0].message == _ONLY_TAINTED else 2


def _from_entry(entry: withheld.Entry) -> Nic:
    holders = (_holder(each) for each in entry["holders"] for _ in range(each.get("units", 1)))
    nic = _nic(entry["name"], entry["attributes"], entry["shares"], withheld.conditions(entry))
    return nic._replace(for_claims=entry["forClaims"], holders=tuple(holders))


def _holder(item: withheld.Holder) -> Holder:
    reason = item.get("reason")
    failure = Condition(withheld.reason(reason), item.get("message", "")) if reason else None
    return Holder(item["resourceName"], tuple(map(_pod, item["pods"])), failure)


def _pod(text: str) -> Ref:
    namespace, slash, name = text.partition("/")
    return Ref(namespace=namespace, name=name) if slash else Ref(uid=text)


def _merge(parts: Iterable[Nic]) -> tuple[Nic, ...]:
    """Joins what a NIC's replicas and its note say, which can be in several slices."""
    merged: dict[str, Nic] = {}
    for part in parts:
        if other := merged.get(part.name):
            units = other.units + part.units
            part = part._replace(
                shares=max(other.shares, part.shares, sum(room for _, room in units)),
                units=units,
                for_claims=other.for_claims and part.for_claims,
                conditions=max(other.conditions, part.conditions, key=_detail),
                holders=other.holders + part.holders,
                leaf_switch=other.leaf_switch or part.leaf_switch,
                pf_address=other.pf_address or part.pf_address,
            )
        merged[part.name] = part
    return tuple(merged.values())
